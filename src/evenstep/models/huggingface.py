"""`model=huggingface`: a pretrained causal language model or sequence classifier, and LoRA."""

import math
import warnings
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenstep import pretrained
from evenstep.config.models import HuggingFace
from evenstep.errors import UsageError, needs
from evenstep.protocols import SampleSpec

_SAVED = "model"


@dataclass(frozen=True)
class Pretrained:
    """A model from transformers that has been found and checked. Calling it builds the model."""

    settings: HuggingFace
    config: Any
    is_classifier: bool
    folder: Path | None
    """Holds the weights to start from. None for a run whose own weights are to be loaded."""
    padding: int | None
    """The token that fills up a batch's shorter rows."""

    @classmethod
    def find(cls, settings: HuggingFace, spec: SampleSpec, saved: Path | None) -> Self:
        setting = f"model.pretrained={settings.pretrained}"
        if not spec.input_is_tokens:
            raise UsageError("model=huggingface needs token ids as input. Use data=text.")
        folder = None if saved else fetch(settings)
        library = pretrained.transformers(setting)
        with pretrained.explaining(f"{setting} is not a model that transformers can load"):
            place = saved / _SAVED if saved else folder
            config = library.AutoConfig.from_pretrained(place, trust_remote_code=False)
        # Without targets, as under a user's own task, it is a language model.
        targets = spec.target_shape
        is_classifier = targets is not None and not (targets and spec.target_is_integer)
        padding = spec.vocabulary.padding if spec.vocabulary else getattr(config, "pad_token_id", 0)
        found = cls(settings, config, is_classifier, folder, padding)
        if not saved:
            found._adapt(spec)
        return found

    def __call__(self) -> nn.Module:
        if self.folder is None:
            return self.without_weights()
        options = {"dtype": torch.float32, "trust_remote_code": False}
        with pretrained.explaining(f"model.pretrained={self.settings.pretrained} cannot be loaded"):
            model, report = self._auto_class().from_pretrained(
                self.folder,
                config=deepcopy(self.config),
                ignore_mismatched_sizes=self.is_classifier,
                output_loading_info=True,
                **options,
            )
        heads = tuple(f"{name}." for name in _heads(model)) if self.is_classifier else ()
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(heads)):
            raise UsageError(
                f"model.pretrained={self.settings.pretrained} lacks {len(missing)} of the weights "
                f"of {type(model).__name__}, such as {missing[0]}. Choose a model of that kind."
            )
        for name in _heads(model) if self.settings.new_head else ():
            for layer in model.get_submodule(name).modules():
                if isinstance(layer, nn.Linear) and "pooler" not in name:
                    nn.init.normal_(
                        layer.weight, std=getattr(self.config, "initializer_range", 0.02)
                    )
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
        return self._finished(model)

    def without_weights(self) -> nn.Module:
        options = {"dtype": torch.float32, "trust_remote_code": False}
        return self._finished(self._auto_class().from_config(deepcopy(self.config), **options))

    def fingerprint(self) -> str | None:
        if self.folder is None:
            return None
        return pretrained.content_digest(
            [self.folder / "config.json", *pretrained.weight_files(self.folder)]
        )

    def save(self, folder: Path) -> None:
        """Writes all that it takes to build the model again, but its weights."""
        self.config.save_pretrained(folder / _SAVED)

    def _auto_class(self) -> Any:
        library = pretrained.transformers("model=huggingface")
        if self.is_classifier:
            return library.AutoModelForSequenceClassification
        return library.AutoModelForCausalLM

    def _adapt(self, spec: SampleSpec) -> None:
        config, settings = self.config, self.settings
        self._check_fit(spec)
        config.use_cache = False
        if self.is_classifier:
            count = math.prod(spec.target_shape or ())
            count = spec.count_classes() if spec.target_is_integer else count
            config.id2label = dict(enumerate(spec.labels or map(str, range(count))))
            config.label2id = {label: number for number, label in config.id2label.items()}
            config.problem_type = None
            if spec.vocabulary:  # A decoder finds a text's last token by it.
                config.pad_token_id = spec.vocabulary.padding
        if settings.dropout is not None:
            for key, value in config.to_dict().items():
                if "drop" in key and type(value) in (int, float):
                    setattr(config, key, settings.dropout)

    def _check_fit(self, spec: SampleSpec) -> None:
        config, setting = self.config, f"model.pretrained={self.settings.pretrained}"
        kinds = pretrained.transformers(setting)
        if self.is_classifier:
            is_suited = type(config) in kinds.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        else:  # Encoders have such a class too, in which each token sees the answer.
            is_encoder = type(config) in kinds.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
                config, "is_decoder", False
            )
            is_suited = type(config) in kinds.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
        if not is_suited:
            wanted = "sequence classifier" if self.is_classifier else "causal language model"
            raise UsageError(f"{setting} is a {config.model_type}, which is no {wanted}.")
        if self.settings.new_head and not self.is_classifier:
            raise UsageError("model.new_head=true: only a classifier gets one. Remove it.")
        vocabulary, text_config = spec.vocabulary, config.get_text_config()
        if vocabulary and vocabulary.size > text_config.vocab_size:
            raise UsageError(
                f"The tokenizer has {vocabulary.size:,} tokens, and {setting} knows "
                f"{text_config.vocab_size:,}. Leave data.tokenizer out, to use the model's own."
            )
        longest = getattr(text_config, "max_position_embeddings", None)
        if vocabulary and longest and vocabulary.context > longest:
            raise UsageError(
                f"data.context={vocabulary.context}: {setting} takes at most {longest:,} tokens. "
                "Lower it."
            )

    def _finished(self, model: Any) -> nn.Module:
        adapted: Any = self._with_adapters(model)
        if alpha := self.settings.embedding_noise:
            noise = partial(_add_noise, alpha, self.padding)
            adapted.get_input_embeddings().register_forward_hook(noise)
        return adapted  # type: ignore[no-any-return]

    def _with_adapters(self, model: Any) -> nn.Module:
        settings = self.settings
        if not settings.lora_rank:
            return model  # type: ignore[no-any-return]
        peft = needs("peft", "huggingface", "model.lora_rank")
        lora = peft.LoraConfig(
            task_type="SEQ_CLS" if self.is_classifier else "CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
            lora_dropout=settings.lora_dropout,
            target_modules=list(settings.lora_modules) or _inner_linear_layers(model),
            modules_to_save=_heads(model) if self.is_classifier else None,
        )
        with pretrained.explaining("model.lora_modules"), warnings.catch_warnings(action="ignore"):
            adapted: nn.Module = peft.get_peft_model(model, lora)
        return adapted


