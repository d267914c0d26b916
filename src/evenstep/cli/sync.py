from pathlib import Path

from evenstep.cli.common import make_parser


def main(argv: list[str]) -> int:
    parser = make_parser("sync")
    parser.add_argument("path", type=Path, metavar="PATH", help="a run, or a folder of runs")
    arguments = parser.parse_args(argv)

    from evenstep.runs.status import find_runs
    from evenstep.tracking.wandb_sync import sync

    return 0 if sync(find_runs(arguments.path)) else 1
