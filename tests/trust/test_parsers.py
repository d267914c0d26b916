"""Any input is read or refused. EVENSTEP_TEST_EXAMPLES=5000 tries more of it."""

import itertools
import os
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from evenstep.compose.app import App
from evenstep.compose.composer import resolve
from evenstep.compose.overrides import parse
from evenstep.config.data import Table
from evenstep.config.fields import Size
from evenstep.config.hardware import Slurm
from evenstep.config.wording import as_override
from evenstep.data import load_data
from evenstep.data.codec import LoadOptions
from evenstep.errors import UsageError
from evenstep.sweep.definition import define_sweep
from evenstep.sweep.search import corners

fuzzed = settings(
    max_examples=int(os.environ.get("EVENSTEP_TEST_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)


def made_of(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@fuzzed
@given(made_of(*"019.-e GgKT", "iB", "²", "٣"))
def test_a_size_reads_back_or_is_refused(text):
    try:
        size = Size.parse(text)
    except ValueError:
        return
    assert size.bytes > 0
    assert Size.parse(str(size)) == size


@fuzzed
@given(made_of(*"019.-:h ", "min", ":00:00", "1e18", "²", "٣"))
def test_a_time_limit_reads_back_or_is_refused(text):
    try:
        limit = Slurm(name="slurm_cpu", time=text).time
    except ValueError:
        return
    assert Slurm(name="slurm_cpu", time=str(limit)).time == limit


@fuzzed
@given(made_of(*"a1 '\"\\$%,{}[]()=~-*?#é/.", "${", "null", "None", "1e3", "???").filter(str.strip))
def test_a_printed_path_names_the_same_folder(text):
    path = Path(text)
    (override,) = shlex.split(shlex.quote(as_override("root", str(path))))
    assert Path(resolve({"root": parse(override).value()})["root"]) == path


CELLS = ["1", "2", "0.5", "1,5", "-", "1e999", "1e-400", "nan", "NA", "a", "é", "true", "", " "]
JSON_CELLS = ["1", "2", "0.5", "1e999", "9" * 400, "NaN", "null", "true", '"a"', '"\\ud800"']
JSON_CELLS += ["[]", "[1]", "[1,null]", '["a"]', "[[1],[2,3]]", "{}", '""']


@st.composite
def tables(draw):
    is_json = draw(st.booleans())
    cells = [st.sampled_from(draw(some_of(JSON_CELLS if is_json else CELLS))) for _ in "xy"]
    rows = draw(st.lists(st.tuples(*cells), min_size=2, max_size=6))
    if is_json:
        name, text = "t.jsonl", "".join(f'{{"x":{x},"y":{y}}}\n' for x, y in rows)
    else:
        name, text = "t.csv", "\n".join(map(draw(st.sampled_from(",;\t")).join, ["xy", *rows]))
    content, place = text.encode(), draw(st.integers(0, len(text)))
    damage = draw(st.sampled_from([b"", b"", b'"', b"\r", b"\0", b"\xff\xfe"]) | st.binary())
    return name, content[:place] + damage * draw(st.booleans()) + content[place:]


def some_of(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3)


@fuzzed
@given(
    tables(), st.sampled_from(["fill", "drop"]), st.sampled_from(["classification", "regression"])
)
def test_a_table_gives_finite_numbers_or_is_refused(tmp_path, table, missing, task):
    name, content = table
    (tmp_path / name).write_bytes(content)
    data = Table(name="table", path=str(tmp_path / name), target="y", missing=missing, holdout=0)
    with suppress(UsageError):
        assert load_data(data, LoadOptions(task)).splits["train"].inputs.isfinite().all()


NUMBERS = st.sampled_from([0, 1, 3, -1, 0.5, 1e-320, 1e308, -1e308, 10**12, 10**400, float("nan")])
LEAVES = NUMBERS | st.sampled_from([None, True, "sgd", "10%", "", "a,b", "'", "${x}", b"x"])
KEYS = st.sampled_from(
    ["seed", "optimizer", "optimizer.lr", "sgd", "lr", "from", "max_jobs", "~seed", "a b", "", 1]
)
RANGES = st.fixed_dictionaries(
    {"from": NUMBERS, "to": NUMBERS}, optional={"log": st.booleans(), "count": NUMBERS}
)
NODES = st.recursive(
    LEAVES | RANGES, lambda n: st.lists(n, max_size=3) | st.dictionaries(KEYS, n, max_size=2)
)
SECTION = st.dictionaries(KEYS, RANGES | NODES, min_size=1, max_size=2)
SEARCH = st.fixed_dictionaries({"trials": st.just(2), "space": SECTION})
SWEEPS = st.one_of(
    st.fixed_dictionaries({"grid": SECTION}, optional={"settings": SECTION}),
    st.fixed_dictionaries({"search": SEARCH}),
    st.dictionaries(st.sampled_from(["grid", "search", "halving", "experiment", 1]), NODES),
)


@pytest.fixture
def app(tmp_path):
    return App(["+experiment=digits", f"+sweep={tmp_path}/s.yaml"], [])


def assert_expands_or_is_refused(app):
    with suppress(UsageError):
        sweep = define_sweep(app)
        if sweep.size() < 100:
            choices = [*sweep.combinations(), *(corners(sweep.space) if sweep.search else ())]
            for choice in itertools.islice(choices, 3):
                assert app.job(sweep.overrides(choice)).settings.name == "digits"


@fuzzed
@given(SWEEPS)
def test_a_sweep_file_expands_or_is_refused(app, tmp_path, tree):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    assert_expands_or_is_refused(app)


FUNCTIONS = ["range", "choice", "glob", "interval", "sort", "shuffle", "int", "float"]
ARGUMENTS = some_of(["0", "3", "-1", "0.5", "1e12", "inf", "nan", "a", "range(3)"]).map(",".join)


@fuzzed
@given(
    st.sampled_from(["seed", "~seed", "optimizer", "optimizer.betas.0", "train", "model.hidden"]),
    made_of(*"01,[]{}:'()", "1e999", "nan", "a", "null", "${seed}", "${", "???", most=5)
    | st.builds("{}({})".format, st.sampled_from(FUNCTIONS), ARGUMENTS),
)
@example(key="optimizer", value="[1]")
@example(key="seed", value="range(nan)")
@example(key="seed", value="range(inf)")
def test_an_override_expands_or_is_refused(app, tmp_path, key, value):
    (tmp_path / "s.yaml").write_text("grid: {log.every: [1]}")
    app.overrides[2:] = [f"{key}={value}"]
    assert_expands_or_is_refused(app)
