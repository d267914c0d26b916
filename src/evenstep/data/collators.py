"""Finds out whether a user's `collate_fn` has to see the samples of a whole group together."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from evenstep.data.batches import collate
from evenstep.seeding import host_draws_since, preserving_randomness, seed_host
from evenstep.structures import Joiner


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
            seed_host(0)
            four = collate(dataset, deepcopy(samples))
            draws = host_draws_since(0) != (0, 0) or not _is_torch_at_start()
    except Exception:  # It needs more samples.
        return Collator(None)
    cutter = Joiner.learn(two, four, (2, 4))
    mixes = cutter and not cutter.begins_with(four, two)
    return Collator(cutter) if draws or mixes else None


def _is_torch_at_start() -> bool:
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
