"""The names inside a run folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from evenstep.config import yaml_files
from evenstep.config.settings import Settings
from evenstep.config.validation import validate
from evenstep.runs.files import write_text
from evenstep.runs.result import Result, Status

_HEADER = "# The settings of Evenstep run "


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def contents(self) -> list[Path]:
        """Those of a run's files that exist."""
        names = (self.config, self.metrics, self.result, self.checkpoints, self.weights, self.log)
        return [path for path in names if path.exists()]

    def owner(self) -> str | None:
        """The id of the run that lives here. Two files tell it, in case one is damaged."""
        if result := self.read_result():
            return result.run_id
        text = yaml_files.read_text(self.config) if self.config.is_file() else ""
        header = re.match(rf"{_HEADER}(\w+)\s", text)
        return header[1] if header else None

    def read_result(self) -> Result | None:
        return Result.read(self.result)

    def read_settings(self) -> Settings:
        return validate(yaml_files.read_mapping(self.config))

    def write_settings(self, settings: Settings, run_id: str) -> None:
        write_text(self.config, f"{_HEADER}{run_id}\n{yaml_files.dump(settings.stored())}")

    def record_death(self, reason: str) -> None:
        """Mark the run as failed on behalf of processes that could not do so themselves."""
        result = self.read_result()
        if result and result.status in (Status.RUNNING, Status.FAILED):
            result.status, result.reason = Status.FAILED, reason
            result.write(self.result)

    def shown(self) -> str:
        """The path as short as it can be typed."""
        here = Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)
