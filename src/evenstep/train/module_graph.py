"""The objects that modules hold, described and restored as an optimizer's are.

A module differs in what it holds: large constants, which are told from state by their checksums;
activations; and the run's own modules and weights, which are only referred to.
"""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from evenstep.optim import objects
from evenstep.optim.objects import Description, Node, ObjectGraph, Restoration
from evenstep.torch_private import buffer_table, hook_tables, parameter_table, unsaved_buffers


class ModuleGraph(ObjectGraph):
    """What can be reached from some modules, which are known by name, as are their weights."""

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        super().__init__({}, {}, device)
        self.modules = modules

    def describe(self) -> "ModuleDescription":
        return ModuleDescription(self)

    def describe_root(self, root: dict[str, Any], has_buffers: bool) -> "ModuleDescription":
        self._take(root, has_buffers)
        return self.describe()

    def restoration(self, root: dict[str, Any], has_buffers: bool) -> "ModuleRestoration":
        self._take(root, has_buffers)
        return ModuleRestoration(self, {}, {}, has_same_parameters=True)

    def _take(self, root: dict[str, Any], has_buffers: bool) -> None:
        """Looks the weights up each time, since a module may give a buffer a new tensor."""
        anchors: dict[str, Any] = {}
        for name, module in self.modules.items():
            held = parameter_table(module) | (saved_buffers(module) if has_buffers else {})
            anchors[f"/{name}"] = module
            anchors |= {f"/{name}.{key}": t for key, t in held.items() if t is not None}
        self.root, self.anchors = root, anchors


class ModuleDescription(Description):
    """A tree in which each tensor has its checksum, and what cannot be opened has its `repr`."""

    def __init__(self, graph: ModuleGraph) -> None:
        self._sharing: dict[int, list[Node]] = defaultdict(list)
        super().__init__(graph)
        # Tensors that share memory are saved together, or not at all.
        for nodes in (nodes for nodes in self._sharing.values() if len(nodes) > 1):
            joint = _checksum(repr([node["number"] for node in nodes]).encode())
            for node in nodes:
                node |= {"number": joint, "shares": node.pop("memory", None)}

    def members(self, value: Any) -> dict[str, tuple[Any, Any]]:
        # The order of a set of strings differs from one process to the next.
        return super().members(sorted(value, key=repr) if isinstance(value, set) else value)

    def unsaveable(self, node: Node, path: str = "") -> Iterator[tuple[str, str]]:
        """Yields the path and class of each change that could not be restored."""
        if not isinstance(node, dict):
            return
        value, is_new = self.objects.get(path), node.get("patch") is False
        if any(objects.unsaveable(node | {"items": {}} if "items" in node else node)) or (
            is_new and not _can_be_made(value, is_submodule="/<modules>/" in path)
        ):
            yield path, node["class"]
            return
        for text, item in node.get("items", {}).items():
            yield from self.unsaveable(item, f"{path}/{text}")

    def _node(self, value: Any, path: str, owner: str | None) -> Node:
        if type(value) in (type(None), bool, int, float, str) or id(value) in self._names:
            return super()._node(value, path, owner)
        if isinstance(value, Tensor) and _has_values(value):
            return self._with_checksum(value, super()._node(value, path, owner))
        if _is_transient(value):
            return {"kind": "transient"}
        if isinstance(value, type):
            return {"kind": "class", "name": f"{value.__module__}.{value.__qualname__}"}
        if type(value) is np.ndarray and value.dtype.kind not in "OVT":
            return self._array(value, path)
        if _is_closed(value) or (node := super()._node(value, path, owner))["kind"] == "opaque":
            self.objects[path] = value
            return _opaque(value, repr(value))
        if isinstance(value, FunctionType) and "items" in node:  # Or one would pass for another.
            code = value.__code__
            node["items"]["<code>"] = _opaque(value, f"{code.co_qualname}:{code.co_firstlineno}")
        return node

    def _with_checksum(self, tensor: Tensor, node: Node) -> Node:
        if node["kind"] == "view":
            return node
        parts = [node["indices"], node["values"]] if tensor.is_sparse else [node]
        sums = [_checksum(_bytes_of(part["values"])) for part in parts]
        node["number"] = f"{tensor.dtype} {list(tensor.shape)} {' '.join(sums)}"
        node["is_parameter"] = isinstance(tensor, nn.Parameter)
        node["requires_grad"] = tensor.requires_grad and tensor.is_leaf
        if not tensor.is_sparse and tensor.numel():
            self._sharing[tensor.untyped_storage().data_ptr()].append(node)
        return node

    def _array(self, array: np.ndarray[Any, Any], path: str) -> Node:
        if (first := self._paths.setdefault(id(array), path)) != path:
            return {"kind": "same", "as": first}
        self.objects[path], data = array, np.ravel(array).view(np.uint8)
        form = [array.dtype.str, list(array.shape)]
        values, number = torch.from_numpy(data.copy()), f"{form} {_checksum(data)}"
        return {"kind": "tensor", "array": form, "values": values, "number": number}


