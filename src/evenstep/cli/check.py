import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.cli.common import add_json, add_overrides, make_parser
from evenstep.config.wording import counted
from evenstep.errors import UsageError, listing
from evenstep.runs.files import strict_json

if TYPE_CHECKING:
    from evenstep.check.layouts import Check, Comparison

_NAME_WIDTH = 48


def main(argv: list[str]) -> int:
    parser = make_parser("check")
    add_overrides(parser)
    parser.add_argument("--steps", type=int, default=4, help="how many to compare (default: 4)")
    add_json(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.steps < 2:
        raise UsageError(
            f"--steps {arguments.steps}: an update shows in the next step. Use 2 or more."
        )

    from evenstep.compose.app import App
    from evenstep.compose.overrides import parse
    from evenstep.launch.jobs import warm_up
    from evenstep.launch.ranks import external_rank

    app = App(arguments.overrides, arguments.config_dir)
    if app.asks_for_sweep() or any(parse(text).is_sweep_override() for text in app.overrides):
        raise UsageError("check takes one run, and this is a sweep. Give one value for each key.")
    if external_rank():
        raise UsageError("check starts its own ranks. Run it without torchrun or srun.")
    settings = app.job(app.overrides).settings
    in_fp64 = not any(parse(text).key_or_group == "precision" for text in app.overrides)
    warm_up(for_any_job=True)

    from evenstep.check.layouts import Check
    from evenstep.check.trials import TrialError

    with tempfile.TemporaryDirectory(prefix="evenstep-check-") as folder:
        try:
            check = Check(settings, arguments.steps, in_fp64, Path(folder))
        except TrialError as error:
            if isinstance(error.__cause__, UsageError):
                raise error.__cause__ from None
            print(f"On one device the experiment {error}", file=sys.stderr)
            return 1
        rows = list(check.comparisons()) if arguments.json else _print_as_they_come(check)
    is_fine = all(row.verdict in ("same", "expected") for row in rows)
    if arguments.json:
        found = {
            "ok": is_fine,
            "steps": check.steps,
            "precision": check.base.precision.name,
            "tolerance": check.tolerance,
            "comparisons": [asdict(row) for row in rows],
            "causes": check.findings.causes,
            "notes": check.notes,
        }
        print(strict_json(found, indent=2))
    else:
        print("\n".join(_conclusion(check, rows)))
    return 0 if is_fine else 1


def _print_as_they_come(check: "Check") -> "list[Comparison]":
    base, rows = check.base, []
    print(
        f"{base.name}: {counted(check.steps, 'step')} in {base.precision.name} on the "
        f"{base.hardware.device.upper()}, against one device at micro-batch "
        f"{base.hardware.micro_batch_size}\n"
        f"  {'largest relative difference':<{_NAME_WIDTH}} {'loss':>6} {'norm':>6} {'val':>6}"
    )
    for row in check.comparisons():
        rows.append(row)
        numbers = (
            "" if x is None else f"{x:.0e}" if x else "0"
            for x in (row.loss, row.grad_norm, row.val_loss)
        )
        name = row.name if len(row.name) <= _NAME_WIDTH else f"{row.name}\n  {'':{_NAME_WIDTH}}"
        verdict = (
            row.remark
            if row.verdict == "failed"
            else row.verdict + f": {row.remark}" * bool(row.remark)
        )
        print(
            f"  {name:<{_NAME_WIDTH}} {' '.join(f'{x:>6}' for x in numbers)}  {verdict}", flush=True
        )
    return rows


def _conclusion(check: "Check", rows: "list[Comparison]") -> list[str]:
    lines = [f"Note: {note}" for note in check.notes]
    verdicts = [row.verdict for row in rows]
    if "expected" in verdicts:
        for cause, modules in check.findings.causes.items():
            names = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in modules)
            lines.append(f"Depends on the layout: {cause} in {listing(names, 4)}.")
    if faults := sum(verdict in ("different", "failed") for verdict in verdicts):
        return [*lines, f"{faults} of {len(rows)} did not take the same steps."]
    return [
        *lines,
        f"{'Apart from that, all' if 'expected' in verdicts else 'All'} take the same steps.",
    ]
