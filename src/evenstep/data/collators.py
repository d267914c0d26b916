"""Finds out whether a user's `collate_fn` has to see the samples of a whole group together."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from evenstep.data.batches import collate
from evenstep.seeding import host_draws_since, preserving_randomness, seed_host
from evenstep.structures import Joiner, tensors_in


@dataclass(frozen=True)
class Collator:
    """A `collate_fn` that mixes or masks. It gets whole groups, which are then cut into passes."""

    cutter: Joiner | None
    """None if its batches have no row for each sample."""
    size: int = 0
    """The samples in a group."""


def examine_collator(dataset: object, samples: list[Any]) -> Collator | None:
    """Tries it on four samples. Returns None if it draws nothing, and takes each sample alone."""
    try:
        with preserving_randomness(torch.device("cpu")):
            seed_host(0)
            two = collate(dataset, deepcopy(samples[:2]))
            last_two = collate(dataset, deepcopy(samples[2:]))
            seed_host(0)
            four = collate(dataset, deepcopy(samples))
            draws = host_draws_since(0) != (0, 0) or not _is_torch_at_start()
    except Exception:  # It needs more samples.
        return Collator(None)
    cutter = Joiner.learn(two, four, (2, 4))
    mixes = cutter and not (
        _only_pads(cutter, four, two) and _only_pads(cutter, cutter.cut(four, 2, 4), last_two)
    )
    return Collator(cutter) if draws or mixes else None


def _only_pads(cutter: Joiner, among_others: Any, alone: Any) -> bool:
    """Whether other samples have done no more to these than to add padding at their end."""
    pairs = zip(tensors_in(among_others), tensors_in(alone), strict=True)
    is_cropped = any(a < b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=True))
    return not is_cropped and cutter.begins_with(among_others, alone)


def _is_torch_at_start() -> bool:
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
