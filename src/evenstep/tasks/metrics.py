"""The functions that evaluation calls: a task's loss and metrics, and those in `task.metrics`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from evenstep.config.fields import Section, Target
from evenstep.config.targets import bind, locate
from evenstep.errors import UsageError
from evenstep.protocols import Score, target_of
from evenstep.tasks.base import PairTask, Task, overrides

_TAKEN_NAMES = {"loss", "count"}


def scores_of(task: Task, settings: Section) -> dict[str, Score]:
    """Returns the functions of `(output, batch)` that score a split, by what messages call them."""
    is_pair_task, kind = isinstance(task, PairTask), type(task).__name__
    adds_up = True if isinstance(task, PairTask) and task.adds_up else None
    named = getattr(settings, "metrics", {})
    scores: dict[str, Score] = {}
    has_metrics = overrides(task, "metrics")
    forward_is_loss = overrides(task, "forward") and not has_metrics and not named
    if overrides(task, "loss") or not overrides(task, "step") or forward_is_loss:
        source = task.loss_name if isinstance(task, PairTask) else f"{kind}.loss"
        scores[source] = Score(lambda *both: {"loss": task.loss(*both)}, adds_up)
    elif overrides(task, "forward"):
        scores[f"{kind}.forward"] = Score(_loss_if_given, None)
    if has_metrics:
        source = "The task's metrics" if is_pair_task else f"{kind}.metrics"
        has_objects = any(map(_is_stateful, task.modules()))
        function = task.metrics if adds_up else partial(_own_metrics, source, task)
        scores[source] = Score(function, False if has_objects else adds_up)
    for name, whole in task.split_metrics().items() if isinstance(task, PairTask) else ():
        scores[f"The metric {name}"] = Score(partial(_named, name, whole), False)
    for name, given in named.items():
        if name in _TAKEN_NAMES or name in (getattr(task, "metric_names", None) or ()):
            raise UsageError(f"The metric name {name} is taken. Choose another.")
        metric = _build(f"task.metrics.{name}", given)
        adds_up = False if _is_stateful(metric) else None
        scores[f"task.metrics.{name}"] = Score(partial(_named, name, metric), adds_up)
    return scores


def _loss_if_given(output: Any, _batch: Any) -> dict[str, Any]:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return {} if loss is None else {"loss": loss}


def _build(key: str, given: str | Target) -> Callable[[Any, Any], Any]:
    node = Target.model_validate({"_target_": given}) if isinstance(given, str) else given
    target = locate(key, node.target)
    if inspect.isclass(target):
        return bind(key, node)()  # type: ignore[no-any-return]
    function = bind(key, node, supplied=2)
    with suppress(TypeError, ValueError):  # A built-in function may have no signature.
        if next(iter(inspect.signature(target).parameters), "") == "y_true":
            return partial(_as_scikit_learn, function)
    return function


def _as_scikit_learn(function: Callable[..., Any], output: Tensor, target: Tensor) -> Any:
    return function(target.cpu().numpy(), output.detach().cpu().numpy())


def _named(name: str, metric: Callable[[Any, Any], Any], output: Any, batch: Any) -> dict[str, Any]:
    if not _is_stateful(metric):
        value = metric(output, target_of(batch))
        return dict(_flattened(name, value)) if isinstance(value, Mapping) else {name: value}
    _reset(metric)
    return dict(_computed(name, metric, output, batch))


def _own_metrics(source: str, task: Task, output: Any, batch: Any) -> dict[str, Any]:
    for metric in filter(_is_stateful, task.modules()):
        _reset(metric)
    values = task.metrics(output, batch)
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        found = "None" if values is None else type(values).__name__
        raise UsageError(f"{source} returned {found}. Return a dict of names and values.")
    if taken := values.keys() & _TAKEN_NAMES:
        raise UsageError(f"The metric name {taken.pop()} is taken. Choose another.")
    found_values: dict[str, Any] = {}
    for name, value in values.items():
        is_object = _is_stateful(value)
        found_values.update(_computed(name, value, output, batch) if is_object else {name: value})
    return found_values


# Objects with `update`, `compute` and `reset`, as in torchmetrics.


def _is_stateful(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def _reset(metric: Any) -> None:
    metric.reset()
    for part in metric.modules() if isinstance(metric, nn.Module) else ():
        if hasattr(part, "distributed_available_fn"):  # Every rank has the whole split already.
            vars(part)["distributed_available_fn"] = lambda: False


def _computed(name: str, metric: Any, output: Any, batch: Any) -> Iterator[tuple[str, Any]]:
    if not getattr(metric, "update_called", False):
        _reset(metric)
        prediction, target = getattr(output, "logits", output), target_of(batch)
        if hasattr(metric, "to") and isinstance(prediction, Tensor):
            metric.to(prediction.device)
        metric.update(prediction, target)
    return _flattened(name, metric.compute())


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a result's numbers, such as one for each class, under names of their own."""
    if isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}/{key}", item)
    else:
        yield name, value
