"""`-m`, and a single run that goes to Slurm."""

import logging
from functools import partial

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.compose.composer import explaining_errors
from evenstep.compose.sources import PRIMARY
from evenstep.errors import UsageError
from evenstep.launch.conclusion import conclude
from evenstep.launch.dispatcher import Dispatcher
from evenstep.launch.launcher import SweeperTask
from evenstep.launch.points import place
from evenstep.launch.seats import given_seat
from evenstep.launch.stock import run_with_stock_launcher
from evenstep.launch.trials import Trials
from evenstep.launch.worker import JobFailedError
from evenstep.runs.result import Status
from evenstep.runs.status import survey
from evenstep.sweep.definition import Sweep, define_sweep, names_a_sweep

log = logging.getLogger(__name__)


def multirun(app: App, is_single: bool = False) -> int:
    """The exit code."""
    if given_seat():
        raise UsageError("Sweeps and Slurm jobs start their own ranks. Leave torchrun or srun out.")
    config = None if names_a_sweep(app.overrides) else app.hydra_config_if_set(app.overrides)
    if config and config.hydra.runtime.choices["hydra/sweeper"] != "basic":
        return _hand_over_to_sweeper(app)
    sweep, config = read_sweep(app)
    if config is None:
        return _run(app, sweep, None, is_single)
    with explaining_errors():
        HydraConfig.instance().set_config(config)
        callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=PRIMARY)
    is_ours = config.hydra.runtime.choices["hydra/launcher"] == "evenstep"
    code = _run(app, sweep, None if is_ours else config, is_single)
    callbacks.on_multirun_end(config=config, config_name=PRIMARY)
    return code


def read_sweep(app: App) -> tuple[Sweep, DictConfig | None]:
    """With Hydra's config, if the user has set something of Hydra's own."""
    sweep = define_sweep(app)
    config = app.hydra_config_if_set(list(sweep.fixed))
    if config is not None:
        if (sweeper := config.hydra.runtime.choices["hydra/sweeper"]) != "basic":
            raise UsageError(f"hydra/sweeper={sweeper} chooses its own points. Leave it out here.")
        params = config.hydra.sweeper.params or {}
        sweep = define_sweep(app, [f"{key}={values}" for key, values in params.items()])
    return sweep, config


def _run(app: App, sweep: Sweep, stock_config: DictConfig | None, is_single: bool) -> int:
    stock = partial(run_with_stock_launcher, app, stock_config) if stock_config else None
    dispatcher = Dispatcher(sweep.size(), stock)
    if sweep.search or sweep.halving:
        trials = Trials(app, sweep, dispatcher)
        trials.run()
        placement, is_complete = trials.placement, trials.is_complete
        states = survey([point.folder for point in placement.points], needs_slurm=False)
    else:
        placement = place(app, sweep, sweep.choices())
        for note in dict.fromkeys(note for point in placement.points for note in point.job.notes):
            log.info("Note: %s", note)
        for message in placement.superseded():
            log.warning("%s", message)
        states = dispatcher.run(placement.points) if placement.points else []
        is_complete = all(state.status.is_final or state.status.is_active for state in states)
    is_uploaded = dispatcher.upload(placement.points, states)
    conclude(placement, states, is_complete)
    bad = {Status.FAILED, Status.DIVERGED} if is_single else {Status.FAILED}
    if not is_uploaded:
        return 1
    return int(bool(placement.crashed or placement.refused or bad & {s.status for s in states}))


def _hand_over_to_sweeper(app: App) -> int:
    """Another sweeper chooses the points, and calls a launcher with them."""
    try:
        app.hydra.multirun(PRIMARY, SweeperTask(app), app.overrides)
    except JobFailedError as error:
        log.error("A job failed: %s", error)
        return 1
    return 0
