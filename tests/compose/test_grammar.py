"""Overrides as people type them, in any locale."""

import shlex
import sys

import pytest

from evenstep.compose.app import App
from evenstep.compose.overrides import parse
from evenstep.errors import UsageError
from evenstep.sweep.definition import define_sweep
from tests.support.lab import REPOSITORY

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TABLE = "Größe,Höhe (m),Art\n" + "".join(f"{n},{n % 7},{'éü'[n % 2]}\n" for n in range(30))
TRAIN = "model=linear data=table train.batch_size=8 train.duration=2"


@pytest.mark.parametrize(
    "text",
    [
        *("données.csv", "Größe", "table(1).csv", "my data (2).csv", "数据.csv", "l'été.csv"),
        *("a@b&c%d+e#f=g.csv", "Weight (kg)", "age(years)", "[2024] data.csv", "range(1).csv"),
        *("~/x.csv", "${oc.env:A,${b}}/é.csv", 'the "new" one', "year=2024/part[0-9].csv"),
    ],
)
def test_text_needs_no_quotes(text):
    assert parse(f"key={text}").value() == text
    assert parse(f"key=[{text}, 1,{text},'a,b']").value() == [text, 1, text, "a,b"]
    assert parse(f"key={{a:{text},b:null}}").value() == {"a": text, "b": None}
    assert values_of(f"{text},b") == values_of(f"choice({text},b)") == [text, "b"]


@pytest.mark.parametrize(
    "text",
    ["rnage(0,5)", "rang(5)", "range(0,5", "range(é)", "[é,2", "'é", "(1,2)", "é,,b", "a b=1"],
)
def test_a_slip_in_hydras_grammar_is_not_taken_for_text(text):
    with pytest.raises(UsageError):
        parse(f"key={text}")


def test_a_key_may_have_any_letters():
    assert define_sweep(App(["+data.größe=é,1"], [])).combinations() == [
        ("+data.größe='é'",),
        ("+data.größe=1",),
    ]


def values_of(text):
    return [parse(o).value() for (o,) in define_sweep(App([f"key={text}"], [])).combinations()]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("range(0.1,0.4,0.1)", [0.1, 0.2, 0.3]),
        ("sort(range(1.3,0,-0.5))", [0.3, 0.8, 1.3]),
        ("sort(range(10,0,-3))", [1, 4, 7, 10]),
        ("sort(sweep=range(0,10,3),reverse=true)", [9, 6, 3, 0]),
        ("range(-0.3,0.15,0.1)", [-0.3, -0.2, -0.1, 0.0, 0.1]),
        ("range(1e-5,4e-5,1e-5)", [1e-5, 2e-5, 3e-5]),
        ("float(range(0.7,1,0.1))", [0.7, 0.8, 0.9]),
        ("float(range(2))", [0.0, 1.0]),
        ("int(range(0.0,3.0))", [0, 1, 2]),
        ("sort(shuffle(tag(a,range(0.1,0.4,0.1))))", [0.1, 0.2, 0.3]),
    ],
)
def test_a_range_has_the_values_that_it_says(text, values):
    assert repr(values_of(text)) == repr(values)
    assert sorted(values_of(f"shuffle({text})")) == sorted(values)


def test_ranges_in_files_are_exact_too(lab):
    def swept(*arguments):
        return [job["overrides"][0].partition("=")[2] for job in lab.plan(*arguments)]

    params = "hydra: {sweeper: {params: {model.dropout: 'range(0.1,0.4,0.1)'}}}"
    lab.write("conf/experiment/x.yaml", f"defaults: [digits]\n{params}")
    assert swept("-m +experiment=x") == ["0.1", "0.2", "0.3"]
    for span, values in {
        "{from: -0.1, to: 0.2, count: 4}": [-0.1, 0.0, 0.1, 0.2],
        "{from: 0.003, to: 0.12345, count: 2, log: true}": [0.003, 0.12345],
    }.items():
        file = lab.write("s.yaml", f"grid: {{key: {span}}}")
        choices = define_sweep(App([f"+sweep={file}"], [])).combinations()
        assert [parse(text).value() for (text,) in choices] == values


def test_unquoted_names_work_in_every_command(lab):
    for name in ("données (1).csv", "l'été.csv"):
        lab.write(name, TABLE)
    lab.write("conf/experiment/größe.yaml", "seed: 1")
    data = ["+experiment=größe", "data.path=données (1).csv", "data.inputs=[Größe,Höhe (m)]"]
    lab.evenstep("run", TRAIN, data, "data.target=Art run_dir=läufe/é(1)")
    lab.evenstep("eval läufe/é(1) data.path=l'été.csv")
    lab.evenstep("run", TRAIN, data, "data.target=Art --cfg job")
    lab.train(TRAIN, data, "data.target=Art init.path=läufe/é(1) hydra.job.name=é")
    printed = shlex.split(lab.refused("run läufe/é(1)").splitlines()[-1])
    assert "already finished" in lab.evenstep(printed[1:]).text


def test_an_ascii_locale_changes_nothing(lab):
    def evenstep(*arguments):
        return lab.execute([sys.executable], *arguments, env=ASCII).stdout

    lab.write("données.csv", TABLE)
    lab.write("conf/experiment/x.yaml", "name: größe\ndata: {path: données.csv}")
    sweep = f"-m +experiment=x {TRAIN} task=regression data.target=Größe seed=0,1"
    assert "The report is runs/größe/" in evenstep([REPOSITORY / "run.py"], sweep)
    assert [job["status"] for job in lab.plan(sweep)] == ["finished"] * 2
    assert "runs/größe/" in evenstep("-m evenstep status")
