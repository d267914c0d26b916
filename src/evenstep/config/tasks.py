"""The `task` group: each built-in task's settings, and the targets that it needs."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from evenstep.config.fields import (
    BelowOne,
    Implemented,
    PositiveInt,
    Registry,
    Section,
    Several,
    Target,
    Unhashed,
)
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.protocols import SampleSpec

TASKS = Registry[Section]()


def check_pairs(setting: str, spec: "SampleSpec") -> None:
    """Refuses data of another structure, for a task whose loss takes `(output, target)`."""
    if not spec.is_pair:
        raise UsageError(
            f"{setting} needs samples that are a pair (input, target). Several inputs go into a "
            "dict, which the model receives as keyword arguments. For samples of any other form, "
            "write an evenstep.Task."
        )


class BuiltInTask(Implemented):
    """A task that is built as `implementation(*arguments_for(spec))`."""

    @abstractmethod
    def arguments_for(self, spec: "SampleSpec") -> tuple[object, ...]:
        """Returns the arguments of its implementation."""

    def check_data(self, spec: "SampleSpec") -> None:
        """Refuses data whose targets do not suit the task."""
        check_pairs(f"task={self.name}", spec)
        if spec.target_shape is None:
            raise UsageError(
                f"task={self.name} needs a number or one tensor as each sample's target. "
                "For other targets, bring a loss of your own with task=custom."
            )


@TASKS.register("classification")
class Classification(BuiltInTask):
    """Cross-entropy against integer targets."""

    implementation = "evenstep.tasks.builtin:Classification"

    label_smoothing: BelowOne = 0.0
    """The share of each training target that is spread over all classes. Evaluation has none."""
    top_k: Annotated[Several[PositiveInt], Unhashed] = ()
    """Also measure how often the target is among the k likeliest, as in `val/top5_accuracy`."""

    def arguments_for(self, spec: "SampleSpec") -> tuple[object, ...]:
        return self.top_k, self.label_smoothing

    def check_data(self, spec: "SampleSpec") -> None:
        super().check_data(spec)
        if not spec.target_is_integer:
            raise UsageError(
                f"task={self.name} needs integer targets, and this data has floats. "
                "Use task=regression, or return class indices."
            )


@TASKS.register("regression")
class Regression(BuiltInTask):
    """A distance from numeric targets."""

    implementation = "evenstep.tasks.builtin:Regression"

    loss: Literal["mse", "mae", "huber"] = "mse"
    """The loss to train on."""

    def arguments_for(self, spec: "SampleSpec") -> tuple[object, ...]:
        return self.loss, spec


@TASKS.register("causal_lm")
class CausalLM(Classification):
    """Cross-entropy of each next token."""

    implementation = "evenstep.tasks.builtin:CausalLM"

    def check_data(self, spec: "SampleSpec") -> None:
        super().check_data(spec)
        if not spec.target_shape:
            raise UsageError(
                "task=causal_lm needs a target for each token, and this data has one for each "
                "sample. Use task=classification."
            )


@TASKS.register("custom")
class CustomTask(Target):
    """A user's own loss and metrics."""

    metrics: dict[str, str] = Field(default={})
    """Metric names, each with the dotted path of a function of `(output, target)`."""
