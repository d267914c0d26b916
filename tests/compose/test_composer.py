"""Experiment files and overrides, as people write them."""

import pytest
import yaml

HEADER = "# @package _global_\n"
BASE = """\
defaults:
  - override /model: mlp
  - override /data: digits
  - override /optimizer: sgd
train:
  batch_size: 64
  duration: 2
optimizer:
  lr: 0.5
  momentum: 0.9
"""
MINE = "--config-dir mine +experiment=x"


def experiment(lab, text, name="x"):
    lab.write(f"mine/experiment/{name}.yaml", text)


def test_groups_and_settings_are_enough_without_a_file(lab):
    run = lab.train("model=linear data=digits train.batch_size=8 train.duration=3")
    assert run.state == ("finished", 3)


def test_all_that_is_missing_is_named_at_once(lab):
    message = lab.refused("run")
    for key in ("model", "data", "train.batch_size", "train.duration"):
        assert f"{key} is missing" in message


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_misspelt_key_suggests_the_real_one(lab, prefix):
    message = lab.refused("run +experiment=digits", f"{prefix}optimizer.lrr=0.1")
    assert "Did you mean optimizer.lr?" in message


def test_a_misspelt_key_in_a_file_suggests_the_real_one_also_under_another_optimizer(lab):
    experiment(lab, HEADER + BASE + "  lrr: 1\n")
    for choice in ("", "optimizer=adam"):
        assert "Did you mean optimizer.lr?" in lab.refused("run", MINE, choice)


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_real_key_works_with_any_prefix(lab, prefix):
    run = lab.train("+experiment=digits", f"{prefix}train.duration=1 {prefix}optimizer.eps=0.5")
    assert (run.result["step"], run.config["optimizer"]["eps"]) == (1, 0.5)


def test_a_file_without_the_package_line_works(lab):
    experiment(lab, BASE)
    assert lab.train(MINE).config["optimizer"]["momentum"] == 0.9


def test_a_file_may_choose_groups_by_name_alone(lab):
    text = "model: cnn\ndata: digits\noptimizer: lion\ntrain: {batch_size: 4, duration: 1}"
    experiment(lab, text)
    assert lab.train(MINE).config["optimizer"]["name"] == "lion"
    assert lab.train(MINE, "optimizer=sgd", into="sgd").config["optimizer"]["name"] == "sgd"


def test_another_optimizer_drops_foreign_keys_and_points_out_the_rate(lab):
    experiment(lab, HEADER + BASE)
    optimizer = lab.train(MINE, "optimizer=adam").config["optimizer"]
    assert (optimizer["name"], optimizer["lr"], "momentum" in optimizer) == ("adam", 0.5, False)
    assert "optimizer.momentum=0.9 is for sgd, and is dropped" in lab.last.out
    assert "optimizer.lr=0.5 is inherited" in lab.last.out
    notes = lab.plan(MINE, "optimizer=adam optimizer.lr=0.001")["notes"]
    assert not any("inherited" in note for note in notes)
    assert lab.plan(MINE, "optimizer=sgd")["notes"] == []


def test_a_foreign_key_on_the_command_line_is_an_error(lab):
    experiment(lab, HEADER + BASE)
    assert "momentum=0.8" in lab.refused("run", MINE, "optimizer=adam optimizer.momentum=0.8")


def test_the_command_line_beats_a_kind_named_inside_the_experiment(lab):
    experiment(lab, BASE + "  name: rmsprop\nwandb: {mode: online}\n")
    config = lab.train(MINE, "optimizer=adamw wandb=disabled").config
    assert (config["optimizer"]["name"], config["wandb"]["mode"]) == ("adamw", "disabled")


def test_a_group_file_of_the_users_keeps_its_own_keys(lab):
    lab.write(
        "conf/model/wide.yaml", "_target_: torch.nn.Linear\nin_features: 64\nout_features: 99"
    )
    run = lab.train("+experiment=digits model=wide train.duration=1")
    assert run.weights["weight"].shape == (99, 64)


def test_values_are_what_they_look_like(lab):
    experiment(
        lab,
        "defaults: [digits, _self_]\n"
        "seed: 010\n"
        "train: {duration: 1e0, clip_norm: None, shuffle: no}\n"
        "optimizer:\n  lr: 1e-3\n  betas: (0.9, 0.99)\n"
        "eval:\n  every: no\n"
        "checkpoint:\n  every: 12:00:00\n",
    )
    config = lab.train(MINE).config
    assert config["seed"] == 10
    assert (config["train"]["clip_norm"], config["train"]["shuffle"]) == (None, False)
    assert (config["optimizer"]["lr"], config["optimizer"]["betas"]) == (0.001, [0.9, 0.99])
    assert (config["eval"]["every"], config["checkpoint"]["every"]) == (None, "12h")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_editors_save_them(lab, encoding):
    experiment(lab, HEADER + BASE, name="clean")
    lab.write(
        "mine/experiment/x.YML", f"{HEADER}# é\n{BASE}".replace("\n", "\r\n").encode(encoding)
    )
    assert lab.plan(MINE) == lab.plan("--config-dir mine +experiment=clean")


