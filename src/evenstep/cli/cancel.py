from pathlib import Path

from evenstep.cli.common import make_parser


def main(argv: list[str]) -> int:
    parser = make_parser("cancel")
    parser.add_argument("path", type=Path, metavar="PATH", help="a run, or a folder of runs")
    arguments = parser.parse_args(argv)

    from evenstep.config.wording import counted
    from evenstep.runs.status import cancel, find_runs

    cancelled, out_of_reach = cancel(find_runs(arguments.path))
    if cancelled:
        print(f"Cancelled {counted(cancelled, 'job')}. Those that were running save and pause.")
    for message in out_of_reach:
        print(message)
    if not cancelled and not out_of_reach:
        print(f"Nothing is queued or running in {arguments.path}.")
    return int(bool(out_of_reach))
