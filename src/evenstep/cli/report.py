import math
from pathlib import Path

from evenstep.cli.common import make_parser, print_text
from evenstep.errors import UsageError


def main(argv: list[str]) -> int:
    parser = make_parser("report")
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="runs, or folders of them (default: runs)",
    )
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    add("--by", default="optimizer", metavar="KEY", help="what a method is (default: optimizer)")
    add("--metric", metavar="NAME", help="what to choose by (default: the runs' eval.metric)")
    add("--mode", choices=["min", "max"], help="whether lower or higher is better")
    add("--target", type=float, metavar="VALUE", help="also say how soon the metric gets there")
    add("--heat-map", nargs=2, default=(), metavar="KEY", help="its rows and its columns")
    add("--superseded", action="store_true", help="also compare the runs of earlier code or inputs")
    add("--no-figures", action="store_true", help="only the page and the tables")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.target is not None and not math.isfinite(arguments.target):
        raise UsageError(f"--target {arguments.target}: give a value of the metric, such as 0.9.")

    from evenstep.report.comparison import Question
    from evenstep.report.tables import conclusion, printable
    from evenstep.report.writing import PAGE, compare, write_report
    from evenstep.runs.status import find_runs

    folders = [folder for path in arguments.paths or [Path("runs")] for folder in find_runs(path)]
    higher_is_better = arguments.mode == "max" if arguments.mode else None
    question = Question(
        arguments.by,
        arguments.metric,
        higher_is_better,
        arguments.target,
        tuple(arguments.heat_map),
        arguments.superseded,
    )
    comparison = compare(folders, question, may_fork=True)
    table = write_report(comparison, arguments.out, not arguments.no_figures)
    page = arguments.out / PAGE
    print_text(f"{printable(conclusion(comparison))}\n\n{table}\n\nThe report is {page}.")
    return 0
