"""The `precision`, `parallel` and `hardware` groups."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from evenstep.config.fields import BadSettingError, BuiltIn, Count, Float, PositiveInt

Scale = Annotated[Float, Field(gt=0, le=2.0**64)]


class Precision(BuiltIn):
    pass


class HalfWeights(Precision):
    master_weights: bool = True
    """Update an fp32 copy of the weights. Without one, small updates are rounded away."""


class ScaledPrecision(Precision):
    loss_scale: Literal["dynamic"] | Scale = "dynamic"
    """`dynamic`, or a fixed number."""
    initial_scale: Scale = 65536.0
    """Where a dynamic scale starts. It halves on each overflow."""
    growth_interval: PositiveInt = 2000
    """A dynamic scale doubles after this many steps without an overflow."""

    @field_validator("loss_scale", mode="wrap")
    @classmethod
    def _explain(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValueError:
            raise ValueError("write dynamic, or a positive number such as 1024") from None

    @model_validator(mode="after")
    def _check_fixed_scale(self) -> Self:
        for key in ("initial_scale", "growth_interval"):
            if self.loss_scale != "dynamic" and getattr(self, key) != self.defaults()[key]:
                reason = "a fixed scale does not use it. Set precision.loss_scale=dynamic"
                raise BadSettingError(key, getattr(self, key), reason)
        return self


class ScaledHalfWeights(ScaledPrecision, HalfWeights):
    pass


class Parallel(BuiltIn):
    pass


class Hardware(BuiltIn):
    nodes: PositiveInt | None = None
    """Machines. By default 1, or as many as torchrun started."""
    devices: PositiveInt | None = None
    """GPUs on each node, or processes on CPU. By default 1, or as many as torchrun started."""
    micro_batch_size: PositiveInt | None = None
    """Samples in one forward pass on one device. By default the device's whole share of a step."""
    eval_micro_batch_size: PositiveInt | None = None
    """By default the same as in training."""
    workers: Annotated[Count, Field(le=256)] = 0
    """Data-loading processes for each device."""
    threads: Annotated[PositiveInt, Field(le=1024)] | None = None
    """CPU threads for each device. By default the cores are shared out evenly."""


PRECISIONS: dict[str, type[Precision]] = {
    "fp32": Precision,
    "tf32": Precision,
    "bf16": Precision,
    "fp16": ScaledPrecision,
    "bf16_weights": HalfWeights,
    "fp16_weights": ScaledHalfWeights,
    "fp64": Precision,
}
PARALLEL: dict[str, type[Parallel]] = {"ddp": Parallel}
HARDWARE: dict[str, type[Hardware]] = {"auto": Hardware, "cpu": Hardware, "gpu": Hardware}
