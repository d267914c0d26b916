import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from evenstep.errors import UsageError
from evenstep.protocols import SampleSpec, Total
from evenstep.tasks.outputs import prediction_in

_LOSSES = {"mse": functional.mse_loss, "mae": functional.l1_loss, "huber": functional.huber_loss}


class Regression:
    """Every element of the target weighs the same."""

    metric_names: tuple[str, ...] | None = ("loss", "mae", "rmse", "r2")
    takes_parts = False

    def __init__(self, loss: str, spec: SampleSpec) -> None:
        self._loss, self._scale = loss, spec.target_scale or (1.0,)
        has_columns = len(spec.target_shape or ()) == 1 and not spec.is_collated
        self._columns = math.prod(spec.target_shape or ()) if has_columns else 1

    def loss(self, output: Any, target: Any) -> Total:
        return _total(self._loss, *_align(output, target))

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        """Errors are in the user's units, also where the loss is on scaled targets."""
        pair = _align(output, target)
        scale = pair[0].new_tensor(self._scale, dtype=torch.float64)
        predicted, actual = (x.double().reshape(-1, self._columns) * scale for x in pair)
        errors = predicted - actual
        values = {"mae": errors.abs(), "mse": errors**2, "mean": actual, "square": actual**2}
        totals = {name: Total(x.sum(0), len(x)) for name, x in values.items()}
        return {"loss": _total(self._loss, *pair), **totals}

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        """R² is the mean over the target's columns. A constant one scores 1 if exact, or else 0."""
        mse, square = np.array(means["mse"]), np.array(means["square"])
        variance = square - np.square(means["mean"])
        varies = variance > 1e-14 * square
        r2 = np.where(varies, 1 - mse / np.where(varies, variance, 1), mse == 0)
        errors = {"mae": np.mean(means["mae"]), "rmse": np.sqrt(mse.mean()), "r2": r2.mean()}
        return {"loss": means["loss"]} | {name: float(value) for name, value in errors.items()}


def _total(kind: str, prediction: Tensor, target: Tensor) -> Total:
    return Total(_LOSSES[kind](prediction, target, reduction="sum"), target.numel())  # type: ignore[operator]


def _align(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcasting `[n, 1]` against `[n]` would compare every sample with every other."""
    prediction = prediction_in(output)
    if prediction.squeeze().shape != target.squeeze().shape:
        raise UsageError(
            f"The model's output has shape {list(prediction.shape)} and the targets have "
            f"{list(target.shape)}. For task=regression, make them agree."
        )
    return prediction, target.reshape(prediction.shape).to(prediction.dtype)
