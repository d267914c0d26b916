"""Lion, from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

import torch
from torch.optim.optimizer import ParamsT

from evenstep.optim.plain import PlainOptimizer


class Lion(PlainOptimizer):
    def __init__(
        self, params: ParamsT, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["exp_avg"] = torch.zeros_like(parameter)
                direction = state["exp_avg"].lerp(gradient, 1 - beta1).sign_()
                parameter.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["exp_avg"].lerp_(gradient, 1 - beta2)
