"""The table covers every field, and says only what the rules do."""

import csv

import pytest

from evenstep.config.settings import GROUPS, SECTIONS, Settings
from evenstep.importers.table import TITLES, Outcome, fields_of, other_keys_of
from scripts import trainers_reference
from tests.support.importing import SHARED, imported, needs_shared, setting

PUSHED = {"push_to_hub": True}
SHARDED = {"use_parallel": True, "data_parallel": 2, "model_parallel": 2}
FP16 = {"scale_sense": "DynamicLossScaleUpdateCell"}
HUB = [
    ({}, {"push_to_hub": True}),
    (PUSHED, {"hub_model_id": "me/net", "hub_strategy": "checkpoint"}),
]

# For each trainer: a file, and values that each change what it gives.
CASES = {
    "huggingface": [
        *HUB,
        ({}, {"output_dir": "out", "seed": 1, "data_seed": 2, "use_cpu": True, "no_cuda": True}),
        ({}, {"per_device_train_batch_size": 3, "per_gpu_train_batch_size": 3}),
        ({}, {"per_device_eval_batch_size": 3, "per_gpu_eval_batch_size": 3}),
        ({}, {"gradient_accumulation_steps": 2, "auto_find_batch_size": True}),
        ({}, {"num_train_epochs": 2.5, "max_steps": 9, "warmup_steps": 2, "warmup_ratio": 0.1}),
        ({}, {"learning_rate": 0.1, "lr_scheduler_type": "cosine", "weight_decay": 0.1}),
        ({}, {"optim": "sgd", "adafactor": True, "max_grad_norm": 0, "adam_epsilon": 1e-6}),
        ({}, {"adam_beta1": 0.8, "adam_beta2": 0.9, "label_smoothing_factor": 0.1}),
        ({}, {"bf16": True, "fp16": True, "tf32": True, "full_determinism": True}),
        ({}, {"activation_checkpointing": True, "gradient_checkpointing": True}),
        ({}, {"torch_compile": True, "torch_compile_backend": "eager", "torchdynamo": "eager"}),
        ({}, {"torch_compile_mode": "max-autotune", "use_ipex": True, "neftune_noise_alpha": 5}),
        ({}, {"logging_strategy": "epoch", "logging_steps": 3, "debug": "underflow_overflow"}),
        ({}, {"log_level": "error", "log_level_replica": "info", "logging_dir": "events"}),
        ({}, {"report_to": "none", "run_name": "first", "project": "mine"}),
        ({}, {"eval_strategy": "epoch", "evaluation_strategy": "steps", "eval_on_start": True}),
        ({}, {"metric_for_best_model": "eval_accuracy", "greater_is_better": True}),
        ({}, {"save_strategy": "no", "save_steps": 0.1, "save_total_limit": 3}),
        ({}, {"save_only_model": True, "resume_from_checkpoint": "old"}),
        ({}, {"dataloader_drop_last": True, "dataloader_num_workers": 2}),
        ({}, {"train_sampling_strategy": "sequential", "parallelism_config": {"tp_size": 2}}),
        ({}, {"fsdp": "full_shard", "deepspeed": {"zero_optimization": {"stage": 1}}}),
        ({}, {"ddp_find_unused_parameters": False, "ddp_bucket_cap_mb": 5}),
        ({}, {"ddp_backend": "gloo", "ddp_timeout": 60}),
        (PUSHED, {"push_to_hub_model_id": "net", "push_to_hub_organization": "us"}),
        (PUSHED, {"hub_private_repo": False, "hub_revision": "next"}),
        ({"lr_scheduler_type": "polynomial"}, {"lr_scheduler_kwargs": '{"power": 3}'}),
        ({"optim": "sgd"}, {"optim_args": "momentum=0.9, nesterov=True"}),
        ({"fp16": True, "half_precision_backend": "apex"}, {"fp16_opt_level": "O2"}),
        ({"eval_strategy": "steps"}, {"eval_steps": 7, "eval_delay": 20}),
        ({"resume_from_checkpoint": "old"}, {"ignore_data_skip": True}),
        ({"dataloader_num_workers": 2}, {"dataloader_prefetch_factor": 4}),
        ({"fsdp": True}, {"fsdp_config": {"min_num_params": 9}, "fsdp_min_num_params": 9}),
        ({"fsdp": True}, {"fsdp_transformer_layer_cls_to_wrap": "Block"}),
        (
            {"parallelism_config": {"dp_replicate_size": 2}},
            {"split_batches": True, "accelerator_config": {"split_batches": True}},
        ),
    ],
    "mindformers": [
        *HUB,
        ({}, {"output_dir": "out", "seed": 1, "data_seed": 2, "remote_save_url": "obs://b/runs"}),
        ({}, {"do_eval": True, "evaluation_strategy": "steps", "data_skip_steps": 4}),
        ({}, {"batch_size": 3, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}),
        ({}, {"num_train_epochs": 2, "repeat": 2, "resume_from_checkpoint": "a.safetensors"}),
        ({}, {"enable_graph_kernel": True, "save_graphs": True, "max_device_memory": "30GB"}),
        ({}, {"use_cpu": True, "device_target": "GPU", "expert_num": 4}),
        ({}, {"recompute": True, "select_recompute": True, "optim": "AdamW"}),
        ({}, {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6, "weight_decay": 0.1}),
        ({}, {"layer_scale": True, "learning_rate": 0.1, "lr_scale": True, "lr_end": 0}),
        ({}, {"lr_scheduler_type": "linear", "total_steps": 90, "warmup_steps": 3}),
        ({}, {"warmup_ratio": 0.1, "warmup_epochs": 1, "use_clip_grad": False, "max_grad_norm": 2}),
        ({}, {"dataset_task": "CausalLanguageModelDataset", "dataset_type": "ImageFolderDataset"}),
        ({}, {"train_dataset": "a.json", "shuffle": False, "dataloader_drop_last": False}),
        ({}, {"dataloader_num_workers": 1, "numa_enable": True, "prefetch_size": 5}),
        ({}, {"auto_tune": True, "logging_strategy": "no", "logging_steps": 5, "profile": True}),
        ({}, {"save_strategy": "no", "save_steps": 7, "save_total_limit": 2, "save_prefix": "a"}),
        ({}, {"save_directory": "far", "save_trainable_params": True, "async_save": True}),
        (PUSHED, {"hub_private_repo": True}),
        ({"do_eval": True}, {"eval_steps": 7, "eval_epochs": 3}),
        ({"data_parallel": 2}, {"use_parallel": True}),
        (SHARDED, {"parallel_mode": 0, "data_parallel": 4, "model_parallel": 4}),
        (SHARDED, {"pipeline_stage": 2, "expert_parallel": 2, "use_seq_parallel": True}),
        (SHARDED, {"gradient_accumulation_steps": 2, "micro_batch_interleave_num": 2}),
        (SHARDED, {"full_batch": False, "dataset_strategy": "data_parallel"}),
        (SHARDED, {"enable_parallel_optimizer": True, "only_save_strategy": True}),
        (SHARDED | {"pipeline_stage": 2}, {"micro_batch_num": 4}),
        (
            SHARDED | {"enable_parallel_optimizer": True},
            {
                "optimizer_weight_shard_size": 2,
                "gradient_accumulation_shard": True,
                "parallel_optimizer_comm_recompute": True,
            },
        ),
        ({"resume_from_checkpoint": "runs/old"}, {"resume_training": True}),
        ({"data_skip_steps": 4}, {"ignore_data_skip": True}),
        ({"enable_graph_kernel": True}, {"mode": 1}),
        ({"expert_num": 4}, {"num_experts_chosen": 3, "capacity_factor": 2, "aux_loss_factor": 1}),
        ({"layer_scale": True}, {"layer_decay": 0.9}),
        ({"lr_scale": True, "lr_end": 0}, {"lr_scale_factor": 16}),
        ({"warmup_steps": 3}, {"warmup_lr_init": 1e-6}),
        (FP16, {"scale_sense": "AdaptiveLossScaleUpdateCell", "loss_scale_value": 8}),
        (FP16, {"loss_scale_factor": 4, "loss_scale_window": 9}),
        (
            {"scale_sense": "AdaptiveLossScaleUpdateCell"},
            {"min_scale_window": 10, "max_scale_window": 500},
        ),
        ({"train_dataset": "a.json"}, {"eval_dataset": "b.json"}),
        ({"auto_tune": True}, {"autotune_per_step": 3}),
        ({"save_strategy": "seconds"}, {"save_seconds": 60}),
        ({"save_total_limit": 0}, {"keep_checkpoint_per_n_minutes": 30}),
        ({"profile": True}, {"profile_start_step": 3, "profile_end_step": 5}),
        ({"profile": True}, {"init_start_profile": True, "profile_memory": False}),
    ],
    "cerebras": [
        ({}, {"max_steps": 9, "num_steps": 9, "num_epochs": 2, "seed": 3, "model_dir": "out"}),
        ({}, {"eval_frequency": 5, "eval_steps": 5, "checkpoint_steps": 5, "max_checkpoints": 3}),
        ({}, {"save_initial_checkpoint": True, "autoload_last_checkpoint": False}),
        ({}, {"checkpoint_path": "old", "precision_opt_level": 0, "target_device": "CPU"}),
        ({}, {"num_csx": 2, "num_workers_per_csx": 2, "sync_batchnorm": True}),
        ({}, {"dist_backend": "gloo", "job_time_sec": 600, "job_labels": ["team=a"]}),
        ({}, {"job_priority": "p3", "mgmt_namespace": "lab", "python_paths": ["src"]}),
        ({}, {"execute_crd_memory_gi": 8, "compile_crd_memory_gi": 8, "wrk_memory_gi": 8}),
        ({}, {"compile_only": True, "validate_only": True, "compile_dir": "compiled"}),
        ({}, {"log_steps": 5, "logging": "DEBUG", "wsc_log_level": "INFO", "summary_dir": "a"}),
        ({}, {"dump_activations": True, "log_input_summaries": True}),
        ({}, {"op_profiler_config": {"start_step": 2, "end_step": 4}}),
        ({"op_profiler_config.end_step": 4}, {"op_profiler_config.start_step": 2}),
        ({"op_profiler_config.start_step": 1}, {"op_profiler_config.end_step": 4}),
        ({"num_epochs": 2}, {"steps_per_epoch": 5, "mode": "train"}),
        ({"checkpoint_path": "old"}, {"load_checkpoint_states": "model,optimizer"}),
        ({"checkpoint_path": "old"}, {"disable_strict_checkpoint_loading": True}),
        ({"target_device": "GPU"}, {"enable_distributed": True}),
    ],
    "clika": [
        ({}, {"num_epochs": 2, "steps_per_epoch": 9, "reset_train_data": True, "stats_steps": 3}),
        ({}, {"grads_acc_steps": 4, "evaluation_steps": 5, "skip_initial_eval": False}),
        ({}, {"print_interval": 5, "print_ma_window_size": 5, "save_interval": 2}),
        ({}, {"amp_dtype": True, "weights_dtype": "bfloat16", "random_seed": 3}),
        ({}, {"activations_offloading": True, "params_offloading": True}),
        ({}, {"lr_warmup_epochs": 2, "clip_grad_norm_val": 2}),
        ({"evaluation_steps": 5}, {"reset_eval_data": False}),
        ({"lr_warmup_epochs": 2}, {"lr_warmup_steps_per_epoch": 9}),
        ({"clip_grad_norm_val": 2}, {"clip_grad_norm_type": "inf"}),
    ],
}


