"""`evenstep export`: a run's model in a form that needs no Evenstep."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from evenstep.checkpoint.store import WeightsSource, beside
from evenstep.config.models import HuggingFace
from evenstep.data.text.codec import TextCodec
from evenstep.data.text.tokenizers import Pretrained
from evenstep.engine.precision import Numerics
from evenstep.errors import UsageError, listing
from evenstep.inference.trained import TrainedRun
from evenstep.runs.files import replacing
from evenstep.runs.folder import public_preprocessing
from evenstep.train.attributes import has_extra_state, modules_in

log = logging.getLogger(__name__)

_FILES = (".safetensors", ".pt", ".pth")


def export(run: TrainedRun, out: Path, merge: bool) -> str:
    """Writes the model to `out`, whole or not at all, and returns the line of Python to load it."""
    settings, is_file = run.settings.model, out.suffix.lower() in _FILES
    if merge and (is_file or not (isinstance(settings, HuggingFace) and settings.lora_rank)):
        raise UsageError(
            "--merge is for a run with LoRA that is exported to a folder. Leave it out."
        )
    if out.is_symlink() or (out.exists() and (not out.is_dir() or is_file or any(out.iterdir()))):
        raise UsageError(f"{out} exists already. Choose another name, or remove it.")
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with replacing(out.absolute()) as draft:
            if is_file:
                line = _weights(run.origin, draft, out)
            elif isinstance(settings, HuggingFace):
                line = _pretrained(run, settings, draft, out, merge)
            else:
                _ = run.preprocessing  # Refuses one that is damaged.
                for name, file in public_preprocessing(run.folder).items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, draft / name)
                (draft / run.folder.config.name).write_text(run.folder.shareable_config(), "utf-8")
                name = run.folder.weights.name
                line = _weights(run.origin, draft / name, out / name)
            for kind in () if is_file else ("task", "attributes"):
                if other := run.origin.other(kind):
                    _weights(other, file := beside(draft / run.folder.weights.name, kind), file)
    except OSError as error:
        raise UsageError(
            f"{out} cannot be written ({error.strerror}). Choose another place."
        ) from None
    stored = run.origin.other_weights("attributes")
    if changed := modules_in(stored):
        log.warning(
            "Training has changed attributes of %s, which load_state_dict does not restore. "
            "Keep in a buffer what the output depends on.",
            listing(changed, 4),
        )
    return f"{line[:-1]}, strict=False)" if has_extra_state(stored) else line


def _weights(origin: WeightsSource, file: Path, final: Path) -> str:
    if final.suffix.lower() != ".safetensors":
        torch.save({name: stored[()] for name, stored in origin.weights().items()}, file)
        return f"model.load_state_dict(torch.load({str(final)!r}))"
    if origin.checkpoint:
        origin.checkpoint.export_weights(file, origin.kind)
    else:
        shutil.copyfile(origin.path, file)
    return f"model.load_state_dict(safetensors.torch.load_file({str(final)!r}))"


def _pretrained(
    run: TrainedRun, settings: HuggingFace, folder: Path, final: Path, merge: bool
) -> str:
    numerics = Numerics(run.settings.precision, torch.device("cpu"))
    model: Any = run.model(numerics)
    codec, is_classifier = run.preprocessing.codec, not run.preprocessing.spec.target_shape
    kind = "ForSequenceClassification" if is_classifier else "ForCausalLM"
    if settings.lora_rank and not merge:
        name, _, revision = settings.pretrained.partition("@")
        if Path(settings.pretrained).is_absolute():
            name, revision = settings.pretrained, ""
        lora = model.peft_config["default"]
        lora.base_model_name_or_path, lora.revision = name, revision or None
        model.save_pretrained(folder, save_embedding_layers=False)
        # An adapter has no config, and its base would be loaded in the type that it is stored in.
        options: dict[str, Any] = {"dtype": str(numerics.weight_type).removeprefix("torch.")}
        if is_classifier:
            options |= {key: getattr(model.config, key) for key in ("id2label", "pad_token_id")}
        given = ", ".join(
            [repr(str(final)), *(f"{key}={value!r}" for key, value in options.items())]
        )
        line = f"peft.AutoPeftModel{kind}.from_pretrained({given})"
    else:
        model = model.merge_and_unload() if merge else model
        model.config.use_cache = True
        if generation := getattr(model, "generation_config", None):
            generation.use_cache = True
        model.save_pretrained(folder)
        line = f"transformers.AutoModel{kind}.from_pretrained({str(final)!r})"
    if isinstance(codec, TextCodec) and isinstance(codec.recipe.tokenizer, Pretrained):
        codec.recipe.tokenizer.own.save_pretrained(folder)
    return line
