"""Tables as text. A user's names and values stay text in every format."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from evenstep.report.cautions import Caution
from evenstep.report.tables import Spread, Table, is_number, text_of

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
}
_ACCENTS_IN_ANY_FONT = set("\u0300\u0301\u0302\u0303\u0308\u030a\u0327")


def printable(text: str) -> str:
    """Someone else's folder could hold escape codes for the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def for_terminal(table: Table, cautions: Sequence[Caution]) -> str:
    lines = [
        table.columns,
        *([printable(text_of(cell)) for cell in row.values()] for row in table.rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [str.rjust if table.is_numeric(column) else str.ljust for column in table.columns]
    grid = [
        "  "
        + "  ".join(
            side(cell, w) for side, cell, w in zip(sides, line, widths, strict=True)
        ).rstrip()
        for line in lines
    ]
    warnings = [
        f"Warning: {printable(c.text)}" + (f"\n  {printable(c.command)}" if c.command else "")
        for c in cautions
    ]
    return "\n".join([*grid, *[""] * bool(warnings), *warnings])


def as_csv(table: Table) -> str:
    def cell(value: Any) -> Any:
        if value is None or is_number(value):
            return value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        # Or else a spreadsheet would take it for a formula.
        return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(
        map(cell, line) for line in (table.columns, *(row.values() for row in table.rows))
    )
    return text.getvalue()


def as_markdown(conclusion: str, leaders: Table, cautions: Sequence[Caution], every: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))

    def grid(table: Table) -> str:
        rule = ["--:" if table.is_numeric(column) else "---" for column in table.columns]
        body = ([escaped(text_of(cell)) for cell in row.values()] for row in table.rows)
        return "\n".join(
            f"| {' | '.join(line)} |" for line in (map(escaped, table.columns), rule, *body)
        )

    warnings = [
        f"- {escaped(c.text)}" + (f"\n\n      {printable(c.command)}\n" if c.command else "")
        for c in cautions
    ]
    parts = [escaped(conclusion), grid(leaders), "\n".join(warnings)]
    parts += ["All configurations:", grid(every)] * (len(every.rows) > len(leaders.rows))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(table: Table) -> str:
    """A `tabular` for `\\input`, with the best row's result in bold."""

    def cell(value: Any, is_best: bool) -> str:
        if not isinstance(value, Spread):
            return "--" if value is None else _latex_text(text_of(value))
        text = value.text(r"$\pm$")
        return rf"\textbf{{{text}}}" if is_best else text

    first_result = next((c for c in table.columns if isinstance(table.rows[0][c], Spread)), None)
    body = [
        [cell(value, number == 0 and column == first_result) for column, value in row.items()]
        for number, row in enumerate(table.rows)
    ]
    head, *rows = (
        " & ".join(line) + r" \\" for line in (map(_latex_text, _short_names(table.columns)), *body)
    )
    sides = "".join("r" if table.is_numeric(column) else "l" for column in table.columns)
    start = [
        r"% Needs \usepackage{booktabs}. Mean and SD over seeds.",
        rf"\begin{{tabular}}{{{sides}}}",
    ]
    if "reached" in table.columns:
        last = len(table.columns)
        span = rf"\multicolumn{{4}}{{c}}{{to the target}} \\ \cmidrule(l){{{last - 3}-{last}}}"
        head = f"{'& ' * (last - 4)}{span}\n{head}"
    return "\n".join(
        [*start, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    )


def _short_names(columns: list[str]) -> list[str]:
    """A page is narrow."""
    ends = [column.rpartition(".")[2].removesuffix("_to_target") for column in columns]
    return [end if ends.count(end) == 1 else c for c, end in zip(columns, ends, strict=True)]


def _latex_text(text: str) -> str:
    def one(character: str) -> str:
        base, *accents = list(unicodedata.normalize("NFD", character))
        is_safe = base.isascii() and ord(character) < 256 and set(accents) <= _ACCENTS_IN_ANY_FONT
        return character if is_safe or character == "ß" else f"(U+{ord(character):04X})"

    return "".join(_LATEX.get(character) or one(character) for character in printable(text))
