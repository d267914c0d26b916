"""Tries an experiment on many layouts, and compares each with one device."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from evenstep.check.short_runs import Findings, ShortRun, ShortRunError, ShortRunner, examine
from evenstep.config.layout import DEGREES, divisors, make_layout
from evenstep.config.optimizers import CustomOptimizer
from evenstep.config.settings import Settings, show, validate
from evenstep.errors import UsageError

MOST_RANKS = 8
_TOLERANCES = {"fp64": 1e-5, "fp32": 1e-3}
"""Rounding in fp64 stays near 1e-15, unless a model computes some parts in fp32."""
_TOLERANCE_IN_16_BITS = 5e-2


class Verdict(StrEnum):
    """Whether a layout takes the same steps. `EXPECTED` is a difference with a known cause."""

    SAME = "same"
    EXPECTED = "expected"
    DIFFERENT = "different"
    FAILED = "failed"


@dataclass(frozen=True)
class LayoutResult:
    """One layout's verdict, and its largest relative differences from one device."""

    name: str
    verdict: Verdict
    loss: float | None = None
    grad_norm: float | None = None
    val_loss: float | None = None
    remark: str = ""


class Check:
    """A reference run on one device, and the comparison of other layouts with it."""

    def __init__(self, settings: Settings, steps: int, in_fp64: bool, folder: Path) -> None:
        """Raises `TrialError` if the experiment does not run on one device."""
        self._runner, self._own, self.notes = ShortRunner(folder), own_layout(settings), list[str]()
        if self._own and self._own.devices > MOST_RANKS:
            self.notes.append(
                f"The experiment's own layout has {self._own.devices} devices, and is left out. "
                f"To include it, scale it down to at most {MOST_RANKS}."
            )
            self._own = None
        self._as_given = _local(
            settings, steps, ranks=max(2, self._own.devices if self._own else 1)
        )
        in_fp64 = in_fp64 and settings.precision.name != "fp64"
        tree = self._as_given.stored() | {"precision": {"name": "fp64"}}
        if not (in_fp64 and self._starts(validate(tree), steps)):
            self._start(self._as_given, steps)
            if in_fp64:
                self.notes.append("The model does not run in fp64, so rounding is larger.")
        self.notes += [note for note in self.findings.notes if "eval.every" not in note]
        self.tolerance = _TOLERANCES.get(self.base.precision.name, _TOLERANCE_IN_16_BITS)

    def _starts(self, settings: Settings, steps: int) -> bool:
        with suppress(ShortRunError):
            self._start(settings, steps)
            return True
        return False

    def _start(self, settings: Settings, steps: int) -> None:
        self.findings: Findings = examine(settings)
        self.steps = min(steps, self.findings.steps or steps)
        self.base = Variation(micro_batch=self.findings.micro_batch).applied_to(settings)
        self._reference = self._runner.run(self.base, self.steps)

    def comparisons(self) -> Iterator[LayoutResult]:
        chosen = {str(v): v for v in (*variations(self.base, self.findings), self._own) if v}
        for name, variation in chosen.items():
            try:
                yield self._compare(name, variation.applied_to(self.base))
            except ShortRunError as error:
                yield LayoutResult(name, Verdict.FAILED, remark=str(error))
        if self.steps > 1:
            try:
                yield self._resume()
            except ShortRunError as error:
                yield LayoutResult("stop and resume", Verdict.FAILED, remark=str(error))

    def _compare(self, name: str, settings: Settings) -> LayoutResult:
        findings = self.findings
        found = _differences(self._runner.run(settings, self.steps), self._reference)
        if max(found) <= self.tolerance:
            return LayoutResult(name, Verdict.SAME, *found)
        if not findings.causes:
            return LayoutResult(name, Verdict.DIFFERENT, *found, self._suspect(settings))
        causes = " and ".join(findings.causes)
        if not findings.is_deterministic_in_eval_mode:
            return LayoutResult(name, Verdict.EXPECTED, *found, causes)
        # An expected difference could hide another.
        in_eval_mode = self._runner.run(settings, self.steps, in_eval_mode=True)
        left = max(_differences(in_eval_mode, self._eval_mode_reference))
        remark = f"{causes}; {left:.0e} without"
        if left <= self.tolerance:
            return LayoutResult(name, Verdict.EXPECTED, *found, remark)
        return LayoutResult(name, Verdict.DIFFERENT, *found, f"{remark}: {self._suspect(settings)}")

    @cached_property
    def _eval_mode_reference(self) -> ShortRun:
        return self._runner.run(self.base, self.steps, in_eval_mode=True)

    def _resume(self) -> LayoutResult:
        """Compares a resumed run with an unbroken one, on the experiment's layout and precision."""
        precise = self.base.model_copy(update={"precision": self._as_given.precision})
        settings, first = (self._own or Variation()).applied_to(precise), self.steps // 2
        unbroken = self._runner.run(settings, self.steps)
        resumed = self._runner.run(settings, first, self.steps - first)
        found, name = _differences(resumed, unbroken), f"stop after step {first} and resume"
        if not max(found) and resumed.weights == unbroken.weights:
            return LayoutResult(
                name, Verdict.SAME, *found, f"bit for bit, in {precise.precision.name}"
            )
        suspect = "state outside of parameters and buffers, or randomness that is not seeded?"
        return LayoutResult(name, Verdict.DIFFERENT, *found, suspect)

    def _suspect(self, settings: Settings) -> str:
        if self.findings.mixes_samples:
            return "a sample's loss depends on the others in its micro-batch"
        parallel = settings.parallel
        if isinstance(settings.optimizer, CustomOptimizer) and parallel.name != "ddp":
            return "does the optimizer's update of one parameter depend on the others?"
        if parallel.needs_plan:
            return "does the sharding plan fit the model?"
        return "does the model keep state between forward passes, or is training unstable?"


