import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.cli.common import add_json, make_parser, stdout_to_stderr

if TYPE_CHECKING:
    from evenstep.runs.folder import RunFolder
    from evenstep.runs.status import RunState


def main(argv: list[str]) -> int:
    parser = make_parser("status")
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="a run or a folder of runs; default: runs",
    )
    add_json(parser)
    arguments = parser.parse_args(argv)

    from evenstep.runs.status import find_runs, survey
    from evenstep.runs.versions import successors
    from evenstep.tracking.board import tally

    path = arguments.path or Path("runs")
    with stdout_to_stderr():
        folders = find_runs(path) if arguments.path or path.exists() else []
        states = survey(folders, needs_slurm=False)
    newer = successors((state.folder, state.result) for state in states)
    if arguments.json:
        rows = [
            {
                "run_dir": str(s.folder.path),
                "status": s.status,
                "step": s.step,
                "detail": ". ".join(filter(None, (s.detail, s.unsent))) or None,
                "unsent": bool(s.unsent),
                "superseded_by": str(newer[s.folder].path) if s.folder in newer else None,
            }
            for s in states
        ]
        print(json.dumps(rows, indent=2))
    elif states:
        print(_table(states, newer))
        current = Counter(state.status for state in states if state.folder not in newer)
        print(f"{tally(current)}{f'; {len(newer):,} superseded' * bool(newer)}.")
    else:
        print(f"There are no runs in {path}.")
    return 0


def _table(states: list["RunState"], newer: dict["RunFolder", "RunFolder"]) -> str:
    states = sorted(states, key=lambda state: (state.folder.path.parent, tuple(state.arguments)))
    arguments = [state.arguments for state in states]
    known = [set(given) for given in arguments if given]
    common = set.intersection(*known) if len(known) > 1 else set()
    current = set(newer.values())
    rows = [("run", "status", "step", "settings", "result")]
    for state, given in zip(states, arguments, strict=True):
        steps = f"/{state.result.steps:,}" if state.result and state.result.steps else ""
        own = " ".join(text.lstrip("+") for text in given if text not in common)
        version = "current" if state.folder in current else ""
        if successor := newer.get(state.folder):
            version = f"superseded by {successor.path.name}"
        remark = "; ".join(filter(None, [_remark(state), version, state.unsent]))
        rows.append((state.folder.shown(), state.status, f"{state.step:,}{steps}", own, remark))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<><<", widths, strict=True))
    return "\n".join(line.format(*map(str, row)).rstrip() for row in rows)


def _remark(state: "RunState") -> str:
    from evenstep.tracking.logs import format_number

    result = state.result
    if state.status == "finished" and result and result.best:
        return f"{result.best.metric} {format_number(result.metrics.get(result.best.metric))}"
    return (state.detail or "").partition("\n")[0]