def file_of(trainer, values):
    if trainer == "cerebras":
        beside = {"train_input": {"batch_size": 8}, "model": {"mixed_precision": True}}
        return beside | {"runconfig": {"log_steps": 1} | values}
    if trainer == "clika":
        return {"training_settings": {"is_training_from_scratch": True} | values}
    return {"do_train": True} | values


@pytest.mark.parametrize("trainer", CASES)
def test_each_mapped_field_changes_a_setting_that_the_table_names(tmp_path, trainer):
    def outcome(values, name):
        devices = 2 if name == "enable_distributed" else None
        result = imported(tmp_path, file_of(trainer, values), trainer, devices)
        keys = fields_of(trainer)[name].settings
        return [(setting(result.config, key), result.required.get(key)) for key in keys]

    changing = {
        name
        for base, values in CASES[trainer]
        for name, value in values.items()
        if outcome(base | {name: value}, name) != outcome(base, name)
    }
    assert changing == {n for n, f in fields_of(trainer).items() if f.outcome is Outcome.MAPPED}


@pytest.mark.parametrize("trainer", TITLES)
def test_the_table_names_real_settings_and_gives_reasons(trainer):
    sections = [*SECTIONS.items(), *((g, s) for g in GROUPS for s in GROUPS[g].values())]
    real = {f"{name}.{key}" for name, section in sections for key in section.setting_names()}
    for name, field in (fields_of(trainer) | other_keys_of(trainer)).items():
        assert set(field.settings) <= real | set(Settings.setting_names()), name
        assert bool(field.settings) == (field.outcome is Outcome.MAPPED), name
        assert field.settings or field.note.endswith("."), name


@needs_shared
def test_every_field_has_an_outcome_and_nearly_all_portable_ones_are_covered():
    with (SHARED / "reference/settings.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    ours = {(trainer, name) for trainer in TITLES for name in fields_of(trainer)}
    assert ours == {(row["system"], row["field"]) for row in rows}
    portable = [(row["system"], row["field"]) for row in rows if row["kind"] == "portable"]
    gaps = [t for t, name in portable if fields_of(t)[name].outcome is Outcome.NOT_APPLICABLE]
    assert len(gaps) - gaps.count("huggingface") <= 10
    assert gaps.count("huggingface") <= 0.1 * sum(t == "huggingface" for t, _ in portable)


def test_the_trainers_page_is_up_to_date():
    assert sum(len(fields_of(trainer)) for trainer in TITLES) == 375
    assert trainers_reference.PAGE.read_text() == trainers_reference.page()