def _differences(run: ShortRun, other: ShortRun) -> tuple[float, float, float]:
    loss, norm = (run.difference(other, f"train/{key}") for key in ("loss", "grad_norm"))
    return loss, norm, run.difference(other, "val/loss")


def _local(settings: Settings, steps: int, ranks: int) -> Settings:
    """Returns the settings for one device here: a GPU if there are enough for every variation."""
    tree, given = settings.stored(), settings.hardware
    on_gpus = given.device != "cpu" and torch.cuda.device_count() >= ranks
    tree["hardware"] = {
        "name": "gpu" if on_gpus else "cpu",
        "micro_batch_size": given.micro_batch_size,
        "workers": given.workers,
    }
    tree["parallel"] = {"name": "ddp", "plan": tree["parallel"]["plan"]}
    # An odd count, so that the ranks get uneven shares.
    tree["eval"] |= {
        "at_start": False,
        "every": steps,
        "after": None,
        "max_samples": 2 * settings.train.batch_size + 1,
    }
    tree |= {"log": {"every": 1}, "checkpoint": {"every": None}, "wandb": {"mode": "disabled"}}
    tree |= {"compile": {}, "inspect": {}, "hub": {}}
    return validate(tree)


# The layouts that an experiment is tried on


@dataclass(frozen=True)
class Variation:
    """A layout to try, as changes to the settings of the reference run."""

    devices: int = 1
    parallel: dict[str, Any] = field(default_factory=dict)
    micro_batch: int | None = None
    """By default the largest that works, up to that of the run it is compared with."""

    def __str__(self) -> str:
        words = [
            f"parallel{'' if key == 'name' else f'.{key}'}={show(value)}"
            for key, value in self.parallel.items()
        ]
        words += [f"hardware.devices={self.devices}"] * (self.devices > 1)
        words += [f"hardware.micro_batch_size={self.micro_batch}"] * bool(self.micro_batch)
        return " ".join(words) or "one device"

    def applied_to(self, base: Settings) -> Settings:
        tree = base.stored()
        tree["parallel"] = {"name": "ddp", "plan": tree["parallel"]["plan"], **self.parallel}
        tree["hardware"] |= {"devices": self.devices, "micro_batch_size": self.micro_batch}
        if not self.micro_batch and isinstance(most := base.hardware.micro_batch_size, int):
            sizes = [layout.micro_batch for layout in make_layout(validate(tree)).smaller()]
            tree["hardware"]["micro_batch_size"] = next((s for s in sizes if s <= most), sizes[-1])
        return validate(tree)


def own_layout(settings: Settings) -> Variation | None:
    """Returns the experiment's own layout, with all nodes' devices on this machine."""
    parallel, layout = settings.parallel, make_layout(settings)
    usual = type(parallel)(name=parallel.name).model_dump(mode="json")
    stored = parallel.model_dump(mode="json", exclude={"plan"})
    keys = {key: value for key, value in stored.items() if value != usual[key]}
    if parallel.name != "ddp":
        keys = {"name": parallel.name, **keys}
    return Variation(layout.ranks, keys) if keys or layout.ranks > 1 else None


def variations(base: Settings, findings: Findings) -> Iterator[Variation]:
    """Yields the layouts that the batch and the model allow."""
    batch = base.train.batch_size
    smaller = [size for size in divisors(batch) if size < findings.micro_batch]
    candidates = [Variation(micro_batch=size) for size in smaller[-1:]]
    if ranks := next((count for count in (2, 3, 5) if batch % count == 0), None):
        candidates += [Variation(ranks, {"name": name}) for name in ("ddp", "zero", "fsdp")]
    for key in (key for key in DEGREES if key in findings.planned):
        candidates.append(Variation(2, {key: 2}))
    if {"tensor", "sequence"} <= set(findings.planned) and "context" in findings.planned:
        candidates.append(Variation(2, {"tensor": 2, "sequence": True}))
    candidates.append(Variation(parallel={"recompute": "full"}))
    for candidate in candidates:
        try:
            make_layout(candidate.applied_to(base), findings.limits)
        except UsageError:
            continue
        yield candidate
