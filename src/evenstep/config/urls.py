"""Settings that name a path or an fsspec URL."""

import re
from typing import Annotated

from pydantic import AfterValidator

from evenstep.config.fields import OneLine, absolute
from evenstep.errors import without_credentials


def is_url(place: str) -> bool:
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]*://", place))


def _refuse_credentials(place: str) -> str:
    if without_credentials(place) != place:
        raise ValueError(
            "a URL is recorded with the run, so it must hold no credentials and no query. Put "
            "them in the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return place


def _check_place(place: str) -> str:
    if not is_url(place):
        return absolute(place)
    if not place.rpartition("://")[2].strip("/"):
        raise ValueError("name a place in the store, such as s3://bucket/runs")
    return place.rstrip("/")


PublicText = Annotated[OneLine, AfterValidator(_refuse_credentials)]
PathOrUrl = Annotated[PublicText, AfterValidator(_check_place)]
