from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.remote.conftest import only_loopback, s3, s3_server  # noqa: F401
from tests.support.soak import IS_FULL, SEED, assert_no_strays, processes_in


@pytest.fixture(autouse=True)
def no_strays(lab):
    (scratch := lab.path.parent / "tmp").mkdir()
    lab.env["TMPDIR"] = str(scratch)
    yield
    try:
        assert_no_strays(lab)
    finally:
        for process in processes_in(lab.path):
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def count(request):
    """Adds one to a row of the table, if the test passes."""
    return lambda fault, outcome: request.node.user_properties.append(("soak", (fault, outcome)))


def pytest_terminal_summary(terminalreporter):
    if not IS_FULL:
        return
    rows = {}
    for report in terminalreporter.getreports("passed"):
        for fault, outcome in (value for key, value in report.user_properties if key == "soak"):
            rows.setdefault(fault, Counter())[outcome] += 1
    terminalreporter.section(f"faults survived, seed {SEED}")
    terminalreporter.line("| Fault | Count | Of which |\n|---|---|---|")
    for fault, outcomes in sorted(rows.items()):
        parts = "; ".join(f"{outcome}: {n}" for outcome, n in sorted(outcomes.items()))
        terminalreporter.line(f"| {fault} | {outcomes.total()} | {parts} |")
