"""The optimizers that Evenstep implements itself: Adam, Lion and Muon.

Each derives from `PlainOptimizer`, and its class in `config/optimizers.py` names it.
"""

import math
from collections.abc import Iterable
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from evenstep.errors import UsageError


class PlainOptimizer(Optimizer):
    """A torch optimizer that does not import torch's compiler, which takes over a second.

    A subclass takes `(groups, lr, weight_decay, ...)`. Its `step` reads each of them from the
    group, since `lr` is set anew at every step and biases get no decay. It skips a parameter whose
    `grad` is None, and keeps its state in `self.state`. `Lion` is a short example.
    """

    # Without the decorator that shields them from the compiler, and imports it to do so.
    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)


_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def adam(
    groups: list[dict[str, Any]], is_decoupled: bool, bias_correction: bool = True, **arguments: Any
) -> Optimizer:
    """Returns the fastest Adam that is correct for these parameters."""
    if not bias_correction:
        return UncorrectedAdam(groups, is_decoupled, **arguments)
    # The fused kernel ignores strides, and would update the wrong elements of a sliced tensor.
    tensors = [tensor for group in groups for tensor in group["params"]]
    if all(tensor.is_floating_point() and tensor.is_contiguous() for tensor in tensors):
        return FusedAdam(groups, is_decoupled, **arguments)
    return torch.optim.Adam(groups, decoupled_weight_decay=is_decoupled, **arguments)


class _Adam(PlainOptimizer):
    """The base of Adam and AdamW, which keep their state as torch's do."""

    def __init__(self, params: ParamsT, is_decoupled: bool, **arguments: Any) -> None:
        """Takes the `arguments` of torch's Adam."""
        # With `fused`, loading puts each count of steps on its parameter's device.
        super().__init__(params, {"amsgrad": False, "fused": True, **arguments})
        self._is_decoupled = is_decoupled

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if len(state) < 3 + group["amsgrad"]:
            state.setdefault("step", parameter.new_zeros((), dtype=torch.float32))
            for name in _MOMENTS[: 2 + group["amsgrad"]]:
                state.setdefault(name, torch.zeros_like(parameter))
        return state


class FusedAdam(_Adam):
    """Adam that calls torch's fused kernel directly, which halves a small model's update time."""

    @torch.no_grad()
    def step(self, divisor: Tensor | None = None, skip: Tensor | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameters in _alike(group["params"]):
                self._update(parameters, group, divisor, skip)

    step.hooked = True  # type: ignore[attr-defined]
    """Keeps torch from wrapping it in hooks and a label for the profiler."""

    def _update(
        self,
        parameters: list[Any],
        group: dict[str, Any],
        divisor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        states = [self._state_of(parameter, group) for parameter in parameters]
        steps = [state["step"] for state in states]
        if skip is not None:
            torch._foreach_add_(steps, [1 - skip] * len(steps))
        elif steps[0].is_cpu:  # There, a Python number is made into a tensor for each of them.
            torch._foreach_add_(steps, _ONE, alpha=1)
        else:
            torch._foreach_add_(steps, 1)
        kernel = torch._fused_adamw_ if self._is_decoupled else torch._fused_adam_
        kernel(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=False,
            grad_scale=None if divisor is None else divisor.to(steps[0].device),
            found_inf=skip,
        )


def _alike(parameters: list[Tensor]) -> Iterable[list[Tensor]]:
    """Returns the parameters that have a gradient, by device and type."""
    kinds: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                raise UsageError("Adam cannot take sparse gradients. Use optimizer=sgd or adagrad.")
            kinds.setdefault((parameter.is_cpu, parameter.dtype), []).append(parameter)
    return kinds.values()


class UncorrectedAdam(_Adam):
    """Adam without bias correction, like BERT's and MindSpore's."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self._state_of(parameter, group)
                state["step"] += 1
                if self._is_decoupled:
                    parameter.mul_(1 - lr * decay)
                else:
                    gradient = gradient.add(parameter, alpha=decay)
                mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
                square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
                if group["amsgrad"]:
                    square = state["max_exp_avg_sq"].clamp_(min=square)
                parameter.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-lr)


class Lion(PlainOptimizer):
    """Lion, from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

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


_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7


class Muon(PlainOptimizer):
    """Muon, by Keller Jordan et al.: momentum whose matrix updates are made nearly orthogonal.

    `torch.optim.Muon` takes the same step, but always in bf16, which magnifies the rounding
    differences between layouts to about 2e-5. This one keeps the precision of the weights.
    """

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
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
                update = gradient.lerp(average, momentum) if group["nesterov"] else average
                matrix = update.flatten(1)  # A convolution has a row for each filter.
                rate = lr * _shape_factor(group["adjust_lr_fn"], *matrix.shape)
                parameter.mul_(1 - lr * group["weight_decay"])
                direction = _orthogonalise(matrix, group["ns_steps"]).reshape(parameter.shape)
                parameter.sub_(direction, alpha=rate)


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
