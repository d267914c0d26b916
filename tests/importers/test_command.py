"""`evenstep import`, and what it does with bad files."""

import json
import random
import time

import pytest
import yaml

from evenstep.config import yaml_files
from evenstep.errors import UsageError
from evenstep.importers import output as report
from evenstep.importers.conversion import import_file
from evenstep.importers.output import experiment_text
from evenstep.importers.table import other_keys_of
from tests.importers.test_table import CASES, file_of
from tests.support.importing import SMALL, imported
from tests.support.pretrained import as_lines

ARGUMENTS = "learning_rate: 2e-4\nmax_steps: 2\nlocal_rank: 0\ntpu_num_cores: 8\nweight_deacy: 1\n"
OUT = "--out conf/experiment/theirs.yaml"


def bomb(line):
    levels = (f"a{n + 1}: &a{n + 1} " + line % ", ".join([f"*a{n}"] * 9) for n in range(12))
    return "\n".join(["a0: &a0 {seed: 1}", *levels])


BAD_FILES = {
    "empty": ("", "is empty"),
    "comments": ("# seed: 1\n", "is empty"),
    "broken": ("seed: 1\n  bf16: [true\n", "line 2"),
    "list": ("- seed\n", "must hold settings"),
    "binary": (bytes(range(256)), "not valid YAML"),
    "huge": ("seed: 1\n" * 200_000, "larger than"),
    "deep": ("seed: " + "[" * 400_000, "30 levels"),
    "deep JSON": ('{"a":' * 100_000, "30 levels"),
    "aliases": (bomb("[%s]"), "expands to more"),
    "merges": (bomb("{<<: [%s]}"), "expands to more"),
    "long aliases": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 999}]", "expands to more"),
    "endless": ("seed: &a [*a]", "expands to more"),
    "code": ("seed: !!python/object/apply:os.mkdir [made]", "not valid YAML"),
    "wrong tag": ("bf16: !!bool maybe", "does not fit"),
    "foreign": ("name: website\nseed: 1\n", "--from"),
    "word": ("learning_rate: fast", "learning_rate=fast: write a number"),
    "misspelt": ("lr_scheduler_type: cosin", "Did you mean cosine?"),
    "negative": ("learning_rate: -1", "optimizer.lr=-1"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_quickly(lab, kind):
    content, message = BAD_FILES[kind]
    file, start = lab.write("bad.yaml", content), time.process_time()
    with pytest.raises(UsageError):
        import_file(file)
    assert time.process_time() - start < 2
    assert message in lab.refused("import bad.yaml", OUT)


def test_bad_arguments_are_refused(lab):
    lab.write("a.yaml", ARGUMENTS)
    assert "cannot be read" in lab.refused("import gone.yaml")
    assert "from 1 to" in lab.refused("import a.yaml --devices 0")
    assert "none of the settings of CLIKA" in lab.refused("import a.yaml --from clika")
    assert "is no import" in lab.refused("import a.yaml --out a.yaml")
    assert "cannot be written" in lab.refused("import a.yaml --out a.yaml/b.yaml")


def test_each_key_is_reported_and_the_experiment_is_printed(lab):
    lab.write("a.yaml", ARGUMENTS)
    answer = lab.evenstep("import a.yaml --json --devices 2").json
    outcomes = ["mapped", "mapped", "automatic", "not_applicable", "unknown"]
    assert [(field["name"], field["outcome"]) for field in answer["fields"]] == list(
        zip(yaml.safe_load(ARGUMENTS), outcomes, strict=True)
    )
    assert answer["config"]["train"]["batch_size"] == 16
    printed = lab.evenstep("import a.yaml")
    assert yaml.safe_load(printed.out)["optimizer"]["lr"] == 2e-4
    assert "Did you mean weight_decay?" in " ".join(printed.err.split())
    assert "--devices N" in printed.err
    assert [path.name for path in lab.path.iterdir()] == ["a.yaml"]


def test_what_is_required_is_named_when_it_is_left_out(lab):
    lab.write("a.yaml", "training_settings: {num_epochs: 1}")
    assert "evenstep plan +experiment=theirs" in lab.evenstep("import a.yaml", OUT).out
    assert "model" in lab.refused("plan +experiment=theirs data=digits")
    assert "optimizer.lr is missing" in lab.refused("plan +experiment=theirs", SMALL)


def test_a_model_and_data_that_can_be_loaded_are_carried_over(lab, tiny_models):
    lab.write("texts.jsonl", as_lines([{"text": "the cat sat"}] * 8))
    script = f"model_name_or_path: {tiny_models / 'llama'}\ntrain_file: texts.jsonl\n"
    lab.write("a.yaml", f"{script}block_size: 4\nlora_r: 2\nmax_steps: 2")
    lab.evenstep("import a.yaml", OUT)
    run = lab.train("+experiment=theirs")
    assert run.state == ("finished", 2)
    assert (run.config["model"]["lora_rank"], run.config["data"]["context"]) == (2, 4)


@pytest.mark.parametrize(
    "text",
    [
        "push_to_hub: true\nhub_token: SECRET\npush_to_hub_token: SECRET\nrun_name: run-SECRET",
        "sink_size: 2\nhub_token: SECRET\nremote_save_url: obs://me:a/SECRET@bucket/runs?sig=SECRET",
        "max_steps: 1\noutput_dir: hf_SECRETSECRET\nenv: {WANDB_API_KEY: SECRET}",
        "max_steps: {token: SECRET}",
        "hub_token: *hf_SECRETSECRET",
        "hub_token: !!int SECRET",
    ],
)
def test_no_secret_is_written(lab, text):
    lab.write("a.yaml", text.replace("SECRET", "Zq81Lm03Xw57"))
    commands = [lab.start("import a.yaml", flags) for flags in (OUT, "--json")]
    for command in commands:
        command.wait(0 if "\n" in text else 2)
    written = [file.read_text() for file in lab.path.glob("conf/*/*")]
    assert "Zq81" not in "".join([*written, *(command.text for command in commands)])


def test_an_interpolation_in_the_file_stays_text(lab):
    names = {"run_name": r"${oc.env:HOME} a\${oc.env:HOME}: #", "project": "${seed}"}
    lab.write("a.json", json.dumps(names | {"max_steps": 1}, indent="\t"))
    lab.evenstep("import a.json", OUT)
    wandb = lab.train("+experiment=theirs", SMALL).config["wandb"]
    assert [wandb["name"], wandb["project"]] == list(names.values())


def test_of_a_repeated_key_the_last_value_holds_as_in_the_trainers(tmp_path):
    for text in ("max_steps: 1\nmax_steps: 2", '{"max_steps": 1, "max_steps": 2}'):
        result = imported(tmp_path, text)
        assert result.settings["train.duration"] == 2
        assert "max_steps" in result.assumptions[-1]


ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 0.5, -0.5, 1e-300, 1e300, 10**25, 10**400, float("nan")),
    *("", " ", "no", "auto", "1e-3", "a/b", "é\n", "\0", "${x}", "???", "{", "x" * 300),
    *([], [1, 2], [[]], [None], [{}], [{"type": 1}], {}, {"a": 1}, {"scheduler": "Linear"}),
]


@pytest.mark.parametrize("trainer", CASES)
def test_any_values_give_an_experiment_or_a_refusal(tmp_path, trainer, rounds=120):
    rng, results = random.Random(trainer), 0
    usual = [item for base, values in CASES[trainer] for item in (base | values).items()]
    for _ in range(rounds):
        values = dict(rng.sample(usual, 8))
        values[rng.choice(list(values))] = rng.choice(ODD_VALUES)
        others = {rng.choice(list(other_keys_of(trainer))): rng.choice(ODD_VALUES)}
        try:
            result = imported(tmp_path, file_of(trainer, values) | others, trainer)
        except UsageError:
            continue
        results += 1
        assert yaml_files.parse_mapping(experiment_text(result), tmp_path)["defaults"]
        assert json.dumps(report.as_json(result), allow_nan=False)
        assert report.in_words(result).replace("\n", "").isprintable()
    assert rounds / 20 < results < rounds
