"""Matches a sharding plan against a model, splits it into stages, and checks the layout."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from evenstep.config.layout import Amount, Layout, Limits, check_degrees, sequence_of
from evenstep.config.parallel import Parallel, Sharded, ShardingPlan
from evenstep.config.settings import validate_as
from evenstep.errors import UsageError, listing
from evenstep.parallel import batch_norm
from evenstep.parallel.surgery import bare_name, first_names
from evenstep.protocols import call
from evenstep.torch_private import COMPILED_CHILD, tree_leaves, version_of

Modules = dict[str, nn.Module]

_NEEDS = {
    "tensor": ("columns", "rows"),
    "sequence": ("blocks",),
    "pipeline": ("before", "blocks", "after"),
    "context": ("blocks", "attention"),
    "expert": ("experts",),
}
_EXAMPLES = {
    "before": "[embedding]  # called in this order on the input",
    "blocks": "[blocks.*]  # the repeated layers",
    "after": "[norm, head]  # called in this order on the last block's output",
    "columns": "[blocks.*.up]  # linear layers whose outputs are split",
    "rows": "[blocks.*.down]  # the linear layers that take those outputs",
    "attention": "[blocks.*.attend]  # called with query, key and value",
    "experts": "[blocks.*.experts]  # called with rows sorted by expert, and their counts",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Parts:
    """The modules that each key of a sharding plan matches, by their names in the model."""

    blocks: Modules
    before: Modules
    after: Modules
    columns: Modules
    rows: Modules
    vocabulary: Modules
    attention: Modules
    whole_sequence: Modules
    experts: Modules
    heads: int | None

    def limits(self, length: int | None) -> Limits:
        """Returns the sizes that the parallel degrees have to divide."""

        def side(layers: Modules, dim: int, noun: str) -> Iterator[Amount]:
            sizes = {layer.get_parameter("weight").shape[dim]: n for n, layer in layers.items()}
            return (Amount(size, f"the {size:,} {noun} of {name}") for size, name in sizes.items())

        experts = min((len(p) for p in parameters_of(self.experts)), default=1)
        return Limits(
            widths=(*side(self.columns, 0, "outputs"), *side(self.rows, 1, "inputs")),
            heads=Amount(self.heads, f"the model's {self.heads} heads") if self.heads else None,
            blocks=Amount(len(self.blocks), f"the model's {len(self.blocks)} blocks"),
            experts=Amount(experts, f"the model's {experts} experts"),
            length=sequence_of(length),
        )

    def within(self, model: nn.Module) -> Self:
        """Returns these parts without the modules that a pipeline has given to other ranks."""
        held, kinds = set(model.modules()), vars(self).keys() - {"heads"}
        kept: Any = {k: {n: m for n, m in getattr(self, k).items() if m in held} for k in kinds}
        return replace(self, **kept)

    def allows(self, key: str) -> bool:
        """Whether the plan has what `parallel.<key>` needs."""
        if key == "tensor" and self.vocabulary and not self.columns and not self.rows:
            return True
        if key == "pipeline":
            return bool(self.blocks and (self.before or self.after))
        return all(getattr(self, need) for need in _NEEDS[key])


def parameters_of(modules: Mapping[str, nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules.values() for parameter in module.parameters()}


def check_layout(model: nn.Module, layout: Layout, length: int | None) -> Parts:
    """Checks all that a layout asks of a model, without changing it, and returns its parts.

    `length` is that of the data's sequences, if they have one.
    """
    parallel = layout.parallel
    parts = find_parts(model, parallel)
    batch = layout.micro_batch * layout.accumulation * layout.data_parallel
    check_degrees(parallel, layout.ranks, batch, parts.limits(length))
    if parallel.pipeline > 1:
        check_stages(model, split_stages(parts, parallel.stages))
    if parallel.sync_batch_norm:
        batch_norm.check_has_batch_norm(model)
    if not isinstance(parallel, Sharded) and not parallel.needs_plan:
        return parts
    from evenstep.parallel import fsdp

    if isinstance(parallel, Sharded):
        fsdp.find_units(model, parts, parallel)
    if layout.uses_fsdp or parallel.needs_plan:
        name = f"parallel={parallel.name}" if layout.uses_fsdp else "Model parallelism"
        fsdp.check_gradients_are_dense(model, name)
        if layout.uses_fsdp or max(parallel.tensor, parallel.expert) > 1:
            fsdp.check_has_no_gradient_hooks(model, name)
    return parts


def find_parts(model: nn.Module, parallel: Parallel) -> Parts:
    """Returns the modules that the plan names, or refuses a plan that the layout cannot use."""
    plan = _plan_for(model, parallel.plan)
    found = {key: _matching(model, key, value or ()) for key, value in plan if key != "heads"}
    if plan.blocks is None:
        found["blocks"] = dict(_list_members(model))
    parts = Parts(**found, heads=plan.heads)
    for key, needs in _NEEDS.items():
        value = getattr(parallel, key)
        # A model may be nothing but blocks, and then its plan has to say so.
        is_all_blocks = key == "pipeline" and plan.blocks
        if (value is True or value > 1) and not parts.allows(key) and not is_all_blocks:
            _ask_for_plan(model, f"parallel.{key}={str(value).lower()}", needs)
    _check_kinds(parts)
    if parallel.tensor > 1:
        _check_split_ties(model, parts)
        _check_vocabulary(parts, parallel.tensor)
    if (parallel.sequence or parallel.context > 1) and len({*parts.blocks.values()}) < len(
        parts.blocks
    ):
        raise UsageError(
            "The sequence is split at the first block and joined after the last, and this model "
            "repeats one. Do without parallel.context and parallel.sequence."
        )
    return parts


def _plan_for(model: nn.Module, given: ShardingPlan) -> ShardingPlan:
    """Returns the model's own `sharding_plan`, overridden by `parallel.plan`."""
    own = getattr(model, "sharding_plan", {})
    if not isinstance(own, Mapping):
        raise UsageError(f"The model's sharding_plan is {type(own).__name__}. Make it a dict.")
    try:
        return validate_as(ShardingPlan, {**own, **given.model_dump(exclude_none=True)})
    except UsageError as error:
        raise UsageError(f"In the model's sharding_plan, {error}") from None