def fetch(settings: HuggingFace) -> Path:
    folder = pretrained.fetch("model.pretrained", settings.pretrained, with_weights=True)
    if not (folder / "config.json").is_file() or not pretrained.weight_files(folder):
        fix = "Name a model that save_pretrained has written."
        if (folder / "adapter_config.json").is_file():
            fix = "For an adapter, use `evenstep export --merge` first."
        raise UsageError(f"model.pretrained={settings.pretrained} lacks a config or weights. {fix}")
    return folder


def _add_noise(
    alpha: float, padding: int | None, embedding: nn.Module, ids: tuple[Tensor], output: Tensor
) -> Tensor:
    """Adds NEFTune's noise. It goes by each row's own length, as the padded one varies."""
    if not embedding.training:
        return output
    filled = ids[0].ne(-1 if padding is None else padding).flip(-1).cummax(-1).values
    lengths = filled.sum(-1).clamp(min=1).to(output.dtype)[..., None, None]
    bound = alpha / (lengths * output.shape[-1]).sqrt()
    return output + bound * torch.empty_like(output).uniform_(-1, 1)


def _heads(model: Any) -> list[str]:
    """Returns the modules after the last block, which pretrained weights may lack."""
    body, prefix = model.base_model, model.base_model_prefix
    heads = [n for n, m in model.named_children() if m is not body and list(m.parameters())]
    return heads + [f"{prefix}.pooler"] * (getattr(body, "pooler", None) is not None)


def _inner_linear_layers(model: Any) -> list[str]:
    """Returns the names of the linear layers within a block."""
    heads = tuple(_heads(model))
    names = (
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and not name.startswith(heads)
    )
    return sorted({_after_last_number(name) for name in names})


def _after_last_number(name: str) -> str:
    levels = name.split(".")
    last = max((index for index, level in enumerate(levels[:-1]) if level.isdigit()), default=-1)
    return ".".join(levels[last + 1 :])
