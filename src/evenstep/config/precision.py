"""The `precision` group: the number formats of the weights and of the forward pass."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from evenstep.config.fields import (
    BadSettingError,
    BuiltIn,
    Float,
    PositiveInt,
    Registry,
    Unhashed,
)

PRECISIONS = Registry["Precision"]()

Scale = Annotated[Float, Field(gt=0, le=2.0**64)]


@PRECISIONS.register("fp32", "tf32")
class Precision(BuiltIn):
    """Weights and arithmetic in one type of 32 or 64 bits. It is also the base of the others."""

    deterministic: Annotated[bool, Unhashed] = False
    """Use only kernels that give the same bits each time, and fail where there is none."""

    @property
    def has_masters(self) -> bool:
        return isinstance(self, HalfWeights) and self.master_weights


@PRECISIONS.register("bf16")
class HalfPrecision(Precision):
    """A forward pass in 16 bits."""

    tf32: bool = False
    """On GPUs, let the matrix products that stay in fp32 use TF32."""
    reduced_sums: bool = True
    """On GPUs, let 16-bit matrix products add their partial sums in 16 bits."""


@PRECISIONS.register("fp16")
class ScaledPrecision(HalfPrecision):
    """A forward pass in fp16, whose small gradients need a loss scale."""

    loss_scale: Literal["dynamic"] | Scale = "dynamic"
    """`dynamic`, or a fixed number."""
    initial_scale: Scale = 65536.0
    """Where a dynamic scale starts."""
    growth_factor: Annotated[Float, Field(gt=1, le=2**16)] = 2.0
    """A dynamic scale is divided by this on each overflow, and multiplied by it to grow."""
    growth_interval: PositiveInt = 2000
    """It grows after this many steps without an overflow."""
    adaptive_interval: tuple[PositiveInt, PositiveInt] | None = None
    """Let that interval move between two bounds, such as `[20,1000]`."""

    @field_validator("loss_scale", mode="wrap")
    @classmethod
    def _explain(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValueError:
            raise ValueError("write dynamic, or a positive number such as 1024") from None

    @model_validator(mode="after")
    def _check_fixed_scale(self) -> Self:
        dynamic = ("initial_scale", "growth_factor", "growth_interval", "adaptive_interval")
        self.refuse_unless(self.loss_scale == "dynamic", "precision.loss_scale=dynamic", *dynamic)
        if (bounds := self.adaptive_interval) and bounds[0] > bounds[1]:
            raise BadSettingError("adaptive_interval", list(bounds), "put the lower bound first")
        return self


@PRECISIONS.register("bf16_weights")
class HalfWeights(HalfPrecision):
    """Weights in 16 bits too."""

    master_weights: bool = True
    """Update an fp32 copy of the weights. Without one, small updates are rounded away."""


@PRECISIONS.register("fp16_weights")
class ScaledHalfWeights(ScaledPrecision, HalfWeights):
    """Weights in fp16, with a loss scale."""


PRECISIONS.register("fp64")(Precision)
