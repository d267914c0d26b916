"""All the settings of one run, frozen and typed."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, SerializeAsAny, field_validator, model_validator

from evenstep.config.compiling import Compile
from evenstep.config.fields import (
    AbsolutePath,
    BadSettingError,
    PositiveInt,
    Section,
    Seed,
    Unhashed,
    absolute,
)
from evenstep.config.hardware import HARDWARE, Hardware
from evenstep.config.logs import Inspect, Log, Wandb
from evenstep.config.optimizers import OPTIMIZERS, Muon, Optimizer
from evenstep.config.parallel import PARALLEL, Parallel
from evenstep.config.precision import PRECISIONS, Precision, ScaledHalfWeights
from evenstep.config.problem import DATA, MODELS, TASKS
from evenstep.config.procedure import Eval, Train
from evenstep.config.saving import Checkpoint, Hub, Init
from evenstep.config.schedulers import SCHEDULERS, Decaying, Plateau, Scheduler
from evenstep.errors import choices, listing

GROUPS: dict[str, Mapping[str, type[Section]]] = {
    "model": MODELS,
    "data": DATA,
    "task": TASKS,
    "optimizer": OPTIMIZERS,
    "scheduler": SCHEDULERS,
    "precision": PRECISIONS,
    "parallel": PARALLEL,
    "hardware": HARDWARE,
}
"""Sections whose keys depend on their kind: their `name`, or `custom` if they have a `_target_`."""

SECTIONS: dict[str, type[Section]] = {
    "train": Train,
    "eval": Eval,
    "compile": Compile,
    "checkpoint": Checkpoint,
    "init": Init,
    "hub": Hub,
    "log": Log,
    "inspect": Inspect,
    "wandb": Wandb,
}

CHOOSABLE = (*GROUPS, "wandb")
"""What has a folder of choices in conf/."""

REQUIRED = "???"
"""Hydra's mark for a value that is still to be given."""

PLACEMENT = ("root", "run_dir", "fresh", "accept_edits", "max_jobs")
"""Settings about starting runs. A folder does not record them, so that it can be moved."""

MAX_JOBS = 2000

_SMALLEST_FP16 = 6e-8


def kind_of(group: str, node: object) -> str | None:
    if not isinstance(node, Mapping):
        return None
    if "_target_" in node and "custom" in GROUPS[group]:
        return "custom"
    return None if node.get("name") is None else str(node["name"])


def _validate_group(group: str, node: object) -> Section:
    kinds, kind = GROUPS[group], kind_of(group, node)
    if kind is None or not isinstance(node, Mapping):
        raise ValueError(f"choose one with {group}=NAME. The choices are: {listing(kinds)}")
    if kind not in kinds:
        raise BadSettingError("name", kind, f"there is no such {group}. {choices(kind, kinds)}")
    # Such a name is the group's own, or is left over from its default. Any other is an argument.
    leftovers = list(kinds) if group in ("optimizer", "task") else ["custom"]
    if kind == "custom" and node.get("name") in leftovers:
        node = {key: value for key, value in node.items() if key != "name"}
    return kinds[kind].model_validate(node)


def _group(name: str) -> BeforeValidator:
    return BeforeValidator(partial(_validate_group, name))


