from pathlib import Path

from evenstep.cli.common import make_parser


def main(argv: list[str]) -> int:
    parser = make_parser("sync")
    parser.add_argument("path", type=Path, metavar="PATH", help="a run, or a folder of runs")
    arguments = parser.parse_args(argv)

    from evenstep.remote import syncing
    from evenstep.runs.status import find_runs
    from evenstep.tracking import wandb_sync

    folders = find_runs(arguments.path)
    return 0 if all([wandb_sync.sync(folders), syncing.sync(folders)]) else 1
