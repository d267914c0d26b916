"""Muon, by Keller Jordan et al.: momentum whose matrix updates are made nearly orthogonal.

`torch.optim.Muon` takes the same step, but always in bf16, which magnifies the rounding
differences between layouts to about 2e-5. This one keeps the precision of the weights.
"""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from evenstep.optim.plain import PlainOptimizer

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7


class Muon(PlainOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float,
        momentum: float,
        nesterov: bool,
        ns_steps: int,
        adjust_lr_fn: str,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
                update = gradient.lerp(average, momentum) if group["nesterov"] else average
                rate = lr * _shape_factor(group["adjust_lr_fn"], *parameter.shape)
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.sub_(_orthogonalise(update, group["ns_steps"]), alpha=rate)


def _shape_factor(rule: str, rows: int, columns: int) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _orthogonalise(matrix: Tensor, steps: int) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, steps).T  # The Gram matrix is smaller this way round.
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrix / matrix.norm().clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
