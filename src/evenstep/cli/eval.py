from pathlib import Path

from evenstep.cli.common import add_json, make_parser, stdout_to_stderr


def main(argv: list[str]) -> int:
    parser = make_parser("eval")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a checkpoint in it")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="other hardware, precision, data or task settings, such as hardware.devices=2",
    )
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the last")
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)

    from evenstep.compose.app import import_from_working_folder
    from evenstep.launch.evaluate import evaluate_run
    from evenstep.runs.files import strict_json
    from evenstep.tracking.logs import format_number

    import_from_working_folder()
    with stdout_to_stderr():
        metrics = evaluate_run(arguments.run, arguments.overrides, arguments.best)
    if metrics is None:
        return 1
    if metrics and arguments.json:
        print(strict_json(metrics, indent=2))
    elif metrics:
        width = max(map(len, metrics))
        print(
            "\n".join(f"{key:<{width}}  {format_number(value)}" for key, value in metrics.items())
        )
    return 0
