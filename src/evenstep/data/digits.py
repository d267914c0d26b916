"""UCI's handwritten digits. They ship with the package; files/CREDITS.md has the credit."""

import warnings
from pathlib import Path

import numpy as np
import torch

from evenstep.config.problem import Digits
from evenstep.data.arrays import Arrays
from evenstep.data.holdout import training_share
from evenstep.errors import UsageError

_NAME = "digits.csv.gz"


def load(settings: Digits) -> dict[str, Arrays]:
    path = Path(settings.path or Path(__file__).parent / "files")
    rows = _read(path / _NAME if path.is_dir() else path)
    if settings.split_seed is not None:
        rows = rows[np.random.RandomState(settings.split_seed).permutation(len(rows))]
    size = training_share(settings.holdout, len(rows))
    return {
        split: Arrays(part[:, :-1].float() / 16, part[:, -1].contiguous(), num_classes=10)
        for split, part in (("train", rows[:size]), ("val", rows[size:]))
    }


def _read(path: Path) -> torch.Tensor:
    try:
        with warnings.catch_warnings(action="ignore"):  # That an empty file is empty.
            rows = np.loadtxt(path, delimiter=",", dtype=np.int64, ndmin=2, encoding="utf-8-sig")
        if rows.shape[1] != 65:
            raise ValueError(f"rows have {rows.shape[1]} values")
    except (OSError, EOFError, ValueError) as error:
        raise UsageError(
            f"data.path={path}: {str(error).rstrip('.')}. The digits are a CSV file with 64 "
            "pixels and the digit in each row. Leave data.path out to use the packaged copy."
        ) from None
    return torch.from_numpy(rows)
