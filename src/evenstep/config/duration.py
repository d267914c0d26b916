"""One type for every length and interval."""

import re
from dataclasses import dataclass
from decimal import Context, Decimal
from enum import StrEnum
from fractions import Fraction
from typing import Self


class Unit(StrEnum):
    STEPS = "steps"
    EPOCHS = "epochs"
    SAMPLES = "samples"
    TOKENS = "tokens"
    PERCENT = "%"
    SECONDS = "s"


_COUNTED = (Unit.STEPS, Unit.EPOCHS, Unit.SAMPLES, Unit.TOKENS)
_SPELLINGS: dict[str, tuple[Unit, int]] = {
    "": (Unit.STEPS, 1),
    "%": (Unit.PERCENT, 1),
    **{word: (unit, 1) for unit in _COUNTED for word in (unit.value, unit.value[:-1])},
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), (Unit.SECONDS, 1)),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), (Unit.SECONDS, 60)),
    **dict.fromkeys(("h", "hour", "hours"), (Unit.SECONDS, 3600)),
    **dict.fromkeys(("d", "day", "days"), (Unit.SECONDS, 86400)),
}
_DIGITS = r"[0-9]{1,20}(?:_[0-9]{3}){0,6}"
_AMOUNT = rf"(?:{_DIGITS}(?:\.[0-9]{{0,20}})?|\.[0-9]{{1,20}})(?:e[+-]?[0-9]{{1,2}})?"
_WITH_UNIT = re.compile(rf"({_AMOUNT})\s*([a-z%]*)")
_CLOCK = re.compile(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_LARGEST = 10**18
_DECIMALS = 20
_EXAMPLES = "500 (steps), 3epochs, 1e6samples, 2e9tokens, 10% or 30min"


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    """Exact, so that 7% of 100 steps is 7 and not 8."""
    unit: Unit

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower()
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = map(int, clock.groups())
            return cls(Fraction(3600 * hours + 60 * minutes + seconds), Unit.SECONDS)
        if text.startswith("-"):
            raise ValueError(f"a duration cannot be negative. Write it like {_EXAMPLES}")
        match = _WITH_UNIT.fullmatch(text)
        if not match or match[2] not in _SPELLINGS:
            raise ValueError(f"this is not a duration. Write it like {_EXAMPLES}")
        unit, factor = _SPELLINGS[match[2]]
        amount = Fraction(match[1]) * factor
        if amount > _LARGEST or (amount * 10**_DECIMALS).denominator != 1:
            raise ValueError(f"a duration is at most 1e18 and has at most {_DECIMALS} decimals")
        if not match[2] and amount.denominator != 1:
            meant = f"{_decimal(amount * 100)}%" if amount < 1 else f"{_decimal(amount)}epochs"
            raise ValueError(f"a bare number counts whole steps. Add a unit, such as {meant}")
        return cls(amount, unit)

    @property
    def is_wall_time(self) -> bool:
        return self.unit is Unit.SECONDS

    def __str__(self) -> str:
        """The one spelling that is stored and hashed."""
        if self.unit is Unit.STEPS and self.amount.denominator == 1:
            return str(self.amount)
        if self.is_wall_time and self.amount:
            for name, seconds in (("h", 3600), ("min", 60)):
                if self.amount % seconds == 0:
                    return f"{self.amount // seconds}{name}"
        return f"{_decimal(self.amount)}{self._noun}"

    @property
    def _noun(self) -> str:
        return self.unit.value[:-1] if self.amount == 1 and self.unit in _COUNTED else self.unit

    def in_words(self) -> str:
        if self.unit not in _COUNTED:
            return str(self)
        return f"{Decimal(_decimal(self.amount)):,f} {self._noun}"


def _decimal(amount: Fraction) -> str:
    return f"{Context(prec=60).divide(amount.numerator, amount.denominator):f}"
