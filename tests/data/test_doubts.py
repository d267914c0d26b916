"""What is ambiguous in a table is objected to, each remedy works, and ordinary data passes."""

import csv
import json

import numpy as np
import openpyxl
import pytest

from evenstep.config.data import Table, Text
from evenstep.data import load_data
from evenstep.data.codec import LoadOptions
from evenstep.errors import UsageError

SIZE = 600
_random = np.random.RandomState(0)
X, Y = _random.normal(size=SIZE).round(3), _random.randint(2, size=SIZE)
KEYS = _random.choice(9_000_000, SIZE, replace=False) + 1_000_000
TREES = [[1.5, 0.2, "ash"], [1.7, 0.3, "ash"], [4.1, 1.2, "elm"], [4.4, 1.5, "elm"]]
REVIEWS = [[f"it was {word} {n}", word] for n, word in enumerate(["good", "bad"] * 6)]
TRAIN = "model=linear data=table train.batch_size=4 train.duration=2"


@pytest.fixture
def write(tmp_path):
    def write(rows, name="t.csv"):
        rows = [list(rows), *zip(*rows.values(), strict=True)] if isinstance(rows, dict) else rows
        if name.endswith(".xlsx"):
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(tmp_path / name)
        else:
            with (tmp_path / name).open("w", newline="") as file:
                csv.writer(file).writerows(rows)
        return str(tmp_path / name)

    return write


def table(path, target="y", task="classification", **settings):
    return load_data(Table(name="table", path=path, target=target, **settings), LoadOptions(task))


def text(path, task="classification", **settings):
    return load_data(Text(name="text", path=path, **settings), LoadOptions(task))


QUANTITIES = {
    "ages": _random.randint(18, 65, SIZE),
    "counts": _random.poisson(6, SIZE),
    "skewed counts": _random.geometric(0.15, SIZE) - 1,
    "prices": _random.randint(10, 90, SIZE) * 100,
    "years": _random.randint(2012, 2020, SIZE),
}
CLASSES = {
    "digits": _random.randint(10, size=SIZE),
    "a hundred": _random.randint(100, size=SIZE),
    "from one": _random.randint(1, 38, SIZE),
    "ratings": _random.choice([1, 2, 3, 4, 5], SIZE, p=[0.01, 0.04, 0.1, 0.25, 0.6]),
    "signs": Y * 2 - 1,
    "codes": _random.choice([200, 301, 404, 500], SIZE),
    "padded codes": [f"{code:04}" for code in _random.randint(30, 70, SIZE)],
}


@pytest.mark.parametrize("kind", [*QUANTITIES, *CLASSES])
def test_numbers_as_classes(write, kind):
    values = (QUANTITIES | CLASSES)[kind]
    path = write({"text": X, "y": values})
    for load in (table, text):
        objections = load(path, target="y").objections
        assert len(objections) == (kind in QUANTITIES)
        for message in objections:
            assert "task=regression" in message
            assert "data.categorical=y" in message
            assert not load(path, target="y", task="regression").objections
            classes = load(path, target="y", categorical="y")
            assert not classes.objections
            assert classes.targets.labels == tuple(map(str, sorted(set(values))))


@pytest.mark.parametrize(
    "labels", [["1.40", "4.42", "2.59"], ["0,5", "1", "1,5"], ["$5", "$7", "$9"]]
)
@pytest.mark.parametrize("stream", [False, True])
def test_scores_as_the_labels_of_texts(tmp_path, labels, stream):
    rows = (json.dumps({"text": f"review {n}", "label": x}) for n, x in enumerate(labels * 9))
    (file := tmp_path / "t.jsonl").write_text("\n".join(rows))
    for _ in ("read", "cached"):
        assert "task=regression" in text(str(file), stream=stream).objections[0]
    with pytest.raises(UsageError, match="only the target"):
        text(str(file), categorical="text")


@pytest.mark.parametrize(
    ("stray", "message"), [("label", "and also 'label'"), ("1.0", "both 1 and 1.0")]
)
def test_a_stray_label_among_numbers(write, stray, message):
    path = write([["text", "label"], *([f"text {n}", n % 2] for n in range(20)), ["a", stray]])
    assert message in text(path).objections[0]
    data = text(path, categorical="label")
    assert (data.objections, len(data.targets.labels)) == ((), 3)


