"""The `optimizer` group: each optimizer's arguments, by torch's names, and its implementation.

To add one, register a subclass of `BuiltInOptimizer` and write `conf/optimizer/<name>.yaml`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from evenstep.config.fields import (
    BadSettingError,
    BelowOne,
    Float,
    Implemented,
    NonNegative,
    Positive,
    PositiveInt,
    Rate,
    Registry,
    Section,
    Several,
    Target,
    written,
)
from evenstep.errors import choices

OPTIMIZERS = Registry["Optimizer"]()

Betas = tuple[BelowOne, BelowOne]
Power = Annotated[NonNegative, Field(le=10)]

_ANOTHER = "To give the group another optimizer, add its name or _target_."


class ParameterGroup(Section):
    """An entry of `optimizer.groups`. Other keys are the optimizer's arguments for this group.

    With a `name` or a `_target_`, they are those of another optimizer, which updates this group.
    """

    model_config = ConfigDict(extra="allow")

    match: Several[str]
    """Name patterns. A parameter belongs to the first group that matches it."""
    lr: Rate | None = None
    """The group's peak rate: a number, or a share of `optimizer.lr` such as `10%`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def kind(self) -> str | None:
        """The name of the group's own optimizer, if it has one."""
        if "_target_" in self.arguments:
            return "custom"
        return str(self.arguments["name"]) if "name" in self.arguments else None


class Optimizer(Section):
    """The settings that all optimizers have, which Evenstep itself applies."""

    needs_whole_tensors: ClassVar[bool]
    """Whether an element's update depends on the rest of its tensor, as through a norm or a row's
    mean. If not, a sharded layout lets each rank update its own shard."""

    lr: NonNegative = 1e-3
    """The peak learning rate."""
    reference_batch: PositiveInt | None = None
    """Scale the peak rate by `train.batch_size` over this."""
    decay_biases_and_norms: bool = False
    """Apply weight decay to biases, norm weights and other vectors too."""
    groups: Several[ParameterGroup] = ()
    """Other arguments for the parameters that match a pattern. With `name` or `_target_`, another
    optimizer."""
    freeze: Several[str] = ()
    """Name patterns of the parameters that are not trained."""
    layer_decay: Annotated[Positive, Field(le=1)] = 1.0
    """Each block's rate is this times the next one's. The head has the full rate."""

    @property
    def imports_compiler(self) -> bool:
        """Whether it loads torch's compiler, as every optimizer but a `PlainOptimizer` does."""
        return True

    def optimizers(self) -> dict[int | None, "Optimizer"]:
        """Returns itself under None, and each group's own optimizer under the group's place."""
        own = {index: self._own(group) for index, group in enumerate(self.groups) if group.kind}
        return dict([(None, self), *own.items()])

    def _own(self, group: ParameterGroup) -> "Optimizer":
        lr = self.lr if group.lr is None else group.lr.given(self.lr)
        return OPTIMIZERS[str(group.kind)].model_validate(group.arguments | {"lr": lr})

    @model_validator(mode="after")
    def _check_group_rates(self) -> Self:
        if not self.lr and any(group.lr is not None or group.kind for group in self.groups):
            raise BadSettingError(
                "lr", 0, "the groups' rates are scaled by it, so make it positive"
            )
        return self

    @model_validator(mode="after")
    def _check_own_optimizers(self) -> Self:
        for index, group in enumerate(self.groups):
            if not (kind := group.kind):
                continue
            if kind not in OPTIMIZERS:
                reason = f"there is no such optimizer. {choices(kind, OPTIMIZERS)}"
                raise BadSettingError(f"groups.{index}.name", kind, reason)
            known = [n for n in OPTIMIZERS[kind].setting_names() if n not in Optimizer.model_fields]
            for key, value in group.arguments.items():
                if key in Optimizer.model_fields:
                    reason = f"this holds for all groups. Set optimizer.{key}"
                    raise BadSettingError(f"groups.{index}.{key}", value, reason)
                if key not in known and kind != "custom":
                    reason = f"{kind} has no such argument. {choices(key, ['lr', *known])}"
                    raise BadSettingError(f"groups.{index}.{key}", value, reason)
            with _blaming(index, group):
                self._own(group)
        return self


