"""Which parameters are trained, and with which arguments."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from evenstep.config.optimizers import Muon, Optimizer
from evenstep.errors import UsageError, listing

_NORM_CLASS = re.compile(r"Norm(\dd)?$")


@dataclass(frozen=True)
class GroupKey:
    """What sets a group of parameters apart."""

    index: int | None
    """Into `optimizer.groups`."""
    exempt: bool
    """From weight decay."""
    orthogonalised: bool
    depth: int
    """Below the head, for `optimizer.layer_decay`."""

    def __str__(self) -> str:
        base = "default" if self.index is None else f"group{self.index}"
        base += f".depth{self.depth}" * bool(self.depth)
        return base + ".exempt" * self.exempt + ".muon" * self.orthogonalised


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    frozen = _matching(model, "optimizer.freeze", patterns)
    for name, parameter in model.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        cause = f"optimizer.freeze={list(patterns)} leaves" if patterns else "The model has"
        raise UsageError(f"{cause} no parameter to train. Leave at least one trainable.")


def group_names(model: nn.Module, settings: Optimizer) -> dict[GroupKey, list[str]]:
    matches = [
        _matching(model, f"optimizer.groups.{index}.match", group.match)
        for index, group in enumerate(settings.groups)
    ]
    exempt = set() if settings.decay_biases_and_norms else _biases_and_norms(model)
    matrices = _hidden_matrices(model, settings) if isinstance(settings, Muon) else set()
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
    """A pattern names parameters, or modules with all that is in them. Tied names count too."""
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
    """The blocks are the largest list of modules. What is defined before it lies below them all."""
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


def _hidden_matrices(model: nn.Module, settings: Muon) -> set[str]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    embeddings = {table.weight for table in tables}
    matrices = {n for n, p in model.named_parameters() if p.ndim == 2 and p not in embeddings}
    excepted = _matching(model, "optimizer.adamw_for", settings.adamw_for)
    return matrices - excepted - _biases_and_norms(model)
