"""Settings are recorded, uploaded and reported, so they must hold no credentials."""

import os
import re
from collections.abc import Iterator

from evenstep.config.validation import show
from evenstep.errors import UsageError

_VARIABLES = (
    "WANDB_API_KEY",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
_SHORTEST = 16
"""A test server's password, such as `minioadmin`, may well be a folder's name too."""
_ASSIGNMENT = re.compile(rf"""\b(?:{"|".join(_VARIABLES)})=["']?\w""")
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*+:[^\s/@$][^\s/@]*+@")


def refuse_credentials(tree: object) -> None:
    secrets = [text for name in _VARIABLES if len(text := os.environ.get(name, "")) >= _SHORTEST]
    for key, text in _texts(tree, ""):
        has_token = _ASSIGNMENT.search(text) or any(secret in text for secret in secrets)
        if has_token or _PASSWORD_IN_URL.search(text):
            setting = key if has_token else f"{key}={show(text)}"
            raise UsageError(
                f"{setting}: settings are recorded with the run, so they must hold no credentials. "
                "Put them in the environment, which jobs inherit."
            )


def _texts(node: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict):
        for name, value in node.items():
            yield from _texts(value, f"{key}.{name}" if key else str(name))
    elif isinstance(node, list | tuple):
        for value in node:
            yield from _texts(value, key)
