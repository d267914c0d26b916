"""Applies each layout to a plain model, with the same initial weights on all of them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evenstep.config.parallel import Sharded
from evenstep.engine.precision import Numerics
from evenstep.parallel import activations, batch_norm
from evenstep.parallel.collectives import GradientSums
from evenstep.parallel.dims import ParallelDims, ParamShard, held_first, is_dtensor, piece_of
from evenstep.parallel.model import Direct, ParallelModel, Whole
from evenstep.parallel.plan import Modules, Parts, cut, keep_only, parameters_of, stages_of
from evenstep.parallel.sequence import split_sequences
from evenstep.parallel.surgery import first_names, keep_attributes, tie_again
from evenstep.parallel.world import World
from evenstep.seeding import derive_seed, seed_host
from evenstep.torch_private import convert_tensors

if TYPE_CHECKING:
    from evenstep.parallel.pipeline import Pipeline, Stage


# Initial weights that are the same on every layout.


def draws_its_own(model: nn.Module) -> bool:
    return hasattr(model, "init_parameter")


@torch.no_grad()
def draw(model: nn.Module, parameters: Mapping[str, Tensor], seed: int) -> None:
    """Each is drawn whole, from a seed of its own, and this rank keeps its piece."""
    for name, parameter in parameters.items():
        seed_host(derive_seed(seed, "init", name))
        values, piece = torch.zeros(parameter.shape), piece_of(parameter)
        model.init_parameter(name, values)  # type: ignore[operator]
        piece.values.copy_(values[piece.region])


def allocate(model: nn.Module) -> None:
    """Gives a whole model that was built on the meta device its values, on the CPU."""
    if not draws_its_own(model):
        return
    firsts = first_names(model)
    convert_tensors(model, lambda t: torch.empty_like(t, device="cpu") if t.is_meta else t)
    tie_again(model, firsts)
    draw(model, dict(model.named_parameters()), seed=0)


@torch.no_grad()
def make_equal(model: nn.Module, world: World) -> None:
    """Ranks build the same model, unless it draws from a generator that cannot be seeded."""
    parameters = list(model.parameters())
    if len(set(world.gather(repr([p.sum().item() for p in parameters])))) > 1:
        for parameter in parameters:
            shared = parameter.contiguous()
            dist.broadcast(shared, src=0)
            parameter.copy_(shared)


# Applies the layouts to a plain model, each in its turn.
#
# Those that build on torch's DTensor are imported only when they are used.


def parallelize(
    model: nn.Module, parts: Parts, grid: ParallelDims, numerics: Numerics, seed: int
) -> ParallelModel:
    """Changes `model` in place. Afterwards it has this rank's share, under the same names."""
    parallel, world = grid.parallel, grid.world
    if world.size > 1 and not grid.layout.uses_ddp and not draws_its_own(model):
        make_equal(model, world)
    numerics.cast_model(model)
    if grid.layout.uses_fsdp or parallel.needs_plan:
        keep_attributes(model)
    arrangement = _Arrangement(model, parts, grid)

    if grid.sequence:
        split_sequences(parts, grid)
    own_stages = arrangement.keep_own_stages() if grid.pipeline else []
    roots: list[nn.Module] = [*own_stages] or [Whole(model)]
    parts = parts.within(model)
    if grid.tensor:
        from evenstep.parallel.tensor import split_matrices

        split_matrices(parts, grid, arrangement.note_use_in_split_region)
    if grid.expert:
        from evenstep.parallel.expert import spread_experts

        spread_experts(parts, grid)
    arrangement.restore_ties()
    if parallel.sync_batch_norm and grid.copies:
        batch_norm.synchronise(model, grid.copies)
    if parallel.recompute != "none":
        activations.recompute(model, arrangement.recomputed, parallel.recompute == "selective")
    if grid.layout.uses_fsdp:
        arrangement.shard(roots, parts, numerics.autocast_type)
    arrangement.allocate(roots)
    if draws_its_own(model):
        draw(model, arrangement.parameters(), seed)

    sums, holdings = arrangement.plan_sums(parts), arrangement.holdings(parts)
    runner = _pipeline(own_stages, grid) if own_stages else Direct(roots[0], grid)
    return ParallelModel(model, arrangement.sharded, runner, grid, sums, holdings)


def _pipeline(own_stages: list["Stage"], grid: ParallelDims) -> "Pipeline":
    from evenstep.parallel.pipeline import Pipeline

    return Pipeline(own_stages, grid)


