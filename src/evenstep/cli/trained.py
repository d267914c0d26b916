"""The commands that use a trained model: `eval`, `predict` and `export`."""

import csv
import io
import json
import math
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evenstep.cli.common import add_json, add_run, make_parser, print_text, stdout_to_stderr
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.inference.trained import TrainedRun
    from evenstep.runs.metrics import Row


_SAMPLING = {"max_tokens": (1, math.inf), "temperature": (0, 100), "seed": (0, 2**32 - 1)}


def _parser(command: str) -> ArgumentParser:
    parser = make_parser(command)
    add_run(parser)
    parser.add_argument("--ema", action="store_true", help="the average of callbacks.ema")
    return parser


def _open(arguments: Namespace) -> "TrainedRun":
    from evenstep.inference.trained import TrainedRun

    run = TrainedRun(arguments.run, arguments.best)
    if arguments.ema:
        if not (average := run.origin.other("ema")):
            raise _no_average(arguments.run)
        run.origin = average
    return run


def _no_average(run: Path) -> UsageError:
    return UsageError(f"--ema: {run} has no average. Train with +callbacks.ema.decay=0.999.")


def eval_command(argv: list[str]) -> int:
    parser = _parser("eval")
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
        run = reopen(arguments.run, arguments.best)
        if arguments.ema and "ema" not in run.folder.read_settings().callbacks:
            raise _no_average(arguments.run)
        rows = evaluate_run(run, arguments.overrides, arguments.all)
    if rows is None:
        return 1
    if arguments.ema:
        rows = [{k: v for k, v in row.items() if k == "step" or "_ema/" in k} for row in rows]
    if rows and arguments.json:
        print(strict_json(rows if arguments.all else rows[0], indent=2))
    elif rows:
        print(_metrics_table(rows))
    return 0


def _metrics_table(rows: "list[Row]") -> str:
    """Returns a table with a line for each metric, and a column for each checkpoint."""
    from evenstep.tracking.logs import format_number

    lines = [[key, *(format_number(row[key]) for row in rows)] for key in rows[0]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def predict_command(argv: list[str]) -> int:
    parser = _parser("predict")
    add = parser.add_argument
    add("input", metavar="INPUT", help="a file like the training data, images, or a text")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="how to read INPUT: data.encoding=cp1251")
    add("--out", type=Path, metavar="FILE", help="write a .csv, .jsonl or .json file")
    add("--max-tokens", type=int, metavar="N", help="the most to generate (default: 200)")
    add("--temperature", type=float, metavar="T", help="default: 0, always the likeliest token")
    add("--seed", type=int, help="for a temperature above 0 (default: 0)")
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)
    given = {key: value for key in _SAMPLING if (value := getattr(arguments, key)) is not None}
    for key, value in given.items():
        if not _SAMPLING[key][0] <= value <= _SAMPLING[key][1]:
            raise UsageError(f"--{key.replace('_', '-')} {value} is out of range.")
    if "seed" in given and not given.get("temperature"):
        raise UsageError("--seed has no effect on the likeliest token. Add --temperature 0.8.")
    out = arguments.out
    if out and (out.suffix.lower() not in (".csv", ".jsonl", ".json") or not out.parent.is_dir()):
        raise UsageError(f"--out {out}: name a .csv, .jsonl or .json file in a folder that exists.")
    if out and out.exists():
        raise UsageError(f"--out {out} exists already. Choose another name, or remove it.")

    from evenstep.compose.app import import_from_working_folder
    from evenstep.compose.overrides import parse
    from evenstep.inference.prediction import input_settings, predict
    from evenstep.runs.files import write_text
    from evenstep.train.generation import Sampling

    if words := [word for word in arguments.overrides if "=" not in word]:
        raise UsageError(f"{words[0]}: INPUT is one argument. Put quotes around a text or a glob.")
    reading = input_settings({o.key_or_group: o.value() for o in map(parse, arguments.overrides)})
    import_from_working_folder()
    with stdout_to_stderr():
        run = _open(arguments)
        rows = list(predict(run, arguments.input, Sampling(**given) if given else None, reading))
    if out:
        write_text(out, _format_rows(rows, out.suffix.lower()))
        print(f"Wrote {len(rows):,} to {out}.", file=sys.stderr)
    if arguments.json:
        print(_format_rows(rows, ".json"), end="")
    elif not out:
        is_one_text = len(rows) == 1 and list(rows[0]) == ["prompt", "completion"]
        print_text(
            rows[0]["completion"] + "\n" if is_one_text else _format_rows(rows, ".csv"), end=""
        )
    return 0


def _format_rows(rows: list[dict[str, Any]], kind: str) -> str:
    from evenstep.runs.files import strict_json

    if kind == ".json":
        return strict_json(rows, indent=2) + "\n"
    if kind == ".jsonl":
        return "".join(f"{strict_json(row)}\n" for row in rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(
        [json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows
    )
    return text.getvalue()


def export_command(argv: list[str]) -> int:
    parser = _parser("export")
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a new folder, or a .safetensors or .pt file")
    add("--merge", action="store_true", help="add LoRA's adapters into the weights")
    arguments = parser.parse_args(argv)

    from evenstep.inference.export import export

    line = export(_open(arguments), arguments.out, arguments.merge)
    print(f"Wrote {arguments.out}. To load it:\n  {line}")
    return 0
