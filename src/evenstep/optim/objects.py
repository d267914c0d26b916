"""Saves and restores all that an optimizer object holds, without pickle.

`state_dict` is not enough for other people's optimizers: it leaves out their attributes, wrappers
give it forms of their own, and loading it changes types, strides and what shares memory. So the
object is described as a tree of plain values and tensors. What has changed since it was built is
saved, and applied to one that is built anew. All else thus follows the settings.
"""

import io
import json
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Node = Any
"""A number, a string or None, or a dict with a `kind`. A container's node has `items`."""

_SCALARS = (type(None), bool, int, float, str)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_OPENED = (Optimizer, LRScheduler, nn.Module, Distribution, Transform, Constraint)
_FACTORIES = {made.__name__: made for made in (dict, list, set, int, float, OrderedDict)}
_SEQUENCES = ("tuple", "list", "deque", "set")
_UNNAMED = "$?"
"""Starts the text of a key that can only be told by its position."""
_ABSENT: Any = object()


class UnrestorableError(Exception):
    """Carries the path of a value that cannot be put back."""


class ObjectGraph:
    """The objects that can be reached from `root`, in which `parameters` are known by name."""

    def __init__(
        self,
        root: dict[str, Any],
        parameters: Mapping[str, Tensor],
        device: torch.device | None = None,
        outside: Collection[object] = (),
    ) -> None:
        """The objects `outside` are not opened."""
        self.root, self.parameters, self._device = root, dict(parameters), device
        self.outside = {id(value) for value in outside}
        self.anchors = dict(parameters)
        """Tensors that keep their identity: the parameters, and those that it trains besides."""
        known = set(parameters.values())
        for path, found in Description(self).objects.items():
            is_trained = isinstance(found, nn.Parameter) or path.split("/")[-2:-1] == ["params"]
            if is_trained and isinstance(found, Tensor) and found not in known:
                known.add(found)
                self.anchors[path] = found

    def describe(self) -> "Description":
        return Description(self)

    @property
    def device(self) -> torch.device:
        return self._device or next(iter(self.parameters.values())).device