@pytest.mark.parametrize("how", ["--config-dir mine", "hydra.searchpath=[file://mine]"])
def test_the_users_experiment_wins_over_a_built_in_one(lab, how):
    experiment(lab, HEADER + BASE, name="digits")
    lab.write("mine/config.yaml", "belongs: to another program")
    assert lab.plan(how, "+experiment=digits")["steps"] == 2


def test_interpolations_reach_defaults(lab):
    name = "wandb.name=${hydra:runtime.choices.optimizer}"
    run = lab.train("+experiment=digits train.duration=${checkpoint.keep}", name)
    assert run.config["wandb"]["name"] == "adamw"
    assert run.result["step"] == run.config["train"]["duration"] == 2


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n\tduration: 3", "x.yaml, line 2"),
        ("train: {duration: 3}\ntrain: {batch_size: 4}", "train appears twice"),
        ("- a\n- list", "key: value"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: ${nothing}", "nothing"),
        ("seed: ${", "seed"),
        ("defaults: [x]", "includes itself"),
        ("defaults: [{override /optimizer: adamm}]", "Did you mean adam"),
        ("defaults: 3", "defaults"),
        ("defaults: [3]", "defaults"),
        ("", "model is missing"),
        (BOMB, "expands to more than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_explained(lab, text, expected):
    experiment(lab, text)
    assert expected in lab.refused("run", MINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("+experiment=digit", "Did you mean digits?"),
        ("+experiment=digits optimizer=adamm", "Did you mean adam"),
        ("+experiment=digits optimzer=adam", "Did you mean optimizer?"),
        ("+experiment=digits seed=0,1", "-m"),
        ("+experiment=digits optimizer.betas=(0.9,0.99)", "[1,2]"),
        ("digits", "key=value"),
        ("--config-dir nowhere", "nowhere"),
        ("+experiment=digits hardware=gpu", "hardware=cpu"),
        ("+experiment=digits hardware.nodes=2", "torchrun"),
        ("+experiment=digits hardware.devices=3", "63 or 66"),
        ("+experiment=digits eval.metric=val/acc", "val/accuracy"),
        ("+experiment=digits optimizer.freeze=[haed]", "head.weight"),
        ("+experiment=digits optimizer.freeze=[haed] hardware.devices=2", "head.weight"),
        ("+experiment=digits init.path=nowhere", "does not exist"),
        ("+experiment=digits model=gpt", "token ids"),
    ],
)
def test_a_bad_command_line_is_explained(lab, arguments, expected):
    assert expected in lab.refused("run", arguments)


def test_cfg_shows_every_setting(lab):
    config = yaml.safe_load(lab.evenstep("run +experiment=digits --cfg job").out)
    assert (config["optimizer"]["lr"], config["checkpoint"]["keep"]) == (0.01, 2)


def test_an_experiment_that_extends_another_has_its_own_name(lab):
    experiment(lab, "defaults: [_self_, digits]")
    assert "runs/x/" in lab.evenstep("plan", MINE).out


def test_one_entry_of_a_list(lab):
    command = "+experiment=digits train.duration=1 model.hidden=[4,5]"
    assert lab.train(command, "model.hidden.1=6").config["model"]["hidden"] == [4, 6]
    assert "2 entries" in lab.refused("run", command, "model.hidden.2=6")


def test_hydras_callbacks_and_environment_work_and_its_run_dir_is_pointed_out(lab):
    code = "import os\nfrom hydra.experimental.callback import Callback\nclass Say(Callback):\n"
    lab.write("say.py", code + "  def on_job_start(self, **_): print(os.environ['WORD'])")
    hydra = "+hydra.callbacks.say._target_=say.Say +hydra.job.env_set.WORD=hello hydra.run.dir=x"
    lab.train("+experiment=digits train.duration=1", hydra)
    assert "hello" in lab.last.out
    assert "Use run_dir" in lab.last.err


def test_an_experiment_can_choose_among_hydras_own_files(lab):
    lab.write("conf/experiment/mine.yaml", "defaults: [digits, {override /hydra/launcher: basic}]")
    message = lab.refused("run +experiment=mine hardware=slurm_cpu")
    assert "Leave hydra/launcher out" in message
