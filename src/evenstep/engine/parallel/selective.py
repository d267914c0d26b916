"""Keeps the results of costly operations, so that recomputation repeats only the cheap ones.

torch's own refuses a block that changes such a result in place, or that holds an FSDP unit.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
COSTLY = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.convolution.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
}


class Keeping(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept: deque[tuple[Any, Any, list[int]]] = deque()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _generator_position(args) if op in COSTLY else None
        output = op(*args, **(kwargs or {}))
        if op in COSTLY:
            # Attention with dropout is repeated, or later masks would be drawn out of turn.
            alias = _alias(output) if before == _generator_position(args) else None
            self.kept.append((op, alias, _versions(alias)))
        return output


class Reusing(TorchDispatchMode):
    def __init__(self, keeping: Keeping) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kept = keeping.kept

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in COSTLY and self._kept and self._kept[0][0] is op:
            _, output, versions = self._kept.popleft()
            if output is not None and _versions(output) == versions:
                return output
        return op(*args, **(kwargs or {}))


def _alias(output: Any) -> Any:
    """Shares the version counter, which down here `detach` would not."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tree_map_only(Tensor, Tensor.detach, output)


def _versions(output: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _generator_position(args: Any) -> int | None:
    """The CPU's costly operations draw nothing."""
    device = args[0].device
    return (
        torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else None
    )
