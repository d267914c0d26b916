"""The `model`, `data` and `task` groups: what is learnt, and from what."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from evenstep.config.data import Holdout, Images, Table, Text
from evenstep.config.fields import (
    AbsolutePath,
    AddedLater,
    BadSettingError,
    BelowOne,
    BuiltIn,
    Count,
    NonNegative,
    OrOff,
    Positive,
    PositiveInt,
    PublicText,
    Section,
    Seed,
    Several,
    Target,
    Unhashed,
    absolute,
)


class LinearModel(BuiltIn):
    bias: bool = True


class MLP(BuiltIn):
    hidden: Several[PositiveInt] = (128,)
    """The width of each hidden layer."""
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    dropout: BelowOne = 0.0


class CNN(BuiltIn):
    channels: Several[PositiveInt] = (32, 64)
    """One 3×3 convolution and one 2×2 pooling for each."""
    hidden: Several[PositiveInt] = (128,)
    """The widths of the dense layers that follow."""
    dropout: BelowOne = 0.0


class GPT(BuiltIn):
    layers: PositiveInt = 4
    heads: PositiveInt = 4
    width: PositiveInt = 128
    dropout: BelowOne = 0.0
    bias: bool = False
    tie_embeddings: bool = True
    positions: Annotated[Literal["learned", "rotary"], AddedLater("learned")] = "learned"
    """`learned` or `rotary`."""
    norm: Annotated[Literal["layer", "rms"], AddedLater("layer")] = "layer"
    """`layer` or `rms`."""
    feed_forward: Annotated[Literal["gelu", "swiglu"], AddedLater("gelu")] = "gelu"
    """`gelu` or `swiglu`."""
    feed_forward_width: Annotated[PositiveInt | None, AddedLater(None)] = None
    """By default 4 × `width`."""
    kv_heads: Annotated[PositiveInt | None, AddedLater(None)] = None
    """Heads of keys and values, for grouped-query attention. By default `heads`."""
    experts: Annotated[PositiveInt, AddedLater(1)] = 1
    """Feed-forward networks in each block. More than 1 makes a mixture of experts."""
    top_k: Annotated[PositiveInt, AddedLater(2)] = 2
    """Experts that each token is sent to."""
    capacity_factor: Annotated[OrOff[Positive], AddedLater(1.25)] = 1.25
    """An expert takes at most this many times its even share of a sequence; `null` takes all."""
    aux_loss: Annotated[NonNegative, AddedLater(0.01)] = 0.01
    """The weight of each block's load-balancing loss."""
    embedding_std: Annotated[Positive, AddedLater(0.02)] = 0.02
    """The spread that the embeddings start with."""
    zero_init: Annotated[bool, AddedLater(False)] = False
    """Start each block's output projections at zero, and the head too unless it is tied."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        is_rotary = self.positions == "rotary"
        if self.width % (unit := self.heads * (2 if is_rotary else 1)):
            factors = "2 × " * is_rotary + f"model.heads={self.heads}"
            reason = (
                f"it must be a multiple of {factors}, such as {self.width + -self.width % unit}"
            )
            raise BadSettingError("width", self.width, reason)
        if self.kv_heads and self.heads % self.kv_heads:
            raise BadSettingError("kv_heads", self.kv_heads, f"it must divide {self.heads} heads")
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        for key in ("top_k", "capacity_factor", "aux_loss"):
            if self.experts == 1 and getattr(self, key) != self.defaults()[key]:
                reason = "only a mixture of experts uses it. Set model.experts=4"
                raise BadSettingError(key, getattr(self, key), reason)
        if 1 < self.experts < self.top_k:
            raise BadSettingError("top_k", self.top_k, f"it exceeds model.experts={self.experts}")
        return self


def _absolute_if_folder(name: str) -> str:
    return absolute(name) if Path(absolute(name)).is_dir() else name


class HuggingFace(BuiltIn):
    pretrained: Annotated[str, AfterValidator(_absolute_if_folder), Unhashed]
    """A folder, or a name on the Hub with an optional `@REVISION`. Its weights enter the id."""
    dropout: BelowOne | None = None
    """In place of all the dropout rates in its config."""
    embedding_noise: Annotated[NonNegative, AddedLater(0.0)] = 0.0
    """NEFTune's alpha: uniform noise on the token embeddings while training."""
    new_head: bool = False
    """Draw a classifier's head anew, even if the one that it has fits the classes."""
    lora_rank: OrOff[PositiveInt] = None
    """Train adapters of this rank, and not the weights."""
    lora_alpha: Positive | None = None
    """By default twice the rank."""
    lora_dropout: BelowOne = 0.0
    lora_modules: Several[str] = ()
    """The ends of the names of the layers to adapt. By default all linear ones but the head."""

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        for key in ("lora_alpha", "lora_dropout", "lora_modules"):
            if not self.lora_rank and getattr(self, key):
                reason = "only LoRA uses it. Set model.lora_rank=8"
                raise BadSettingError(key, getattr(self, key), reason)
        return self


class BuiltInData(BuiltIn):
    path: Annotated[AbsolutePath | None, Unhashed] = None
    """Where the files are. The run id follows their content, not their place."""
    holdout: Holdout = 0.1
    """What is held out for validation: a share below 1, or a count."""


class Digits(BuiltInData):
    holdout: Holdout = 0.2
    split_seed: Seed | None = 0
    """Picks the held-out rows; `null` holds out the last ones. The run's seed has no say."""


class DownloadedData(BuiltInData):
    url: Annotated[Annotated[PublicText, Field(pattern="^https?://")] | None, Unhashed] = None
    """A mirror of the folder that the files are downloaded from."""


class FashionMNIST(DownloadedData):
    holdout: Holdout = 5000


class Shakespeare(DownloadedData):
    context: PositiveInt = 64
    """Characters in a sample."""


class RandomTokens(BuiltIn):
    vocabulary: Annotated[PositiveInt, Field(ge=2)] = 32_000
    context: PositiveInt = 1024
    """Tokens in a sample."""
    samples: PositiveInt = 1_000_000
    val_samples: Count = 256


class Classification(BuiltIn):
    label_smoothing: Annotated[BelowOne, AddedLater(0.0)] = 0.0
    """The share of each training target that is spread over all classes. Evaluation has none."""
    top_k: Annotated[Several[PositiveInt], Unhashed] = ()
    """Also measure how often the target is among the k likeliest, as in `val/top5_accuracy`."""


class CausalLM(Classification):
    pass


class Regression(BuiltIn):
    loss: Literal["mse", "mae", "huber"] = "mse"


class CustomTask(Target):
    metrics: dict[str, str] = Field(default={})
    """Metric names, each with the dotted path of a function of `(output, target)`."""


MODELS: dict[str, type[Section]] = {
    "linear": LinearModel,
    "mlp": MLP,
    "cnn": CNN,
    "gpt": GPT,
    "huggingface": HuggingFace,
    "custom": Target,
}
DATA: dict[str, type[Section]] = {
    "digits": Digits,
    "fashion_mnist": FashionMNIST,
    "shakespeare": Shakespeare,
    "random_tokens": RandomTokens,
    "table": Table,
    "images": Images,
    "text": Text,
    "custom": Target,
}
TASKS: dict[str, type[Section]] = {
    "classification": Classification,
    "regression": Regression,
    "causal_lm": CausalLM,
    "custom": CustomTask,
}
