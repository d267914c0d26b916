"""`evenstep check`: takes a few real steps of one experiment on many layouts, and compares them.

torch is imported only once the settings have been validated.
"""

import sys
import tempfile
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.compose.app import App
from evenstep.compose.overrides import parse
from evenstep.config.wording import counted
from evenstep.errors import UsageError
from evenstep.launch.jobs import preload
from evenstep.launch.ranks import external_rank
from evenstep.runs.files import strict_json

if TYPE_CHECKING:
    from evenstep.check.layouts import Check, LayoutResult


_NAME_WIDTH = 48


def run_check(app: App, steps: int, as_json: bool) -> int:
    """Checks the command line's experiment, prints the results, and returns the exit code."""
    if app.asks_for_sweep() or app.lists_values():
        raise UsageError("check takes one run, and this is a sweep. Give one value for each key.")
    if external_rank():
        raise UsageError("check starts its own ranks. Run it without torchrun or srun.")
    settings = app.job(app.overrides).settings
    in_fp64 = not any(parse(text).key_or_group == "precision" for text in app.overrides)
    preload(for_any_job=True)

    from evenstep.check.layouts import Check
    from evenstep.check.short_runs import ShortRunError

    with tempfile.TemporaryDirectory(prefix="evenstep-check-") as folder:
        try:
            check = Check(settings, steps, in_fp64, Path(folder))
        except ShortRunError as error:
            print(f"On one device the experiment {error}", file=sys.stderr)
            return 1
        rows = list(check.comparisons()) if as_json else _print_as_they_come(check)
    is_fine = not any(map(check.is_fault, rows))
    if as_json:
        found = {
            "ok": is_fine,
            "steps": check.steps,
            "precision": check.base.precision.name,
            "tolerance": check.tolerance,
            "comparisons": [asdict(row) for row in rows],
            "notes": check.notes,
        }
        print(strict_json(found, indent=2))
    else:
        print("\n".join(_conclusion(check, rows)))
    return 0 if is_fine else 1


def _print_as_they_come(check: "Check") -> "list[LayoutResult]":
    base, rows = check.base, []
    print(
        f"{base.name}: {counted(check.steps, 'step')} in {base.precision.name} on the "
        f"{base.hardware.device.upper()}, against one device at micro-batch "
        f"{base.hardware.micro_batch_size}\n"
        f"  {'largest relative difference':<{_NAME_WIDTH}}    loss    norm     val weights"
    )
    for row in check.comparisons():
        rows.append(row)
        numbers = (
            "" if x is None else f"{x:.0e}" if x else "0"
            for x in (row.loss, row.grad_norm, row.val_loss, row.weights)
        )
        name = row.name if len(row.name) <= _NAME_WIDTH else f"{row.name}\n  {'':{_NAME_WIDTH}}"
        line = f"  {name:<{_NAME_WIDTH}} {' '.join(f'{x:>7}' for x in numbers)}  {row.verdict}"
        if row.remark and row.verdict == "same":
            line += f": {row.remark}"
        elif row.remark:
            line += "\n" + textwrap.indent(textwrap.fill(row.remark, 94), " " * 6)
        print(line, flush=True)
    return rows


def _conclusion(check: "Check", rows: "list[LayoutResult]") -> list[str]:
    lines = [f"Note: {note}" for note in check.notes]
    if faults := sum(map(check.is_fault, rows)):
        return [*lines, f"{faults} of {len(rows)} did not take the same steps."]
    if refused := sum(row.verdict == "refused" for row in rows):
        return [*lines, f"{refused} of {len(rows)} would be refused. The rest take the same steps."]
    return [*lines, "All take the same steps."]
