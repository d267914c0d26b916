"""`init.path` as a path on this machine."""

from contextlib import closing
from pathlib import Path

from evenstep.config.fields import is_url
from evenstep.config.sections import Init
from evenstep.errors import UsageError
from evenstep.remote.courier import Courier, RemoteError


def local_path(init: Init) -> Path:
    """A URL is downloaded into the cache, once for each content."""
    assert init.path
    if not is_url(init.path):
        return Path(init.path)
    with closing(Courier()) as courier:
        try:
            whole = init.load != ("model",)
            return Path(courier.ask("fetching.fetch", url=init.path, needs_checkpoint=whole))
        except RemoteError as error:
            raise UsageError(
                f"init.path={init.path} cannot be read: {error}. Check the URL, the network and "
                "the credentials in the environment."
            ) from None


def is_available(init: Init) -> bool:
    try:
        return local_path(init).exists()
    except UsageError:
        return False
