"""One rank's share of a model, whatever the layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evenstep.engine.parallel.direct import Direct
from evenstep.engine.parallel.dtensors import is_dtensor
from evenstep.engine.parallel.grid import Grid
from evenstep.engine.parallel.holdings import Holding, held_first, piece_of
from evenstep.engine.parallel.sums import GradientSums
from evenstep.engine.parallel.surgery import bare_name
from evenstep.engine.passes import Pass
from evenstep.engine.tally import Tally
from evenstep.errors import UsageError, listing
from evenstep.protocols import MicroBatch, Piece, Stored
from evenstep.seeding import preserving_randomness

if TYPE_CHECKING:
    from evenstep.engine.parallel.pipeline import Pipeline


@dataclass
class ParallelModel:
    module: nn.Module
    fsdp_units: list[Any]
    runner: "Direct | Pipeline"
    grid: Grid
    sums: GradientSums
    holdings: dict[str, Holding]
    _rehearsed: set[bool] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._by_ddp = self.grid.layout.uses_ddp
        self.gradient_divisor = self.grid.world.size if self._by_ddp else 1
        """DDP averages the ranks' gradients, where the engine needs their sum."""
        self._saved_buffers = self.module.state_dict().keys() & dict(self.module.named_buffers())

    def train(self, batches: Sequence[MicroBatch], work: Pass) -> None:
        """Leaves on each parameter its gradient over the batches of all ranks."""
        if not self._by_ddp:  # DDP does this itself.
            self.align_buffers()
        with work.sharded_loss():
            self._run(batches, work)
        if not self.grid.parallel.unused_parameters:
            self._check_all_are_used()
        elif self.grid.world.size > 1 and not self._by_ddp:
            self.sums.settle_unused()
        self.sums.add_up()

    def evaluate(self, batches: Sequence[MicroBatch], work: Pass) -> None:
        self._run(batches, work)

    def release(self) -> None:
        """Without a backward pass FSDP keeps some weights gathered, and they would go stale."""
        for unit in self.fsdp_units:
            unit.reshard()

    def align_buffers(self) -> None:
        """Every rank computes with the buffers that are saved: those of the first copy."""
        if self.grid.copies:
            for name in sorted(self._saved_buffers):
                buffer = self.module.get_buffer(name)
                shared = buffer.contiguous()
                dist.broadcast(shared, group=self.grid.copies, group_src=0)
                buffer.copy_(shared)

    def state(self) -> dict[str, Piece]:
        """The pieces that this rank is to save, under the bare module's names."""
        pieces = {bare_name(name): piece_of(t) for name, t in self.module.state_dict().items()}
        first = held_first(pieces, self.grid.world)
        return {name: piece for name, piece in pieces.items() if name in first}

    def load_state(self, state: Mapping[str, Stored]) -> None:
        plain: dict[str, Tensor] = {}
        for name, tensor in self.module.state_dict().items():
            if bare_name(name) not in state:
                continue
            if is_dtensor(tensor):
                piece = piece_of(tensor)
                piece.values.copy_(state[bare_name(name)][piece.region])
            else:
                plain[name] = state[bare_name(name)][()]
        self.module.load_state_dict(plain, strict=False)

    def _run(self, batches: Sequence[MicroBatch], work: Pass) -> None:
        if work.training not in self._rehearsed and self.runner.needs_rehearsal(work.training):
            self._rehearsed.add(work.training)
            self._rehearse(batches[0]._replace(size=0), replace(work, tally=Tally()))
        self.runner.run(batches, work)

    def _rehearse(self, stand_in: MicroBatch, work: Pass) -> None:
        """A pass that leaves no trace, so that a first step is like any other."""
        buffers = {name: self.module.get_buffer(name).clone() for name in self._saved_buffers}
        with preserving_randomness(self.grid.world.device):
            self.runner.rehearse(stand_in, work)
        if work.training and not self.grid.parallel.unused_parameters:
            self._check_all_are_used()
        with torch.no_grad():
            for name, values in buffers.items():
                self.module.get_buffer(name).copy_(values)
        for holding in self.holdings.values():
            holding.parameter.grad = None
        self.sums.seen.clear()

    def _check_all_are_used(self) -> None:
        if unused := [name for name, held in self.holdings.items() if held.parameter.grad is None]:
            raise UsageError(
                f"parallel.unused_parameters=false: no gradient reached {listing(unused, 4)}. "
                "Set it to true, or list these in optimizer.freeze."
            )
