"""Classes, tokens, categories and scales keep their meaning through init.path."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch

from tests.support.pretrained import REVIEWS, as_lines, write_tiny_models
from tests.train.test_held_out import GPT, STILL, as_released, picture, save

TABLE = "model=mlp data=table data.path=rows.csv data.target=animal"
LEARN = "train.batch_size=30 train.duration=40 optimizer.lr=0.03"
SIZES = {"ant": 0, "cat": 10, "dog": 20, "emu": 30}


def animals(*names, colours=("grey", "red"), seed=0):
    draws = np.random.RandomState(seed)
    animal = np.resize(names, 60)
    size = [SIZES[name] for name in animal] + draws.rand(60)
    columns = {"size": size, "age": draws.rand(60), "colour": draws.choice(colours, 60)}
    return pandas.DataFrame(columns | {"animal": animal})


def predicted(lab, run, source="probe.csv"):
    return lab.evenstep("predict", run, source, "--json").json


def assert_same_predictions(lab, run):
    now, before = (pandas.DataFrame(predicted(lab, name)) for name in (run, "first"))
    pandas.testing.assert_frame_equal(now, before, rtol=1e-5)


def saved(run, name):
    return json.loads((run.path / "preprocessing" / name).read_text())


@pytest.fixture
def first(lab):
    save(lab, animals("cat", "dog", "emu"))
    save(lab, animals("cat", "dog", seed=9)[:8], "probe.csv")
    return lab.train(TABLE, LEARN, into="first")


@pytest.mark.parametrize("init", ["", "init.strict=false", "init.load=all train.duration=41"])
def test_classes_are_matched_by_name(lab, first, init):
    save(lab, animals("ant", "cat", "dog", seed=1))
    adam = "optimizer.lr=0 train.duration=1 train.batch_size=30"
    child = lab.train(TABLE, adam, "init.path=first", init)
    assert "New: ant. Gone: emu" in child.log
    old, new = first.weights["head.weight"], child.weights["head.weight"]
    assert torch.equal(new[1:], old[:2])
    assert not torch.equal(new[0], old[2])
    assert [row["prediction"] for row in predicted(lab, "run")] == ["cat", "dog"] * 4


def test_columns_categories_and_scales_keep_their_meaning(lab, first):
    fewer = animals("dog", "emu", colours=["red"], seed=1)
    save(lab, fewer[["colour", "animal", "age", "size"]])
    lab.train(TABLE, STILL, "init.path=first", into="fewer")
    assert_same_predictions(lab, "fewer")

    more = animals("cat", "dog", "emu", "emu", colours=["blue", "grey", "red"], seed=2)
    save(lab, more[["age", "colour", "size", "animal"]])
    for number, strict in enumerate(["true", "false"]):
        lab.train(TABLE, STILL, f"init.path=first init.strict={strict}", into=number)
        assert_same_predictions(lab, number)
    assert "data.scaling=standard" in lab.refused(
        "run", TABLE, STILL, "init.path=first data.scaling=none"
    )


def test_a_regression_keeps_its_units(lab):
    command = f"{TABLE} task=regression data.target=size"
    save(lab, animals("cat", "dog", "emu"))
    save(lab, animals("cat", "dog", seed=9)[:8], "probe.csv")
    lab.train(command, LEARN, into="first")
    save(lab, animals("dog", "emu", seed=1))
    lab.train(command, STILL, "init.path=first")
    assert_same_predictions(lab, "run")
    assert "init.strict=false" in lab.refused(
        "run", command, STILL, "init.path=first data.target=age"
    )


def test_another_task_gets_a_new_head(lab, first):
    rows = animals("cat", "dog", "emu", seed=1)
    save(lab, rows.assign(animal=rows.animal.str.upper() + "S"))
    message = lab.refused("run", TABLE, STILL, "init.path=first")
    assert "cat, dog, emu" in message
    assert "init.strict=false" in message
    child = lab.train(TABLE, STILL, "init.path=first init.strict=false")
    untrained = lab.train(TABLE, STILL, into="untrained")
    assert torch.equal(child.weights["head.weight"], untrained.weights["head.weight"])
    assert torch.equal(child.weights["hidden.0.weight"], first.weights["hidden.0.weight"])


OWN = """
import torch

def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))

