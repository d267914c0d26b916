"""A task turns a model's output and a target into a loss and metrics."""

from evenstep.config import problem
from evenstep.config.fields import BuiltIn, Section
from evenstep.errors import UsageError
from evenstep.protocols import SampleSpec, Task
from evenstep.tasks.builtin import CausalLM, Classification, Regression
from evenstep.tasks.custom import CustomTask


def build_task(settings: Section, spec: SampleSpec) -> Task:
    if isinstance(settings, problem.CustomTask):
        return CustomTask(settings)
    assert isinstance(settings, BuiltIn)
    if spec.target_shape is None:
        raise UsageError(
            f"task={settings.name} needs a number or one tensor as each sample's target. "
            "For other targets, bring a loss of your own with task=custom."
        )
    if isinstance(settings, problem.Regression):
        return Regression(settings.loss, spec)
    if not spec.target_is_integer:
        raise UsageError(
            f"task={settings.name} needs integer targets, and this data has floats. "
            "Use task=regression, or return class indices."
        )
    assert isinstance(settings, problem.Classification)
    if isinstance(settings, problem.CausalLM) and not spec.target_shape:
        raise UsageError(
            "task=causal_lm needs a target for each token, and this data has one for each sample. "
            "Use task=classification."
        )
    kind = CausalLM if isinstance(settings, problem.CausalLM) else Classification
    return kind(settings.top_k, settings.label_smoothing)
