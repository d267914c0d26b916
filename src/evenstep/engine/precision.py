"""What each precision means for weights, inputs and arithmetic."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from evenstep.config.precision import HalfPrecision, Precision
from evenstep.engine.transfer import to_device

_WEIGHTS = {"fp64": torch.float64, "bf16_weights": torch.bfloat16, "fp16_weights": torch.float16}
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Numerics:
    def __init__(self, settings: Precision, device: torch.device) -> None:
        self._device = device
        self.weight_type = _WEIGHTS.get(settings.name, torch.float32)
        self._targets = torch.promote_types(self.weight_type, torch.float32)
        self.autocast_type = _AUTOCAST.get(settings.name)
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            _choose_gpu_kernels(settings)

    def cast_model(self, model: nn.Module) -> None:
        # Not model.to(dtype), which would drop the imaginary part of complex buffers.
        model._apply(lambda t: t.to(self.weight_type) if t.is_floating_point() else t)

    def place_input(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._place(value, self.weight_type)
        if not isinstance(value, Mapping | tuple) and hasattr(value, "to"):
            value = value.to(self._device)  # A batch class of its own, such as a graph library's.
        return map_tensors(value, lambda tensor: self._place(tensor, self.weight_type))

    def place_target(self, value: Any) -> Any:
        return map_tensors(value, lambda tensor: self._place(tensor, self._targets))

    def autocast(self, cache: bool = True) -> AbstractContextManager[Any]:
        """The `cache` holds the 16-bit copies of all weights until the end."""
        if not self.autocast_type:
            return nullcontext()
        return torch.autocast(self._device.type, self.autocast_type, cache_enabled=cache)

    def _place(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.device != self._device:
            tensor = to_device(tensor, self._device)
        return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


def _choose_gpu_kernels(settings: Precision) -> None:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    half = settings if isinstance(settings, HalfPrecision) else None
    # Left alone, cuDNN would use TF32 for the convolutions of an fp32 run.
    cudnn.allow_tf32 = matmul.allow_tf32 = half.tf32 if half else settings.name == "tf32"
    # Its fastest algorithms add in an order that varies, and resume would not be exact.
    cudnn.deterministic = True
    if half:
        matmul.allow_fp16_reduced_precision_reduction = half.reduced_sums
        matmul.allow_bf16_reduced_precision_reduction = half.reduced_sums


def call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():  # Hugging Face's outputs refuse `update`.
            changed[key] = map_tensors(item, change)
        return changed
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        parts = ("data", "sorted_indices", "unsorted_indices")
        return value._replace(**{name: map_tensors(getattr(value, name), change) for name in parts})
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value) if field.init]
        return replace(value, **{name: map_tensors(getattr(value, name), change) for name in names})
    return value
