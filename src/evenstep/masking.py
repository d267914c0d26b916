"""Recognising secrets by their shape or their name, and masking them in text."""

import logging
import os
import re
from collections.abc import Iterator
from functools import lru_cache

MASK = "***"

TOKEN_SHAPES = (
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{20,}"  # Hugging Face, GitHub, Groq, ...
    r"|(?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-|nvapi-|pypi-AgE)[\w-]{20,}"
    r"|sk-(?:proj|ant|svcacct|admin|or)-[\w-]{20,}"  # OpenAI, Anthropic, OpenRouter
    r"|(?:sk-|xai-|pplx-|[sr]k_live_|[sr]k_test_)[A-Za-z0-9]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{20,}"  # AWS, Google
    r"|eyJ[\w-]{8,500}+\.eyJ[\w-]{8,}+\.[\w-]*"  # JSON Web Tokens
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
    r")"
)
_IN_CONTEXT = (
    r"\b(?:Bearer|Basic|Token) (?=[A-Za-z]*+[-_.~+/=]?[\w.~+/-]{0,80}\d)([\w.~+/=-]{16,})",
    r"://[^\s/:@]*+:([^\s/@$*][^\s/@]*+)@",
)
_ASSIGNED_NAME = r"""(?<![\w-])([\w-]++)(?:=|:(?! )|["']: ?)"""
_ASSIGNED_VALUE = r"""'([^']++)'|"([^"]++)"|["']?([^\s"'&;,\]}]*+)"""

_STEMS = ("pass", "pwd", "key", "token", "secret", "auth", "credential")
_PASSWORD = r"(?:.*_)?(?:pass(?:word|wd|phrase)|(?:db|user|smtp)_pass)s?|.+_pwd|pgpassword"
_CREDENTIAL = (
    r"(?:.*_)?(?:(?:api|access|secret|private|account|license|subscription|wandb|openai)_?key"
    r"|(?:api|access|auth|bearer|refresh|session|hf|hub|github|wandb)_?token"
    r"|(?:client|api|app)_?secret|authorization)s?"
)
_AMBIGUOUS = r"(?:.*_)?(?:token|secrets?|key|credentials?|auth)"
_HARMLESS = (
    r"(?:.*_)?(?:(?:pad|[be]os|eo[dt]|unk|sep|cls|mask|start|stop|end|special|image|blank"
    r"|placeholder|instance|class|prefix|suffix)_token"
    r"|(?:sort|label|text|input|output|target|image|feature|metric|group|split|cache|id|index"
    r"|data|dataset|model|primary|public|object|s3|gpg)_key)"
)
_PLACEHOLDER = r"(?i:true|false|none|null|empty|dummy|not.?needed|[01]|\?*|\*+)|<.*>|\[.*\]"
_POINTER = r"[A-Z]+(?:_[A-Z]+)+|VALUE|[$`].*"
"""Says where the secret is: a variable's name, or shell that reads it."""
_PATH = r"(?:~|\.{1,2})?/(?!.*[A-Za-z0-9+]{24}).*|\S+\.(?:json|pem|txt|key|ya?ml)"
_WORD = r"(?:[A-Za-z][a-z]{0,13}\d{0,2}|[A-Z]{2,5}|\d{1,5})"
_PHRASE = rf"{_WORD}(?:[-_]{_WORD})+|[a-z]{{2,14}}(?:[A-Z][a-z]{{2,13}})+"
"""Words and small numbers, as in a vocabulary's `extra_id_1`. An issued token is random."""

_SHORTEST_TOKEN = 12
_SHORTEST_MASKED = 6
_SHORTEST_IN_ENVIRONMENT = 16
"""A test server's password, such as `minioadmin`, may well be a folder's name too."""

_in_use: set[str] = set()


