import json
from typing import TYPE_CHECKING, Any

from evenstep.cli.common import add_json, add_overrides, make_parser, stdout_to_stderr

if TYPE_CHECKING:
    from evenstep.compose.app import App


def main(argv: list[str]) -> int:
    parser = make_parser("plan")
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="preview a sweep's jobs")
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)

    from evenstep.compose.app import App
    from evenstep.compose.overrides import parse

    app = App(arguments.overrides, arguments.config_dir)
    has_lists = any(parse(text).is_sweep_override() for text in app.overrides)
    is_sweep = arguments.multirun or has_lists or app.asks_for_sweep()
    with stdout_to_stderr():
        numbers, words = _plan_sweep(app) if is_sweep else _plan_run(app)
    print(json.dumps(numbers, indent=2) if arguments.json else words)
    return 0


def _plan_run(app: "App") -> tuple[Any, str]:
    from evenstep.config.layout import make_layout
    from evenstep.config.wording import describe
    from evenstep.runs.claim import folder_of
    from evenstep.tracking.logs import labelled

    job = app.job(app.overrides)
    make_layout(job.settings)

    from evenstep.training.experiment import Preparer

    experiment = Preparer().prepare(job.settings)
    experiment.check_model()
    notes = [*job.notes, *experiment.cautions()]
    folder = folder_of(job.settings, experiment.run_id)
    result = folder.read_result()
    state = f" ({result.status} at step {result.step:,})" if result else ""
    lines = describe(job.settings, experiment.plan) | {"folder": folder.shown() + state}
    words = labelled(f"{job.settings.name}, run {experiment.run_id}", lines)
    numbers = experiment.plan.numbers() | {"run_id": experiment.run_id, "notes": notes}
    return numbers, "\n".join([words, *(f"Note: {note}" for note in notes)])


def _plan_sweep(app: "App") -> tuple[Any, str]:
    from evenstep.launch.preview import preview

    return preview(app)
