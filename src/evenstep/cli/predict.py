import csv
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

from evenstep.cli.common import add_json, add_run, make_parser, print_text, stdout_to_stderr
from evenstep.errors import UsageError
from evenstep.runs.files import strict_json, write_text

_SAMPLING = {"max_tokens": (1, math.inf), "temperature": (0, 100), "seed": (0, 2**32 - 1)}


def main(argv: list[str]) -> int:
    parser = make_parser("predict")
    add_run(parser)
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
    from evenstep.inference.generation import Sampling
    from evenstep.inference.prediction import input_settings, predict
    from evenstep.inference.trained import TrainedRun

    if words := [word for word in arguments.overrides if "=" not in word]:
        raise UsageError(f"{words[0]}: INPUT is one argument. Put quotes around a text or a glob.")
    reading = input_settings({o.key_or_group: o.value() for o in map(parse, arguments.overrides)})
    import_from_working_folder()
    with stdout_to_stderr():
        run = TrainedRun(arguments.run, arguments.best)
        rows = list(predict(run, arguments.input, Sampling(**given) if given else None, reading))
    if out:
        write_text(out, _formatted(rows, out.suffix.lower()))
        print(f"Wrote {len(rows):,} to {out}.", file=sys.stderr)
    if arguments.json:
        print(_formatted(rows, ".json"), end="")
    elif not out:
        is_one_text = len(rows) == 1 and list(rows[0]) == ["prompt", "completion"]
        print_text(
            rows[0]["completion"] + "\n" if is_one_text else _formatted(rows, ".csv"), end=""
        )
    return 0


def _formatted(rows: list[dict[str, Any]], kind: str) -> str:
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
