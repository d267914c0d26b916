import math
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from evenstep.errors import UsageError
from evenstep.protocols import IGNORED_TARGET, Total
from evenstep.tasks.outputs import prediction_in


class Classification:
    """Logits `[..., classes]` against integer targets `[...]`, each of which weighs the same."""

    metric_names: tuple[str, ...] | None = ("loss", "accuracy")
    takes_parts = True

    def loss(self, output: Any, target: Any) -> Total:
        return _cross_entropy(*_flatten(output, target))

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        logits, targets = _flatten(output, target)
        loss = _cross_entropy(logits, targets)
        return {"loss": loss, "accuracy": Total((logits.argmax(-1) == targets).sum(), loss.weight)}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means


class CausalLM(Classification):
    """The data does the shift: each position's target is the token that follows it."""

    metric_names = ("loss", "accuracy", "perplexity")

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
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
    return logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()


def _cross_entropy(logits: Tensor, targets: Tensor) -> Total:
    try:
        loss = cross_entropy(logits, targets, ignore_index=IGNORED_TARGET, reduction="sum")
    except IndexError as error:
        raise UsageError(
            f"{error} The model has {logits.shape[-1]} outputs, so targets must lie between 0 and "
            f"{logits.shape[-1] - 1}, or be {IGNORED_TARGET} to be ignored."
        ) from None
    return Total(loss, (targets != IGNORED_TARGET).sum())