class _Arrangement:
    """Remembers the plain model by name, since most layouts replace its parameters."""

    def __init__(self, model: nn.Module, parts: Parts, grid: ParallelDims) -> None:
        self._model, self._parts, self._grid = model, parts, grid
        self._firsts = first_names(model)
        self._trained = [name for name, p in model.named_parameters() if p.requires_grad]
        self._at_both_ends: set[str] = set()
        self._in_split_regions: set[str] = set()
        self._not_sharded = set(self._trained)
        self._units: Modules = {}
        self.sharded: list[Any] = []
        """The modules that FSDP has taken over."""
        if grid.layout.uses_fsdp:
            from evenstep.parallel import fsdp

            assert isinstance(grid.parallel, Sharded)
            self._units = fsdp.find_units(model, parts, grid.parallel)
        self.recomputed = activations.blocks_or_layers(model, parts)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {self._firsts[name]: p for name, p in self._model.named_parameters()}

    def keep_own_stages(self) -> list["Stage"]:
        from evenstep.parallel.pipeline import Stage

        parallel = self._grid.parallel
        layers = cut(self._parts, parallel.stages)
        own = stages_of(self._grid.place.pipeline, parallel)
        self._at_both_ends = self._names(parameters_of(layers[0]) & parameters_of(layers[-1]))
        keep_only(self._model, layers, own)
        return [Stage(layers[number], number, parallel.stages) for number in own]

    def note_use_in_split_region(self, parameters: Iterable[Tensor]) -> None:
        self._in_split_regions |= self._names(parameters)

    def restore_ties(self) -> None:
        tie_again(self._model, self._firsts)
        trained = set(self._trained)
        for name, parameter in self.parameters().items():
            parameter.requires_grad_(name in trained)

    def shard(self, roots: list[nn.Module], parts: Parts, narrow: torch.dtype | None) -> None:
        from evenstep.parallel import fsdp

        held, sharder = set(self._model.modules()), fsdp.Sharder(parts, self._grid, narrow)
        for unit in self._units.values():
            if unit in held:
                sharder.shard(unit, is_root=False)
        for root in roots:
            sharder.shard(root, is_root=True)
        self._not_sharded = self._names(sharder.left_whole)
        self.sharded = [unit for root in roots for unit in fsdp.units_in(root)]

    def allocate(self, roots: list[nn.Module]) -> None:
        """Only now does a model that was built on the meta device take memory."""
        device, offloads = self._grid.world.device, self._grid.layout.offloads_parameters

        def place(tensor: Tensor) -> Tensor:
            is_shard = is_dtensor(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, device="cpu" if is_shard and offloads else device)
            return tensor if is_shard else tensor.to(device)

        # Through the roots, so that FSDP learns of the new memory.
        for module in (*roots, self._model):
            convert_tensors(module, place)
        self.restore_ties()

    def plan_sums(self, parts: Parts) -> GradientSums:
        grid, held = self._grid, self._held()
        sums = GradientSums(grid, self._trained, held)
        if grid.parallel.sequence:
            split = parameters_of(parts.columns | parts.rows)
            self.note_use_in_split_region(parameters_of(parts.blocks) - split)
        sums.add(grid.tensor, self._in_split_regions)
        if not grid.layout.uses_ddp:
            experts = self._expert_names(parts)
            sums.add(grid.copies, self._not_sharded - experts)
            sums.add(grid.expert_copies, self._not_sharded & experts)
        sums.add(grid.ends, self._at_both_ends)
        sums.sharded = {p for name, p in held.items() if name not in self._not_sharded}
        for unit in self.sharded:
            from evenstep.parallel.fsdp import watch

            watch(unit, sums.seen.add)
        return sums

    def holdings(self, parts: Parts) -> dict[str, ParamShard]:
        grid, held, experts = self._grid, self._held(), self._expert_names(parts)
        pieces = {name: piece_of(parameter) for name, parameter in held.items()}
        stage_start = dist.get_global_rank(grid.stage, 0) if grid.stage else grid.world.rank
        first = held_first(pieces, grid.world)
        first_in_stage = held_first(pieces, grid.world, from_rank=stage_start)
        return {
            name: ParamShard(
                parameter,
                pieces[name],
                is_first=name in first,
                is_first_in_stage=name in first_in_stage,
                copies=grid.expert_copies if name in experts else grid.copies,
            )
            for name, parameter in held.items()
        }

    def _held(self) -> dict[str, nn.Parameter]:
        """This rank's trained parameters, in the order that all ranks share."""
        parameters = self.parameters()
        return {name: parameters[name] for name in self._trained if name in parameters}

    def _expert_names(self, parts: Parts) -> set[str]:
        return self._names(parameters_of(parts.experts) if self._grid.expert else ())

    def _names(self, parameters: Iterable[Tensor]) -> set[str]:
        wanted = set(parameters)
        return {name for name, parameter in self.parameters().items() if parameter in wanted}
