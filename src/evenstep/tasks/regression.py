import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from evenstep.errors import UsageError
from evenstep.protocols import Total
from evenstep.tasks.outputs import prediction_in

_LOSSES = {"mse": functional.mse_loss, "mae": functional.l1_loss, "huber": functional.huber_loss}


class Regression:
    """Every element of the target weighs the same."""

    metric_names: tuple[str, ...] | None = ("loss", "mae", "rmse")
    takes_parts = False

    def __init__(self, loss: str) -> None:
        self._loss = loss

    def loss(self, output: Any, target: Any) -> Total:
        return _total(self._loss, *_align(output, target))

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        pair = _align(output, target)
        kinds = {"loss": self._loss, "mae": "mae", "mse": "mse"}
        return {name: _total(kind, *pair) for name, kind in kinds.items()}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], "mae": means["mae"], "rmse": math.sqrt(means["mse"])}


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
