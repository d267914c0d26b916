"""A second device with real values in a CPU-only torch. It refuses mixed devices, as CUDA does.

torch cannot forget a device, so import this only in a process that ends with the test.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
DEVICE, aten = torch.device("toy", 0), torch.ops.aten
CROSSING = {aten.copy_.default, aten._to_copy.default, aten.index.Tensor, aten.index_put_.default}

GENERATOR = torch.Generator()
"""The device's own, which `device_noise` draws from."""
torch.toy.get_rng_state = lambda device=None: GENERATOR.get_state()
torch.toy.set_rng_state = lambda state, device=None: GENERATOR.set_state(state)
torch.toy.device = lambda index: nullcontext()
torch.toy.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.toy._initialized = True


def device_noise(like):
    """Draws as a GPU's kernel does, without touching the CPU's generator."""
    return OnDevice(torch.rand(like.shape, dtype=like.dtype, generator=GENERATOR))


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.host = values
        return tensor

    def tolist(self):
        return self.host.tolist()

    def __repr__(self):
        return f"OnDevice({self.host})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if op not in CROSSING and any(x.is_cpu and x.ndim for x in tensors):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device")
        plain, named = tree_map_only(OnDevice, lambda x: x.host, (args, kwargs))
        asked = kwargs.get("device")
        output = op(*plain, **(named | {"device": torch.device("cpu")} if asked else named))
        if op is aten.copy_.default:
            return args[0]
        if asked and asked.type != "toy":
            return output
        output = tree_map_only(torch.Tensor, OnDevice, output)
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            return args[0] if op._schema.name.endswith("_") and op._schema.returns else output
        return return_and_correct_aliasing(op, args, kwargs, output)


def _empty(size, dtype=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("empty.memory_format", _empty, "PrivateUse1")
_LIBRARY.impl("empty_strided", _empty_strided, "PrivateUse1")
