"""Each trainer's own rules, on files written for these tests."""

import math

import pytest

from evenstep.errors import UsageError
from evenstep.importers.output import in_words
from tests.support.importing import SMALL, imported, setting


def assert_gives(result, expected):
    assert {key: str(setting(result.config, key)) for key in expected} == {
        key: str(value) for key, value in expected.items()
    }


def mindformers(parallel=True, mode=1, full_batch=True, **degrees):
    return {
        "runner_config": {"epochs": 2, "batch_size": 3, "gradient_accumulation_steps": 5},
        "use_parallel": parallel,
        "parallel": {"parallel_mode": mode, "full_batch": full_batch},
        "parallel_config": {"data_parallel": 2, "model_parallel": 2} | degrees,
        "lr_schedule": {"type": "cosine", "learning_rate": 0.01},
    }


def cerebras(rate=0.1, **runconfig):
    return {
        "train_input": {"batch_size": 12},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": rate, "grad_accum_steps": 3},
        "runconfig": {"max_steps": 12} | runconfig,
    }


@pytest.mark.parametrize(
    ("tree", "devices", "batch"),
    [
        ({"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5}, 4, 60),
        ({"per_device_train_batch_size": 3, "parallelism_config": {"tp_size": 2}}, 4, 6),
        ({"per_device_train_batch_size": 8, "split_batches": True}, 4, 8),
        (mindformers(parallel=False), None, 3),
        (mindformers(mode=0), 8, 24),
        (mindformers(), None, 30),
        (mindformers(), 12, 30),
        (mindformers(full_batch=False), None, 60),
        (mindformers(pipeline_stage=2, micro_batch_num=7), None, 42),
        (cerebras(num_csx=2), None, 12),
        (cerebras(), 4, 12),
        (cerebras(target_device="GPU", enable_distributed=True), 4, 144),
    ],
)
def test_the_global_batch(tmp_path, tree, devices, batch):
    assert imported(tmp_path, tree, devices=devices).config["train"]["batch_size"] == batch


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("warmup_steps: 5\nwarmup_ratio: 0.1", {"scheduler.warmup": 5}),
        ("warmup_steps: 1.0", {"scheduler.warmup": 1}),
        ("warmup_ratio: 1.0", {"scheduler.warmup": "100%"}),
        ("warmup_ratio: 0.07\nmax_steps: 100", {"scheduler.warmup": 8}),
        ("eval_strategy: no\nlearning_rate: 2e-4", {"eval.every": None, "optimizer.lr": 0.0002}),
        ("eval_strategy: steps\nlogging_steps: 7", {"eval.every": 7}),
        ("stage: sft\ntemplate: qwen", {"model.lora_rank": 8}),
        ("sink_size: 2", {"checkpoint.background": "auto"}),
        ("metric_for_best_model: eval_f1", {"eval.metric": "val/f1", "eval.mode": "max"}),
        ("metric_for_best_model: f1\nmodel_name_or_path: gpt2", {"eval.metric": "val/loss"}),
        ("max_grad_norm: null", {"train.clip_norm": None}),
        ("push_to_hub: true\nhub_model_id: <you>/net", {"hub.repo": "???"}),
        ("run_name: café 👩\u200d🔬", {"wandb.name": "café 👩\u200d🔬"}),
        ("do_eval: true\neval_steps: 7", {"eval.every": None}),
        ("training_args: {optim: paged_adamw_8bit}", {"optimizer.weight_decay": 0.0}),
        ("sink_size: 2\nwarmup_steps: 5\nwarmup_ratio: 0", {"scheduler.warmup": 0}),
        ("sink_size: 2\nwarmup_ratio: 0.29\ntotal_steps: 100", {"scheduler.warmup": 28}),
        ("sink_size: 2", {"optimizer.eps": 1e-8, "scheduler.end_lr": 1e-6, "train.clip_norm": 1.0}),
        (
            "lr_schedule: {type: cosine, learning_rate: 1}",
            {"optimizer.eps": 1e-6, "scheduler.end_lr": 0.0, "train.clip_norm": None},
        ),
        ("runconfig: {max_steps: 9, num_steps: 20}", {"train.duration": 9}),
        ("runconfig: {max_steps: 9, num_epochs: 2, steps_per_epoch: 5}", {"train.duration": 9}),
        ("runconfig: {num_epochs: 2}", {"train.duration": "2epochs", "eval.every": "1epoch"}),
        ("training_settings: {steps_per_epoch: null}", {"train.epoch_length": None}),
        ("training_settings: {num_epochs: 2}", {"train.epoch_length": 1000}),
    ],
)
def test_precedence_and_defaults(tmp_path, text, expected):
    assert_gives(imported(tmp_path, text), expected)