def load(names):
    inputs, targets = torch.randn(2, 9, 4) + len(names[0]), torch.arange(9) % 3
    train, val = (torch.utils.data.TensorDataset(part, targets) for part in inputs)
    train.classes = names
    return {"train": train, "val": val}
"""


def test_own_data_and_a_model_whose_sizes_are_its_own(lab):
    lab.write("own.py", OWN)
    command = f"model=custom model._target_=own.model data=custom data._target_=own.load {STILL}"
    first = lab.train(command, "+data.names=[cat,dog,emu] seed=1", into="first")
    assert "it was 'cat'" in lab.refused("eval first data.names=[bees,cat,dog]")
    command += " +data.names=[bees,cat,dog] init.path=first"
    assert "does not take their number from the data" in lab.refused("run", command)
    child = lab.train(command, "init.strict=false")
    assert torch.equal(child.weights["0.weight"], first.weights["0.weight"])
    assert not torch.equal(child.weights["1.weight"], first.weights["1.weight"])


def test_weights_and_scores_of_classes_follow_the_earlier_numbering(lab):
    command = "model=linear data=table data.path=t.csv data.val_path=t.csv data.target=kind"
    command += " train.batch_size=10 train.duration=1"
    lab.write("t.csv", "x,kind\n" + "".join(f"{n % 5}.5,{'abc'[n % 3]}\n" for n in range(30)))
    lab.train(command, into="first")
    lab.write("t.csv", "x,kind\n" + "".join(f"{n % 5}.25,{'bc'[n % 2]}\n" for n in range(30)))
    run = lab.train(command, "init.path=first task.per_class=true task.class_weights={c:2}")
    assert {f"val/recall/{kind}" for kind in "abc"} <= run.result["metrics"].keys()


def test_classes_of_images(lab):
    for number, name in enumerate(["cat", "dog", "emu"] * 4):
        lab.write(f"pets/{name}/{number}.png", picture(number))
    command = f"model=linear data=images data.path=pets data.size=4 {STILL}"
    first = lab.train(command, into="first")
    (lab.path / "pets/emu").rename(lab.path / "pets/ant")
    child = lab.train(command, "init.path=first seed=1")
    assert torch.equal(child.weights["weight"][1:], first.weights["weight"][:2])


@pytest.mark.parametrize("alphabet", ["abc", "cd", "abcdef"])
def test_characters_keep_their_embeddings(lab, alphabet):
    def write(letters):
        lab.write("text.txt", "".join(np.random.RandomState(len(letters)).choice([*letters], 300)))

    command = f"{GPT} data.context=8 {STILL}"
    write("bcd")
    first = lab.train(command, into="first")
    write(alphabet)
    child = lab.train(command, "init.path=first seed=1")
    letters = saved(child, "text.json")["tokenizer"]["alphabet"]
    assert letters == "".join(sorted({*alphabet, *"bcd"}))
    places = [*map(letters.index, "bcd"), len(letters)]
    for name, old in first.weights.items():
        new = child.weights[name]
        assert torch.equal(new if new.shape == old.shape else new[places], old)


def test_labels_of_a_pretrained_classifier(lab):
    write_tiny_models(lab.path)
    command = f"model=huggingface model.pretrained=bert {STILL}"
    command += " data=text data.path=rows.jsonl data.context=16"
    lab.write("rows.jsonl", as_lines(REVIEWS))
    first = lab.train(command, into="first")
    renamed = [row | {"label": {"yes": "maybe"}.get(row["label"], "no")} for row in REVIEWS]
    lab.write("rows.jsonl", as_lines(renamed))
    child = lab.train(command, "init.path=first seed=1")
    assert torch.equal(child.weights["classifier.weight"][1], first.weights["classifier.weight"][0])


def test_a_child_that_began_without_matching_resumes_as_it_was(lab, first):
    shutil.move(first.path / "preprocessing", lab.path / "aside")
    save(lab, animals("ant", "cat", "dog", seed=1))
    command = f"{TABLE} {LEARN} init.path=first"
    unbroken = lab.train(command, into="unbroken")
    as_released(lab.train(command, "train.stop_after=3"))
    shutil.move(lab.path / "aside", first.path / "preprocessing")
    lab.train(command, "train.stop_after=3")
    lab.train(command).assert_identical_to(unbroken)
