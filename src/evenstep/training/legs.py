"""The entry in result.json for each start of a run."""

import socket
from datetime import UTC, datetime
from pathlib import Path

import torch

from evenstep.config.degrees import DEGREES
from evenstep.config.identity import settings_id
from evenstep.config.job import Job, recorded_arguments
from evenstep.engine.world import World
from evenstep.runs.folder import RunFolder
from evenstep.runs.provenance import git_commit, slurm_job_id, versions
from evenstep.runs.result import Leg, Result, new_wandb_id, now
from evenstep.training.experiment import Experiment


def begin_leg(
    job: Job, experiment: Experiment, world: World, folder: RunFolder, step: int, workers: int
) -> Result:
    layout, fingerprints, device = experiment.plan.layout, experiment.fingerprints, world.device
    earlier = folder.read_result()
    leg = Leg(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        first_step=step,
        last_step=step,
        host=socket.gethostname(),
        slurm_job=slurm_job_id(),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        parallel=job.settings.parallel.name,
        data_parallel=layout.data_parallel,
        **{key: getattr(layout.parallel, key) for key in DEGREES},
        nodes=layout.nodes,
        devices=layout.devices,
        micro_batch=layout.micro_batch,
        accumulation=layout.accumulation,
        threads=torch.get_num_threads(),
        workers=workers,
        versions=versions(torch=str(torch.__version__)),
        commit=git_commit(),
        code_fingerprint=fingerprints.code,
        edits=earlier.edits if earlier else [],
    )
    return Result(
        run_id=experiment.run_id,
        steps=experiment.plan.steps,
        data_fingerprint=fingerprints.data,
        code_fingerprint=fingerprints.code,
        init_fingerprint=fingerprints.init,
        inherits=bool(
            fingerprints.init and experiment.inheritance and experiment.inheritance.earlier
        ),
        model_fingerprint=fingerprints.model,
        settings_id=settings_id(job.settings),
        is_revision=experiment.run_id != experiment.key,
        requested=now(),
        versions=leg.versions,
        commit=leg.commit,
        arguments=list(recorded_arguments(job)),
        workdir=str(Path.cwd()),
        wandb_id=earlier.wandb_id if earlier else new_wandb_id(experiment.run_id),
        legs=[*(earlier.legs if earlier else []), leg],
    )