def test_lr_scale_counts_the_devices_twice_with_a_full_batch(tmp_path):
    tree = mindformers() | {"lr_scale": True, "lr_scale_factor": 60}
    assert imported(tmp_path, tree).config["optimizer"]["lr"] == 0.01 * 4 * 30 / 60


def test_a_file_is_read_on_top_of_its_bases(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/runner.yaml").write_text(
        "base_config: rate.yaml\nrunner_config: {epochs: 4}"
    )
    (tmp_path / "bases/rate.yaml").write_text("lr_schedule: {type: linear, learning_rate: 0.5}")
    result = imported(tmp_path, "base_config: [bases/runner.yaml]\nlr_schedule: {learning_rate: 2}")
    assert_gives(result, {"train.duration": "4epochs", "scheduler": "linear", "optimizer.lr": 2.0})
    for base, message in (("source.yaml", "in a circle"), ("gone.yaml", "gone.yaml, which is not")):
        with pytest.raises(UsageError, match=message):
            imported(tmp_path, f"base_config: {base}")


def test_deepspeed_options_are_read_from_beside_the_file(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}'
    )
    expected = {"parallel": "fsdp", "parallel.reshard": False, "parallel.offload_parameters": True}
    assert_gives(imported(tmp_path, "deepspeed: ds.json"), expected)


def test_the_trainer_tree_of_later_cerebras_releases(tmp_path):
    text = """
trainer:
  init:
    backend: {backend_type: CSX, cluster_config: {num_csx: 2}}
    optimizer: {AdamW: {weight_decay: 0.1, betas: [0.9, 0.95]}}
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 0.01, total_iters: 5}
            - CosineDecayLR: {initial_learning_rate: 0.01, end_learning_rate: 0.001, total_iters: 9}
    precision: {enabled: true, fp16_type: cbfloat16, max_gradient_norm: 1.0}
    loop: {max_steps: 20, eval_frequency: 0.25}
    checkpoint: {steps: 10}
    callbacks: [{KeepNCheckpoints: {n: 3}}]
  fit:
    train_dataloader: {batch_size: 16}
"""
    result = imported(tmp_path, text)
    assert_gives(
        result, {"optimizer.eps": 1e-6, "optimizer.weight_decay": 0.1, "precision": "bf16"}
    )
    assert_gives(result, {"scheduler": "cosine", "scheduler.warmup": 5, "scheduler.horizon": 14})
    assert_gives(result, {"train.batch_size": 16, "hardware.devices": 2, "train.clip_norm": 1.0})
    assert_gives(result, {"eval.every": "25%", "checkpoint.every": 10, "checkpoint.keep": 3})
    assert {field.outcome for field in result.fields} == {"mapped"}


def ramp(kind, start, end, steps):
    rates = {"initial_learning_rate": start, "end_learning_rate": end}
    return {"scheduler": kind, "total_iters": steps} | rates


@pytest.mark.parametrize(
    ("phases", "rate"),
    [
        (
            [{"scheduler": "InverseSquareRootDecay", "warmup_steps": 5, "scale": 0.1}],
            lambda t: 0.1 / math.sqrt(max(t, 5)),
        ),
        (
            [ramp("CosineDecayLR", 0, 0.2, 4), ramp("linear", 0.1, 0.05, 5)],
            lambda t: 0.1 - 0.1 * math.cos(math.pi * t / 4) if t < 4 else 0.14 - min(t, 9) / 100,
        ),
        (
            [ramp("Linear", 0, 0.2, 4), ramp("Linear", 0.2, 0.1, 5)],
            lambda t: t / 20 if t < 4 else 0.28 - min(t, 9) / 50,
        ),
    ],
)
def test_cerebras_phases_give_its_rate_at_every_step(lab, phases, rate):
    imported(lab.path, cerebras(phases))
    lab.evenstep("import source.yaml --out conf/experiment/theirs.yaml")
    run = lab.train("+experiment=theirs", SMALL)
    assert run.series("train/lr") == pytest.approx([rate(step) for step in range(12)])