IDS = {
    "id": KEYS,
    "PassengerId": range(1, SIZE + 1),
    "Unnamed: 0": [*range(SIZE // 2)] * 2,
    "customer_no": KEYS,
    "patient": KEYS,
    "policy_number": KEYS,
    "order number": KEYS // 7 - 140_000,
    "NO": range(1, SIZE + 1),
    "lfd": _random.permutation(SIZE),
}
FEATURES = {
    "day": range(SIZE),
    "year": range(1420, 1420 + SIZE),
    "timestamp": range(1_700_000_000, 1_700_000_000 + SIZE),
    "x1": range(SIZE),
    "Reynolds number": KEYS,
    "Weber number": KEYS // 7 - 140_000,
    "atomic_number": range(1, SIZE + 1),
    "temperature": range(SIZE),
    "load": range(20, 20 + SIZE),
    "income": np.sort(KEYS),
    "amount_paid": KEYS,
    "store_id": _random.randint(5, size=SIZE),
    "index": X * 100,
}


@pytest.mark.parametrize("name", [*IDS, *FEATURES])
def test_ids_as_inputs(write, name):
    path = write({name: (IDS | FEATURES)[name], "bmi": X, "y": Y})
    objections = table(path).objections
    assert len(objections) == (name in IDS)
    for message in objections:
        assert "data.ignore=" in message
        assert "data.inputs=" in message
        dropped, kept = table(path, ignore=name), table(path, inputs=[name, "bmi"])
        assert (dropped.objections, dropped.spec.input_shape) == ((), (1,))
        assert (kept.objections, kept.fingerprint) == ((), table(path).fingerprint)


def test_a_gas_is_no_id_and_labels_may_have_a_long_tail(write):
    labels = QUANTITIES["skewed counts"]
    path = write({"CO": X, "NO": np.argsort(KEYS) * 7, "label": labels})
    assert not table(path, "label").objections
    assert table(write({"CO": X, "visits": labels}), "visits").objections


def test_the_command_gives_all_remedies_at_once(lab, write):
    write({"id": KEYS, "bmi": X, "age": QUANTITIES["ages"]}, "work/ages.csv")
    command = f"{TRAIN} data.path=ages.csv data.target=age"
    message = lab.refused("run", command)
    for remedy in ("task=regression", "data.categorical=age", "data.ignore=id", "inputs=[id,bmi]"):
        assert remedy in message
    assert lab.train(command, "task=regression data.ignore=id").state == ("finished", 2)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_table_without_a_header(write, name):
    clean = table(write([["a", "b", "y"], *TREES], "clean.csv"), holdout=0).fingerprint
    path = write(TREES, name)
    assert "1 looks like data" in table(path, "ash").objections[0]
    with pytest.raises(UsageError, match=r"looks like data.*data\.header=false"):
        table(path)
    assert table(path, "column3", header=False, holdout=0).fingerprint == clean
    titled = write([["Trees"], [], *TREES], name)
    assert table(titled, header=["a", "b", "y"], holdout=0).fingerprint == clean
    with pytest.raises(UsageError, match="the rows have 3 cells, and the columns are a, y"):
        table(path, header=["a", "y"])


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 0, 1], [0, 3, 0], [2, 0, 1]],
        [[1, "", "a"], [2, 3, "a"]],
        [["x", "p"], ["x", "e"], ["b", "p"]],
    ],
    ids=["repeated cells", "a gap", "words"],
)
def test_whatever_goes_wrong_without_a_header_names_the_cause(write, rows):
    with pytest.raises(UsageError, match="line 1 looks like data"):
        table(write(rows))


def test_only_one_file_lacks_its_header(write):
    path, val = write([["a", "b", "y"], *TREES]), write(TREES, "val.csv")
    with pytest.raises(UsageError, match=r"val\.csv, line 1 looks like data"):
        table(path, val_path=val)
    splits = table(path, val_path=val, header=["a", "b", "y"]).splits
    assert len(splits["train"]) == 4
    assert splits["val"].inputs.equal(splits["train"].inputs)


def test_a_header_of_numbers(write):
    assert not table(write({2019: X, 2020: X * 2, "y": Y})).objections
    assert not table(write({0: X + 0.0001, 1: X + 0.0002, 2: Y}), "2").objections
    path = write({0: Y, 1: Y[::-1], 2: Y})
    assert "data.header=true" in table(path, "2").objections[0]
    data = table(path, "2", header=True, holdout=0)
    assert (data.objections, data.size.train) == ((), SIZE)


def test_texts_without_a_header(write):
    clean = text(write([["text", "label"], *REVIEWS], "clean.csv"))
    path = write(REVIEWS)
    with pytest.raises(UsageError, match="line 1 looks like data"):
        text(path)
    with pytest.raises(UsageError, match=r"t\.csv, line 1 looks like data"):
        text(write([["text", "label"], *REVIEWS], "clean.csv"), val_path=path)
    assert text(path, header=["text", "label"]).fingerprint == clean.fingerprint
    assert not clean.objections

    path, settings = write([row[:1] for row in REVIEWS]), {"pack": False, "holdout": 0}
    for _ in ("read", "cached"):
        assert "looks like data" in text(path, "causal_lm", **settings).objections[0]
    assert text(path, "causal_lm", header=False, **settings).size.train == len(REVIEWS)


def test_predicting_rows_without_a_header(lab, write):
    rows = [[y, a, b] for a, b, y in TREES]
    write([["y", "a", "b"], *rows], "work/named.csv")
    write(rows, "work/bare.csv")
    write([row[1:] for row in rows], "work/inputs.csv")
    lab.train(TRAIN, "data.holdout=0 data.path=named.csv data.target=y", into="named")
    lab.train(TRAIN, "data.holdout=0 data.path=bare.csv data.target=column1 data.header=false")

    def probabilities(command):
        return [row["probability"] for row in lab.evenstep("predict", command, "--json").json]

    expected = probabilities("named named.csv")
    assert "looks like data" in lab.refused("predict named inputs.csv")
    assert probabilities("named inputs.csv data.header=false") == expected
    assert probabilities("named bare.csv data.header=[y,a,b]") == expected
    assert probabilities("run bare.csv") == probabilities("run inputs.csv") == expected
