"""Checks a user's token sequences: their lengths, and whether their targets are shifted."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from evenstep.config import problem
from evenstep.config.fields import Target
from evenstep.config.plan import token_budget
from evenstep.config.settings import Settings
from evenstep.data.batches import collate, filled_length, is_in_memory, load_sample, token_count
from evenstep.data.splits import Data
from evenstep.data.streams import Reading, Stream
from evenstep.protocols import IGNORED_TARGET

log = logging.getLogger(__name__)

_LONG_SCAN = 100_000
_STREAM_SCAN = 10_000
_COPY_SCAN = 256

_ragged: WeakKeyDictionary[Data, bool] = WeakKeyDictionary()
"""Remembered, since the points of a sweep share their data."""


def objections(settings: Settings, data: Data) -> Iterator[str]:
    if not isinstance(settings.data, Target):
        return
    if (budget := token_budget(settings)) and could_be_ragged(settings, data) and _is_ragged(data):
        yield ragged_message(budget)
    if isinstance(settings.task, problem.Classification) and _targets_are_inputs(data):
        yield (
            f"task={settings.task.name}: each target is the input's token at the same position, "
            "so the model would learn to copy. Nothing shifts them: let the data give the token "
            "that follows, as in (ids[:-1], ids[1:]). If the model shifts or is meant to "
            "reconstruct its input, bring the loss with task=custom."
        )


def could_be_ragged(settings: Settings, data: Data) -> bool:
    """Whether the length of its sequences is known only from the few that were probed."""
    train = data.splits["train"]
    is_own = isinstance(settings.data, Target) and data.size.tokens_per_sample is not None
    return is_own and (isinstance(train, Stream) or not is_in_memory(train))


def ragged_message(budget: str) -> str:
    return (
        f"{budget}: the samples of this data differ in length, so tokens cannot be turned into "
        "steps. Use steps, epochs or samples, or pack the tokens into sequences of one length."
    )


def _is_ragged(data: Data) -> bool:
    if data not in _ragged:
        train, length = data.splits["train"], data.size.tokens_per_sample or 0
        if isinstance(train, Stream):
            samples: Iterator[Any] = itertools.islice(train.read(Reading()), _STREAM_SCAN)
        else:
            if len(train) > _LONG_SCAN:
                log.info("Reading all samples, as a duration in tokens needs their lengths.")
            samples = (load_sample(train, index, seed=0) for index in range(len(train)))
        found = set()
        for sample in samples:
            filled = filled_length(sample, length)
            found.add((filled, token_count(collate(train, [sample])[0])))
            if len(found) > 1:
                break
        _ragged[data] = len(found) > 1
    return _ragged[data]


def _targets_are_inputs(data: Data) -> bool:
    """Ordinary data shows the opposite in its first sample, and no more is read."""
    spec = data.spec
    if len(spec.target_shape or ()) != 1 or not (spec.input_is_tokens or spec.input_shape is None):
        return False
    train, is_shifted_too = data.splits["train"], True
    if isinstance(train, Stream):
        samples: Iterator[Any] = itertools.islice(train.read(Reading()), _COPY_SCAN)
    else:
        spread = np.unique(np.linspace(0, len(train) - 1, _COPY_SCAN, dtype=int))
        samples = (load_sample(train, index, seed=0) for index in spread.tolist())
    for sample in samples:
        inputs, targets = collate(train, [sample])
        ids, counted = _ids_in(inputs), targets != IGNORED_TARGET
        if ids is None or ids.shape != targets.shape or (ids != targets)[counted].any():
            return False
        is_shifted_too &= not (ids[:, 1:] != targets[:, :-1])[counted[:, :-1]].any()
    return not is_shifted_too


def _ids_in(inputs: object) -> Tensor | None:
    if isinstance(inputs, Mapping):
        inputs = inputs.get("input_ids", next(iter(inputs.values()), None))
    return inputs if isinstance(inputs, Tensor) and not inputs.is_floating_point() else None
