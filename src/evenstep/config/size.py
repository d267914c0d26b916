"""Amounts of memory, such as 80G. As in Slurm and nvidia-smi, a G is 2^30 bytes."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class Size:
    amount: str
    unit: str

    @classmethod
    def parse(cls, value: object) -> Self:
        found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,9})?) ?([KMGT])(?:I?B)?", str(value).upper())
        if not found or not (size := cls(*found.groups())).bytes:
            raise ValueError("write an amount above 0 with a unit, such as 80G or 25M")
        return size

    @property
    def bytes(self) -> int:
        return int(Fraction(self.amount) * _UNITS[self.unit])

    def __str__(self) -> str:
        return self.amount + self.unit


def in_bytes(count: float) -> str:
    unit = next((unit for unit in reversed(_UNITS) if count >= _UNITS[unit]), "K")
    amount = count / _UNITS[unit]
    return f"{amount:,.{1 if 0 < amount < 100 else 0}f} {unit}iB"