@pytest.mark.parametrize(
    ("tree", "key", "words"),
    [
        ({"optim": "galore_adamw"}, "optim", "AdamW stands in"),
        ({"group_by_length": True}, "group_by_length", "not grouped"),
        ({"metric_for_best_model": "bleu"}, "metric_for_best_model", "bleu"),
        (cerebras(num_epochs=2), "runconfig.max_steps", "not capped"),
        (cerebras([{"scheduler": "OneCycle"}]), "optimizer.learning_rate", "not carried over"),
    ],
)
def test_what_cannot_be_carried_over_is_reported(tmp_path, tree, key, words):
    result = imported(tmp_path, tree)
    (field,) = (field for field in result.fields if field.name == key)
    assert field.outcome == "not_applicable"
    assert words in field.note
    assert field.note in result.differences


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("push_to_hub: true\nhub_model_id: me/net", "upload its model at each save to me/net"),
        ("push_to_hub: true\nsink_size: 2", "A new repository is PUBLIC"),
        ("remote_save_url: obs://bucket/runs", "upload its folder to s3://bucket/runs"),
        ("push_to_hub: false\nhub_model_id: me/net", ""),
    ],
)
def test_the_report_says_what_the_run_will_upload(tmp_path, text, words):
    uploads = in_words(imported(tmp_path, text)).partition("\nUploads\n")[2]
    assert words in " ".join(uploads.split()) if words else not uploads


def trainer_tree(*schedulers, **init):
    init |= {"optimizer": {"AdamW": {}}, "schedulers": schedulers, "loop": {"max_steps": 20}}
    return {"trainer": {"init": init, "fit": {"train_dataloader": {"batch_size": 4}}}}


def test_a_wrapped_cerebras_schedule_keeps_its_rates(tmp_path):
    phases = [{"LinearLR": ramp("Linear", 0, 0.2, 4)}, {"LinearLR": ramp("Linear", 0.2, 0, 9)}]
    wrapped = {"ScalePerParamLR": {"scheduler": {"SequentialLR": {"schedulers": phases}}}}
    decay = {"LinearWD": {"initial_val": 0.1, "end_val": 0.2, "total_iters": 20}}
    result = imported(tmp_path, trainer_tree(decay, wrapped, model={"mup_base_hidden_size": 8}))
    assert_gives(result, {"optimizer.lr": 0.2, "scheduler.warmup": 4, "scheduler.horizon": 13})
    assert all(words in " ".join(result.differences) for words in ("LinearWD", "muP"))


def test_cerebras_phases_without_a_rate_do_not_train_at_zero(tmp_path):
    result = imported(tmp_path, trainer_tree({"ConstantLR": {"value": 0.1}}))
    assert "optimizer.lr" in result.required


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("finetuning_type: freeze", "All weights are trained"),
        ("do_predict: true\nlogging_steps: 1", "The experiment trains"),
        ("runner_config: {}\nmodel: {model_config: {params_dtype: bfloat16}}\nseed: 0", "in fp32"),
    ],
)
def test_a_file_that_trains_other_weights_or_none_is_reported(tmp_path, text, words):
    assert words in " ".join(imported(tmp_path, text).differences)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({"per_device_train_batch_size": 3}, "add train.group_size=3."),
        (cerebras(target_device="GPU", enable_distributed=True, sync_batchnorm=True), "size=24 "),
        ({"per_device_train_batch_size": 3, "model_name_or_path": "gpt2"}, None),
    ],
)
def test_the_group_size_that_the_sources_batch_norm_sees_is_named(tmp_path, tree, expected):
    notes = [n for n in imported(tmp_path, tree, devices=2).differences if "group_size" in n]
    assert [expected in note for note in notes] == [True] * bool(expected)
