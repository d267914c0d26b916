"""The model, the data and the task. MindSpore's networks and MindRecord files cannot be loaded."""

from pathlib import PurePosixPath

from evenstep.importers.common import set_gpt
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

_MODEL = "model.model_config."
_LORA = f"{_MODEL}pet_config."
_TEXT_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet")
_TEXT_TASKS = ("causallanguagemodel", "keywordgen", "text_generation")
_AUGMENTATIONS = {
    "RandomResizedCrop": "crop",
    "RandomCropDecodeResize": "crop",
    "RandomHorizontalFlip": "flip",
    "RandomVerticalFlip": "vertical_flip",
    "RandomRotation": "rotate",
    "RandomColorAdjust": "jitter",
}


def is_path(checkpoint: str) -> bool:
    """Otherwise it names a model that mindformers downloads."""
    return "/" in checkpoint or checkpoint.endswith((".ckpt", ".safetensors", ".pt"))


def convert(source: Source, draft: Draft) -> None:
    hints = " ".join(source.text(name, "") for name in ("dataset_task", "trainer.type")).lower()
    is_text = any(word in hints for word in _TEXT_TASKS)
    _model(source, draft, is_text)
    if source.text("dataset_type", "") == "ImageFolderDataset":
        _images(source, draft)
    elif is_text or _is_text_file(source, "train_dataset"):
        _text(source, draft)
    else:
        draft.require("data", "Evenstep has no reader for the file's data set.")
    if source.text("run_mode", "train") in ("eval", "predict"):
        draft.lose("run_mode", "The experiment trains. evenstep eval and predict use its run.")


def _model(source: Source, draft: Draft, is_text: bool) -> None:
    names = ("resume_from_checkpoint", f"{_MODEL}checkpoint_name_or_path")
    weights = source.text(source.first(*names), None)
    family = source.text(f"{_MODEL}type", "")
    adapter = source.text(f"{_LORA}pet_type", "")
    is_lora = adapter == "lora"
    if adapter and not is_lora:
        draft.lose(f"{_LORA}pet_type", f"All weights are trained: {adapter} is not built in.")
    if is_lora or (is_text and weights):
        draft["model"] = "huggingface"
        why = f"The Hugging Face name or folder of the same weights as {weights or 'the base'}."
        draft.require("model.pretrained", why)
        if is_lora:
            draft["model.lora_rank"] = source.count(f"{_LORA}lora_rank", 8)
            draft["model.lora_alpha"] = source.number(f"{_LORA}lora_alpha", 16.0)
            draft["model.lora_dropout"] = source.number(f"{_LORA}lora_dropout", 0.01)
            draft.differ("LoRA adapts all linear layers. Name fewer in model.lora_modules.")
    elif family in ("LlamaConfig", "GPT2Config") or (
        not family and source.count("expert_num", 1) > 1
    ):
        set_gpt(draft, _shape(source, family) | _experts(source, draft))
    else:
        draft.require("model", "Evenstep cannot build a MindSpore network. Give a torch one.")


def _shape(source: Source, family: str) -> dict[str, object]:
    keys = {"layers": "num_layers", "heads": "num_heads", "width": "hidden_size"}
    keys |= {"kv_heads": "n_kv_heads", "feed_forward_width": "intermediate_size"}
    shape: dict[str, object] = {key: source.count(_MODEL + keys[key], None) for key in keys}
    if family != "LlamaConfig":
        return shape | {"bias": True, "dropout": source.number(f"{_MODEL}hidden_dropout_rate", 0.1)}
    if not shape["feed_forward_width"]:
        width = source.count(f"{_MODEL}hidden_size", 4096)
        wanted = int(int(source.number(f"{_MODEL}ffn_dim_multiplier", 1.0) * 4 * width) * 2 / 3)
        shape["feed_forward_width"] = wanted + -wanted % source.count(f"{_MODEL}multiple_of", 256)
    kinds = {"positions": "rotary", "norm": "rms", "feed_forward": "swiglu"}
    return shape | kinds | {"tie_embeddings": False}


def _experts(source: Source, draft: Draft) -> dict[str, object]:
    if (experts := source.count("expert_num", 1)) == 1:
        return {}
    draft.differ("Experts fill up within each sequence, so other tokens may be dropped.")
    capacity = source.number("capacity_factor", 1.05)
    return {
        "experts": experts,
        "top_k": source.count("num_experts_chosen", 1),
        "capacity_factor": capacity if capacity > 0 else "off",
        "aux_loss": source.number("aux_loss_factor", 0.05),
    }


def _is_text_file(source: Source, name: str) -> bool:
    return PurePosixPath(source.text(name, "")).suffix in _TEXT_FILES


def _text(source: Source, draft: Draft) -> None:
    draft["data"], draft["task"] = "text", "causal_lm"
    draft.offer("data.context", source.count(f"{_MODEL}seq_length", None))
    if not _is_text_file(source, "train_dataset"):
        draft.require("data.path", "Evenstep cannot read MindRecord. Give the texts themselves.")
    else:
        draft["data.path"] = source.text("train_dataset", None)
        if len(columns := source.words("train_dataset.data_loader.origin_columns")) == 2:
            draft["data.prompt"], draft["data.completion"] = columns
        draft.differ("Texts are tokenised by Evenstep, without the prompts that mindformers adds.")
    _validation(source, draft, _is_text_file(source, "eval_dataset"))


def _images(source: Source, draft: Draft) -> None:
    draft["data"], draft["task"] = "images", "classification"
    if folder := source.text("train_dataset", None):
        draft["data.path"] = folder
    else:
        draft.require("data.path", "The file names no folder.")
    _validation(source, draft, "eval_dataset" in source)
    size = source.first("runner_config.image_size", f"{_MODEL}image_size")
    draft["data.size"] = source.count(size, 224)
    steps = source.raw("train_dataset.transforms")
    names = (
        [str(s.get("type")) for s in steps if isinstance(s, dict)] if type(steps) is list else []
    )
    draft["data.augment"] = [*{_AUGMENTATIONS[n]: n for n in names if n in _AUGMENTATIONS}]
    draft["task.label_smoothing"] = source.number("train_dataset.mixup_op.label_smoothing", 0.0)
    draft.differ(
        "Images are scaled and normalised in Evenstep's way. Augmentation is only what "
        "data.augment lists, without mixup, erasing or RandAugment."
    )


def _validation(source: Source, draft: Draft, is_readable: bool) -> None:
    if is_readable:
        draft["data.val_path"] = source.text("eval_dataset", None)
    elif source.flag("do_eval") or source.text("evaluation_strategy", "no") != "no":
        draft.differ("Validation data is held out of the training data. See data.val_path.")
    else:
        draft["data.holdout"] = 0