@contextmanager
def _blaming(index: int, group: ParameterGroup) -> Iterator[None]:
    """Reports invalid arguments as those of this group."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, BadSettingError):
            raise BadSettingError(f"groups.{index}.{cause.key}", cause.value, str(cause)) from None
        reason = " ".join([*map(str, first["loc"]), first["msg"].lower()])
        raise BadSettingError(f"groups.{index}", group.arguments, reason) from None


class BuiltInOptimizer(Optimizer, Implemented):
    """An optimizer that is built as `implementation(groups, lr=lr, **constructor_arguments)`.

    A subclass sets `implementation` and `needs_whole_tensors`. The arguments are its fields and
    the inherited `weight_decay`.
    The implementation is a `torch.optim.Optimizer`: a library's, or one in `optim/algorithms.py`.
    """

    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient, except in sgd, adam, adagrad and rmsprop, which add it."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that a parameter group may set too."""
        return {key: value for key, value in self if key not in {"name", *Optimizer.model_fields}}

    @property
    def constructor_arguments(self) -> dict[str, Any]:
        return self.arguments

    @property
    def imports_compiler(self) -> bool:
        paths = (getattr(type(each), "implementation", "") for each in self.optimizers().values())
        return not all(path.startswith("evenstep.") for path in paths)

    def for_group(self, group: ParameterGroup) -> Self:
        """Returns these settings with the group's arguments in place, validated."""
        return self.model_validate({"name": self.name, **self.arguments, **group.arguments})

    @model_validator(mode="after")
    def _check_group_arguments(self) -> Self:
        for index, group in enumerate(self.groups):
            if group.kind:
                continue
            for key, value in group.arguments.items():
                if key not in self.arguments:
                    hint = choices(key, ["lr", *self.arguments])
                    reason = f"{self.name} has no such argument. {hint} {_ANOTHER}"
                    raise BadSettingError(f"groups.{index}.{key}", value, reason)
            with _blaming(index, group):
                self.for_group(group)
        return self


