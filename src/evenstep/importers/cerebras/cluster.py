"""The devices, and the requests to the appliance's queue as requests to Slurm."""

import shlex

from evenstep.importers.cerebras.loop import target_device
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

_NICENESS = {"p1": 0, "p2": 100, "p3": 200}


def convert(source: Source, draft: Draft) -> None:
    device = target_device(source)
    draft["hardware"] = "auto" if device == "csx" else device
    draft["parallel"] = "ddp"
    draft["parallel.sync_batch_norm"] = source.flag("sync_batchnorm")
    if source.text("dist_backend", "nccl") == "gloo":
        draft["parallel.backend"] = "gloo"
    requests = {key: value for key, value in _requests(source, draft).items() if value}
    if requests:
        draft["hardware"] = "slurm_cpu" if device == "cpu" else "slurm_gpu"
        draft.settings |= {f"hardware.{key}": value for key, value in requests.items()}
        draft.assume(
            "The file makes requests to a cluster, so the run is submitted to Slurm. "
            "hardware=auto runs it on this machine."
        )


def _requests(source: Source, draft: Draft) -> dict[str, object]:
    seconds = source.positive("job_time_sec")
    priority = source.choice("job_priority", _NICENESS, None)
    # One job compiles and then trains, and holds the workers too.
    memory = max(source.positive(f"{job}_crd_memory_gi") or 0 for job in ("compile", "execute"))
    workers = (source.positive("num_workers_per_csx") or 1) * draft["hardware.devices"]
    memory += (source.positive("wrk_memory_gi") or 0) * workers
    paths = shlex.quote(":".join(folders)) if (folders := source.words("python_paths")) else None
    return {
        "partition": source.text("mgmt_namespace", None),
        "time": seconds and f"{seconds}s",
        "memory": memory and f"{memory}G",
        "comment": ",".join(source.words("job_labels")),
        "sbatch": priority and {"nice": _NICENESS[priority]},
        "setup": paths and [f'export PYTHONPATH={paths}:"$PYTHONPATH"'],
    }
