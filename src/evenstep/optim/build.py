"""Builds optimizers and their parameter groups from the settings."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.config import optimizers
from evenstep.config.optimizers import Optimizer
from evenstep.config.targets import bind
from evenstep.config.wording import kind_name
from evenstep.errors import UsageError, choices, listing
from evenstep.optim import custom
from evenstep.optim.algorithms import adam
from evenstep.optim.updater import Group, TorchUpdater
from evenstep.seeding import preserving_randomness

Factory = Callable[..., torch.optim.Optimizer]

_NORM_CLASS = re.compile(r"Norm(\dd)?$")


@dataclass(frozen=True)
class GroupKey:
    """What sets a group of parameters apart."""

    index: int | None
    """Its place in `optimizer.groups`."""
    exempt: bool
    """Whether it is exempt from weight decay."""
    orthogonalised: bool
    depth: int
    """How far it lies below the head, for `optimizer.layer_decay`."""

    def __str__(self) -> str:
        base = "default" if self.index is None else f"group{self.index}"
        base += f".depth{self.depth}" * bool(self.depth)
        return base + ".exempt" * self.exempt + ".muon" * self.orthogonalised


class Updaters:
    """Builds a rank's optimizers. Groups are made on the whole model, of which it may hold part."""

    def __init__(self, settings: Optimizer, model: nn.Module, checks: bool = True) -> None:
        """Groups the parameters. With `checks`, an optimizer that cannot be saved is refused."""
        self._settings, self._checks = settings, checks
        self._members = group_names(model, settings)
        self.needs_whole = {
            name
            for key, names in self._members.items()
            for name in names
            if settings.needs_whole_tensors or key.orthogonalised
        }
        parameters = (
            model.named_parameters() if isinstance(settings, optimizers.CustomOptimizer) else ()
        )
        self._stand_ins = {name: custom.stand_in(p) for name, p in parameters if p.requires_grad}

    def build(self, tensors: Mapping[str, Tensor]) -> TorchUpdater:
        """Returns the updater of these tensors, which are this rank's parameters or shards."""
        settings, built, groups = self._settings, [], []
        if tensors and isinstance(settings, optimizers.CustomOptimizer):
            return self._build_custom(tensors)
        for orthogonalised, factory in _factories(settings).items():
            members = self._held(tensors, orthogonalised)
            if members:
                built.append(optimizer := self._construct(factory, tensors, members))
                for (key, names), live in zip(members.items(), optimizer.param_groups, strict=True):
                    groups.append(Group(str(key), names, live, _rate_factor(key, settings)))
        return TorchUpdater(kind_name(settings), built, groups)

    def check_follows_rate(self, is_scheduled: bool) -> None:
        """Refuses a custom optimizer that ignores its groups' `lr`, if the settings vary that."""
        settings = self._settings
        has_factors = any(_rate_factor(key, settings) != 1 for key in self._members)
        if not self._stand_ins or not (is_scheduled or has_factors):
            return
        try:
            full, halved = self._trial_update(1.0), self._trial_update(0.5)
        except Exception:  # It needs the real parameters, so nothing can be told.
            return
        if deaf := [n for n in full if (full[n] - halved[n]).norm() < 0.01 * full[n].norm()]:
            raise UsageError(
                f"optimizer={kind_name(settings)} updates {listing(deaf, 4)} alike whatever the lr "
                "in its param_groups, so the scheduler and any rates from optimizer.groups, "
                "layer_decay or reference_batch would be lost. Let it step by each group's lr "
                "without overwriting it, and share its param_groups with any optimizer that it "
                "wraps. Or use scheduler=constant, without a warm-up or those settings."
            )

    def _trial_update(self, factor: float) -> dict[str, Tensor]:
        """Returns the last of four updates of tiny parameters, whose rate changes after two."""
        tiny = {
            name: torch.ones([2] * p.ndim, dtype=torch.float64, requires_grad=True)
            for name, p in self._stand_ins.items()
        }
        with preserving_randomness(torch.device("cpu")):
            updater = self.build(tiny)
            for share in (1, 1, factor, factor):
                before = {name: tensor.detach().clone() for name, tensor in tiny.items()}
                for tensor in tiny.values():
                    tensor.grad = torch.full_like(tensor, 0.1)
                updater.step(self._settings.lr * share)
        return {name: tensor.detach() - before[name] for name, tensor in tiny.items()}

    def _build_custom(self, tensors: Mapping[str, Tensor]) -> TorchUpdater:
        settings, factory = self._settings, _factories(self._settings)[False]
        for name, tensor in tensors.items():  # A master or a gathered copy lacks muP's `infshape`.
            vars(tensor).update(vars(self._stand_ins[name]) | vars(tensor))

        def call(some: Mapping[str, Tensor]) -> tuple[Any, list[list[str]]]:
            members = self._held(some, orthogonalised=False)
            optimizer = self._construct(factory, some, members)
            if hasattr(optimizer, "defaults"):
                _check_group_arguments(settings, known=list(optimizer.defaults))
            return optimizer, list(members.values())

        requests: dict[str, custom.Request] = {}
        for key, names in self._members.items():
            arguments = {} if key.index is None else settings.groups[key.index].arguments
            request = custom.Request(str(key), _rate_factor(key, settings), arguments)
            requests |= dict.fromkeys(names, request)
        target = custom.Target(kind_name(settings), settings.lr, call, requests, self._stand_ins)
        return custom.CustomUpdater(target, tensors, self._checks)

    def _held(self, names: Collection[str], orthogonalised: bool) -> dict[GroupKey, list[str]]:
        """Returns the groups of one optimizer that have any of these names, with only those."""
        return {
            key: held
            for key, members in self._members.items()
            if key.orthogonalised == orthogonalised and (held := [n for n in members if n in names])
        }

    def _construct(
        self, factory: Factory, tensors: Mapping[str, Tensor], members: dict[GroupKey, list[str]]
    ) -> torch.optim.Optimizer:
        settings = self._settings
        groups = [
            {"params": [tensors[name] for name in names]} | _group_arguments(key, settings)
            for key, names in members.items()
        ]
        try:
            return factory(groups, lr=settings.lr)
        except ValueError as error:  # How torch's optimizers refuse an argument.
            problem = f"optimizer={kind_name(settings)}: {str(error).rstrip('.')}"
            raise UsageError(f"{problem}. Check its arguments.") from None


