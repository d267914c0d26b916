"""Formats counts, times, names and paths for messages and printed commands."""

import re

from evenstep.config.fields import Section, Target

# Counts, times and names as messages give them.


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def clock(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    whole = [(hours, "h"), (minutes, "min"), (0 if hours else rest, "s")]
    return " ".join(f"{amount} {unit}" for amount, unit in whole if amount)


def kind_name(section: Section) -> str:
    return section.target if isinstance(section, Target) else str(dict(section)["name"])


def out_of(step: float, steps: int | None) -> str:
    return f"{step:,}" + (f"/{steps:,}" if steps else "")


# Paths in the commands that Evenstep prints, so that they work when pasted.


_NOT_TEXT = ("null", "none", "true", "false", "inf", "nan")


def as_argument(path: str) -> str:
    """Spells a path so that it is no flag, number or home folder. It still needs `shlex`."""
    is_clear = re.match(r"[^\W\d]|/|\.\.?(/|$)", path) and path.lower() not in _NOT_TEXT
    return path if is_clear else f"./{path}"


def as_override(key: str, path: str) -> str:
    """Returns `key=path`, quoted for OmegaConf and Hydra, where the shell's quotes do not reach."""
    path = as_argument(path)
    if re.fullmatch(r"[\w./-]+", path):
        return f"{key}={path}"
    path = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    quote = "'" if '"' in path else '"'
    path = re.sub(rf"(\\*){quote}", rf"\1\1\\{quote}", path)
    path = re.sub(r"(\\+)\Z", r"\1\1", path)
    return f"{key}={quote}{path}{quote}"
