"""The limits in docs/trust.md. Most of these would hang, or end in a traceback, without theirs."""

import pytest

from evenstep.compose.app import App
from evenstep.errors import UsageError
from evenstep.sweep.definition import define_sweep

PAST_THE_LIMIT = [
    ("model.hidden=" + "[" * 2000 + "]" * 2000, "30 levels"),
    ("+model" + ".a" * 2000 + "=1", "30 levels"),
    ("model.hidden=[" + "1," * 10_000 + "1]", "20,000 characters"),
    (f"name='{'é' * 128}'", "255 bytes"),
    ("init.path=" + "a/" * 2000, "3,000 bytes"),
    ("parallel.bucket_size=999999999T", "80G"),
    ("seed=" + "9" * 5000, "key=value"),
    (f"optimizer.betas='(0,{'9' * 5000})'", "finite"),
    ("parallel.timeout=1e17s", "up to a year"),
    ("wandb.timeout=1e30", "86400"),
    ("wandb.project=team/project", "W&B takes"),
    ("wandb.tags=" + "a" * 65, "64 characters"),
]


@pytest.mark.parametrize(("override", "message"), PAST_THE_LIMIT, ids=lambda text: text[:16])
def test_an_override_past_a_limit(override, message):
    app = App(["+experiment=digits"], [])
    with pytest.raises(UsageError, match=message):
        app.job([*app.overrides, override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {seed: {from: 0, to: 9, count: 1000000000000}}", "max_jobs is 2,000"),
        ("{settings: {max_jobs: .nan}, grid: {seed: {from: 0, to: 9, count: 9999}}}", "is 2,000"),
        ("search: {trials: 1000000000000, space: {optimizer.lr: [1]}}", "max_jobs is 2,000"),
        ("search: {trials: 2, space: {a: {from: 0, to: 9, count: 1000000000000}}}", "10,000"),
    ],
)
def test_a_sweep_past_a_limit(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        define_sweep(App([f"+sweep={tmp_path}/s.yaml"], []))
