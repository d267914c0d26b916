"""The experiment that a trainer's rules build up, with what the user has to know about it."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from evenstep.config.settings import REQUIRED


@dataclass
class Draft:
    given_devices: int | None
    """From the command line."""
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key. Under a group's own name is its choice."""
    required: dict[str, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    uploads: dict[str, str] = field(default_factory=dict)
    """What leaves the machine, by the setting that causes it."""
    remarks: dict[str, str] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        return self.settings.get(key)

    def __setitem__(self, key: str, value: object) -> None:
        self.settings[key] = value
        self.required.pop(key, None)

    def offer(self, key: str, value: object) -> None:
        """Without a value, Evenstep's default holds."""
        if value is not None:
            self[key] = value

    def require(self, key: str, why: str) -> None:
        self.settings[key], self.required[key] = REQUIRED, why

    def assume(self, text: str) -> None:
        self.assumptions.append(text)

    def differ(self, text: str) -> None:
        self.differences.append(text)

    def remark(self, text: str, *names: str) -> None:
        """In place of the table's note on these fields."""
        self.remarks |= dict.fromkeys(names, text)

    def lose(self, name: str, text: str) -> None:
        """For a field whose value in this file has no counterpart."""
        self.lost.add(name)
        self.remark(text, name)
        self.differ(text)


def percent(share: float) -> str:
    return f"{_plain(Decimal(repr(share)) * 100)}%"


def epochs(count: float) -> str:
    return f"{_plain(Decimal(repr(count)))}epoch{'s' * (count != 1)}"


def rounded(product: float) -> float:
    """Without the noise of floating point, as in 4.000000000000001e-06."""
    return float(f"{product:.15g}")


def _plain(number: Decimal) -> str:
    return f"{number.normalize():f}"
