"""`{from: 1e-4, to: 1e-1, log: true}`: evenly spaced in a grid, and sampled in a search."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, Self

from pydantic import Field, model_validator

from evenstep.config.fields import BadSettingError, Float, Int, PositiveInt, Section
from evenstep.config.settings import GROUPS, SECTIONS
from evenstep.config.validation import validate_as
from evenstep.errors import UsageError


class Range(Section):
    low: Float = Field(alias="from")
    high: Float = Field(alias="to")
    log: bool = False
    count: PositiveInt | None = None
    is_integer: bool = False
    """Both ends were written as whole numbers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise BadSettingError("to", self.high, f"it must be above from={self.low:g}")
        if self.log and self.low <= 0:
            raise BadSettingError("from", self.low, "a log range must start above 0")
        if self.count == 1:
            raise BadSettingError("count", 1, "a range has both its ends, so at least 2 values")
        return self

    def values(self) -> Iterator[Int | Float]:
        assert self.count
        low, high, last = Fraction(repr(self.low)), Fraction(repr(self.high)), self.count - 1
        for index in range(last):
            if self.log:
                yield self.tidy(self.low * (self.high / self.low) ** (index / last))
            elif self.is_integer:
                yield self.tidy(self.low + (self.high - self.low) * (index / last))
            else:  # In floating point, a range through 0 would pass it at 1e-17.
                yield self.tidy(float(low + (high - low) * index / last))
        yield self.tidy(self.high)

    def tidy(self, value: float) -> Int | Float:
        """Short enough to type, and the same on any machine, so that it names the same run."""
        if self.is_integer:
            return round(value)
        if not self.log and self.count:
            value = float(f"{value:.10g}")
        elif value not in (self.low, self.high):
            value = min(max(float(f"{value:.{self._digits()}g}"), self.low), self.high)
        return value

    def _digits(self) -> int:
        """Three, and more where the ends are so close that three would merge the values."""
        spread = (self.high - self.low) / max(abs(self.low), abs(self.high))
        return 3 + len(str(int(max(10, self.count or 0) / spread / 100)).lstrip("0"))


def is_range(node: object) -> bool:
    return isinstance(node, Mapping) and bool({"from", "to"} & node.keys())


def read_range(key: str, node: Mapping[str, Any]) -> Range:
    is_integer = all(type(node.get(end)) is int for end in ("from", "to")) and not _is_real(key)
    try:
        return validate_as(Range, {**node, "is_integer": is_integer})
    except UsageError as error:
        raise UsageError(f"In the range of {key}: {error}".replace(", is_integer", "")) from None


def _is_real(key: str) -> bool:
    """So that a dropout from 0 to 1 does not come out as a choice between those two."""
    section, _, name = key.partition(".")
    kinds = [*GROUPS.get(section, {}).values(), *filter(None, [SECTIONS.get(section)])]
    return key == "train.clip_norm" or any(type(k.defaults().get(name)) is float for k in kinds)
