"""Finds out what a user's optimizer needs, by letting it update tiny dummy parameters."""

import inspect
import io
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evenstep.errors import UsageError, choices
from evenstep.optim.custom import Target, Traits
from evenstep.optim.objects import Description, ObjectGraph, shared_values
from evenstep.optim.updater import SHARE
from evenstep.seeding import preserving_randomness, seed_host

_SCALES = (1, 30, 0.01, 1, 1000, 0.1, 3, 1, 100, 1e-3, 1, 10)
"""The size of the gradients at each step. Clipping by a global norm shows only as that varies."""
_WAYS_TO_STEP = (
    Traits(),
    Traits(needs_closure=True),
    Traits(needs_graph=True),
    Traits(needs_closure=True, needs_graph=True),
    Traits(needs_closure=True, has_two_steps=True),
)


def examine(target: Target) -> Target:
    """Returns the target with its traits, and with one group if it takes no more.

    One that fails here may need the real parameters, so only its real first update refuses it.
    """
    with _without_trace():
        target = _in_groups_it_takes(target)
        sample = _sample(target)
        for dtype in (torch.float64, torch.float32):
            for traits in _WAYS_TO_STEP:
                if _Trial(replace(sample, traits=traits), dtype).run():
                    found = replace(sample, traits=_with_optional_needs(sample, traits, dtype))
                    _check_arguments_are_read(found, dtype)
                    is_needy = found.traits != Traits()
                    couples = is_needy or _couples(found, dtype)
                    return replace(target, traits=replace(found.traits, couples=couples))
        return replace(target, traits=Traits(_requires_closure(target), couples=True))


def deaf_to_rate(target: Target) -> list[str]:
    """Returns parameters whose update stays the same when the rate is halved."""
    with _without_trace(), suppress(Exception):  # It may need the real parameters.
        full, halved = (last_update(_sample(target), factor) for factor in (1.0, 0.5))
        return [n for n in full if (full[n] - halved[n]).norm() < 0.01 * full[n].norm()]
    return []


def last_update(target: Target, factor: float) -> dict[str, Tensor]:
    """Returns the last of four updates on an even slope, whose rate changes after two."""
    seed_host(0)
    tensors = _tiny(target, torch.float64)
    updater, closure = target.updater(tensors), partial(slope, tensors, target.traits.needs_graph)
    for share in (1, 1, factor, factor):
        before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        closure()
        updater.set_rate(target.peak * share)
        updater.step(closure=closure)
    return {name: tensor.detach() - before[name] for name, tensor in tensors.items()}


def slope(tensors: Mapping[str, Tensor], with_graph: bool) -> Tensor:
    """Sets all gradients to 0.1, and returns the loss."""
    with torch.set_grad_enabled(with_graph):
        for tensor in tensors.values():
            tensor.grad = 0.1 + 0 * tensor
    return torch.stack([0.1 * tensor.detach().sum() for tensor in tensors.values()]).sum()


@dataclass
class _Trial:
    """A dozen updates, on a loss that has a term of its own for each parameter."""

    target: Target
    dtype: torch.dtype
    names: Collection[str] | None = None
    """The parameters that the optimizer is given, if not all."""
    seed: int = 0
    """Seeds what the optimizer draws."""
    shift: float = 0.0
    """Moves the minimum."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    has_looked_elsewhere: bool = False
    """Whether it has called the closure at other weights than those of the step's gradients."""
    has_used_graph: bool = False
    has_changed_rate: bool = False
    has_drawn: bool = False

    def run(self) -> bool:
        """Returns whether the optimizer got through."""
        seed_host(self.seed)
        tiny, generator = _tiny(self.target, self.dtype), torch.get_rng_state()
        self.tensors = {n: t for n, t in tiny.items() if self.names is None or n in self.names}
        self._goals = {n: 3 * t.detach().cos() + self.shift for n, t in self.tensors.items()}
        try:
            self.updater = updater = self.target.updater(self.tensors)
            shares = [group[SHARE] for group in updater.param_groups]
            for scale in _SCALES:
                start = [tensor.detach().clone() for tensor in self.tensors.values()]
                closure = partial(self._closure, scale, start)
                closure()
                updater.set_rate(self.target.peak)
                updater.step(closure=closure)
        except Exception:
            return False
        self.has_changed_rate = shares != [group[SHARE] for group in updater.param_groups]
        self.has_drawn = not torch.equal(generator, torch.get_rng_state())
        return True

    def _closure(self, scale: float, start: list[Tensor]) -> Tensor:
        """Sets the gradients by formula, since a backward pass may rule out a later fork."""
        self.has_looked_elsewhere |= not all(map(torch.equal, start, self.tensors.values()))
        losses = []
        for name, tensor in self.tensors.items():
            with torch.set_grad_enabled(self.target.traits.needs_graph):
                offset = tensor - self._goals[name]
                distance = (offset**2 + 1).sqrt()
                tensor.grad = scale * offset / distance
            if tensor.grad.requires_grad:
                tensor.grad.register_hook(lambda _: setattr(self, "has_used_graph", True))
            losses.append(scale * distance.detach().sum())
        return torch.stack(losses).sum()

    def shared_state(self) -> list[str]:
        """Returns what the optimizer keeps for no single parameter."""
        graph = ObjectGraph({"optimizer": self.updater.optimizer}, self.tensors)
        return list(shared_values(Description(graph).tree))


