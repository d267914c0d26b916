"""The model and the data, under the names that the usual training scripts give them."""

from pathlib import PurePosixPath

from evenstep.config.files import HUB
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

_MODEL = ("model_name_or_path", "model_id", "model_name", "base_model")
_DATASET = ("dataset_name", "dataset_id_or_path", "train_file", "data_path", "dataset_path")
_CONTEXT = ("max_length", "max_seq_length", "cutoff_len", "block_size", "model_max_length")
_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet", ".gz", ".zst", ".xlsx")
_OTHER_OBJECTIVES = {
    "mlm_probability": "masked tokens",
    **dict.fromkeys(("beta", "pref_beta", "max_prompt_length"), "preferences or rewards"),
    **dict.fromkeys(("reward_funcs", "num_generations"), "rewards"),
    **dict.fromkeys(("predict_with_generate", "source_lang"), "an encoder and a decoder"),
}


def convert(source: Source, draft: Draft) -> None:
    _model(source, draft)
    _data(source, draft)
    _task(source, draft)
    if not source.flag("do_train", not source.flag("do_predict")):
        draft.differ(
            "The experiment trains, although do_train is not on. evenstep eval and predict use "
            "its run."
        )
    for name in ("load_in_4bit", "load_in_8bit", "quantization_bit"):
        if source.raw(name):
            draft.lose(name, "The pretrained weights are not quantised, and take more memory.")
    if source.raw("chat_template") or source.raw("template"):
        draft.differ("Chats are written with the tokenizer's own template, not with the file's.")


def _model(source: Source, draft: Draft) -> None:
    name = source.text(source.first(*_MODEL), None)
    noise = source.number("neftune_noise_alpha", None)
    rank = source.first("lora_r", "lora_rank")
    # LLaMA-Factory, whose files have a stage and a template, trains adapters by default.
    adapts = source.positive(rank) or ("stage" in source and "template" in source)
    method = source.text("finetuning_type", "lora" if adapts else "full")
    if method not in ("lora", "full"):
        draft.lose(
            "finetuning_type",
            f"All weights are trained: {method} is not carried over. See optimizer.freeze.",
        )
    is_lora = source.flag(source.first("use_peft", "use_lora"), method == "lora")
    if not (name or noise or is_lora):
        draft.require("model", "The file names none: the calling script builds it.")
        return
    draft["model"] = "huggingface"
    if name:
        revision = source.text("model_revision", "main")
        draft["model.pretrained"] = name if revision == "main" else f"{name}@{revision}"
    else:
        draft.require("model.pretrained", "The file names no model.")
    draft.offer("model.embedding_noise", noise)
    if is_lora:
        _lora(source, draft, rank)


def _lora(source: Source, draft: Draft, rank: str) -> None:
    is_trl = "use_peft" in source
    draft["model.lora_rank"] = source.count(rank, 16 if is_trl else 8)
    draft.offer("model.lora_alpha", source.number("lora_alpha", 32 if is_trl else None))
    draft["model.lora_dropout"] = source.number("lora_dropout", 0.05 if is_trl else 0.0)
    modules = source.words(source.first("lora_target_modules", "lora_target", "target_modules"))
    draft["model.lora_modules"] = [name for name in modules if name not in ("all", "all-linear")]
    if not modules:
        draft.assume("LoRA adapts all linear layers but the head. The file names none.")
    if source.raw("lora_modules_to_save"):
        draft.lose("lora_modules_to_save", "Only the adapters are trained, and no whole module.")


def _data(source: Source, draft: Draft) -> None:
    key = source.first(*_DATASET)
    name = source.text(key, None) if isinstance(source.raw(key), str) else None
    context = source.positive(source.first(*_CONTEXT))
    if not (name or context or draft["model"] == "huggingface"):
        draft.require("data", "The file names none: the calling script loads it.")
        return
    draft["data"] = "text"
    if not name:
        draft.require("data.path", "The script finds its data by its own rules. Give the files.")
    elif key in _DATASET[2:] or name[0] in "./~" or PurePosixPath(name).suffix in _FILES:
        draft["data.path"] = name
        draft.offer("data.val_path", source.text("validation_file", None))
        draft.offer("data.test_path", source.text("test_file", None))
    else:
        subset = source.text(source.first("dataset_config_name", "dataset_config"), None)
        dataset = HUB + name + (f":{subset}" if subset else "")
        split = source.text("dataset_train_split", None)
        draft["data.path"] = dataset + (f"@{split}" if split else "")
        if split := source.text("dataset_test_split", None):
            draft["data.val_path"] = f"{dataset}@{split}"
    draft.offer("data.context", context)
    if not context:
        draft.assume("data.context is Evenstep's default: the file gives no sequence length.")
    tokenizer = source.first("tokenizer_name_or_path", "tokenizer_name")
    draft.offer("data.tokenizer", source.text(tokenizer, None))
    draft.offer("data.column", source.text("dataset_text_field", None))
    if "packing" in source:
        draft["data.pack"] = source.flag("packing")
    if source.flag("streaming"):
        draft["data.stream"] = True
    if not draft["data.val_path"]:
        _holdout(source, draft)


def _holdout(source: Source, draft: Draft) -> None:
    share = source.number("validation_split_percentage", 0) / 100
    strategy = source.text(source.first("eval_strategy", "evaluation_strategy"), "no")
    if size := source.number("val_size", share):
        draft["data.holdout"] = size
    elif strategy == "no" and not (source.flag("do_eval") or source.flag("eval_on_start")):
        draft["data.holdout"] = 0
    else:
        draft.differ(
            "Validation data is held out of the training data, which shortens an epoch. Name the "
            "script's own in data.val_path."
        )


def _task(source: Source, draft: Draft) -> None:
    if draft["model"] != "huggingface":
        return
    classifies = "task_name" in source or "num_labels" in source
    draft["task"] = "classification" if classifies else "causal_lm"
    draft.assume(f"task={draft['task']}: the loss is the script's choice, not an argument.")
    objectives = {text: name for name, text in _OTHER_OBJECTIVES.items() if name in source}
    if (stage := source.text("stage", "sft")) not in ("sft", "pt"):
        objectives[f"the objective {stage}"] = "stage"
    for text, name in objectives.items():
        draft.lose(name, f"The script trains with {text}, which needs task=custom and own data.")
