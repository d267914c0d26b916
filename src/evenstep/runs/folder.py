"""The names inside a run folder."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from evenstep.config import yaml_files
from evenstep.config.credentials import shareable
from evenstep.config.job import Submission
from evenstep.config.settings import Settings
from evenstep.config.validation import validate
from evenstep.runs.checkpoints import saved_in
from evenstep.runs.files import write_text
from evenstep.runs.result import Result, Status, new_wandb_id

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
    def preprocessing(self) -> Path:
        return self.path / "preprocessing"

    @property
    def inspection(self) -> Path:
        return self.path / "inspect"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def ticket(self) -> Path:
        return self.path / "ticket.json"

    @property
    def inputs(self) -> Path:
        return self.path / "inputs.json"

    def contents(self) -> list[Path]:
        """Those of a run's files that exist."""
        names = (self.config, self.metrics, self.result, self.checkpoints, self.weights, self.log)
        more = (self.preprocessing, self.inspection, self.inputs)
        return [path for path in (*names, *more) if path.exists()]

    def owner(self) -> str | None:
        """The id of the run that lives here. Two files tell it, in case one is damaged."""
        if result := self.read_result():
            return result.run_id
        return self._id_in_config()

    def is_evensteps(self) -> bool:
        return bool(self._id_in_config()) or (self.result.exists() and self.lock.exists())

    def _id_in_config(self) -> str | None:
        try:
            with self.config.open("rb") as file:
                header = re.search(rf"{_HEADER}(\w+)\s", file.read(100).decode(errors="replace"))
        except OSError:
            return None
        return header[1] if header else None

    def holds_work(self) -> bool:
        """Whether the run has ended or saved, so that starting it anew would lose something."""
        result = self.read_result()
        return bool(result and result.status.is_final) or bool(saved_in(self.checkpoints))

    def final_result(self) -> Result | None:
        """The result, if the run has nothing left to do."""
        result = self.read_result()
        return result if result and self.is_complete(result) else None

    def is_complete(self, result: Result) -> bool:
        return result.status.is_final and not self.visible_damage(result)

    def visible_damage(self, result: Result) -> str | None:
        """Of a run that has ended. By the sizes alone, since a sweep asks this of every run."""
        sizes = {self.metrics: result.record.size} if result.record else {}
        if result.status is Status.FINISHED:
            if not self.weights.exists():
                return f"{self.weights.name} is missing"
            sizes |= {self.weights: result.weights_size} if result.weights_size else {}
        for path, size in sizes.items():
            if (path.stat().st_size if path.exists() else 0) != size:
                return f"{path.name} is damaged"
        return None

    def read_result(self) -> Result | None:
        return Result.read(self.result)

    def read_settings(self) -> Settings:
        return validate(yaml_files.read_dumped(self.config))

    def shareable_config(self) -> str:
        """Returns the text of config.yaml for others to read, with any secret in it masked."""
        text, result = yaml_files.read_text(self.config), self.read_result()
        tree = yaml_files.read_dumped(self.config)
        safe = shareable(tree, result.arguments if result else ())
        return text if safe == tree else f"{_HEADER}{self.owner()}\n{yaml_files.dump(safe)}"

    def write_settings(self, settings: Settings, run_id: str) -> None:
        write_text(self.config, f"{_HEADER}{run_id}\n{yaml_files.dump(settings.stored())}")

    def record_failure(
        self, reason: str, submission: Submission | None = None, step: int = 0
    ) -> None:
        """On behalf of a main rank that could not. A queued job may not even have begun."""
        result = self.read_result()
        if submission and not result:
            result = Result(
                run_id=submission.run_id,
                steps=submission.plan.steps,
                data_fingerprint=submission.fingerprints.data,
                wandb_id=new_wandb_id(submission.run_id),
            )
        if result and not result.status.is_final and (submission or result.status != Status.PAUSED):
            result.status, result.reason = Status.FAILED, reason
            result.step = max(result.step, step)
            with suppress(OSError):  # The failure may be that nothing can be written.
                result.write(self.result)

    def shown(self) -> str:
        return shown(self.path)


def shown(path: Path) -> str:
    """The path as short as it can be typed."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
