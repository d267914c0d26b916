"""One checkpoint's folder. Each rank writes its own files, and the main one then seals it."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from evenstep.checkpoint.tensors import StoredTensor, open_tensors, write_tensors, write_whole
from evenstep.checkpoint.trees import join_tensors, merge_trees, split_tensors
from evenstep.protocols import Piece
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.files import sha256, strict_json, sync
from evenstep.runs.result import check_format

FORMAT = 1
_STATE = "state.json"
_KINDS = ("model", "optimizer")
_TENSOR_FILE = re.compile(r"(model|optimizer)(-[0-9]+)?\.safetensors")


@dataclass(frozen=True)
class Share:
    """What one rank has to write."""

    rank: int
    pieces: dict[str, Mapping[str, Piece]]
    """For each kind of file."""
    optimizer: Any
    """The JSON around the optimizer's tensors."""

    @classmethod
    def of(cls, rank: int, weights: Mapping[str, Piece], optimizer: dict[str, Any]) -> Self:
        tensors: dict[str, Piece] = {}
        tree = split_tensors(optimizer, tensors, "optimizer")
        return cls(rank, {"model": weights, "optimizer": tensors}, tree)

    @property
    def size(self) -> int:
        return sum(piece.values.nbytes for kind in self.pieces.values() for piece in kind.values())

    def frozen(self) -> Self:
        """A share that later steps cannot change. The weights are a copy already."""
        copies = {
            name: replace(piece, values=piece.values.detach().to("cpu", copy=True))
            for name, piece in self.pieces["optimizer"].items()
        }
        return replace(self, pieces=self.pieces | {"optimizer": copies})


@dataclass(frozen=True)
class Receipt:
    """What one rank has written."""

    checksums: dict[str, str]
    optimizer: Any


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def write(self, share: Share) -> Receipt:
        self.path.mkdir(parents=True, exist_ok=True)
        checksums = {}
        for kind, pieces in share.pieces.items():
            if pieces or share.rank == 0:
                file = self.path / f"{kind}-{share.rank}.safetensors"
                write_tensors(file, pieces)
                sync(file)
                checksums[file.name] = sha256(file)
        return Receipt(checksums, share.optimizer)

    def seal(self, receipts: Sequence[Receipt], progress: dict[str, Any]) -> None:
        checksums = {name: value for r in receipts for name, value in r.checksums.items()}
        for kind in _KINDS:
            if len(names := _of_kind(kind, checksums)) == 1:
                alone = (self.path / names[0]).rename(self.path / f"{kind}.safetensors")
                checksums[alone.name] = checksums.pop(names[0])
        optimizer = reduce(merge_trees, (receipt.optimizer for receipt in receipts))
        state = {"progress": split_tensors(progress, {}), "optimizer": optimizer}
        (self.path / _STATE).write_text(strict_json(state, indent=1), "utf-8")
        manifest = {"format": FORMAT, "sha256": checksums | {_STATE: sha256(self.path / _STATE)}}
        (self.path / MANIFEST).write_text(strict_json(manifest, indent=1), "utf-8")
        for path in (self.path / _STATE, self.path / MANIFEST, self.path):
            sync(path)

    def damage(self) -> str | None:
        """What is wrong with it, if anything."""
        try:
            expected = self._checksums()
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or broken"
        if missing := next((name for name in expected if not (self.path / name).is_file()), None):
            return f"{missing} is missing"
        with ThreadPoolExecutor() as threads:
            found = threads.map(sha256, (self.path / name for name in expected))
            for name, checksum in zip(expected, found, strict=True):
                if checksum != expected[name]:
                    return f"{name} fails its checksum"
        return self._gap()

    def weights(self) -> dict[str, StoredTensor]:
        return self._tensors("model")

    def optimizer(self) -> dict[str, Any]:
        return self._state("optimizer", self._tensors("optimizer"))

    def progress(self) -> dict[str, Any]:
        return self._state("progress", {})

    def weights_checksum(self) -> str:
        return self.checksum("model")

    def checksum(self, kind: str) -> str:
        """Returns one checksum for all the files of the `model` or of the `optimizer`."""
        checksums = self._checksums()
        sums = [checksums[name] for name in _of_kind(kind, checksums)]
        return sums[0] if len(sums) == 1 else hashlib.sha256("".join(sums).encode()).hexdigest()

    def export_weights(self, path: Path) -> None:
        """As one file, which the bare module loads."""
        if len(files := _of_kind("model", self._checksums())) == 1:
            shutil.copyfile(self.path / files[0], path)
        else:
            write_whole(path, self.weights())

    def _checksums(self) -> dict[str, str]:
        manifest = json.loads((self.path / MANIFEST).read_bytes())
        check_format(self.path, manifest["format"], FORMAT)
        checksums = dict(manifest["sha256"])
        others = [name for name in checksums if not _TENSOR_FILE.fullmatch(name)]
        if others != [_STATE] or not all(_of_kind(kind, checksums) for kind in _KINDS):
            raise ValueError(others)
        return checksums

    def _gap(self) -> str | None:
        """Checksums do not show a shard that is gone from the manifest too."""
        try:
            tensors = self.weights() | self._tensors("optimizer")
            self.optimizer()
        except (KeyError, SafetensorError):
            return "a shard is missing"
        gaps = (name for name, tensor in tensors.items() if not tensor.is_complete)
        return next((f"a shard of {name} is missing" for name in gaps), None)

    def _tensors(self, kind: str) -> dict[str, StoredTensor]:
        return open_tensors(self.path / name for name in _of_kind(kind, self._checksums()))

    def _state(self, part: str, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
        state: dict[str, Any] = join_tensors(
            json.loads((self.path / _STATE).read_bytes())[part], tensors
        )
        return state


def _of_kind(kind: str, names: Mapping[str, str]) -> list[str]:
    return [name for name in names if name.startswith(kind)]
