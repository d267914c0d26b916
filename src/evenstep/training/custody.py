"""The main rank's charge of a run's folder and of its remote copies."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from evenstep.config.identity import run_id
from evenstep.errors import UsageError
from evenstep.inputs.record import Inputs
from evenstep.inputs.tracing import TRACER
from evenstep.remote.remotes import Remotes
from evenstep.runs.checkpoints import place_checkpoints
from evenstep.runs.claim import Claim, explaining_unwritable, raise_objections
from evenstep.runs.damage import check_ended_run
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Ending
from evenstep.tracking.tensorboard_mirror import TensorBoardMirror
from evenstep.training import summary
from evenstep.training.experiment import Experiment
from evenstep.training.finding import Finder, has_inputs
from evenstep.training.inheritance import inherit
from evenstep.training.inputs import write_record
from evenstep.training.preprocessing import Preprocessing, write_preprocessing


class Custody:
    def __init__(
        self, experiment: Experiment, finder: Finder, folder: RunFolder, cleanup: ExitStack
    ) -> None:
        """Locks the folder until `cleanup`."""
        self._experiment, self._settings = experiment, experiment.settings
        self._finder, self.record = finder, Inputs()
        self.claim = Claim(self._settings, folder, partial(finder.check, experiment))
        cleanup.callback(self.claim.release)
        self.folder = self.claim.folder
        self.remotes = Remotes(self._settings, self.folder, experiment.run_id)
        cleanup.callback(self.remotes.close)

    def prepare(self, objections: Sequence[str]) -> Ending | None:
        """Makes the folder ready for training, or returns the ending that the run has already."""
        settings, folder = self._settings, self.folder
        with self._discarding_if_refused():
            check_ended_run(folder, settings.log.accept_gaps)
            if self.remotes.prepare():
                self._finder.check(self._experiment, folder)  # If the store was down a moment ago.
            raise_objections(objections, folder)
        if result := folder.final_result():
            self._mend_descriptions()
            if self._finder.has_read_files and folder.inputs.exists():
                with suppress(OSError):  # With new stamps, the next check need not read them.
                    write_record(
                        settings, folder, self._finder.record_for(self._experiment, folder)
                    )
            TensorBoardMirror(settings, folder, result.run_id).close()
            summary.report_skip(settings, folder, result)
            return Ending(result.status, result.reason)
        with self._discarding_if_refused(), explaining_unwritable(settings):
            folder.write_settings(settings, self._experiment.run_id)
            if has_inputs(self._experiment):
                self.record = self._finder.record_for(self._experiment, folder)
                write_record(settings, folder, self.record)
        place_checkpoints(
            folder.checkpoints, settings.checkpoint.folder, settings.checkpoint.prefix
        )
        return None

    def update_record(self) -> None:
        """Adds what has been read since, before a checkpoint or a result can depend on it."""
        if TRACER.collect():
            write_record(self._settings, self.folder, TRACER.current)

    @contextmanager
    def _discarding_if_refused(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            if self.claim.is_new:
                self.claim.discard()
            raise

    def _mend_descriptions(self) -> None:
        """Those of an ended run, which are left as they are unless they are damaged."""
        experiment, folder, described = self._experiment, self.folder, None
        with suppress(UsageError):
            described = run_id(folder.read_settings(), experiment.fingerprints)
        if described != experiment.key:
            folder.write_settings(self._settings, experiment.run_id)
        try:
            Preprocessing.read(folder.preprocessing)
        except UsageError:
            write_preprocessing(folder.preprocessing, inherit(experiment, folder))
