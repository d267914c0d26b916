"""Secrets are taken out as a file is read, so that nothing later can write one."""

import re
from collections.abc import Iterator
from typing import Any

from evenstep.masking import TOKEN_SHAPES, is_secret

REDACTED = "REDACTED"

_SECRET_KEY = re.compile(
    r"(^|_)(secret|password|passwd|api_?key|access_key|secret_key|private_key)$"
    r"|(^|(hub|hf|auth|access|api|wandb)_)token$",
    re.IGNORECASE,
)
_TOKEN = re.compile(TOKEN_SHAPES)
_LOGIN = re.compile(r"(?<=://)[^\s:/@]{0,200}(:[^\s@]{0,500})?@")
_QUERY = re.compile(r"(://[^\s?]{0,2000})\?\S*")
_SHORTEST = 8
"""A shorter secret, such as `none`, would be found in harmless text."""
_MOST = 100


def redacted(tree: dict[str, Any]) -> dict[str, Any]:
    secrets = sorted(set(_secrets(tree)), key=len, reverse=True)[:_MOST]

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                clean(str(key)): REDACTED if item and _is_secret(key, item) else clean(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in secrets:
            value = value.replace(secret, REDACTED)
        return redacted_text(value)

    return dict(clean(tree))


def redacted_text(text: str) -> str:
    """Without what looks like a token, and without the logins and signatures of URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", _TOKEN.sub(REDACTED, text)))


def _is_secret(key: object, value: object) -> bool:
    return bool(_SECRET_KEY.search(str(key))) or is_secret(str(key), value)


def _secrets(value: Any) -> Iterator[str]:
    children = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else children:
        if _is_secret(key, item) and isinstance(item, str) and len(item) >= _SHORTEST:
            yield item
        yield from _secrets(item)