def _with_optional_needs(target: Target, traits: Traits, dtype: torch.dtype) -> Traits:
    """Adds what the optimizer can do without, but then is another algorithm."""
    if not traits.needs_closure:
        trial = _Trial(replace(target, traits=replace(traits, needs_closure=True)), dtype)
        traits = trial.target.traits if trial.run() and trial.has_looked_elsewhere else traits
    if not traits.needs_graph:
        trial = _Trial(replace(target, traits=replace(traits, needs_graph=True)), dtype)
        traits = trial.target.traits if trial.run() and trial.has_used_graph else traits
    return traits


def _couples(target: Target, dtype: torch.dtype) -> bool:
    """Returns whether ranks that each had some parameters, and other seeds, could differ."""
    names = list(target.stand_ins)
    whole, moved = _Trial(target, dtype), _Trial(target, dtype, shift=-2.0)
    parts = [_Trial(target, dtype, some, seed=1) for some in (names[::2], names[1::2]) if some]
    if not all(trial.run() for trial in (whole, moved, *parts)):
        return True
    # A rank that reports the rate must see the optimizer change it.
    if whole.has_drawn or whole.has_changed_rate:
        return True
    if any(not torch.equal(t, whole.tensors[n]) for p in parts for n, t in p.tensors.items()):
        return True
    # Prodigy's estimate of the distance may take long to show in an update.
    return whole.shared_state() != moved.shared_state()


def _requires_closure(target: Target) -> bool:
    for tensors in (_tiny(target, torch.float32), target.stand_ins):
        with suppress(Exception):
            closure = inspect.signature(target.build(tensors)[0].step).parameters["closure"]
            return closure.default is closure.empty
    return False


def _in_groups_it_takes(target: Target) -> Target:
    """Returns the target with a single group if it takes only one, as L-BFGS does."""
    requests = list({request.group: request for request in target.requests.values()}.values())
    one = replace(requests[0], is_exempt=False)
    joined = replace(target, requests=dict.fromkeys(target.requests, one))
    apart = replace(
        target, requests={n: replace(one, group=r.group) for n, r in target.requests.items()}
    )
    if _built(target) or _built(apart) or not (optimizer := _built(joined)):
        return target
    if any((r.index, r.rate_factor) != (one.index, one.rate_factor) for r in requests):
        raise target.error(
            "takes a single parameter group, and optimizer.groups or optimizer.layer_decay asks "
            "for more. Remove them, or give the other groups an optimizer of their own."
        )
    if getattr(optimizer, "defaults", {}).get("weight_decay") and any(
        request.is_exempt for request in requests
    ):
        raise target.error(
            "takes a single parameter group, so biases and norms cannot be exempt from its weight "
            "decay. Set optimizer.decay_biases_and_norms=true."
        )
    return joined


def _built(target: Target) -> Any:
    """Returns the optimizer for tiny parameters, or None if its constructor fails."""
    sample = _sample(target)
    with suppress(Exception):
        return sample.call(_tiny(sample, torch.float32))[0]
    return None


class _WatchedKey(str):
    """A key that notices when it is looked up, also in a copy of its dict."""

    is_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.is_read |= type(other) is str and str.__eq__(self, other)
        return str.__eq__(self, other)


def _check_arguments_are_read(target: Target, dtype: torch.dtype) -> None:
    """Refuses an argument in `optimizer.groups` that the optimizer neither declares nor reads."""
    keys = {name: _WatchedKey(name) for r in target.requests.values() for name in r.arguments}
    requests = {
        name: replace(r, arguments={keys[key]: value for key, value in r.arguments.items()})
        for name, r in target.requests.items()
    }
    trial = _Trial(replace(target, requests=requests), dtype)
    if not keys or not trial.run() or not hasattr(trial.updater.optimizer, "defaults"):
        return
    known = list(map(str, trial.updater.optimizer.defaults))
    for request in target.requests.values():
        for name, value in request.arguments.items():
            if name not in known and not keys[name].is_read:
                raise UsageError(
                    f"optimizer.groups.{request.index}.{name}={value}: {target.kind} has no such "
                    f"argument, and never reads it. {choices(name, known)}"
                )


def _sample(target: Target) -> Target:
    """Returns the target with only the first few parameters of each group and dimension."""
    seen, kept = Counter[tuple[str, int]](), {}
    for name, stand_in in target.stand_ins.items():
        seen[kind := (target.requests[name].group, stand_in.ndim)] += 1
        if seen[kind] <= 3:
            kept[name] = stand_in
    return replace(target, stand_ins=kept, requests={n: target.requests[n] for n in kept})


def _tiny(target: Target, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns small parameters with the dimensions and the attributes of the real ones."""
    generator, tiny = torch.Generator().manual_seed(0), dict[str, Tensor]()
    for name, stand_in in target.stand_ins.items():
        values = torch.randn([2] * stand_in.ndim, generator=generator, dtype=dtype)
        tiny[name] = torch.nn.Parameter(values)
        vars(tiny[name]).update(vars(stand_in))
    return tiny


@contextmanager
def _without_trace() -> Iterator[None]:
    with (
        preserving_randomness(torch.device("cpu")),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        torch.enable_grad(),
    ):
        yield
