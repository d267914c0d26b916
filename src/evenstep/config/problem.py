"""The `model`, `data` and `task` groups: what is learnt, and from what."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from evenstep.config.fields import (
    AbsolutePath,
    BadSettingError,
    BelowOne,
    BuiltIn,
    NonNegative,
    PositiveInt,
    Section,
    Seed,
    Several,
    Target,
    Unhashed,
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

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            fitting = self.width + -self.width % self.heads
            reason = f"it must be a multiple of model.heads={self.heads}, such as {fitting}"
            raise BadSettingError("width", self.width, reason)
        return self


class BuiltInData(BuiltIn):
    path: Annotated[AbsolutePath | None, Unhashed] = None
    """Where the files are. The run id follows their content, not their place."""
    holdout: NonNegative = 0.1
    """What is held out for validation: a share below 1, or a count."""

    @field_validator("holdout")
    @classmethod
    def _check_holdout(cls, holdout: float) -> float:
        if holdout >= 1 and not holdout.is_integer():
            raise ValueError("write a share below 1, such as 0.1, or a whole count")
        return holdout


class Digits(BuiltInData):
    holdout: NonNegative = 0.2
    split_seed: Seed | None = 0
    """Picks the held-out rows; `null` holds out the last ones. The run's seed has no say."""


class DownloadedData(BuiltInData):
    url: Annotated[str | None, Unhashed, Field(pattern="^https?://")] = None
    """A mirror of the folder that the files are downloaded from."""


class FashionMNIST(DownloadedData):
    holdout: NonNegative = 5000


class Shakespeare(DownloadedData):
    context: PositiveInt = 64
    """Characters in a sample."""


class Classification(BuiltIn):
    pass


class CausalLM(BuiltIn):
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
    "custom": Target,
}
DATA: dict[str, type[Section]] = {
    "digits": Digits,
    "fashion_mnist": FashionMNIST,
    "shakespeare": Shakespeare,
    "custom": Target,
}
TASKS: dict[str, type[Section]] = {
    "classification": Classification,
    "regression": Regression,
    "causal_lm": CausalLM,
    "custom": CustomTask,
}
