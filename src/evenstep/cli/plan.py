import json
from typing import TYPE_CHECKING, Any

from evenstep.cli.common import add_json, add_overrides, make_parser, stdout_to_stderr
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.compose.app import App


def main(argv: list[str]) -> int:
    parser = make_parser("plan")
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="preview a sweep's jobs")
    parser.add_argument(
        "--memory", action="store_true", help="estimate memory and FLOPs, and find layouts that fit"
    )
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)

    from evenstep.compose.app import App
    from evenstep.compose.overrides import parse

    app = App(arguments.overrides, arguments.config_dir)
    has_lists = any(parse(text).is_sweep_override() for text in app.overrides)
    is_sweep = arguments.multirun or has_lists or app.asks_for_sweep()
    if is_sweep and arguments.memory:
        raise UsageError(
            "--memory plans one run, and this is a sweep. Give one value for each key."
        )
    with stdout_to_stderr():
        numbers, words = _plan_sweep(app) if is_sweep else _plan_run(app, arguments.memory)
    print(json.dumps(numbers, indent=2) if arguments.json else words)
    return 0


def _plan_run(app: "App", with_memory: bool) -> tuple[Any, str]:
    from evenstep.config.description import describe
    from evenstep.config.layout import make_layout
    from evenstep.runs.claim import raise_objections
    from evenstep.tracking.logs import labelled

    job = app.job(app.overrides)
    make_layout(job.settings)

    from evenstep.cli.memory_report import report_memory
    from evenstep.memory.devices import capacity_of
    from evenstep.train.experiment import Preparer
    from evenstep.train.finding import Finder
    from evenstep.train.inheritance import inherit
    from evenstep.train.memory import Forecast, fitted

    experiment = Preparer().prepare(job.settings)
    experiment.check_model()
    forecast = Forecast(experiment, capacity_of(job.settings.hardware)) if with_memory else None
    experiment = experiment.laid_out(forecast.chosen()) if forecast else fitted(experiment)
    found = Finder().find(experiment)
    folder = found.folder
    experiment = inherit(experiment, None if job.settings.fresh else folder)
    notes = [*job.notes, *experiment.cautions()]
    notes += [found.predecessor.explain()] if found.predecessor else []
    raise_objections((*job.objections, *experiment.objections), folder)
    result = folder.read_result()
    state = f" ({result.status} at step {result.step:,})" if result else ""
    lines = describe(job.settings, experiment.plan, experiment.data.summary) | {
        "folder": folder.shown() + state
    }
    words = labelled(f"{job.settings.name}, run {found.run_id}", lines)
    numbers: dict[str, Any] = experiment.plan.numbers() | {
        "run_id": found.run_id,
        "notes": notes,
    }
    if forecast:
        memory, more_words = report_memory(forecast, experiment.plan.layout)
        numbers, words = numbers | {"memory": memory}, f"{words}\n{more_words}"
    return numbers, "\n".join([words, *(f"Note: {note}" for note in notes)])


def _plan_sweep(app: "App") -> tuple[Any, str]:
    from evenstep.launch.multirun import preview

    return preview(app)
