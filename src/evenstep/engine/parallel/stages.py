"""Which layers go to which stage of a pipeline."""

from itertools import pairwise

from torch import nn

from evenstep.config.parallel import Parallel
from evenstep.engine.parallel.parts import Modules, Parts
from evenstep.engine.parallel.surgery import first_names
from evenstep.errors import UsageError, listing


def cut(parts: Parts, count: int) -> list[Modules]:
    """If the blocks do not divide, the later stages get fewer: the last also has the loss."""
    blocks = list(parts.blocks.items())
    edges = [-(-len(blocks) * stage // count) for stage in range(count + 1)]
    stages = [dict(blocks[start:stop]) for start, stop in pairwise(edges)]
    stages[0], stages[-1] = parts.before | stages[0], stages[-1] | parts.after
    return stages


def stages_of(rank: int, parallel: Parallel) -> range:
    return range(rank, parallel.stages, parallel.pipeline)


def check_stages(model: nn.Module, stages: list[Modules]) -> None:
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
    kept = {name for number in own for name in stages[number]}
    for name in {name for layers in stages for name in layers} - kept:
        model.set_submodule(name, nn.Identity())
