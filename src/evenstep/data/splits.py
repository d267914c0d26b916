"""Loaded data, and what can be told about it from a few samples."""

import hashlib
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from evenstep.config.plan import DataSize
from evenstep.data.batches import Indexed, collate, load_batch, load_sample, own_attribute
from evenstep.data.codec import Loaded
from evenstep.data.fingerprint import digest_of, fingerprint
from evenstep.protocols import SampleSpec

log = logging.getLogger(__name__)

_SCAN_BATCH = 1024


class Data:
    def __init__(self, loaded: Loaded) -> None:
        self.codec, self.summary, self.notes = loaded.codec, loaded.summary, loaded.notes
        splits: Mapping[str, Indexed] = loaded.splits
        self.splits = {
            split: splits[split] for split in ("train", "val", "test") if len(splits.get(split, ()))
        }
        train = self.splits["train"]
        probes = {split: _probe(dataset) for split, dataset in self.splits.items()}
        examples = [collate(train, [sample]) for sample in probes["train"]]
        self.is_repeatable = digest_of(probes["train"][-1]) == digest_of(_last(train))
        """False if samples draw on a random generator that Evenstep cannot seed."""

        digest = hashlib.sha256()
        for split, dataset in self.splits.items():
            digest.update(split.encode())
            digest.update(fingerprint(dataset, probes[split] if self.is_repeatable else []))
        self.fingerprint = digest.hexdigest()[:16]

        lengths = {_token_count(inputs) for inputs, _ in examples}
        tokens = lengths.pop() if len(lengths) == 1 else None
        sizes = {split: len(dataset) for split, dataset in self.splits.items()}
        self.size = DataSize(**sizes, tokens_per_sample=tokens)

        inputs, targets = examples[0]
        self.spec = SampleSpec(
            input_shape=_sample_shape(inputs),
            input_is_tokens=_token_count(inputs) is not None,
            target_shape=_sample_shape(targets),
            target_is_integer=isinstance(targets, Tensor) and not targets.is_floating_point(),
            count_classes=cache(self._count_classes),
        )

    def _count_classes(self) -> int:
        train = self.splits["train"]
        classes = own_attribute(train, "classes")
        if count := own_attribute(train, "num_classes") or (classes is not None and len(classes)):
            return int(count)
        if len(train) > 100 * _SCAN_BATCH:
            log.info("Reading all targets. A num_classes attribute on the data set saves this.")
        largest = 0
        for dataset in self.splits.values():
            for start in range(0, len(dataset), _SCAN_BATCH):
                indices = np.arange(start, min(start + _SCAN_BATCH, len(dataset)))
                inputs, targets = load_batch(dataset, indices, seed=0)
                is_text = self.spec.input_is_tokens and inputs.shape == targets.shape
                largest = max(largest, int(targets.max()), int(inputs.max()) if is_text else 0)
        return largest + 1


def _probe(dataset: Indexed) -> list[Any]:
    return [load_sample(dataset, 0, seed=0), _last(dataset)]


def _last(dataset: Indexed) -> Any:
    return load_sample(dataset, len(dataset) - 1, seed=0)


def _sample_shape(batch: object) -> tuple[int, ...] | None:
    return tuple(batch.shape[1:]) if isinstance(batch, Tensor) else None


def _token_count(inputs: object) -> int | None:
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point():
        return ids.shape[1]
    return None
