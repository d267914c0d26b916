from typing import TYPE_CHECKING

from evenstep.cli.common import add_json, add_run, make_parser, stdout_to_stderr
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.runs.metrics import Row


def main(argv: list[str]) -> int:
    parser = make_parser("eval")
    add_run(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="other hardware, parallel, precision, data or task settings: hardware.devices=2",
    )
    parser.add_argument("--all", action="store_true", help="every checkpoint that the run has kept")
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.all and arguments.best:
        raise UsageError("--all includes the best. Give one of --all and --best.")

    from evenstep.compose.app import import_from_working_folder
    from evenstep.launch.evaluate import evaluate_run
    from evenstep.runs.files import strict_json
    from evenstep.runs.folder import reopen

    import_from_working_folder()
    with stdout_to_stderr():
        rows = evaluate_run(
            reopen(arguments.run, arguments.best), arguments.overrides, arguments.all
        )
    if rows is None:
        return 1
    if rows and arguments.json:
        print(strict_json(rows if arguments.all else rows[0], indent=2))
    elif rows:
        print(_table(rows))
    return 0


def _table(rows: "list[Row]") -> str:
    """A line for each metric, and a column for each checkpoint."""
    from evenstep.tracking.logs import format_number

    lines = [[key, *(format_number(row[key]) for row in rows)] for key in rows[0]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
