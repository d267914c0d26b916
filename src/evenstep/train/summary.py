"""What a run says at its start and at its end."""

import logging
import shlex

from evenstep.config.description import describe
from evenstep.config.identity import differences
from evenstep.config.job import Job, Predecessor
from evenstep.config.precision import HalfPrecision
from evenstep.config.settings import Settings
from evenstep.config.wording import as_override, clock, counted
from evenstep.engine.engine import Engine
from evenstep.errors import UsageError
from evenstep.runs.checkpoints import saved_in
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import DRY_RUN, Result, Status
from evenstep.tracking.logs import format_metrics, format_number, labelled
from evenstep.train.experiment import Experiment

log = logging.getLogger(__name__)


def announce(
    job: Job,
    experiment: Experiment,
    folder: RunFolder,
    result: Result,
    predecessor: Predecessor | None,
) -> None:
    leg = result.legs[-1]
    hardware = f"{leg.nodes * leg.devices} × {leg.device}, {counted(leg.threads, 'thread')}"
    if leg.workers:
        hardware += f" and {counted(leg.workers, 'worker')}"
    lines = describe(job.settings, experiment.plan, experiment.data.summary)
    lines |= {
        "hardware": hardware + " each" * (leg.nodes * leg.devices > 1),
        "folder": folder.shown(),
    }
    log.info(labelled(f"{job.settings.name}, run {result.run_id}", lines))
    notes = [*job.notes, *experiment.cautions()]
    if job.settings.precision.name == "tf32" and leg.device == "cpu":
        notes.append("precision=tf32 needs a GPU. On the CPU it computes as fp32 does.")
    precision = job.settings.precision
    half = precision if isinstance(precision, HalfPrecision) else None
    if half and (half.tf32 or not half.reduced_sums) and leg.device == "cpu":
        notes.append("precision.tf32 and precision.reduced_sums choose GPU kernels only.")
    offloads = (
        job.settings.parallel.offload_activations or experiment.plan.layout.offloads_parameters
    )
    if offloads and leg.device == "cpu":
        notes.append("Offloading frees a GPU's memory. On the CPU it saves none.")
    if predecessor:
        log.warning("%s", predecessor.explain())
    for note in notes:
        log.info("Note: %s", note)


def report_edits(edits: list[str]) -> None:
    if edits:
        log.info("Keeping the stored run, although %s.", "; ".join(edits))


def report_lost_attempt(folder: RunFolder) -> None:
    """A start whose processes were all killed at once could not say so itself."""
    result = folder.read_result()
    if result and result.status is Status.RUNNING and result.legs:
        leg = result.legs[-1]
        where = f"on {leg.host}" + f" as Slurm job {leg.slurm_job}" * bool(leg.slurm_job)
        log.info("The last start, %s, was killed or lost its machine or disk.", where)


def report_start(engine: Engine, step: int, is_resumed: bool) -> None:
    total, trained = engine.parameter_count, engine.trained_count
    size = f"{total:,}" if trained == total else f"{trained:,} of {total:,}"
    verb = "Resuming" if is_resumed else "Starting"
    log.info("%s at step %s, training %s parameters.", verb, f"{step:,}", size)


def conclude(settings: Settings, folder: RunFolder, result: Result) -> None:
    position = f"{result.status.capitalize()} at step {result.step:,}" + (
        f" of {result.steps:,}" if result.steps else ""
    )
    seconds = clock(result.metrics.get("seconds") or 0)
    title = f"{position}, after {seconds} of training" + (
        f": {result.reason}." if result.reason else "."
    )
    lines = {
        split: format_metrics(result.metrics, f"{split}/") for split in ("train", "val", "test")
    }
    if best := result.best:
        lines["best"] = f"{best.metric} {format_number(best.value)} at step {best.step:,}"
    lines["folder"] = folder.shown()
    if result.status is Status.DIVERGED:
        lines["next"] = "Try a lower optimizer.lr, a scheduler.warmup or train.clip_norm=1."
    elif result.reason == DRY_RUN:
        lines["next"] = f"A step works. Without {DRY_RUN}, the same command trains."
    elif result.status is not Status.FINISHED:
        run_dir = shlex.quote(as_override("run_dir", folder.shown()))
        place = f" with fresh=false {run_dir}" * settings.fresh
        has_saved = bool(saved_in(folder.checkpoints))
        then = "goes on from the last checkpoint" if has_saved else "starts it again"
        lines["next"] = f"The same command{place} {then}."
    log.info(labelled(title, {label: text for label, text in lines.items() if text}))


def report_skip(settings: Settings, folder: RunFolder, result: Result) -> None:
    log.info("Run %s has already %s, so nothing is trained.", result.run_id, result.status)
    conclude(settings, folder, result)
    try:
        before, now = folder.read_settings().stored(), settings.stored()
    except UsageError:
        before = now = {}
    if changes := differences(before, now):
        log.info("Note: %s. That makes it no other run.", "; ".join(changes))
    log.info("To train it again beside this one, add fresh=true.")