class Settings(Section):
    name: Annotated[str, Unhashed] = "default"
    """Names the folder under `root`. By default the experiment's name."""
    seed: Seed = 0
    """Seeds the initial weights, dropout and the data order."""
    root: Annotated[AbsolutePath, Unhashed] = "runs"
    """Where runs go."""
    run_dir: Annotated[AbsolutePath | None, Unhashed] = None
    """One run's folder. By default `<root>/<name>/<run id>`."""
    fresh: Annotated[bool, Unhashed] = False
    """Run again in a sibling folder although this run exists."""
    accept_edits: Annotated[bool, Unhashed] = False
    """Keep the stored run that has these settings although your code has changed, and go on with
    the new code."""
    max_jobs: Annotated[PositiveInt, Unhashed] = MAX_JOBS
    """A larger sweep is refused."""

    model: Annotated[SerializeAsAny[Section], _group("model")]
    data: Annotated[SerializeAsAny[Section], _group("data")]
    task: Annotated[SerializeAsAny[Section], _group("task")]
    train: Train
    optimizer: Annotated[SerializeAsAny[Optimizer], _group("optimizer")]
    scheduler: Annotated[SerializeAsAny[Scheduler], _group("scheduler")]
    precision: Annotated[SerializeAsAny[Precision], _group("precision")]
    eval: Eval
    init: Init

    parallel: Annotated[SerializeAsAny[Parallel], _group("parallel"), Unhashed]
    hardware: Annotated[SerializeAsAny[Hardware], _group("hardware"), Unhashed]
    compile: Annotated[Compile, Unhashed]
    checkpoint: Annotated[Checkpoint, Unhashed]
    hub: Annotated[Hub, Unhashed]
    log: Annotated[Log, Unhashed]
    inspect: Annotated[Inspect, Unhashed]
    wandb: Annotated[Wandb, Unhashed]

    @property
    def data_seed(self) -> int:
        return self.seed if self.train.data_seed is None else self.train.data_seed

    @property
    def peak_lr(self) -> float:
        reference = self.optimizer.reference_batch
        return self.optimizer.lr * (self.train.batch_size / reference if reference else 1)

    @property
    def validation_steers(self) -> bool:
        """Whether validation results feed back into training."""
        return self.eval.patience is not None or isinstance(self.scheduler, Plateau)

    def stored(self) -> dict[str, Any]:
        """The content of config.yaml."""
        return self.model_dump(mode="json", exclude=set(PLACEMENT))

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if any(part in ("", ".", "..") or "\0" in part for part in name.split("/")):
            raise ValueError("this must be a folder name. To choose another place, set root")
        absolute(f"./{name}")  # Refuses one that is too long.
        return name

    @field_validator("name", "root", "run_dir", mode="before")
    @classmethod
    def _check_folder_names(cls, path: object) -> object:
        if "\n" in str(path) or "\r" in str(path):
            raise ValueError("this must be one line, or no printed command could name the folder")
        return path

    @model_validator(mode="after")
    def _check_one_start(self) -> Self:
        if self.fresh and self.accept_edits:
            reason = "fresh=true starts anew, and this goes on. Keep one of the two"
            raise BadSettingError("accept_edits", True, reason)
        return self

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        scheduler, peak = self.scheduler, self.peak_lr
        rates = {"start_lr": scheduler.start_lr}
        if isinstance(scheduler, Decaying):
            rates["end_lr"] = scheduler.end_lr
        for key, rate in rates.items():
            if rate.given(peak) > peak:
                reason = f"it is above optimizer.lr={peak:g}. Lower it, or give a share such as 10%"
                raise BadSettingError(f"scheduler.{key}", rate.stored(), reason)
        if isinstance(self.optimizer, Muon) and not peak:
            raise BadSettingError("optimizer.lr", 0, "AdamW's rate is scaled by it. Try 0.02")
        return self

    @model_validator(mode="after")
    def _check_plateau(self) -> Self:
        if isinstance(self.scheduler, Plateau) and not self.eval.every:
            reason = "it needs evaluations during the run. Set eval.every=1epoch"
            raise BadSettingError("scheduler", "plateau", reason)
        return self

    @model_validator(mode="after")
    def _check_compile(self) -> Self:
        if self.inspect.graphs and self.compile.scope == "none":
            reason = "nothing is compiled. Set compile.scope=blocks"
            raise BadSettingError("inspect.graphs", True, reason)
        if self.compile.scope != "none" and self.parallel.recompute == "selective":
            reason = "torch compiles nothing under it. Use full, or compile.scope=none"
            raise BadSettingError("parallel.recompute", "selective", reason)
        if self.compile.scope == "model" and self.parallel.pipeline > 1:
            reason = "a pipeline runs the model in parts. Use compile.scope=blocks"
            raise BadSettingError("compile.scope", "model", reason)
        if self.compile.scope == "model" and self.parallel.tensor > 1:
            reason = "torch cannot trace a split embedding. Use compile.scope=blocks"
            raise BadSettingError("compile.scope", "model", reason)
        return self

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.parallel.backend == "nccl" and self.hardware.device == "cpu":
            reason = f"it needs GPUs, and hardware={self.hardware.name} has none. Use auto or gloo"
            raise BadSettingError("parallel.backend", "nccl", reason)
        return self

    @model_validator(mode="after")
    def _check_fp16_updates(self) -> Self:
        eps = getattr(self.optimizer, "eps", None)
        in_fp16 = (
            isinstance(self.precision, ScaledHalfWeights) and not self.precision.master_weights
        )
        if in_fp16 and isinstance(eps, float) and eps < _SMALLEST_FP16:
            reason = "this is 0 in fp16. Use 1e-4, or precision.master_weights=true"
            raise BadSettingError("optimizer.eps", eps, reason)
        return self
