"""From settings to an experiment: its data, plan, task and id."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from evenstep.checkpoint.origin import Origin, find_origin
from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.epoch import Start
from evenstep.config.fields import Section, Target
from evenstep.config.identity import Fingerprints, run_id
from evenstep.config.plan import make_plan, objections_to_start
from evenstep.config.problem import HuggingFace
from evenstep.config.saving import Init
from evenstep.config.settings import Settings, kind_of
from evenstep.config.user_code import Snapshot, take_snapshot, targets_of
from evenstep.data import load_data, tokens
from evenstep.data.codec import Codec, Wishes
from evenstep.data.splits import Data
from evenstep.data.streams import Stream
from evenstep.errors import UsageError
from evenstep.inputs.record import Inputs
from evenstep.inputs.tracing import TRACER
from evenstep.models import huggingface, model_factory
from evenstep.optim.build import check_target
from evenstep.remote.origin import is_available, local_path
from evenstep.runs.folder import RunFolder
from evenstep.tasks import build_task
from evenstep.training.experiment import Experiment
from evenstep.training.inputs import known_inputs, values_of, values_of_start
from evenstep.training.preprocessing import Preprocessing
from evenstep.training.progress import Progress


@dataclass(frozen=True)
class _Loaded:
    """Data that several runs may share, with what was read to load it."""

    reading: object
    data: Data
    reads: Inputs
    values: dict[str, str]

    @classmethod
    def of(cls, settings: Section, wishes: Wishes, codec: Codec | None = None) -> Self:
        with TRACER.apart() as reads:
            data = load_data(settings, wishes, codec)
        return cls((settings, wishes), data, reads, values_of(settings, data))


_kept_for_forks: list[_Loaded] = []


class Preparer:
    """Remembers what the points of a sweep have in common: above all, their data."""

    def __init__(self) -> None:
        self._loaded: _Loaded | None = None
        self._inputs: dict[frozenset[str], Inputs] = {}
        self._snapshot = cache(take_snapshot)
        self._origin = cache(_find_origin)

    def prepare(
        self, settings: Settings, code: Snapshot | None = None, saved: Preprocessing | None = None
    ) -> Experiment:
        """Find every mistake that can be found without allocating the model.

        With what a run has `saved`, its tokenizer, scaling and model's sizes are used.
        """
        if targets := targets_of(settings):
            TRACER.install()
        is_queued, code = code is not None, code or self._snapshot(targets)
        check_target(settings.optimizer)
        recorded = _recorded_origin(settings)
        origin, weights_id = (None, recorded) if recorded else self._origin(settings.init)
        loaded = self._load(settings.data, _wishes(settings, saved), saved.codec if saved else None)
        data = loaded.data
        _check_stream_settings(settings, data)
        plan = make_plan(settings, data.size, _start(settings, origin))
        task = build_task(settings.task, data.spec)
        if task.metric_names:
            settings.eval.check_metric([f"val/{name}" for name in task.metric_names])
        spec, folder = (saved.spec, saved.folder) if saved else (data.spec, None)
        model = model_factory(settings.model, settings.task, spec, folder)
        fingerprints = Fingerprints(
            data.fingerprint, code.fingerprint, weights_id, model.fingerprint
        )
        if targets not in self._inputs:
            known = self._inputs[targets] = known_inputs(settings, code, is_queued)
            known.add(loaded.reads)
            known.values |= loaded.values
        values = self._inputs[targets].values | values_of_start(settings, data, origin)
        inputs = replace(self._inputs[targets], key=run_id(settings, fingerprints), values=values)
        objections = (
            *data.objections,
            *model.objections,
            *tokens.objections(settings, data),
            *objections_to_start(settings, plan),
        )
        return Experiment(
            settings, data, plan, task, model, origin, code, fingerprints, inputs, objections
        )

    def _load(self, settings: Section, wishes: Wishes, codec: Codec | None) -> _Loaded:
        if self._loaded is None or self._loaded.reading != (settings, wishes):
            self._loaded, self._inputs = None, {}  # Two data sets may not fit in memory.
            kept = (k for k in _kept_for_forks if k.reading == (settings, wishes) and not codec)
            self._loaded = next(kept, None) or _Loaded.of(settings, wishes, codec)
        return self._loaded


def keep_for_forks(settings: Settings) -> None:
    """Loads the data, for every `Preparer` in the processes that are forked from this one."""
    reading = settings.data, _wishes(settings, None)
    if not any(kept.reading == reading for kept in _kept_for_forks):
        if isinstance(settings.data, Target):
            TRACER.install()
        _kept_for_forks.clear()
        _kept_for_forks.append(_Loaded.of(*reading))


def _wishes(settings: Settings, saved: Preprocessing | None) -> Wishes:
    model, task = settings.model, kind_of("task", settings.stored()["task"]) or "custom"
    if isinstance(model, HuggingFace) and not saved:
        return Wishes(task, tokenizer=str(huggingface.fetch(model)))
    return Wishes(task)


def _check_stream_settings(settings: Settings, data: Data) -> None:
    train, split = settings.train, data.splits["train"]
    if train.samples_per_epoch and not (isinstance(split, Stream) and not split.seeks):
        raise UsageError(
            f"train.samples_per_epoch={train.samples_per_epoch}: this data is counted, and has "
            f"{data.size.train:,} samples. Remove it."
        )
    is_windowed = isinstance(split, Stream) and train.shuffle
    if train.shuffle_window != train.defaults()["shuffle_window"] and not is_windowed:
        raise UsageError(
            f"train.shuffle_window={train.shuffle_window}: only a shuffled stream uses it."
        )


def _recorded_origin(settings: Settings) -> str | None:
    """A run that has a checkpoint of its own can do without an `init.path` that is gone."""
    if not settings.init.path or settings.fresh:
        return None
    folder = RunFolder(Path(settings.run_dir)) if settings.run_dir else None
    result = folder.read_result() if folder else None
    if not result or is_available(settings.init):
        return None
    has_saved = folder and CheckpointStore(folder.checkpoints).newest()
    return result.init_fingerprint if has_saved else None


def _find_origin(init: Init) -> tuple[Origin | None, str | None]:
    if not init.path:
        return None, None
    origin = find_origin(f"init.path={init.path}", local_path(init), init.load != ("model",))
    return origin, origin.fingerprint()


def _start(settings: Settings, origin: Origin | None) -> Start | None:
    """Returns what was done before this run, if it takes another's progress."""
    if "progress" not in settings.init.load:
        return None
    if origin and origin.checkpoint:
        return Progress.from_saved(origin.checkpoint.progress()).as_start()
    own = CheckpointStore(RunFolder(Path(settings.run_dir or "")).checkpoints).newest()
    return Progress.from_saved(own.progress()).start if own else None
