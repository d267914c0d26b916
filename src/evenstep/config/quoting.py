"""Paths in the commands that Evenstep prints, so that they work when pasted."""

import re

_NOT_TEXT = ("null", "none", "true", "false", "inf", "nan")


def as_argument(path: str) -> str:
    """So that it is not taken for a flag, a number or a home folder. It still needs `shlex`."""
    is_clear = re.match(r"[^\W\d]|/|\.\.?(/|$)", path) and path.lower() not in _NOT_TEXT
    return path if is_clear else f"./{path}"


def as_override(key: str, path: str) -> str:
    """Quoted for OmegaConf and for Hydra, which the shell's own quotes do not reach."""
    path = as_argument(path)
    if re.fullmatch(r"[\w./-]+", path):
        return f"{key}={path}"
    path = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    quote = "'" if '"' in path else '"'
    path = re.sub(rf"(\\*){quote}", rf"\1\1\\{quote}", path)
    path = re.sub(r"(\\+)\Z", r"\1\1", path)
    return f"{key}={quote}{path}{quote}"