def check_target(settings: Optimizer) -> None:
    """Refuses a misspelt target or argument without a model at hand."""
    if isinstance(settings, optimizers.CustomOptimizer):
        _factories(settings)


def _factories(settings: Optimizer) -> dict[bool, Factory]:
    """Returns the optimizers' constructors, by whether their parameters are orthogonalised."""
    if isinstance(settings, optimizers.CustomOptimizer):
        return {False: bind("optimizer", settings, supplied=1)}
    assert isinstance(settings, optimizers.BuiltInOptimizer)
    factory = partial(settings.import_implementation(), **settings.constructor_arguments)
    if isinstance(settings, optimizers.Muon):
        return {True: factory, False: partial(adam, is_decoupled=True, **settings.adamw_arguments)}
    return {False: factory}


def _group_arguments(key: GroupKey, settings: Optimizer) -> dict[str, Any]:
    """Returns a group's own arguments. Its own weight decay applies to biases and norms too."""
    arguments = {"weight_decay": 0.0} if key.exempt else {}
    if key.index is None:
        return arguments
    group = settings.groups[key.index]
    if isinstance(settings, optimizers.BuiltInOptimizer):
        checked = settings.for_group(group).arguments
        return arguments | {name: checked[name] for name in group.arguments}
    return arguments | group.arguments