class Description:
    """A graph as a tree of plain values and tensors, made in one walk through it."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._graph = graph
        self._names = {id(tensor): name for name, tensor in graph.anchors.items()}
        plain = {n: t for n, t in graph.anchors.items() if type(t) in (Tensor, nn.Parameter)}
        self._bases = {_memory_of(t): n for n, t in plain.items() if t.layout is torch.strided}
        self._paths: dict[int, str] = {}
        self._first_in_memory: dict[object, tuple[str, Node, Tensor]] = {}
        self.objects: dict[str, Any] = {}
        """All but the scalars, by path."""
        self.tensors: dict[str, dict[str, Tensor]] = {name: {} for name in graph.parameters}
        """Those that are kept under a parameter, by its name and their path."""
        self.tree = self._node(graph.root, "", None)

    def members(self, value: Any) -> dict[str, tuple[Any, Any]]:
        """Returns a container's keys and values, by the text of each key."""
        pairs = enumerate(_members(value).items())
        return {self._text(key, place): (key, member) for place, (key, member) in pairs}

    def _text(self, key: Any, place: int) -> str:
        if type(key) is str and not key.startswith("$"):
            return key
        parts = key if type(key) is tuple else (key,)
        plain = (*_SCALARS, torch.dtype, torch.device, torch.Size)
        if all(isinstance(part, plain) or id(part) in self._names for part in parts):
            return "$" + json.dumps(self._node(key, "$", None))
        return f"{_UNNAMED}{place}"

    def _node(self, value: Any, path: str, owner: str | None) -> Node:
        if type(value) is int and value in self._names:
            return {"kind": "id", "of": self._names[value]}
        if type(value) in _SCALARS:
            return value
        if id(value) in self._names:
            return {"kind": "anchor", "of": self._names[id(value)]}
        if id(value) in self._paths:
            return {"kind": "same", "as": self._paths[id(value)]}
        self.objects[path] = value
        if type(value) in (Tensor, nn.Parameter):
            return self._tensor(value.detach(), path, owner)
        if id(value) in self._graph.outside or not (kind := _kind_of(type(value))):
            return _leaf(value, self._graph.device)
        if kind != "tuple":
            self._paths[id(value)] = path
        items = {}
        for text, (key, member) in self.members(value).items():
            name = self._names.get(key if type(key) is int else id(key))
            name = name if name in self.tensors else None
            items[text] = self._node(member, f"{path}/{name or text}", name or owner)
        return {"kind": kind, "class": _name_of(type(value)), **_arguments(value), "items": items}

    def _tensor(self, tensor: Tensor, path: str, owner: str | None) -> Node:
        if tensor.is_sparse:
            parts = {"indices": tensor._indices(), "values": tensor._values()}
            nodes = {key: self._values(t, f"{path}/{key}", owner) for key, t in parts.items()}
            merged = tensor.is_coalesced()
            return {"kind": "sparse", "shape": list(tensor.shape), "coalesced": merged, **nodes}
        if tensor.layout is not torch.strided:
            return _leaf(tensor, self._graph.device)
        memory, strides = _memory_of(tensor), list(tensor.stride())
        if tensor.numel() and (base := self._bases.get(memory)):
            offset = tensor.storage_offset() - self._graph.anchors[base].storage_offset()
            return {"kind": "view", "of": base, "as": [list(tensor.shape), strides, offset]}
        node = self._values(tensor, path, owner) | {"strides": strides}
        if not tensor.ndim and not owner:
            node["number"] = str(tensor.item())  # Shows whether it is still a setting's value.
        first = self._first_in_memory.setdefault(memory, (path, node, tensor))
        if first[1] is not node and tensor.numel():
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            first[1]["memory"] = [first[0], size, first[2].storage_offset()]
            node["memory"] = [first[0], size, tensor.storage_offset()]
        return node

    def _values(self, tensor: Tensor, path: str, owner: str | None) -> dict[str, Any]:
        node: dict[str, Any] = {"kind": "tensor"}
        if tensor.device != self._graph.device:
            node["on_host"] = True
        if tensor.is_complex():
            node["complex"], tensor = True, torch.view_as_real(tensor.resolve_conj())
        if not owner:
            return node | {"values": tensor}
        self.tensors[owner][path] = tensor
        return node


def changes(now: Node, before: Node = _ABSENT) -> Node:
    """Returns the part of a tree that differs from the one `before`.

    A container that was there before becomes a `patch`, with only the items that differ.
    """
    if not isinstance(now, dict) or "items" not in now:
        return now
    is_patch = isinstance(before, dict) and before.get("class") == now["class"]
    is_patch = is_patch and "items" in before and _has_same_places(now, before)
    earlier, items = before["items"] if is_patch else {}, {}
    for text, node in now["items"].items():
        if text.startswith(_UNNAMED) and text not in earlier:
            items[text] = {"kind": "opaque", "class": "a dict with objects as keys"}
        elif not _is_unchanged(
            found := changes(node, earlier.get(text)), earlier.get(text, _ABSENT)
        ):
            items[text] = found
    items |= {text: {"kind": "removed"} for text in earlier if text not in now["items"]}
    return now | {"items": items, "patch": is_patch}


def _has_same_places(now: Node, before: Node) -> bool:
    return now["kind"] not in _SEQUENCES or len(now["items"]) == len(before["items"])


def _is_unchanged(node: Node, before: Node) -> bool:
    if not isinstance(node, dict) or not isinstance(before, dict):
        return type(node) is type(before) and node == before
    if "items" in node:
        return node["patch"] and not node["items"]
    if node["kind"] in ("tensor", "sparse"):
        return "memory" not in node and node.get("number", _ABSENT) == before.get("number")
    return node["kind"] != "iterator" and node == before


def without_values(tree: Node) -> Node:
    """Returns a tree that can be compared with, and keeps no tensor alive."""
    if not isinstance(tree, dict):
        return tree
    return {key: without_values(n) for key, n in tree.items() if not isinstance(n, Tensor)}


