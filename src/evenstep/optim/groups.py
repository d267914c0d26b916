"""Which parameters are trained, in which group, and by which optimizer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from evenstep.config.optimizers import Muon, Optimizer
from evenstep.errors import UsageError, listing

_HEAD = re.compile(r"(^|\.)(\w*head|classifier)\.weight$")
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_NORM_CLASS = re.compile(r"Norm(\dd)?$")


@dataclass(frozen=True)
class GroupKey:
    """What sets a group of parameters apart."""

    index: int | None
    """Its place in `optimizer.groups`."""
    owner: int | None
    """The same, if it has an optimizer of its own."""
    exempt: bool
    """Whether it is exempt from weight decay."""
    orthogonalised: bool
    depth: int
    """How far it lies below the head, for `optimizer.layer_decay`."""

    def __str__(self) -> str:
        base = "default" if self.index is None else f"group{self.index}"
        base += f".depth{self.depth}" * bool(self.depth)
        return base + ".exempt" * self.exempt + ".muon" * self.orthogonalised


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Turns off the gradients of the parameters that match `optimizer.freeze`."""
    frozen = matching(model, "optimizer.freeze", patterns)
    for name, parameter in model.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        cause = f"optimizer.freeze={list(patterns)} leaves" if patterns else "The model has"
        raise UsageError(f"{cause} no parameter to train. Leave at least one trainable.")


def group_names(model: nn.Module, settings: Optimizer) -> dict[GroupKey, list[str]]:
    """Returns the names of the trained parameters in each group."""
    matches = [
        matching(model, f"optimizer.groups.{index}.match", group.match)
        for index, group in enumerate(settings.groups)
    ]
    exempt = set() if settings.decay_biases_and_norms else _biases_and_norms(model)
    optimizers = settings.optimizers()
    muons = {owner: each for owner, each in optimizers.items() if isinstance(each, Muon)}
    hidden = {owner: _orthogonalised(model, m, setting_of(owner)) for owner, m in muons.items()}
    depths = _depths(model) if settings.layer_decay < 1 else {}
    groups: dict[GroupKey, list[str]] = {}
    for name in (name for name, p in model.named_parameters() if p.requires_grad):
        index = next((index for index, names in enumerate(matches) if name in names), None)
        owner = index if index in optimizers else None
        is_hidden = name in hidden.get(owner, ())
        key = GroupKey(index, owner, name in exempt, is_hidden, depths.get(name, 0))
        groups.setdefault(key, []).append(name)
    for index, group in enumerate(settings.groups):
        if not any(key.index == index for key in groups):
            raise UsageError(
                f"optimizer.groups.{index}.match={list(group.match)} has no effect: all that it "
                "matches is frozen or in an earlier group. Move it up, or remove it."
            )
    for owner, muon in muons.items():
        own = [key.orthogonalised for key in groups if key.owner == owner]
        if muon.split == "hidden" and own and not any(own):
            raise UsageError(
                f"{setting_of(owner)}: Muon has no hidden layer to train, so AdamW would update "
                f"everything. Choose adamw, or set {setting_of(owner)}.split=matrices to give Muon "
                "the head."
            )
    return groups


def matching(model: nn.Module, key: str, patterns: Iterable[str]) -> set[str]:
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


def _orthogonalised(model: nn.Module, settings: Muon, setting: str) -> set[str]:
    """Returns the weights that are Muon's, if they are in one of its groups."""
    weights = [
        (f"{prefix}.{name}", module, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 2 or (parameter.ndim > 2 and isinstance(module, _CONVOLUTIONS))
    ]
    tables = (nn.Embedding, nn.EmbeddingBag)
    others = {weight for _, module, weight in weights if isinstance(module, tables)}
    if settings.split == "matrices":
        others |= {weight for _, _, weight in weights if weight.ndim > 2}
    else:
        layers = [(name, w) for name, module, w in weights if not isinstance(module, tables)]
        for is_tasks in (False, True):  # A task's layers follow the model's, and may have a head.
            own = [(name, w) for name, w in layers if name.startswith("task.") == is_tasks]
            others |= {w for name, w in own if _HEAD.search(name)} or {w for _, w in own[-1:]}
        others |= {weight for name, weight in layers if "emb" in name.rpartition(".")[2]}
        others |= {weight for _, _, weight in weights[:1] if weight.ndim > 2}
    chosen = {weight for _, _, weight in weights} - others
    excepted = matching(model, f"{setting}.adamw_for", settings.adamw_for)
    names = {name for name, parameter in model.named_parameters() if parameter in chosen}
    return names - excepted - _biases_and_norms(model)


def setting_of(owner: int | None) -> str:
    """Returns where the settings of one of `Optimizer.optimizers` are."""
    return "optimizer" if owner is None else f"optimizer.groups.{owner}"
