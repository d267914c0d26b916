"""Seeds the random generators from a position in the run, so that there is no state to save."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*position: int | str) -> int:
    # 32 bits, because NumPy takes no more and torch's CPU generator ignores the rest.
    return int.from_bytes(hashlib.blake2s(repr(position).encode(), digest_size=4).digest())


def seed_host(seed: int) -> None:
    """Seeds the generators of Python, NumPy and torch's CPU. Safe in a data worker."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    seed_torch(seed, device)


@contextmanager
def preserving_randomness(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
