"""How far a run has come. With the engine's state, this is all that a checkpoint holds."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from evenstep.config.plan import Epoch, Start
from evenstep.config.schedulers import Plateau
from evenstep.config.settings import Settings
from evenstep.data.sampler import Cursor
from evenstep.optim.schedules import PlateauState
from evenstep.runs.files import Digest
from evenstep.runs.metrics import Row


@dataclass
class TrainState:
    step: int = 0
    first_step: int = 0
    """Above 0 if the run goes on from another's progress."""
    samples: int = 0
    seconds: float = 0.0
    cursor: Cursor = field(default_factory=Cursor)
    validated_step: int | None = None
    judged_validations: int = 0
    best_step: int | None = None
    best_value: float | None = None
    best_metrics: Row = field(default_factory=dict)
    """All of the best validation."""
    bar: float | None = None
    """The cost that early stopping needs to see beaten."""
    stale_validations: int = 0
    plateau: PlateauState = field(default_factory=PlateauState)
    kept_steps: list[int] = field(default_factory=list)
    """Those whose checkpoints outlive `checkpoint.keep`."""
    metrics: Row = field(default_factory=dict)
    """The last value of each."""
    record: Digest | None = None
    """Of metrics.jsonl so far. Only the main rank keeps it up."""
    start: Start | None = None
    """What the plan counts on from. None in checkpoints from before it was kept."""
    tokens: int | None = 0
    """None if they cannot be counted."""
    skipped_passes: float = 0.0
    """How far the cursor is ahead of the passes that were trained."""
    epochs: float | None = None
    """Only where an epoch is not one pass."""

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        progress = cls(**saved)
        progress.cursor = Cursor(**saved["cursor"])
        progress.plateau = PlateauState(**saved["plateau"])
        progress.record = Digest(**saved["record"]) if saved.get("record") else None
        progress.start = Start(**saved["start"]) if saved.get("start") else None
        if "tokens" not in saved and progress.step:
            progress.tokens = saved["metrics"].get("tokens")
        return progress

    def as_start(self) -> Start:
        """Returns what a run that goes on from here counts on from."""
        position = self.cursor.epoch, self.cursor.offset, self.skipped_passes
        return Start(self.step, self.samples, self.tokens, *position, self.epochs)

    def begin(self, epoch: Epoch) -> None:
        """Notes where a new run starts."""
        self.start, self.tokens = epoch.start, epoch.start.tokens
        if epoch.pass_steps and not epoch.fixed_steps:
            trained = (self.step + epoch.lead) / epoch.pass_steps
            self.skipped_passes = epoch.passes_at(self.cursor.epoch, self.cursor.offset) - trained

    @property
    def ended_epoch(self) -> int | None:
        """The epochs so far, if the last step has completed one."""
        return self.cursor.epoch if self.step and not self.cursor.offset else None

    def to_saved(self) -> dict[str, Any]:
        return asdict(self)

    def handed_on(self) -> "TrainState":
        """The start of a new run that goes on from here. It has its own best and its own record."""
        cursor = Cursor(self.cursor.epoch, self.cursor.offset)  # Its data may be other data.
        return TrainState(
            self.step, self.step, self.samples, self.seconds, cursor, plateau=self.plateau
        )

    def advance(self, samples: int, length: int | None, cursor: Cursor, seconds: float) -> None:
        """`length` is each sample's number of tokens, if all have the same."""
        self.step += 1
        self.samples += samples
        self.tokens = self.tokens + samples * length if length and self.tokens is not None else None
        self.seconds += seconds
        self.cursor = cursor

    def judge(self, metrics: Row, settings: Settings) -> None:
        """Takes in this step's validation."""
        value = metrics[settings.eval.metric]
        self.judged_validations += 1
        sign = -1 if settings.eval.higher_is_better else 1
        cost = sign * value if math.isfinite(value) else math.inf
        if cost < (math.inf if self.best_value is None else sign * self.best_value):
            self.best_step, self.best_value, self.best_metrics = self.step, value, metrics
        if cost < (math.inf if self.bar is None else self.bar):
            self.bar, self.stale_validations = cost - settings.eval.min_delta, 0
        else:
            self.stale_validations += 1
        if isinstance(settings.scheduler, Plateau):
            self.plateau.observe(cost, settings.scheduler)

    def includes(self, row: Row) -> bool:
        """Whether `row` of metrics.jsonl had been written when the run stood here."""
        if row["step"] != self.step:
            return row["step"] < self.step
        return "train/loss" in row or ("val/loss" in row and self.validated_step == self.step)
