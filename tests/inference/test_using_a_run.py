"""predict, export and eval --all."""

import csv
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics

from evenstep.models.gpt import GPT
from evenstep.models.small import MLP
from tests.support.datasets import TEXT

DIGITS = (
    "+experiment=digits train.duration=30 checkpoint.every=10 checkpoint.keep=null eval.every=10"
)
TABLE = "data=table data.path=train.csv data.val_path=val.csv train.batch_size=16"
TABLE += " train.duration=60 optimizer.lr=0.03"
NET = (
    "from torch import nn\n"
    "class Net(nn.Linear):\n"
    "    def __init__(self, num_inputs, num_outputs): super().__init__(num_inputs, num_outputs)\n"
)


def write_houses(lab):
    generator = np.random.default_rng(0)
    for name, count in (("train", 80), ("val", 21)):
        lines = ["area,town,price,tax,size"]
        for area, town in zip(
            generator.integers(30, 200, count), generator.choice(["A", "B"], count), strict=True
        ):
            price = 3000 * area + 90_000 * (town == "B") + generator.integers(9000)
            lines.append(f"{area},{town},{price},{area / 10},{'big' if area > 110 else 'small'}")
        lab.write(f"{name}.csv", "\n".join(lines))


def predicted(lab, *arguments):
    return list(csv.DictReader(io.StringIO(lab.evenstep("predict", *arguments).out)))


def test_classes_of_a_table_with_a_users_model_from_a_moved_folder(lab):
    write_houses(lab)
    lab.write("mine.py", NET)
    found = lab.train(TABLE, "data.target=size model=custom model._target_=mine.Net").result[
        "metrics"
    ]
    (lab.path / "train.csv").unlink()
    shutil.move(lab.path / "run", lab.path / "moved")
    rows = predicted(lab, "moved val.csv")
    actual, guessed = ([row[key] for row in rows] for key in ("size", "prediction"))
    assert metrics.accuracy_score(actual, guessed) == pytest.approx(found["val/accuracy"])
    assert found["val/accuracy"] > 0.8
    assert all(0.5 <= float(row["probability"]) <= 1 for row in rows)


@pytest.mark.parametrize("targets", [["price"], ["price", "tax"]])
def test_regression_is_predicted_and_measured_in_the_users_units(lab, targets):
    write_houses(lab)
    command = (
        TABLE,
        f"data.target=[{','.join(targets)}] task=regression model=linear hardware.devices=2",
    )
    found, rows = lab.train(*command).result["metrics"], predicted(lab, "run val.csv")
    names = ["prediction"] if len(targets) == 1 else [f"prediction_{name}" for name in targets]
    pair = [[[float(row[key]) for key in keys] for row in rows] for keys in (targets, names)]
    assert found["val/mae"] == pytest.approx(metrics.mean_absolute_error(*pair), rel=1e-4)
    assert found["val/rmse"] == pytest.approx(metrics.mean_squared_error(*pair) ** 0.5, rel=1e-4)
    assert found["val/r2"] == pytest.approx(metrics.r2_score(*pair), rel=1e-4)
    assert found["val/r2"] > 0.9


def test_another_file_is_evaluated_with_the_runs_own_scaling(lab):
    write_houses(lab)
    run = lab.train(TABLE, "data.target=price task=regression model=linear")
    again = lab.evenstep("eval run data.path=val.csv data.test_path=val.csv --json").json
    assert again["test/loss"] == again["val/loss"] == run.series("val/loss")[-1]
    assert "read as in training" in lab.refused("eval run data.target=tax")


def test_images(lab):
    for colour in ("red", "blue"):
        (lab.path / "photos" / colour).mkdir(parents=True)
        for number in range(6):
            Image.new("RGB", (10 + number, 12), colour).save(
                lab.path / f"photos/{colour}/{number}.png"
            )
    lab.train(
        "data=images data.path=photos data.size=8 model=cnn train.batch_size=4 train.duration=20"
    )
    lab.evenstep("predict run photos --out found.csv")
    rows = list(csv.DictReader((lab.path / "found.csv").read_text().splitlines()))
    assert len(rows) == 12
    assert all(row["prediction"] in row["file"] for row in rows)
    assert "exists already" in lab.refused("predict run photos --out found.csv")


