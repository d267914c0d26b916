"""Adam without bias correction, as in BERT's and MindSpore's."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class UncorrectedAdam(Optimizer):
    def __init__(self, params: ParamsT, is_decoupled: bool, **arguments: Any) -> None:
        """The `arguments` are those of torch's Adam."""
        super().__init__(params, arguments)
        self._is_decoupled = is_decoupled

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
            names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                state.update({n: torch.zeros_like(parameter) for n in names if n not in state})
                if self._is_decoupled:
                    parameter.mul_(1 - lr * decay)
                else:
                    gradient = gradient.add(parameter, alpha=decay)
                mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
                square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
                if group["amsgrad"]:
                    square = state["max_exp_avg_sq"].clamp_(min=square)
                parameter.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-lr)
