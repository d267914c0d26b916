"""The `optimizer` group. Arguments go by torch's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from evenstep.config.fields import (
    AddedLater,
    BadSettingError,
    BelowOne,
    BuiltIn,
    Float,
    NonNegative,
    Positive,
    PositiveInt,
    Rate,
    Section,
    Several,
    Target,
    written,
)
from evenstep.errors import choices

Betas = tuple[BelowOne, BelowOne]
Power = Annotated[NonNegative, Field(le=10)]


class ParameterGroup(Section):
    """Any other key is one of the optimizer's arguments, for these parameters only."""

    model_config = ConfigDict(extra="allow")

    match: Several[str]
    """Name patterns. A parameter belongs to the first group that matches it."""
    lr: Rate | None = None
    """The group's peak rate: a number, or a share of `optimizer.lr` such as `10%`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Optimizer(Section):
    lr: NonNegative = 1e-3
    """The peak learning rate."""
    reference_batch: Annotated[PositiveInt | None, AddedLater(None)] = None
    """Scale the peak rate by `train.batch_size` over this."""
    decay_biases_and_norms: bool = False
    """Apply weight decay to biases, norm weights and other vectors too."""
    groups: Several[ParameterGroup] = ()
    """Other arguments for the parameters that match a pattern."""
    freeze: Several[str] = ()
    """Name patterns of the parameters that are not trained."""
    layer_decay: Annotated[Positive, Field(le=1), AddedLater(1.0)] = 1.0
    """Each block's rate is this times the next one's. The head has the full rate."""

    @model_validator(mode="after")
    def _check_group_rates(self) -> Self:
        if not self.lr and any(group.lr is not None for group in self.groups):
            raise BadSettingError(
                "lr", 0, "the groups' rates are scaled by it, so make it positive"
            )
        return self


class BuiltInOptimizer(Optimizer, BuiltIn):
    weight_decay: NonNegative = 0.0
    """Decoupled in adamw, adafactor, lion and muon; added to the gradient in the others."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self if key not in {"name", *Optimizer.model_fields}}

    def for_group(self, group: ParameterGroup) -> Self:
        return self.model_validate({"name": self.name, **self.arguments, **group.arguments})

    @model_validator(mode="after")
    def _check_group_arguments(self) -> Self:
        for index, group in enumerate(self.groups):
            for key, value in group.arguments.items():
                if key not in self.arguments:
                    hint = choices(key, ["lr", *self.arguments])
                    reason = f"{self.name} has no such argument. {hint}"
                    raise BadSettingError(f"groups.{index}.{key}", value, reason)
            try:
                self.for_group(group)
            except ValidationError as error:
                first = error.errors()[0]
                reason = " ".join([*map(str, first["loc"]), first["msg"].lower()])
                raise BadSettingError(f"groups.{index}", group.arguments, reason) from None
        return self


class SGD(BuiltInOptimizer):
    lr: NonNegative = 0.1
    momentum: BelowOne = 0.0
    dampening: BelowOne = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            reason = "it needs momentum and no dampening. Set optimizer.momentum=0.9"
            raise BadSettingError("nesterov", True, reason)
        if self.dampening and not self.momentum:
            reason = "it acts on the momentum, which is 0. Set optimizer.momentum=0.9"
            raise BadSettingError("dampening", self.dampening, reason)
        return self


class Adam(BuiltInOptimizer):
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    amsgrad: bool = False
    bias_correction: Annotated[bool, AddedLater(True)] = True
    """`false` leaves the moments as they are, as BERT's Adam does."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments.items() if key != "bias_correction"}


class AdamW(Adam):
    weight_decay: NonNegative = 0.01


class Adagrad(BuiltInOptimizer):
    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10


class RMSprop(BuiltInOptimizer):
    alpha: BelowOne = 0.99
    eps: NonNegative = 1e-8
    momentum: BelowOne = 0.0
    centered: bool = False


class Adafactor(BuiltInOptimizer):
    lr: NonNegative = 1e-2
    beta2_decay: Float = -0.8
    eps: tuple[NonNegative | None, NonNegative] = (None, 1e-3)
    d: Positive = 1.0


class Lion(BuiltInOptimizer):
    lr: NonNegative = 3e-4
    betas: Betas = (0.9, 0.99)


class Muon(BuiltInOptimizer):
    lr: NonNegative = 0.02
    momentum: BelowOne = 0.95
    nesterov: bool = True
    ns_steps: PositiveInt = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    adamw_lr: Rate = written("15%")
    """AdamW's peak rate: a number, or a share of `optimizer.lr`."""
    adamw_for: Several[str] = ()
    """Name patterns of matrices for AdamW. Embeddings and all non-matrices go there anyway."""
    betas: Betas = (0.9, 0.95)
    """AdamW's."""
    eps: NonNegative = 1e-8
    """AdamW's."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments.items() if "adamw_" not in key}


class ScheduleFreeAdamW(BuiltInOptimizer):
    lr: NonNegative = 2.5e-3
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    r: Power = 0.0
    weight_lr_power: Power = 2.0

    @model_validator(mode="after")
    def _check_betas(self) -> Self:
        if not self.betas[0]:
            raise BadSettingError("betas", list(self.betas), "the first must be more than 0")
        return self


class CustomOptimizer(Optimizer, Target):
    pass


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "adagrad": Adagrad,
    "rmsprop": RMSprop,
    "adafactor": Adafactor,
    "lion": Lion,
    "muon": Muon,
    "schedule_free_adamw": ScheduleFreeAdamW,
    "custom": CustomOptimizer,
}
