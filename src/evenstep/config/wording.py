"""Counts, times and names as messages give them."""

from evenstep.config.fields import Section, Target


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