def test_text_is_generated_past_the_context(lab):
    lab.write("text.txt", "one two three. " * 200)
    command = "data=text data.path=text.txt data.context=12 model=gpt task=causal_lm"
    run = lab.train(
        command, "model.width=16 train.batch_size=8 train.duration=30 optimizer.lr=0.02"
    )
    (lab.path / "text.txt").unlink()
    alphabet, text, model = sorted(set("one two three.")), "one tw", GPT(10, 12, width=16)
    model.load_state_dict(run.weights)
    for _ in range(20):
        text += alphabet[model(torch.tensor([[*map(alphabet.index, text[-12:])]]))[0, -1].argmax()]
    assert len(set(text[6:])) > 3
    assert lab.evenstep("predict run", ["one tw"], "--max-tokens 20").out == f"{text[6:]}\n"
    hot = [
        lab.evenstep("predict run one --temperature 5 --max-tokens 9 --seed", seed).out
        for seed in (1, 1, 2)
    ]
    assert hot[0] == hot[1] != hot[2]
    assert "Add --temperature" in lab.refused("predict run one --seed 1")
    assert "'Z' is not in the text" in lab.refused("predict run Z")
    assert "no such file" in lab.refused("predict run prompts.txt")


def test_the_shakespeare_experiment_generates_too(lab):
    lab.train(
        "+experiment=shakespeare train.duration=1", f"data.path={lab.write('text.txt', TEXT)}"
    )
    (row,) = lab.evenstep("predict run", [TEXT[:3]], "--max-tokens 4 --json").json
    assert len(row["completion"]) == 4


def test_data_from_code_is_predicted_from_arrays(lab, single):
    run, pixels = single(DIGITS), torch.rand(5, 64)
    model = MLP(64, [10])
    model.load_state_dict(run.weights)
    np.save(lab.path / "x.npy", pixels.view(5, 8, 8))
    np.savetxt(lab.path / "x.csv", pixels, delimiter=",")
    for file in ("x.npy", "x.csv"):
        rows = lab.evenstep("predict", run.path, file, "--json").json
        assert [row["prediction"] for row in rows] == model(pixels).argmax(1).tolist()
    np.save(lab.path / "x.npy", pixels[:, :9])
    assert "a sample has shape [64]" in lab.refused("predict", run.path, "x.npy")
    assert "does not generate" in lab.refused("predict", run.path, "x.csv --temperature 1")


def test_plain_weights_are_exported_and_nothing_is_overwritten(lab, single):
    run = single(DIGITS)
    for out in ("out", "weights.safetensors", "weights.pt"):
        lab.evenstep("export", run.path, out)
        assert "exists already" in lab.refused("export", run.path, out)
    files = [
        load_file(lab.path / name) for name in ("out/model.safetensors", "weights.safetensors")
    ]
    torch.testing.assert_close(
        [*files, torch.load(lab.path / "weights.pt")], [run.weights] * 3, rtol=0, atol=0
    )
    lab.evenstep("export", run.path / "checkpoints/step-10", "early.safetensors")
    early = load_file(run.path / "checkpoints/step-10/model.safetensors")
    torch.testing.assert_close(load_file(lab.path / "early.safetensors"), early, rtol=0, atol=0)
    assert "with LoRA" in lab.refused("export", run.path, "merged --merge")


def test_every_intact_checkpoint_is_scored(lab, single):
    run = single(DIGITS)
    copy = shutil.copytree(run.path, lab.path / "copy")
    assert lab.evenstep("eval copy --all --json").json == run.rows("val/loss")
    (copy / "checkpoints/step-20/model.safetensors").write_bytes(b"")
    command = lab.evenstep("eval copy --all")
    assert command.out.splitlines()[0].split() == ["step", "10", "30"]
    assert "step 20 is damaged" in command.err
