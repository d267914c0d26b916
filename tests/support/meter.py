"""Measures what each rank of a run holds, from outside and with none of Evenstep's own code."""

import gc
import json
import weakref
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenstep.tasks.base import Task
from tests.support import toys


class Peak(TorchDispatchMode):
    """The most bytes in tensors at once. Sizes are read anew each time, as FSDP resizes them."""

    def __init__(self):
        super().__init__()
        self.storages, self.bytes = weakref.WeakValueDictionary(), 0
        self.watch(gc.get_objects())

    def watch(self, values):
        for value in values:
            if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu:
                self.storages[id(value.untyped_storage())] = value.untyped_storage()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        output = op(*args, **(kwargs or {}))
        self.watch(tree_leaves((args, output)))
        self.bytes = max(self.bytes, sum(s.nbytes() for s in list(self.storages.values())))
        return output


def _local_bytes(values):
    tensors = [t._local_tensor if isinstance(t, DTensor) else t for t in tree_leaves(values)]
    storages = {t.data_ptr(): t.nbytes for t in tensors if isinstance(t, torch.Tensor)}
    return sum(storages.values())


def install(peak=False):
    """For `before=`. Each rank writes what its last step took."""
    take = Task.step

    def measured(task, step):
        engine, found = step._engine, {}
        if peak and step.number:
            with Peak() as meter:
                take(task, step)
            found["peak"] = meter.bytes
        else:
            take(task, step)
        found["parameters"] = _local_bytes(list(engine._model.module.parameters()))
        found["optimizer"] = _local_bytes(
            [list(o.state.values()) for o in engine.updater._optimizers]
        )
        Path(f"meter.{toys.rank()}").write_text(json.dumps(found))

    Task.step = measured


def measure(lab, *arguments, into="run", peak=False):
    """For each rank, what it held."""
    for old in lab.path.glob("meter.*"):
        old.unlink()
    lab.train(*arguments, into=into, before=lambda: install(peak))
    return [json.loads(file.read_text()) for file in sorted(lab.path.glob("meter.*"))]