def _check_group_arguments(settings: Optimizer, known: list[str]) -> None:
    for index, group in enumerate(settings.groups):
        for name, value in group.arguments.items():
            if name not in known:
                raise UsageError(
                    f"optimizer.groups.{index}.{name}={value}: {kind_name(settings)} has no such "
                    f"argument. {choices(name, known)}"
                )


def _rate_factor(key: GroupKey, settings: Optimizer) -> float:
    rate = None if key.index is None else settings.groups[key.index].lr
    if rate is None and isinstance(settings, optimizers.Muon) and not key.orthogonalised:
        rate = settings.adamw_lr
    share = 1.0 if rate is None else rate.given(settings.lr) / settings.lr
    return share * settings.layer_decay**key.depth


# Which parameters are trained, and in which group.


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Turns off the gradients of the parameters that match `optimizer.freeze`."""
    frozen = _matching(model, "optimizer.freeze", patterns)
    for name, parameter in model.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        cause = f"optimizer.freeze={list(patterns)} leaves" if patterns else "The model has"
        raise UsageError(f"{cause} no parameter to train. Leave at least one trainable.")


def group_names(model: nn.Module, settings: Optimizer) -> dict[GroupKey, list[str]]:
    """Returns the names of the trained parameters in each group."""
    matches = [
        _matching(model, f"optimizer.groups.{index}.match", group.match)
        for index, group in enumerate(settings.groups)
    ]
    exempt = set() if settings.decay_biases_and_norms else _biases_and_norms(model)
    matrices = _hidden_matrices(model, settings) if isinstance(settings, optimizers.Muon) else set()
    depths = _depths(model) if settings.layer_decay < 1 else {}
    groups: dict[GroupKey, list[str]] = {}
    for name in (name for name, p in model.named_parameters() if p.requires_grad):
        index = next((index for index, names in enumerate(matches) if name in names), None)
        key = GroupKey(index, name in exempt, name in matrices, depths.get(name, 0))
        groups.setdefault(key, []).append(name)
    for index, group in enumerate(settings.groups):
        if not any(key.index == index for key in groups):
            raise UsageError(
                f"optimizer.groups.{index}.match={list(group.match)} has no effect: all that it "
                "matches is frozen or in an earlier group. Move it up, or remove it."
            )
    return groups


def _matching(model: nn.Module, key: str, patterns: Iterable[str]) -> set[str]:
    """Returns the parameters whose name, tied name or enclosing module matches a pattern."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    found: set[str] = set()
    for pattern in patterns:
        hits = {
            names[parameter]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not hits:
            raise UsageError(
                f"{key}: {pattern} matches no parameter. Use * as a wildcard, and one of these "
                f"names or their start: {listing(names.values())}."
            )
        found |= hits
    return found


def _depths(model: nn.Module) -> dict[str, int]:
    """Returns each parameter's depth below the head.

    The blocks are the largest list of modules. What is defined before it lies below them all.
    """
    lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    largest = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=())
    if not (blocks := [block for block in largest if list(block.parameters())]):
        raise UsageError("optimizer.layer_decay: the model has no list of blocks. Use groups.")
    inside = {p: len(blocks) - n for n, block in enumerate(blocks) for p in block.parameters()}
    depths, outside = {}, len(blocks) + 1
    for name, parameter in model.named_parameters():
        outside = 0 if parameter in inside else outside
        depths[name] = inside.get(parameter, outside)
    return depths


def _biases_and_norms(model: nn.Module) -> set[str]:
    norms = [module for module in model.modules() if _NORM_CLASS.search(type(module).__name__)]
    in_norms = {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim < 2 or name.endswith("bias") or parameter in in_norms
    }


def _hidden_matrices(model: nn.Module, settings: optimizers.Muon) -> set[str]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    embeddings = {table.weight for table in tables}
    matrices = {n for n, p in model.named_parameters() if p.ndim == 2 and p not in embeddings}
    excepted = _matching(model, "optimizer.adamw_for", settings.adamw_for)
    return matrices - excepted - _biases_and_norms(model)
