"""The files in a run's `inspect/`: profiles, summaries, the sharding and calibration's ranges."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from evenstep.engine.engine import Engine
from evenstep.engine.statistics import Statistics
from evenstep.errors import UsageError
from evenstep.parallel.world import World
from evenstep.runs.files import strict_json, write_text
from evenstep.runs.folder import shown
from evenstep.runs.metrics import MetricsFile
from evenstep.train.experiment import Experiment
from evenstep.train.state import TrainState

log = logging.getLogger(__name__)

_TABLE_ROWS = 40
_UNWATCHED = nullcontext()


class Inspector:
    """Made ahead of the model, so that a profile can take in the set-up."""

    def __init__(
        self, experiment: Experiment, world: World, folder: Path, progress: TrainState
    ) -> None:
        self._settings, self._every = experiment.settings.inspect, experiment.plan.summarize_every
        self._world, self._folder = world, folder
        self.graphs = folder / "graphs" if self._settings.graphs else None
        self._summaries: MetricsFile | None = None
        if self._settings.summaries and world.is_main:
            file = self._file("summaries.jsonl")
            self._summaries = MetricsFile(file, keep=lambda row: row["step"] <= progress.step)
        self._profiler: torch.profiler.profile | None = None
        self._profiled: list[int] = []
        if progress.step < (self._settings.profile or (0, 0))[1]:
            self._profile(step=0)

    def step(self, progress: TrainState) -> AbstractContextManager[Statistics | None]:
        """Around the step that comes next."""
        is_watched = self._settings.profile or self._settings.summaries
        return self._watching(progress) if is_watched else _UNWATCHED

    def write_sharding(self, engine: Engine) -> None:
        if not self._settings.sharding:
            return
        weights: dict[str, Any] = {}
        for rank, regions in enumerate(self._world.gather(engine.regions())):
            for name, region in regions.items():
                entry = weights.setdefault(name, {"shape": engine.shapes[name], "ranks": {}})
                entry["ranks"][rank] = ", ".join(f"{span.start}:{span.stop}" for span in region)
        self._write("sharding.json", weights)

    def write_calibration(self, statistics: Statistics) -> None:
        self._write("calibration.json", statistics.over(self._world)["activations"])

    def close(self) -> None:
        self._finish_profile()
        if self._summaries:
            self._summaries.close()

    @contextmanager
    def _watching(self, progress: TrainState) -> Iterator[Statistics | None]:
        step, kinds = progress.step + 1, self._settings.summaries
        is_due = progress.step == progress.first_step or self._is_regular(progress)
        statistics = Statistics(kinds) if kinds and is_due else None
        self._profile(step)
        with torch.profiler.record_function(f"step {step}") if self._profiler else _UNWATCHED:
            yield statistics
        if self._settings.profile and step >= self._settings.profile[1]:
            self._finish_profile()
        if statistics:
            row: Any = {"step": step, **statistics.over(self._world)}
            if self._summaries:
                self._summaries.append(row)

    def _is_regular(self, progress: TrainState) -> bool:
        """The last step of an epoch of unknown length shows too late, so the next one stands in."""
        return self._every.ends_at(progress.step + 1, progress.ended_epoch)

    def _profile(self, step: int) -> None:
        window = self._settings.profile
        if not window or not window[0] <= step <= window[1]:
            return
        self._profiled.append(step)
        if not self._profiler:
            # For shapes it keeps weak references, and the set-up could not swap sharded weights.
            self._profiler = torch.profiler.profile(
                record_shapes=step > 0, profile_memory=self._settings.profile_memory
            )
            self._profiler.start()

    def _finish_profile(self) -> None:
        profiler, self._profiler = self._profiler, None
        if not profiler:
            return
        profiler.stop()
        if isinstance(sys.exception(), UsageError):
            return  # The main rank may be removing the refused run's folder.
        first, last = self._profiled[0], self._profiled[-1]
        trace = self._file(f"profile-{first}-{last}-rank-{self._world.rank}.json")
        profiler.export_chrome_trace(str(trace))
        place = "device" if self._world.device.type == "cuda" else "cpu"
        table = profiler.key_averages().table(f"self_{place}_time_total", _TABLE_ROWS)
        write_text(trace.with_suffix(".txt"), table)
        log.info("The profile is in %s, with a table beside it.", shown(trace))

    def _write(self, name: str, content: object) -> None:
        if self._world.is_main:
            write_text(self._file(name), strict_json(content, indent=1) + "\n")

    def _file(self, name: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder / name
