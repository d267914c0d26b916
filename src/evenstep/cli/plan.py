import json
from typing import TYPE_CHECKING, Any

from evenstep.cli.common import add_json, add_overrides, make_parser, stdout_to_stderr

if TYPE_CHECKING:
    from evenstep.training.experiment import Experiment


def main(argv: list[str]) -> int:
    parser = make_parser("plan")
    add_overrides(parser)
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)

    from evenstep.config.layout import make_layout
    from evenstep.config.wording import describe
    from evenstep.launch.app import App
    from evenstep.runs.claim import folder_of
    from evenstep.tracking.logs import labelled

    app = App(arguments.overrides, arguments.config_dir)
    job = app.job(app.overrides)
    make_layout(job.settings)
    with stdout_to_stderr():
        from evenstep.training.experiment import prepare

        experiment = prepare(job.settings)
    notes = [*job.notes, *experiment.cautions()]
    if arguments.json:
        print(json.dumps(_numbers(experiment) | {"notes": notes}, indent=2))
        return 0
    folder = folder_of(job.settings, experiment.run_id)
    result = folder.read_result()
    state = f" ({result.status} at step {result.step:,})" if result else ""
    lines = describe(job.settings, experiment.plan) | {"folder": folder.shown() + state}
    print(labelled(f"{job.settings.name}, run {experiment.run_id}", lines))
    for note in notes:
        print(f"Note: {note}")
    return 0


def _numbers(experiment: "Experiment") -> dict[str, Any]:
    plan = experiment.plan
    return {
        "steps": plan.steps,
        "steps_per_epoch": plan.epoch.steps,
        "global_batch": plan.epoch.batch,
        "micro_batch": plan.layout.micro_batch,
        "accumulation": plan.layout.accumulation,
        "data_parallel": plan.layout.data_parallel,
        "warmup_steps": plan.warmup_steps,
        "run_id": experiment.run_id,
    }