class ModuleRestoration(Restoration):
    """Applies the changes of a `ModuleDescription`, one module at a time."""

    def apply_to(self, name: str, changes: Node) -> None:
        self._value(changes, self._graph.root[name], f"/{name}", None)

    def _value(self, node: Node, current: Any, path: str, owner: str | None) -> Any:
        kind = node["kind"] if isinstance(node, dict) else None
        if kind == "transient":
            return current if _is_transient(current) else None
        if kind == "class" and node["name"] in self._classes:
            return self._classes[node["name"]]
        if kind not in ("tensor", "sparse"):
            return super()._value(node, current, path, owner)
        if "array" in node:
            dtype, shape = node["array"]
            self._objects[path] = node["values"].numpy().view(dtype).reshape(shape)
            return self._objects[path]
        shares = {"memory": node["shares"]} if node.get("shares") else {}
        tensor = super()._value(node | shares, current, path, owner)
        if node["is_parameter"]:
            # The same object, as a module outside the model may have an optimizer of its own.
            parameter = (
                current if isinstance(current, nn.Parameter) else nn.Parameter(tensor, False)
            )
            parameter.data, tensor = tensor, parameter
        return tensor.requires_grad_(node["requires_grad"])

    def _empty(self, node: Node, path: str) -> Any:
        if isinstance(empty := super()._empty(node, path), nn.Module):
            nn.Module.__init__(empty)
        return empty


def saved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns a module's own buffers that are persistent."""
    return {k: t for k, t in buffer_table(module).items() if k not in unsaved_buffers(module)}


def _has_values(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_quantized or tensor.is_nested:
        return False
    if tensor.layout is not torch.strided:
        return tensor.is_sparse
    return not tensor.is_meta and bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def _is_transient(value: object) -> bool:
    """Whether it belongs to one pass: a hook, a shard of an activation, or what FSDP has freed."""
    if isinstance(value, Tensor):
        is_freed = (
            type(value) is Tensor and value.layout is torch.strided and not value.is_quantized
        )
        is_shard = type(value).__module__.startswith("torch.distributed")
        return value.requires_grad or is_freed or is_shard
    return isinstance(value, RemovableHandle | weakref.ref)


def _is_closed(value: Any) -> bool:
    """Whether it is not looked into: a file's array, or what a layout or a compiler has made."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0] in ("torch", "evenstep")
    is_ours = type(value).__module__.startswith("evenstep.")
    return isinstance(value, np.ndarray | Tensor) or (
        is_ours and not isinstance(value, tuple | nn.Module)
    )


def _can_be_made(value: object, is_submodule: bool) -> bool:
    """Whether a new object is whole once it has its attributes."""
    if isinstance(value, nn.Module):
        return not any(hook_tables(value)) and not (is_submodule and value.state_dict())
    return not hasattr(value, "__del__")


def _opaque(value: object, text: str) -> Node:
    return {"kind": "opaque", "class": type(value).__name__, "text": text}


def _bytes_of(tensor: Tensor) -> Any:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return flat.view(-1).view(torch.uint8).numpy()


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
