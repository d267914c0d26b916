import csv
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from evenstep.report import figures
from evenstep.report import figures as series
from evenstep.report.comparison import Question
from evenstep.report.writing import compare
from evenstep.runs.status import find_runs
from tests.support.lab import Lab
from tests.support.records import write_grid, write_run

ODD = ["</script><script>alert(1)</script>", "=1+1", "50%_a&b", r"[$\x{ #^~|*", "naïve 日本"]


def program(name):
    """.ci/run installs it, and there a test cannot be skipped."""
    if not (path := shutil.which(name)) and not os.environ.get("EVENSTEP_TEST_SLURM"):
        pytest.skip(f"needs {name}")
    return path


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("reports"))
    write_grid(lab.path / "grid")
    for number, text in enumerate(ODD * 2):
        model = {"_target_": "mine.Net", "note": text, "<b>&": number // 5}
        write_run(lab.path / "odd", 0.1 * (1 + number), settings={"model": model, "name": "<i>"})
    lab.evenstep("report grid --out of_grid --target 1")
    lab.evenstep("report odd --out of_odd --by model.note")
    lab.evenstep("report grid/run000 --out of_one --no-figures")
    return lab


def test_curves_have_the_mean_and_the_range_of_the_seeds(reports):
    comparison = compare(find_runs(reports.path / "grid"), Question())
    curve = series.curve(comparison.winners[0], "val/loss", points=100)
    assert curve.mean == pytest.approx([2.26, 1.26, 0.26])
    assert (curve.low[-1], curve.high[-1]) == pytest.approx((0.2, 0.3))
    assert {axis: x.tolist() for axis, x in curve.x.items()} == {
        "step": [10, 20, 30],
        "samples": [80, 160, 240],
        "seconds": [6, 11, 16],
    }
    assert series.curve(comparison.winners[0], "val/loss", points=2).mean == pytest.approx(
        [2.26, 0.76]
    )

    drawn = {name: make() for name, make in figures._figures(comparison)}
    lines = drawn["sensitivity"].axes[0].lines
    assert list(lines[0].get_xydata().flat) == pytest.approx(
        [0.001, 0.2, 0.01, 0.26, 0.1, 2.05 / 3]
    )
    assert [list(line.get_xdata()) for line in lines if line.get_marker() == "x"] == [[1.0], []]
    cells = sorted(text.get_text() for text in drawn["heat_map"].axes[0].texts)
    assert cells == ["0.150*", "0.200*", "0.260", "0.460", "0.683", "0.850"]


def test_each_figure_is_written_in_both_formats(reports):
    for name in figures.NAMES:
        pdf = (reports.path / f"of_grid/figures/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF")
        assert b"/Type3" not in pdf
        assert Image.open(reports.path / f"of_grid/figures/{name}.png").width >= 850


def test_odd_values_stay_text_in_csv_and_markdown(reports):
    rows = list(csv.DictReader((reports.path / "of_odd/summary.csv").read_text().splitlines()))
    assert [row["model.note"] for row in rows[:5]] == [ODD[0], "'=1+1", *ODD[2:]]
    markdown = (reports.path / "of_odd/summary.md").read_text()
    assert "<script>" not in markdown
    assert r"50%\_a\&b" in markdown


def test_the_latex_compiles(reports):
    parts = (rf"\input{{of_{name}/summary.tex}}\par" for name in ("grid", "odd", "one"))
    figure = r"\includegraphics[width=3cm]{of_odd/figures/heat_map.pdf}"
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    reports.write("paper.tex", rf"{start}{''.join(parts)}{figure}\end{{document}}")
    reports.execute([program("pdflatex")], "-halt-on-error -interaction=nonstopmode paper.tex")
    assert r"50\%\_a\&b & 0 & 0.3000" in (reports.path / "of_odd/summary.tex").read_text()
    assert (
        r"adamw & 0.01 & \textbf{0.2600 $\pm$ 0.0529} & 3"
        in (reports.path / "of_grid/summary.tex").read_text()
    )


def column(page, table, number):
    return page.locator(f"#{table} tbody tr:visible td:nth-child({number})").all_inner_texts()


def test_the_page_in_a_browser(reports):
    """One test, since a browser's threads must be gone before the next test forks."""
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=program("chromium"), args=quiet
        ).new_page()
        complaints, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda request: requests.append(request.url))
        addresses = [
            (reports.path / f"of_{name}/index.html").as_uri() for name in ("grid", "odd", "one")
        ]

        page.goto(addresses[0])
        assert page.inner_text("h1").startswith("adamw is best")
        page.click("#configurations th >> text=mean")
        assert column(page, "configurations", 4) == [
            "0.15",
            "0.2",
            "0.26",
            "0.46",
            "0.6833",
            "0.85",
        ]
        page.click("#configurations th >> text=mean")
        assert column(page, "configurations", 4)[0] == "0.85"
        page.fill("[data-filters=configurations]", "SGD 0.1")
        assert column(page, "configurations", 4) == ["0.46"]
        page.fill("[data-filters=runs]", "diverged")
        (command,) = column(page, "runs", 9)
        assert command.startswith(
            "evenstep run +experiment=digits optimizer=sgd optimizer.lr=1.0 seed=2"
        )

        chart = page.locator("figure > svg").first
        chart.hover(position={"x": chart.bounding_box()["width"] - 25, "y": 100})
        assert "steps: 30\n0.26 (0.2 to 0.3) · adamw lr=0.01" in page.inner_text(".tip:visible")
        page.uncheck("#configurations input:visible")
        page.select_option("#axis", "samples")
        chart.hover(position={"x": chart.bounding_box()["width"] - 25, "y": 100})
        assert page.inner_text(".tip:visible") == "samples: 240\n0.26 (0.2 to 0.3) · adamw lr=0.01"

        page.goto(addresses[1])
        assert column(page, "leaders", 1) == ODD
        assert ODD[0] in page.inner_text(".legend")
        assert page.locator("b, i").count() == 0

        page.goto(addresses[2])
        assert page.inner_text("h1") == "The run finished with val/loss 0.9000."
        assert page.locator("figcaption").all_inner_texts() == [
            "val/loss",
            "train/loss",
            "train/lr",
        ]
    assert (complaints, requests) == ([], addresses)
