"""One run on one rank, from its settings to its recorded result."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.job import Job, Predecessor, Submission
from evenstep.errors import UsageError
from evenstep.inputs.changes import changed_values
from evenstep.inputs.record import Inputs
from evenstep.inputs.tracing import TRACER
from evenstep.models import foreign_objections
from evenstep.parallel.world import World
from evenstep.runs.folder import RunFolder, check_record
from evenstep.runs.lock import raise_objections
from evenstep.runs.result import PEER_FAILED, Ending, Status
from evenstep.tracking.logs import FILE_ONLY, log_to_file, timed
from evenstep.train import summary
from evenstep.train.directory import RunDirectory, begin_attempt
from evenstep.train.evaluation import rehearse_custom_task
from evenstep.train.experiment import Experiment, Preparer
from evenstep.train.failures import report_failure
from evenstep.train.finding import Finder
from evenstep.train.inheritance import inherit
from evenstep.train.inspection import Inspector
from evenstep.train.memory import fitted
from evenstep.train.preprocessing import write_preprocessing
from evenstep.train.recorder import MainRecorder, Recorder
from evenstep.train.saving import Saver
from evenstep.train.starting import calibrate, restore, starting_progress
from evenstep.train.state import TrainState
from evenstep.train.timing import Timing
from evenstep.train.trainer import Trainer
from evenstep.train.workers import tuned_loader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchContext:
    """What a run needs from whoever started it."""

    started: float
    """The monotonic time from which `train.stop_after` counts."""
    signal: Callable[[], str | None]
    on_folder: Callable[[RunFolder], None]


class Run:
    def __init__(self, job: Job, world: World, launcher: LaunchContext) -> None:
        self._job, self._world, self._launcher = job, world, launcher
        submission = job.submission
        with timed("Loading the data"):
            code = submission.code if submission else None
            self._experiment = Preparer().prepare(job.settings, code)
        if submission:
            _check_is_as_queued(self._experiment, submission)
        if len(set(world.gather(repr([self._experiment.key, self._experiment.inputs.values])))) > 1:
            raise UsageError("The ranks see different data or code. Give every node the same.")
        if job.settings.parallel.needs_plan:
            self._experiment.check_model()
        self._experiment = fitted(self._experiment, world)
        self._custody: RunDirectory | None = None
        """Only the main rank has it."""
        self._predecessor: Predecessor | None = None
        self._recorder, self._progress = Recorder(), TrainState()

    def execute(self) -> Ending:
        with ExitStack() as cleanup:
            run_id, folder, record, earlier_ending = self._world.ask_main(
                lambda: self._take_folder(cleanup)
            )
            self._experiment = replace(self._experiment, found_id=run_id)
            self._launcher.on_folder(folder)
            if earlier_ending:
                if self._custody:
                    self._custody.remotes.finish()
                return earlier_ending
            cleanup.enter_context(log_to_file(folder.log, self._world.rank))
            try:
                self._inherit(folder)
                if self._experiment.has_targets:
                    cleanup.enter_context(TRACER.recording(folder.path, record))
                ending = self._train(folder)
            except UsageError as error:
                self._refuse(error)
                raise
            except (Exception, SystemExit) as error:
                ending = report_failure(error, self._world.rank, self._world.size, folder.path)
                if not self._world.is_main and ending.reason != PEER_FAILED:
                    # The main rank may be killed before it hears of this.
                    folder.record_failure(str(ending.reason), step=self._progress.step)
            self._recorder.end(self._progress, ending)
            if self._custody and (result := folder.read_result()):
                summary.conclude(self._job.settings, folder, result)
                self._custody.remotes.finish()
            return ending

    def _take_folder(self, cleanup: ExitStack) -> tuple[str, RunFolder, Inputs, Ending | None]:
        finder, submission = Finder(), self._job.submission
        found = finder.find(self._experiment)
        summary.report_edits(finder.renew(self._experiment, found))
        self._predecessor = found.predecessor
        run_id = submission.run_id if submission and not found.stored else found.run_id
        experiment = replace(self._experiment, found_id=run_id)
        custody = self._custody = RunDirectory(experiment, finder, found.folder, cleanup)
        ending = custody.prepare((*self._job.objections, *experiment.objections))
        return run_id, custody.folder, custody.record, ending

    def _inherit(self, folder: RunFolder) -> None:
        self._experiment = inherit(self._experiment, folder)
        raise_objections(self._experiment.objections, folder)
        self._world.anyone(False)  # Every rank has read preprocessing/ before it is written anew.

    def _train(self, folder: RunFolder) -> Ending:
        experiment, world, settings = self._experiment, self._world, self._job.settings
        store = CheckpointStore(folder.checkpoints, settings.checkpoint.prefix)
        checkpoint = world.ask_main(store.recover)
        progress = self._progress = starting_progress(experiment, checkpoint)
        if written := progress.record:
            accept_gaps = settings.log.accept_gaps
            world.ask_main(lambda: check_record(folder, written, progress.step, accept_gaps))
        loader = tuned_loader(experiment, world, progress)
        if self._custody:
            remotes = self._custody.remotes
            summary.report_lost_attempt(folder)
            result = begin_attempt(
                self._job, experiment, world, folder, progress.step, loader.workers
            )
            self._recorder = MainRecorder(experiment, folder, result, progress, remotes.saved)
            write_preprocessing(folder.preprocessing, experiment)
            summary.announce(self._job, experiment, folder, result, self._predecessor)
            remotes.start()

        with closing(Inspector(experiment, world, folder.inspection, progress)) as inspector:
            with timed("Building the model"):
                engine = experiment.build_engine(world, self._job.in_eval_mode, inspector.graphs)
            if not checkpoint and (objection := next(foreign_objections(engine.module), None)):
                raise UsageError(objection)
            with timed("Restoring"):
                restore(experiment, engine, checkpoint)
            inspector.write_sharding(engine)
            rehearse_custom_task(experiment, engine, loader)
            if experiment.plan.calibration_steps and not checkpoint:
                inspector.write_calibration(calibrate(experiment, engine, loader, progress))
            summary.report_start(engine, progress.step, is_resumed=checkpoint is not None)

            started, signal = self._launcher.started, self._launcher.signal
            pause_at = self._job.submission.pause_at if self._job.submission else None
            timing = Timing(experiment.plan, world, progress, started, signal, pause_at)
            recorder = self._recorder
            saver = Saver(
                engine,
                store,
                experiment,
                recorder,
                progress,
                checkpoint is not None,
                self._record_inputs,
            )
            with closing(saver):
                loop = Trainer(
                    experiment, engine, loader, progress, timing, recorder, saver, inspector
                )
                ending = loop.dry_run() if settings.inspect.dry_run else loop.run()
        if ending.status.is_final:  # The test split is read after the last checkpoint.
            self._record_inputs()
        return ending

    def _record_inputs(self) -> None:
        if self._experiment.has_targets:
            TRACER.flush()
            self._world.anyone(False)  # Every rank's journal is whole after this.
            if self._custody:
                self._custody.update_record()

    def _refuse(self, error: UsageError) -> None:
        """A mistake that shows only now leaves no folder behind, unless there is work in it."""
        log.error("%s", error, extra=FILE_ONLY)
        progress, claim = self._progress, self._custody.claim if self._custody else None
        if claim and claim.is_new and progress.step == progress.first_step:
            self._recorder.abandon()
            claim.discard()
        else:
            self._recorder.end(progress, Ending(Status.FAILED, str(error)))


def _check_is_as_queued(experiment: Experiment, submission: Submission) -> None:
    before, now = submission.fingerprints, experiment.fingerprints
    changes = [
        change.phrase for change in changed_values(submission.values, experiment.inputs.values)
    ]
    if before.data != now.data:
        changes = ["the data has changed"]
    elif submission.key != experiment.key:
        changes = [f"{'init.path' if before.init != now.init else 'model.pretrained'} has changed"]
    if changes:
        change = changes[0].replace("the ", "The ", 1)
        raise UsageError(f"{change} since this job was queued. Launch it again.")