def is_secret(name: str, value: object) -> bool:
    """Tells whether a value that is written out under this name is a secret.

    `token` and `key` have other meanings, so their values must also look the part.
    """
    kind, text = _kind_of(name), str(value)
    if not kind or not _could_be_secret(text) or re.fullmatch(_POINTER, text):
        return False
    if text.isdecimal() and kind != _AMBIGUOUS:  # A PIN, but no count and no seed.
        return len(text) >= _SHORTEST_TOKEN or (kind == _PASSWORD and name[-1] not in "sS")
    if kind != _AMBIGUOUS:
        return isinstance(value, str)
    if "token" in name.lower() and re.fullmatch(_PHRASE, text):
        return False
    if name.lower().endswith("key"):
        return any(map(_has_digits_and_letters, re.findall("[A-Za-z0-9]{20,}", text)))
    is_word = isinstance(value, str) and re.fullmatch(r"[!-~]{12,}", text)
    return bool(is_word) and (_has_digits_and_letters(text) or len(text) >= 20)


def is_secret_variable(name: str, value: str) -> bool:
    """Tells whether a value from the environment is a secret, given its variable or its setting.

    Doubt counts for a secret here, since that costs no refusal.
    """
    kind = _kind_of(name)
    if not _could_be_secret(value) or (kind == _AMBIGUOUS and value.isdecimal()):
        return False
    is_random = re.fullmatch(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z0-9]{24,}", value)
    return bool(kind or is_random or any(secrets_in(value)))


def secrets_in(text: str) -> Iterator[str]:
    """Yields each token, password in a URL and value of an assignment such as `api_key=...`."""
    for pattern in (TOKEN_SHAPES, *_IN_CONTEXT) if len(text) >= _SHORTEST_TOKEN else ():
        yield from re.findall(pattern, text)
    done = 0
    for name in re.finditer(_ASSIGNED_NAME, text) if _has_stem(text) else ():
        if name.start() >= done and _kind_of(name[1]):
            match = re.compile(_ASSIGNED_VALUE).match(text, name.end())
            assert match
            # In a message, a colon follows the value.
            value, done = "".join(match.groups("")).removesuffix(":"), match.end()
            if is_secret(name[1], value):
                yield value


def secrets_in_environment() -> dict[str, str]:
    """Returns the variables that can hardly be anything but secrets."""
    variables = ((name, os.environ[name]) for name in os.environ if _kind_of(name))
    return {
        name: value
        for name, value in variables
        if len(value) >= _SHORTEST_IN_ENVIRONMENT and is_secret(name, value)
    }


def remember(secret: str) -> None:
    """Has `masked` hide this value from now on, in this process and in its forks."""
    if len(secret) >= _SHORTEST_MASKED:
        _in_use.add(secret)


def masked(text: str) -> str:
    found = {*_in_use, *secrets_in_environment().values(), *secrets_in(text)}
    for secret in sorted(filter(text.__contains__, found), key=len, reverse=True):
        # A short one could be part of any word.
        before = "" if len(secret) >= _SHORTEST_MASKED else r"""(?<=[=:"'])"""
        text = re.sub(before + re.escape(secret), MASK, text)
    return text


def mask_log_record(record: logging.LogRecord) -> bool:
    """A filter for log handlers: a warning or a traceback may quote an argument."""
    if record.levelno >= logging.WARNING:
        record.msg, record.args = masked(record.getMessage()), None
        if record.exc_info:
            record.exc_text = masked(logging.Formatter().formatException(record.exc_info))
    return True


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    """Returns the pattern that a name matches, be it `api_key`, `apiKey` or `X-Api-Key`."""
    if not _has_stem(name):
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name[-100:]).lower()
    words = re.sub(r"_?\d+$", "", words)
    kinds = (_PASSWORD, _CREDENTIAL, _HARMLESS, _AMBIGUOUS)
    kind = next((pattern for pattern in kinds if re.fullmatch(pattern, words)), None)
    return None if kind == _HARMLESS else kind


def _has_stem(text: str) -> bool:
    """Spares most text the patterns, which a sweep would try on each setting of each job."""
    return any(map(text.lower().__contains__, _STEMS))


def _could_be_secret(text: str) -> bool:
    return not re.fullmatch(f"{_PLACEHOLDER}|{_PATH}", text)


def _has_digits_and_letters(text: str) -> bool:
    return bool(re.search("[0-9]", text) and re.search("[A-Za-z]", text))
