"""Gives lazy modules, such as `nn.LazyLinear`, their sizes and initial weights."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from evenstep.engine.losses import objectives_of
from evenstep.engine.snapshot import Snapshot
from evenstep.errors import UsageError, listing
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import MicroBatch, Stored
from evenstep.seeding import preserving_randomness
from evenstep.structures import map_tensors
from evenstep.tasks.base import Task

_SAMPLES = 2


def lazy_names(module: nn.Module, recurse: bool = True) -> list[str]:
    """Returns the parameters and buffers that have no size yet."""
    named = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    return [name for name, tensor in named if nn.parameter.is_lazy(tensor)]


def materialize(model: nn.Module, task: Task, first_batch: Callable[[int], MicroBatch]) -> None:
    """Runs a step's forward passes on the CPU, which leave nothing but the initial weights.

    Eval mode comes first, where dropout draws nothing. The weights are then those of a script that
    builds the model and calls it in that mode.
    """
    with preserving_randomness(torch.device("cpu")):
        batch = first_batch(_SAMPLES).data
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    batch = map_tensors(batch, lambda t: t.to(dtype) if t.is_floating_point() else t)
    modes = {module: module.training for root in (model, task) for module in root.modules()}
    for is_training in (False, True):
        if lazy_names(model) or lazy_names(task):
            for module, mode in modes.items():
                module.training = mode and is_training
            _run(model, task, deepcopy(batch))
    for module, mode in modes.items():
        module.training = mode
    for whose, root in (("model", model), ("task", task)):
        if names := lazy_names(root):
            raise UsageError(
                f"The {whose}'s {listing(names, 4)} is lazy, and a first step does not use it, so "
                "it has no size. Give that layer fixed sizes."
            )


def take_sizes(model: nn.Module, weights: Mapping[str, Stored]) -> None:
    """Gives lazy tensors the shapes of the weights that are about to be loaded."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(tensor) and bare_name(name) in weights:
            tensor.materialize(tuple(weights[bare_name(name)].shape))


def _run(model: nn.Module, task: Task, batch: Any) -> None:
    snapshots, sized = [Snapshot(model, task)], set[nn.Module]()

    def keep_sizes(module: nn.Module, _inputs: Any) -> None:
        """Runs after the hook with which the module initialises itself."""
        if module not in sized:
            sized.add(module)
            snapshots.append(Snapshot(module))

    with ExitStack() as hooks:
        for module in (*model.modules(), *task.modules()):
            if lazy_names(module, recurse=False):
                hooks.enter_context(module.register_forward_pre_hook(keep_sizes))
        for objective in objectives_of(task, model):
            output = objective.forward(model, batch)
            if objective.loss and lazy_names(task):
                objective.loss(output, batch)
    for snapshot in snapshots:
        snapshot.restore()
