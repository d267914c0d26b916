import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from evenstep.errors import UsageError
from evenstep.protocols import IGNORED_TARGET, Total
from evenstep.tasks.outputs import prediction_in


class Classification:
    """Logits `[..., classes]` against integer targets `[...]`, each of which weighs the same."""

    _more_metrics = ("f1",)

    def __init__(self, top_k: Sequence[int] = (), smoothing: float = 0.0) -> None:
        self._smoothing = smoothing
        self.takes_parts = not smoothing  # torch cannot smooth logits that are split by class.
        self._top_k = {f"top{k}_accuracy": k for k in top_k}
        self.metric_names: tuple[str, ...] | None
        self.metric_names = ("loss", "accuracy", *self._top_k, *self._more_metrics)

    def loss(self, output: Any, target: Any) -> Total:
        return _cross_entropy(*_flatten(output, target), self._smoothing)

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        logits, targets = _flatten(output, target)
        loss, predicted = _cross_entropy(logits, targets), logits.argmax(-1)
        sums = {"accuracy": (predicted == targets).sum()}
        for name, k in self._top_k.items():
            likeliest = logits.topk(min(k, logits.shape[-1])).indices
            sums[name] = (likeliest == targets[:, None]).sum()
        if "f1" in self._more_metrics:
            counted = targets != IGNORED_TARGET
            groups = targets[predicted == targets], predicted[counted], targets[counted]
            sums["f1"] = torch.cat([group.bincount(minlength=logits.shape[-1]) for group in groups])
        return {"loss": loss} | {name: Total(total, loss.weight) for name, total in sums.items()}

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        """F1 is the mean over the classes that occur as a target or as a prediction."""
        hits, predicted, actual = np.reshape(means["f1"], (3, -1))
        occurs = predicted + actual != 0
        return means | {"f1": float(np.mean(2 * hits[occurs] / (predicted + actual)[occurs]))}


class CausalLM(Classification):
    """The data does the shift: each position's target is the token that follows it."""

    _more_metrics = ("perplexity",)

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        overflows = means["loss"] > 700
        return means | {"perplexity": math.inf if overflows else math.exp(means["loss"])}


def _flatten(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = prediction_in(output)
    if logits.shape[:-1] != target.shape:
        needed = ", ".join([*map(str, target.shape), "classes"])
        raise UsageError(
            f"The model's output has shape {list(logits.shape)}, and the targets need logits of "
            f"shape [{needed}]. Change the model's last layer, or the task."
        )
    if target.ndim != 1:
        logits, target = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
    return logits, target if target.dtype is torch.long else target.long()


def _cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Total:
    try:
        loss = cross_entropy(
            logits, targets, ignore_index=IGNORED_TARGET, reduction="sum", label_smoothing=smoothing
        )
    except IndexError as error:
        raise UsageError(
            f"{error} The model has {logits.shape[-1]} outputs, so targets must lie between 0 and "
            f"{logits.shape[-1] - 1}, or be {IGNORED_TARGET} to be ignored."
        ) from None
    return Total(loss, targets.ne(IGNORED_TARGET).count_nonzero())
