"""Initial weights that are the same on every layout."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evenstep.engine.parallel.holdings import piece_of
from evenstep.engine.parallel.surgery import first_names, tie_again
from evenstep.engine.world import World
from evenstep.seeding import derive_seed, seed_host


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
    model._apply(lambda t: torch.empty_like(t, device="cpu") if t.is_meta else t)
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