def unsaveable(node: Node, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path and class of each change that could not be restored."""
    if not isinstance(node, dict):
        return
    is_built_anew = "items" in node and not node["patch"]
    cannot_be_built = node["kind"] == "callable" or node.get("factory") not in (None, *_FACTORIES)
    if node["kind"] in ("opaque", "iterator") or (is_built_anew and cannot_be_built):
        yield path, node["class"]
    for text, item in node.get("items", {}).items():
        yield from unsaveable(item, f"{path}/{_anchor_in(text) or text}")


def shared_values(node: Node) -> Iterator[str]:
    """Yields as text the values of a tree that are not kept under a parameter."""
    if not isinstance(node, dict):
        yield repr(node)
    elif "items" in node:
        for text, item in node["items"].items():
            yield from () if _anchor_in(text) else shared_values(item)
    else:
        yield repr([each.tolist() if isinstance(each, Tensor) else each for each in node.values()])


class Restoration:
    """Applies saved changes to a graph."""

    def __init__(
        self,
        graph: ObjectGraph,
        tensors: Mapping[str, Mapping[str, Tensor]],
        retyped: Mapping[str, torch.dtype],
        has_same_parameters: bool,
    ) -> None:
        """Only parameters in `tensors` get their state. `retyped` maps their old types to new."""
        self._graph, self._tensors, self._retyped = graph, tensors, retyped
        self._has_same_parameters = has_same_parameters
        self._built = graph.describe()
        self._objects = self._built.objects
        self._memories: dict[str, Tensor] = {}

    def apply(self, tree: Node) -> None:
        self._value(tree, self._graph.root, "", None)

    def _value(self, node: Node, current: Any, path: str, owner: str | None) -> Any:
        if not isinstance(node, dict):
            return node
        kind, anchors = node["kind"], self._graph.anchors
        # Which parameter such a value belongs to is told only by its position.
        is_positional = kind in ("list", "deque", "set") or (
            "values" in node and "number" not in node
        )
        is_positional = is_positional and not path.endswith("/betas")
        if is_positional and not owner and not self._has_same_parameters:
            raise UnrestorableError(path)
        if "items" in node:
            return self._container(node, current, path, owner)
        match kind:
            case "tensor":
                return self._tensor(node, path, owner)
            case "sparse":
                at, values = (self._tensor(node[k], f"{path}/{k}", owner) for k in _SPARSE_PARTS)
                options = {"is_coalesced": node["coalesced"], "check_invariants": True}
                return torch.sparse_coo_tensor(at, values, node["shape"], **options)
            case "anchor" | "id" if node["of"] in anchors:
                return anchors[node["of"]] if kind == "anchor" else id(anchors[node["of"]])
            case "view" if node["of"] in anchors:
                (shape, strides, offset), base = node["as"], anchors[node["of"]].detach()
                return base.as_strided(shape, strides, base.storage_offset() + offset)
            case "same" if node["as"] in self._objects:
                return self._objects[node["as"]]
            case "iterator" if current is not _ABSENT:
                return current
            case "removed":
                return _ABSENT
        return self._leaf(node, path)

    def _container(self, node: Node, current: Any, path: str, owner: str | None) -> Any:
        kind, is_patch = node["kind"], node["patch"]
        if is_patch and _name_of(type(current)) != node["class"]:
            return current  # Other settings have built it otherwise.
        whole = self._objects[path] = current if is_patch else self._empty(node, path)
        before = self._built.members(whole) if is_patch else {}
        members = dict(before.values())
        for text, item in node["items"].items():
            name = _anchor_in(text)
            name = name if name and not name.startswith("/") else None
            if name and name not in self._tensors:
                continue
            key, old = before.get(text) or (self._key(text, path), _ABSENT)
            members[key] = self._value(item, old, f"{path}/{name or text}", name or owner)
            if members[key] is _ABSENT:
                del members[key]
        is_as_before = len(members) == len(before) and all(
            members.get(key, _ABSENT) is old for key, old in before.values()
        )
        if is_patch and is_as_before and kind != "generator":
            return whole
        return _filled(whole, kind, members, [key for key, _ in before.values()])

    def _key(self, text: str, path: str) -> Any:
        if text.startswith(_UNNAMED):
            raise UnrestorableError(path)
        if not text.startswith("$"):
            return text
        return self._value(changes(json.loads(text[1:])), _ABSENT, "$", None)

    def _empty(self, node: Node, path: str) -> Any:
        made = self._classes.get(node["class"])
        is_inert = made and _kind_of(made) == node["kind"] and not hasattr(made, "__del__")
        if not made or not is_inert or any(at == "" for at, _ in unsaveable(node)):
            raise UnrestorableError(path)
        if node["kind"] == "generator":
            if issubclass(made, torch.Generator):
                return torch.Generator("cpu" if node["on_host"] else self._graph.device)
            return np.random.default_rng() if made is np.random.Generator else made()
        if node["kind"] == "tuple":
            return made
        empty = made.__new__(made)  # type: ignore[call-overload]
        if isinstance(empty, defaultdict):
            empty.default_factory = _FACTORIES.get(node["factory"])
        if isinstance(empty, deque):
            deque.__init__(empty, (), node["maxlen"])
        return empty

    def _tensor(self, node: Node, path: str, owner: str | None) -> Tensor:
        values: Tensor = self._tensors[owner][path] if owner else node["values"]
        values = torch.view_as_complex(values) if node.get("complex") else values
        dtype = self._retyped.get(str(values.dtype), values.dtype) if values.ndim else values.dtype
        options: Any = {
            "dtype": dtype,
            "device": "cpu" if node.get("on_host") else self._graph.device,
        }
        if "strides" not in node:
            return values.to(**options)
        if "memory" in node:
            name, size, offset = node["memory"]
            if name not in self._memories:
                self._memories[name] = torch.zeros(size, **options)
            tensor = self._memories[name].as_strided(values.shape, node["strides"], offset)
        else:
            tensor = torch.empty_strided(values.shape, node["strides"], **options)
        # An expanded dimension holds one element, which torch refuses to write more than once.
        once = tuple(slice(None if stride else 1) for stride in node["strides"])
        tensor[once] = values[once]
        return tensor

    def _leaf(self, node: Node, path: str) -> Any:
        match node["kind"]:
            case "array":
                array = np.frombuffer(bytes.fromhex(node["bytes"]), node["dtype"]).copy()
                return array[0] if node["shape"] is None else array.reshape(node["shape"])
            case "dtype" if isinstance(dtype := vars(torch).get(node["name"]), torch.dtype):
                return dtype
            case "device":
                return torch.device("cpu") if node["on_host"] else self._graph.device
            case "enum" if issubclass(made := self._classes.get(node["class"], object), Enum):
                return made[node["name"]]
            case "complex" | "slice" | "range":
                return {"complex": complex, "slice": slice, "range": range}[node["kind"]](
                    *node["of"]
                )
            case "bytes":
                return bytes.fromhex(node["bytes"])
        raise UnrestorableError(path)

    @cached_property
    def _classes(self) -> dict[str, type]:
        """Those that exist already, by name. A checkpoint never has a module imported."""
        found: dict[int, type] = {}
        waiting = [object]
        while waiting:
            new = [made for made in type.__subclasses__(waiting.pop()) if id(made) not in found]
            found |= {id(made): made for made in new}
            waiting += new
        return {_name_of(made): made for made in found.values()}


_SPARSE_PARTS = ("indices", "values")


def _anchor_in(text: str) -> str | None:
    """Returns the name of the tensor that a key stands for, if it is one or its `id`."""
    is_anchor = text.startswith(('${"kind": "anchor"', '${"kind": "id"'))
    return json.loads(text[1:])["of"] if is_anchor else None


def _name_of(made: type) -> str:
    return f"{getattr(made, '__module__', '')}.{made.__qualname__}"


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage().data_ptr(), tensor.device, tensor.dtype


def _kind_of(made: type) -> str | None:
    """Returns which kind of container this class is, or None if its instances are not opened."""
    for container in (dict, tuple, list, deque, set):
        if issubclass(made, container):
            return container.__name__
    if made in _GENERATORS:
        return "generator"
    if made in (FunctionType, MethodType, CellType, partial):
        return "callable"
    package = _name_of(made).partition(".")[0]
    is_machinery = package == "torch" or package in sys.stdlib_module_names
    is_opened = not is_machinery or issubclass(made, _OPENED)
    is_plain = made.__new__ is object.__new__ and is_opened  # type: ignore[comparison-overlap]
    return "object" if is_plain or made is SimpleNamespace else None


def _members(value: Any) -> Mapping[Any, Any]:
    match value:
        case dict():
            return value
        case tuple() | list() | deque() | set():
            return {str(place): member for place, member in enumerate(value)}
        case torch.Generator():
            return {"state": value.get_state()}
        case random.Random():
            return {"state": value.getstate()}
        case np.random.Generator():
            return {"state": value.bit_generator.state}
        case np.random.RandomState():
            return {"state": value.get_state()}
        case FunctionType():
            return dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    classes = type(value).__mro__
    slots = [n for c in classes for n, x in vars(c).items() if isinstance(x, MemberDescriptorType)]
    members = dict(getattr(value, "__dict__", {})) if not isinstance(value, MethodType) else {}
    for name in ["cell_contents"] if isinstance(value, CellType) else slots:
        with suppress(AttributeError, ValueError):
            members[name] = getattr(value, name)
    for name, member in members.items():
        if name.endswith("_hooks") and isinstance(member, dict):
            members[name] = tuple(member.values())  # Their keys count all hooks of the process.
    return {name: member for name, member in members.items() if not name.startswith("__dict")}


def _filled(whole: Any, kind: str, members: dict[Any, Any], earlier: Collection[Any]) -> Any:
    match kind:
        case "tuple":
            made = whole if isinstance(whole, type) else type(whole)
            is_torchs = _name_of(made).startswith("torch.") and not hasattr(made, "_make")
            return made(members.values()) if is_torchs else tuple.__new__(made, members.values())
        case "list" | "deque" | "set":
            whole.clear()
            (whole.update if kind == "set" else whole.extend)(members.values())
        case "dict":
            whole.clear()
            for key, member in members.items():
                whole[key] = member
        case "generator":
            _set_state(whole, members["state"])
        case _:
            current = _members(whole)
            for name in set(earlier) - members.keys():
                object.__delattr__(whole, name)
            for name, member in members.items():
                if member is not current.get(name, _ABSENT) and not name.endswith("_hooks"):
                    object.__setattr__(whole, name, member)
    return whole


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)


def _arguments(value: Any) -> dict[str, Any]:
    """Returns what an empty container of this kind is made with."""
    match value:
        case defaultdict(default_factory=factory):
            return {"factory": factory and getattr(factory, "__name__", "unnamed")}
        case deque():
            return {"maxlen": value.maxlen}
        case torch.Generator():
            return {"on_host": value.device.type == "cpu"}
    return {}


def _leaf(value: Any, device: torch.device) -> Node:
    match value:
        case np.ndarray() | np.generic() if not value.dtype.hasobject:
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            data = value.tobytes().hex()
            return {"kind": "array", "dtype": value.dtype.str, "shape": shape, "bytes": data}
        case torch.dtype():
            return {"kind": "dtype", "name": str(value).removeprefix("torch.")}
        case torch.device():
            return {"kind": "device", "on_host": value.type != device.type}
        case Enum():
            return {"kind": "enum", "class": _name_of(type(value)), "name": value.name}
        case complex():
            return {"kind": "complex", "of": [value.real, value.imag]}
        case slice() | range():
            return {"kind": type(value).__name__, "of": [value.start, value.stop, value.step]}
        case bytes():
            return {"kind": "bytes", "bytes": value.hex()}
    moves_on = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return {"kind": "iterator" if moves_on else "opaque", "class": _name_of(type(value))}
