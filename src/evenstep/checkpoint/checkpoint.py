"""One checkpoint's folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from evenstep.checkpoint.tensors import join_tensors, read_tensors, split_tensors, write_tensors
from evenstep.runs.files import sha256, strict_json, sync
from evenstep.runs.result import check_format

FORMAT = 1
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_STATE = "state.json"
_FILES = (WEIGHTS, _OPTIMIZER, _STATE)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def write(
        self, weights: Mapping[str, Tensor], optimizer: dict[str, Any], progress: dict[str, Any]
    ) -> None:
        self.path.mkdir(parents=True)
        tensors: dict[str, Tensor] = {}
        state = split_tensors({"progress": progress, "optimizer": optimizer}, tensors)
        write_tensors(self.path / WEIGHTS, weights)
        write_tensors(self.path / _OPTIMIZER, tensors)
        (self.path / _STATE).write_text(strict_json(state, indent=1))
        manifest = {"format": FORMAT, "sha256": {name: sha256(self.path / name) for name in _FILES}}
        (self.path / MANIFEST).write_text(strict_json(manifest, indent=1))
        for path in (*self.path.iterdir(), self.path):
            sync(path)

    def damage(self) -> str | None:
        """What is wrong with it, if anything."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            check_format(self.path, manifest["format"], FORMAT)
            expected = {name: manifest["sha256"][name] for name in _FILES}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or broken"
        for name, checksum in expected.items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if sha256(self.path / name) != checksum:
                return f"{name} fails its checksum"
        return None

    def weights(self) -> dict[str, Tensor]:
        return read_tensors(self.path / WEIGHTS)

    def optimizer(self) -> dict[str, Any]:
        return self._state("optimizer", read_tensors(self.path / _OPTIMIZER))

    def progress(self) -> dict[str, Any]:
        return self._state("progress", {})

    def _state(self, part: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        state: dict[str, Any] = join_tensors(
            json.loads((self.path / _STATE).read_bytes())[part], tensors
        )
        return state