@OPTIMIZERS.register("sgd")
class SGD(BuiltInOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    implementation = "torch.optim:SGD"
    needs_whole_tensors = False

    lr: NonNegative = 0.1
    momentum: BelowOne = 0.0
    """The share of the earlier updates that each one keeps."""
    dampening: BelowOne = 0.0
    """The share of each gradient that the momentum leaves out."""
    nesterov: bool = False
    """Whether to use Nesterov's momentum."""

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            reason = "it needs momentum and no dampening. Set optimizer.momentum=0.9"
            raise BadSettingError("nesterov", True, reason)
        if self.dampening and not self.momentum:
            reason = "it acts on the momentum, which is 0. Set optimizer.momentum=0.9"
            raise BadSettingError("dampening", self.dampening, reason)
        return self


@OPTIMIZERS.register("adam")
class Adam(BuiltInOptimizer):
    """Adam, with weight decay added to the gradient."""

    implementation = "evenstep.optim.algorithms:adam"
    needs_whole_tensors = False
    is_decoupled: ClassVar[bool] = False

    betas: Betas = (0.9, 0.999)
    """The decay rates of the two moving averages."""
    eps: NonNegative = 1e-8
    """Keeps the divisor away from zero."""
    amsgrad: bool = False
    """Whether to divide by the largest second moment so far."""
    bias_correction: bool = True
    """`false` leaves the moments as they are, as BERT's Adam does."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments.items() if key != "bias_correction"}

    @property
    def constructor_arguments(self) -> dict[str, Any]:
        variant = {"is_decoupled": self.is_decoupled, "bias_correction": self.bias_correction}
        return self.arguments | variant


@OPTIMIZERS.register("adamw")
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    is_decoupled = True

    weight_decay: NonNegative = 0.01


@OPTIMIZERS.register("adagrad")
class Adagrad(BuiltInOptimizer):
    """Adagrad, which divides by the root of all squared gradients so far."""

    implementation = "torch.optim:Adagrad"
    needs_whole_tensors = False

    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    """Divides the rate by 1 plus this times the steps."""
    initial_accumulator_value: NonNegative = 0.0
    """Where the sum of squared gradients starts."""
    eps: NonNegative = 1e-10
    """Keeps the divisor away from zero."""


@OPTIMIZERS.register("rmsprop")
class RMSprop(BuiltInOptimizer):
    """RMSprop, which divides by the root of a moving average of squared gradients."""

    implementation = "torch.optim:RMSprop"
    needs_whole_tensors = False

    alpha: BelowOne = 0.99
    """The decay rate of the average of squared gradients."""
    eps: NonNegative = 1e-8
    """Keeps the divisor away from zero."""
    momentum: BelowOne = 0.0
    """The share of the earlier updates that each one keeps."""
    centered: bool = False
    """Whether to divide by the gradients' deviation instead."""


@OPTIMIZERS.register("adafactor")
class Adafactor(BuiltInOptimizer):
    """Adafactor, which keeps a matrix's second moments by row and by column."""

    implementation = "torch.optim:Adafactor"
    needs_whole_tensors = True

    lr: NonNegative = 1e-2
    beta2_decay: Float = -0.8
    """The power of the step that sets the second moments' decay."""
    eps: tuple[NonNegative | None, NonNegative] = (None, 1e-3)
    """Floors for the second moments and for a tensor's scale, as in torch."""
    d: Positive = 1.0
    """Clips the root mean square of an update."""


@OPTIMIZERS.register("lion")
class Lion(BuiltInOptimizer):
    """Lion, which steps by the sign of the momentum."""

    implementation = "evenstep.optim.algorithms:Lion"
    needs_whole_tensors = False

    lr: NonNegative = 3e-4
    betas: Betas = (0.9, 0.99)
    """The decay rates of the two moving averages."""


@OPTIMIZERS.register("muon")
class Muon(BuiltInOptimizer):
    """Muon for the hidden layers' weights, and AdamW for all other parameters."""

    implementation = "evenstep.optim.algorithms:Muon"
    needs_whole_tensors = False  # Only its matrices do, and `Updaters` gives it those whole.

    lr: NonNegative = 0.02
    momentum: BelowOne = 0.95
    """The share of the earlier updates that each one keeps."""
    nesterov: bool = True
    """Whether to use Nesterov's momentum."""
    ns_steps: PositiveInt = 5
    """The Newton-Schulz iterations that orthogonalise an update."""
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    """How a matrix's shape scales its rate, as in torch's Muon."""
    split: Literal["hidden", "matrices"] = "hidden"
    """What Muon updates. `hidden` is its authors' recipe: matrices and convolutions, but for the
    embeddings, a first convolution and the head. `matrices` is each matrix but the embeddings."""
    adamw_lr: Rate = written("15%")
    """AdamW's peak rate: a number, or a share of `optimizer.lr`."""
    adamw_for: Several[str] = ()
    """Name patterns of further weights for AdamW, such as a second head."""
    betas: Betas = (0.9, 0.95)
    """AdamW's."""
    eps: NonNegative = 1e-8
    """AdamW's."""

    @property
    def arguments(self) -> dict[str, Any]:
        own = ("split", "adamw_lr", "adamw_for")
        return {key: value for key, value in super().arguments.items() if key not in own}

    @property
    def constructor_arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.arguments.items() if key not in ("betas", "eps")}

    @property
    def adamw_arguments(self) -> dict[str, Any]:
        return {"weight_decay": self.weight_decay, "betas": self.betas, "eps": self.eps}


@OPTIMIZERS.register("schedule_free_adamw")
class ScheduleFreeAdamW(BuiltInOptimizer):
    """Schedule-free AdamW, which averages its weights in place of a decay."""

    implementation = "schedulefree:AdamWScheduleFree"
    needs_whole_tensors = False

    lr: NonNegative = 2.5e-3
    betas: Betas = (0.9, 0.999)
    """The decay rates of the two moving averages."""
    eps: NonNegative = 1e-8
    """Keeps the divisor away from zero."""
    r: Power = 0.0
    """The power of the step in the average's weights."""
    weight_lr_power: Power = 2.0
    """The power of the rate in the average's weights."""

    @model_validator(mode="after")
    def _check_betas(self) -> Self:
        if not self.betas[0]:
            raise BadSettingError("betas", list(self.betas), "the first must be more than 0")
        return self


@OPTIMIZERS.register("custom")
class CustomOptimizer(Optimizer, Target):
    """A user's own optimizer."""

    needs_whole_tensors = True  # Nothing is known of its update.