def _matching(model: nn.Module, key: str, patterns: Iterable[str]) -> Modules:
    """Returns the modules that match `patterns`. A `*` stays within one level of a name."""
    found: Modules = {}
    for pattern in patterns:
        levels = pattern.split(".")
        hits = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if name
            and len(own := bare_name(name).split(".")) == len(levels)
            and own[-1] != COMPILED_CHILD
            and all(map(fnmatchcase, own, levels))
        }
        if not hits:
            raise UsageError(f"parallel.plan.{key}: {pattern} matches no module. {_outline(model)}")
        found |= hits
    return found


def _list_members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the layers in `ModuleList`s and `Sequential`s, which are the default blocks."""
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        if not is_member or isinstance(child, _CONTAINERS):
            yield from _list_members(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child


def _check_kinds(parts: Parts) -> None:
    kinds = {"columns": (nn.Linear,), "rows": (nn.Linear,), "vocabulary": (nn.Linear, nn.Embedding)}
    seen: dict[nn.Module, str] = {}
    for key, allowed in kinds.items():
        for name, module in getattr(parts, key).items():
            if not isinstance(module, allowed):
                wanted = " or ".join(f"nn.{kind.__name__}" for kind in allowed)
                raise UsageError(
                    f"parallel.plan.{key}: {name} is {type(module).__name__}. Name an {wanted}."
                )
            if (other := seen.setdefault(module, key)) != key:
                raise UsageError(f"parallel.plan: {name} is in {other} and in {key}. Choose one.")
    for name, module in parts.blocks.items():
        if isinstance(module, _CONTAINERS):
            raise UsageError(f"parallel.plan.blocks: {name} is a list of modules. Write {name}.*")


def _check_split_ties(model: nn.Module, parts: Parts) -> None:
    keys = {name: key for key in ("columns", "rows", "vocabulary") for name in getattr(parts, key)}
    for name, first in first_names(model).items():
        if keys.get(name.rpartition(".")[0]) != keys.get(first.rpartition(".")[0]):
            raise UsageError(
                f"parallel.plan: {name} is tied to {first}, so they must be split alike. List "
                "both of their modules under the same key, or neither."
            )


def _check_vocabulary(parts: Parts, ranks: int) -> None:
    for name, layer in parts.vocabulary.items():
        size = len(layer.get_parameter("weight"))
        if -(-size // ranks) * (ranks - 1) >= size:
            raise UsageError(
                f"parallel.tensor={ranks} would leave a device none of the {size} rows of {name}. "
                "Keep it whole with parallel.plan.vocabulary=[]."
            )


def _ask_for_plan(model: nn.Module, setting: str, keys: tuple[str, ...]) -> NoReturn:
    example = "\n".join(f"    {key}: {_EXAMPLES[key]}" for key in keys)
    raise UsageError(
        f"{setting} needs a sharding plan, which says where {type(model).__name__} can be cut. "
        f"Add one like this to the experiment's file:\n\nparallel:\n  plan:\n{example}\n\n"
        f"{_outline(model)} Any model trains without a plan on parallel=ddp, zero, fsdp or hsdp."
    )


def _outline(model: nn.Module) -> str:
    names = [bare_name(name) for name, _ in model.named_modules() if name]
    patterns = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names)
    return f"The model's modules are: {listing(patterns, 40) or 'none'}."


# Pipeline stages.


def split_stages(parts: Parts, count: int) -> list[Modules]:
    """Returns the layers of each of `count` stages.

    If the blocks do not divide, the later stages get fewer, since the last also has the loss.
    """
    blocks = list(parts.blocks.items())
    edges = [-(-len(blocks) * stage // count) for stage in range(count + 1)]
    stages = [dict(blocks[start:stop]) for start, stop in pairwise(edges)]
    stages[0], stages[-1] = parts.before | stages[0], stages[-1] | parts.after
    return stages


def stages_of(rank: int, parallel: Parallel) -> range:
    """Returns the numbers of the stages that a pipeline rank runs."""
    return range(rank, parallel.stages, parallel.pipeline)


def check_stages(model: nn.Module, stages: list[Modules]) -> None:
    """Refuses parameters that no stage holds, and ties other than between first and last."""
    firsts, holders = first_names(model), dict[str, set[int]]()
    for number, layers in enumerate(stages):
        for prefix, layer in layers.items():
            for name, _ in layer.named_parameters(prefix):
                holders.setdefault(firsts[name], set()).add(number)
    if outside := [name for name, _ in model.named_parameters() if name not in holders]:
        raise UsageError(
            f"parallel.plan: no stage of the pipeline would hold {listing(outside, 4)}. List its "
            "module in before, blocks or after."
        )
    for name, numbers in holders.items():
        if len(numbers) > 1 and numbers != {0, len(stages) - 1}:
            raise UsageError(
                f"parallel.pipeline: {name} is used by the stages {listing(sorted(numbers))}, and "
                "only the first and the last can share weights. Use another layout."
            )


def keep_only(model: nn.Module, stages: list[Modules], own: range) -> None:
    """Replaces the layers of all stages but `own` with `nn.Identity`."""
    kept = {name for number in own for name in stages[number]}
    for name in {name for layers in stages for name in layers} - kept:
        model.set_submodule(name, nn.Identity())


def check_chain(model: nn.Module, parts: Parts, inputs: Any) -> None:
    """Checks that the model's forward only calls the plan's layers in turn, as a pipeline does."""
    layers, alive = parts.before | parts.blocks | parts.after, list[Any]()
    taken: list[tuple[nn.Module, list[Any]]] = []
    calls: list[tuple[nn.Module, list[Any], list[Any]]] = []

    def marks(value: Any) -> list[Any]:
        alive.extend(leaves := [leaf for leaf in tree_leaves(value) if leaf is not None])
        return [(id(leaf), version_of(leaf) if isinstance(leaf, Tensor) else 0) for leaf in leaves]

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        taken.append((layer, marks((args, kwargs))))

    def after(_layer: nn.Module, _args: Any, output: Any) -> None:
        called = taken.pop()
        if not taken:  # A layer may be used within another too.
            calls.append((*called, marks(output)))

    for layer in set(layers.values()):
        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(after)
    passed, source = marks(dict(inputs) if hasattr(inputs, "keys") else inputs), "the input"
    output = marks(call(model, inputs))
    remaining = iter(calls)
    for name, layer in layers.items():
        called, took, gave = next(remaining, (None, [], []))
        if called is not layer or sorted(took) != sorted(passed):
            _refuse(f"{name} is not called next with just {source}")
        passed, source = gave, f"the output of {name}"
    if output != passed:
        _refuse(f"it does not return just {source}")


def _refuse(finding: str) -> None:
    raise UsageError(
        "parallel.plan: a pipeline calls before, blocks and after in turn, each on the output of "
        f"the last. The model's forward does something else: {finding}. Move what lies between "
        "into a module, and list that too."
    )
