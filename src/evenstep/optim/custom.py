"""A user's own optimizer: the groups that its target makes, and all of its state."""

import hashlib
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenstep.errors import UsageError, listing
from evenstep.optim import objects
from evenstep.optim.objects import Description, ObjectGraph, Restoration
from evenstep.optim.updater import (
    NAME,
    SHARE,
    Closure,
    Group,
    TorchUpdater,
    is_plain,
    plain_options,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What the settings ask for one parameter."""

    group: str
    rate_factor: float
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments from `optimizer.groups`."""
    is_exempt: bool = False
    """Whether it is exempt from weight decay."""
    index: int | None = None
    """Its place in `optimizer.groups`."""

    @property
    def options(self) -> dict[str, Any]:
        """The entries of its parameter group."""
        return ({"weight_decay": 0.0} if self.is_exempt else {}) | self.arguments


@dataclass(frozen=True)
class Traits:
    """What an optimizer needs besides the gradients of the parameters that it is to update."""

    needs_closure: bool = False
    needs_graph: bool = False
    has_two_steps: bool = False
    """Whether `first_step` and `second_step` take the place of `step`, as in the first SAM."""
    couples: bool = False
    """Whether it may update a parameter otherwise when it lacks the others."""


@dataclass(frozen=True)
class Target:
    """A user's `optimizer._target_`, which builds the optimizer and checks its groups."""

    setting: str
    kind: str
    lr: float
    bind: Callable[[], Callable[..., Any]]
    """Returns the constructor, with arguments that no other optimizer has had."""
    requests: Mapping[str, Request]
    stand_ins: Mapping[str, Tensor]
    """A dummy without values for each of its parameters."""
    peak: float
    """`optimizer.lr`, which differs from `lr` if this is a group's own optimizer."""
    traits: Traits = Traits()

    def updater(self, tensors: Mapping[str, Tensor], checks: bool = False) -> TorchUpdater:
        """Returns an updater. With `checks`, it refuses state that cannot be saved."""
        for name, tensor in tensors.items():  # A master or a gathered copy lacks muP's `infshape`.
            vars(tensor).update(vars(self.stand_ins[name]) | vars(tensor))
        if tensors:
            return CustomUpdater(self, tensors, checks)
        return TorchUpdater(self.kind, [], self._as_on_one_device([]), self.peak)

    def build(self, tensors: Mapping[str, Tensor]) -> tuple[Optimizer, list[Group]]:
        optimizer, groups = self._build(tensors)
        is_whole = tensors.keys() == self.stand_ins.keys()
        return optimizer, groups if is_whole else self._as_on_one_device(groups)

    def call(self, tensors: Mapping[str, Tensor]) -> tuple[Any, list[list[str]]]:
        """Returns the optimizer for these tensors, and the names in each group that it got."""
        by_group: dict[str, list[str]] = {request.group: [] for request in self.requests.values()}
        for name in filter(tensors.__contains__, self.requests):
            by_group[self.requests[name].group].append(name)
        given = [names for names in by_group.values() if names]
        offered = [
            {"params": [tensors[name] for name in names]} | self.requests[names[0]].options
            for names in given
        ]
        return construct(self.setting, self.kind, self.bind(), offered, self.lr), given

    def _build(self, tensors: Mapping[str, Tensor]) -> tuple[Optimizer, list[Group]]:
        with self.refusing("when it is built"):
            optimizer, given = self.call(tensors)
        if not hasattr(optimizer, "param_groups") or not hasattr(optimizer, "step"):
            raise self.error(f"gave {type(optimizer).__name__}. Name a torch Optimizer.")
        names, live = {tensor: name for name, tensor in tensors.items()}, optimizer.param_groups
        members = [[names[t] for t in group["params"] if t in names] for group in live]
        if not any(members) and [len(g["params"]) for g in live] == [*map(len, given)]:
            members = given  # It updates copies of the parameters.
        if left_out := tensors.keys() - {name for own in members for name in own}:
            raise self.error(
                f"leaves {listing(sorted(left_out), 4)} out of its groups. Pass them on, or list "
                "them in optimizer.freeze."
            )
        defaults, groups = getattr(optimizer, "defaults", {}), list[Group]()
        for own, group in zip(members, live, strict=True):
            requests = [self.requests[name] for name in own] or [Request("empty", 1.0)]
            self._check_requests(requests, group, defaults)
            rate = group.get("lr")
            group[SHARE] = float(rate) / self.lr if self.lr and rate is not None else 1.0
            name = _unused_name(requests[0].group, groups)
            groups.append(Group(name, own, group, requests[0].rate_factor))
        return optimizer, groups

    def _check_requests(
        self, requests: list[Request], group: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        lost = {"lr" for request in requests if request.rate_factor != requests[0].rate_factor}
        for request in requests:
            for key, value in request.arguments.items():
                if key in defaults and group.get(key) == defaults[key] != value:
                    lost.add(key)
        if lost:
            raise self.error(
                f"makes groups of its own, which lose the {listing(sorted(lost))} from "
                "optimizer.groups or optimizer.layer_decay. Let it keep the groups that it is "
                "given apart, with their keys, or remove those settings."
            )

    def _as_on_one_device(self, groups: list[Group]) -> list[Group]:
        """Returns all groups, with the order, names and options that they have on one device.

        A target may go by a group's position or by other parameters, which this rank lacks.
        """
        try:
            all_groups = self._build(self.stand_ins)[1]
        except Exception:  # It needs values.
            return groups
        whole = {name: group for group in all_groups for name in group.members}
        renamed: list[Group] = []
        for group in groups:
            name, options = group.name, [_numbers(whole[n].live) for n in group.members]
            if options:
                if any(other != options[0] for other in options):
                    raise self.error("groups a device's parameters otherwise. Use parallel=ddp.")
                group.live.update(options[0])
                name = whole[group.members[0]].name
            name = _unused_name(name, renamed)
            renamed.append(Group(name, group.members, group.live, group.rate_factor))
        absent = {
            g.name: Group(g.name, [], plain_options(g.live) | {"params": []}, g.rate_factor)
            for g in all_groups
        }
        return list((absent | {group.name: group for group in renamed}).values())

    def step(self, optimizer: Any, closure: Closure | None) -> None:
        if not self.traits.needs_closure:
            optimizer.step()
            return
        assert closure, "this optimizer needs a closure"
        if self.traits.has_two_steps:
            optimizer.first_step()
            _evaluate(closure)
            optimizer.second_step()
        else:
            optimizer.step(closure=partial(_evaluate, closure))

    @contextmanager
    def refusing(self, when: str) -> Iterator[None]:
        """Turns a failure of the optimizer into a refusal, but not one of the model or the task."""
        try:
            yield
        except (UsageError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            if any(frame.f_code is _evaluate.__code__ for frame, _ in frames):
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise self.error(
                f"fails {when}, at {place.filename}:{place.lineno} ({type(error).__name__}: "
                f"{error}). It must take parameter groups and lr, and update them in step() or "
                "step(closure), where the closure computes the gradients and returns the loss."
            ) from error

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.setting}={self.kind} {problem}")


def construct(
    setting: str, kind: str, factory: Callable[..., Any], groups: list[dict[str, Any]], lr: float
) -> Any:
    try:
        return factory(groups, lr=lr)
    except ValueError as error:  # How torch's optimizers refuse an argument.
        problem = f"{setting}={kind}: {str(error).rstrip('.')}"
        raise UsageError(f"{problem}. Check its arguments.") from None


def _evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure()


class CustomUpdater(TorchUpdater):
    """Steps a user's own optimizer, and saves all that has changed in it since it was built."""

    def __init__(self, target: Target, tensors: Mapping[str, Tensor], checks: bool) -> None:
        self._target, self._tensors = target, tensors
        self._ignores_shares = False
        """Whether the run began under a version that overwrote the optimizer's own rates."""
        self._build()
        self._as_built = objects.without_values(Description(self._graph).tree)
        self._is_checked = not checks
        self._key = hashlib.sha256(" ".join(sorted(tensors)).encode()).hexdigest()[:12]
        """Tells this rank's optimizer from those that update other parameters."""

    def _build(self) -> None:
        self._optimizer, groups = self._target.build(self._tensors)
        super().__init__(self._target.kind, [self._optimizer], groups, self._target.peak)
        self._graph = ObjectGraph(self._root(), self._tensors)

    def _root(self) -> dict[str, Any]:
        groups = {group[NAME]: group for group in self._optimizer.param_groups}
        attributes = {tensor: vars(tensor) for tensor in self._tensors.values()}
        return {"groups": groups, "optimizer": self._optimizer, "attributes": attributes}

    def restart(self) -> None:
        self._build()

    def step(
        self,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
        closure: Closure | None = None,
    ) -> None:
        self.skip()
        with nullcontext() if self._is_checked else self._target.refusing("in its first update"):
            self._target.step(self._optimizer, closure)
        for group in () if self._ignores_shares else self._optimizer.param_groups:
            rate, own = self._scheduled * self._factors[group[NAME]], float(group["lr"])
            if rate and own != self._left[group[NAME]] and math.isfinite(own):
                group[SHARE] = own / rate
        self._leave_rates()
        if not self._is_checked:
            self._check()

    def _share_of(self, group: dict[str, Any]) -> float:
        return 1.0 if self._ignores_shares else super()._share_of(group)

    def _check(self) -> None:
        """Refuses state that cannot be saved. It shows only after the first update."""
        self._is_checked, now = True, Description(self._graph)
        for path, kind in objects.unsaveable(objects.changes(now.tree, self._as_built)):
            raise self._target.error(
                f"keeps {kind} in {_shown(path)}, which cannot be saved. Keep state in tensors, "
                "numbers, strings, and containers or plain objects of them."
            )
        has_scheduler = hasattr(self._optimizer.step, "_wrapped_by_lr_sched")
        schedulers = (found for found in now.objects.values() if isinstance(found, LRScheduler))
        if has_scheduler and not any(scheduler.last_epoch > 0 for scheduler in schedulers):
            raise self._target.error(
                "makes a torch scheduler, which nothing steps. Remove it, and choose the "
                "schedule with scheduler=NAME."
            )

    def state(self) -> dict[str, Any]:
        self._graph.root = self._root()
        now, anchors = Description(self._graph), self._graph.anchors
        own = {
            "changes": objects.changes(now.tree, self._as_built),
            "trained": {name: anchors[name] for name in anchors.keys() - self._tensors.keys()},
            "extras": self._extras(),
            "ignores_shares": self._ignores_shares,
        }
        return {
            "kind": self._kind,
            "dtypes": {name: str(tensor.dtype) for name, tensor in self._tensors.items()},
            "parameters": now.tensors,
            "groups": self._plain_changes(),
            "rates": self._rates(),
            "extras": {},
            "objects": {self._key: own},
        }

    def _extras(self) -> dict[str, Any]:
        """Returns what it adds to torch's `state_dict`, which may lie outside the object."""
        saved = dict(getattr(self._optimizer, "state_dict", dict)())
        is_torchs = None not in (saved.pop("state", None), saved.pop("param_groups", None))
        return saved if is_torchs and is_plain(saved, Tensor) else {}

    def load_state(self, state: dict[str, Any], resumes: bool = False) -> None:
        self._is_checked = True
        if "objects" not in state or state["kind"] != self._kind:
            super().load_state(state)
            self._ignores_shares = resumes
            if resumes and any(group[SHARE] != 1 for group in self._optimizer.param_groups):
                log.info(
                    "Note: this run began without the rates that %s gives its groups, and goes "
                    "on without them. fresh=true trains it anew with them.",
                    self._kind,
                )
            for group in self._optimizer.param_groups if self._target.lr else ():
                if "initial_lr" in group:  # Left by a torch scheduler, which this run has ignored.
                    group[SHARE] = group["initial_lr"] / self._target.lr
            return
        saved, tensors = state["objects"], state["parameters"]
        is_same = self._key in saved and tensors.keys() == self._tensors.keys()
        own = saved[self._key] if is_same else reduce(_merged, saved.values())
        self._ignores_shares = resumes and own.get("ignores_shares", False)
        retyped = {state["dtypes"][name]: self._tensors[name].dtype for name in tensors}
        if own["extras"]:
            self._optimizer.load_state_dict(self._optimizer.state_dict() | own["extras"])
            self._graph.root = self._root()
        try:
            for name, values in own["trained"].items():
                if not is_same or name not in self._graph.anchors:
                    raise objects.UnrestorableError(name)
                self._graph.anchors[name].detach().copy_(values)
            Restoration(self._graph, tensors, retyped, is_same).apply(own["changes"])
        except objects.UnrestorableError as error:
            fix = "Keep state in tensors, numbers, strings, and containers or objects of them"
            if not is_same:
                fix = "It is not kept by parameter, so use the layout and parameters that saved it"
            raise self._target.error(
                f"cannot get back its {_shown(str(error))}. {fix}, or go on without the "
                "optimizer's state, with init.path and init.load=[model,progress]."
            ) from None
        self._load_rates(state)


def stand_in(parameter: Tensor) -> Tensor:
    """Returns a parameter without values that has the shape and the attributes of this one."""
    empty = torch.nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    vars(empty).update(vars(parameter))
    return empty


def _unused_name(name: str, groups: list[Group]) -> str:
    taken = {group.name for group in groups}
    while name in taken:
        name += "+"
    return name


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float)}


def _merged(first: Any, second: Any) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first
    return second | {key: _merged(value, second.get(key)) for key, value in first.items()}


def _shown(path: str) -> str:
    return path.strip("/").removeprefix("optimizer/").replace("/", ".")
