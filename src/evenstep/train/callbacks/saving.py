"""Saves and restores a user's callback without pickle: its `state_dict`, or its attributes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from evenstep.errors import UsageError
from evenstep.optim import objects
from evenstep.optim.objects import Description, ObjectGraph, Restoration
from evenstep.parallel.dims import is_dtensor
from evenstep.parallel.surgery import bare_name
from evenstep.train.callbacks.base import Callback

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer

Saved = dict[str, Any]
"""A tree of plain values and tensors."""

_SAVEABLE = "Keep state in tensors, arrays, numbers, strings, and containers of them"


class StateDictSaver:
    """Saves what a callback's `state_dict` returns."""

    def __init__(self, setting: str, callback: Callback, device: torch.device) -> None:
        self._setting, self._callback, self._device = setting, callback, device

    def before_start(self, saved: Saved | None) -> None:
        """Restores what `on_start` is to find."""
        if saved:
            graph = ObjectGraph({}, {}, self._device)
            _restore(self._setting, graph, saved["changes"], {})
            self._callback.load_state_dict(graph.root["state_dict()"])

    def after_start(self, saved: Saved | None) -> None:
        """Does nothing, since such a callback looks after its own state."""

    def save(self) -> Saved:
        graph = ObjectGraph({}, {}, self._device)
        empty = Description(graph).tree
        graph.root["state_dict()"] = self._callback.state_dict()
        now = Description(graph)
        changes = objects.changes(now.tree, empty)
        for path, kind in _unsaveable(changes, now):
            raise UsageError(f"{self._setting}: {_cannot_save(path, kind)}. {_SAVEABLE}.")
        return {"changes": changes}


class AttributeSaver:
    """Saves what has changed in a callback's attributes since it was built.

    They are restored before `on_start` and again after it, so that it may set them up at each
    start. What only it can make, such as a module, a hook or a file, is restored in place.
    """

    def __init__(self, setting: str, callback: Callback, run: "Trainer") -> None:
        self._setting, self._callback, self._engine = setting, callback, run.engine
        optimizer = run.optimizer
        self._outside = [run, optimizer, *optimizer.param_groups, *run.engine.module.modules()]
        """The run's own objects, which are not saved with the callback."""
        self._graph = self._new_graph()
        self._baseline = objects.without_values(Description(self._graph).tree)
        self._set_up: list[str] = []
        """The attributes that only `on_start` can make."""
        self._opaque: dict[str, Any] = {}
        """What cannot be looked into, by path. It must at least stay the same object."""

    def before_start(self, saved: Saved | None) -> None:
        if not saved:
            return
        if saved["has_seen_model"]:  # It may refer to the parameters that FSDP gathers for it.
            _ = self._engine.view.model
            self._graph = self._new_graph()
        for name, node in saved["changes"]["items"].items():
            if name not in saved["set_up"]:
                with suppress(UsageError):  # It refers to something that `on_start` makes.
                    self._restore(saved, saved["changes"] | {"items": {name: node}})

    def after_start(self, saved: Saved | None) -> None:
        earlier, self._graph = self._graph.anchors.keys(), self._new_graph()
        new = self._graph.anchors.keys() - self._graph.parameters.keys() - earlier
        now = Description(self._graph)
        unsaveable = _unsaveable(objects.changes(now.tree, self._baseline), now)
        paths = [*(path for path, _ in unsaveable), *new]
        self._set_up = sorted({path.split("/")[1] for path in paths})
        for name in self._set_up:
            self._baseline["items"][name] = objects.without_values(now.tree["items"][name])
        paths = [path for path, _ in objects.unsaveable(objects.changes(now.tree))]
        self._opaque = {path: now.objects[path] for path in paths if path in now.objects}
        if saved:
            self._restore(saved, saved["changes"])

    def save(self) -> Saved:
        graph, weights = self._graph, self._weights()
        trained = {path: t for path, t in graph.anchors.items() if path not in graph.parameters}
        graph.parameters, graph.anchors = weights, weights | trained
        now = Description(graph)
        changes = objects.changes(now.tree, self._baseline)
        replaced = (
            (path, type(earlier).__name__)
            for path, earlier in self._opaque.items()
            if now.objects.get(path, earlier) is not earlier
        )
        for path, kind in (*_unsaveable(changes, now), *replaced):
            if id(now.objects.get(path)) in graph.outside and path.count("/") == 1:
                del changes["items"][path[1:]]  # Such as `self.model = run.model` in each hook.
                continue
            fix = "make it once, in on_start"
            fix = (
                "make it anew in each hook" if isinstance(now.objects.get(path), Iterator) else fix
            )
            raise UsageError(
                f"{self._setting}: {_cannot_save('self' + path, kind)}. {_SAVEABLE}; or {fix}; or "
                "say what to save with state_dict and load_state_dict."
            )
        return {
            "changes": changes,
            "set_up": self._set_up,
            "by_weight": {name: held for name, held in now.tensors.items() if held},
            "trained": trained,
            "has_seen_model": self._engine.view.has_been_shown,
        }

    def _weights(self) -> dict[str, Tensor]:
        module = self._engine.module
        named = [*module.named_parameters(), *module.named_buffers()]
        return {bare_name(name): tensor for name, tensor in named if not is_dtensor(tensor)}

    def _new_graph(self) -> ObjectGraph:
        device = self._engine.world.device
        graph = ObjectGraph(vars(self._callback), self._weights(), device, self._outside)
        for path, found in Description(graph).objects.items():
            if isinstance(found, Tensor) and found.requires_grad and found.is_leaf:
                graph.anchors.setdefault(path, found)
        return graph

    def _restore(self, saved: Saved, changes: Saved) -> None:
        for path in saved["trained"].keys() & self._graph.anchors.keys():
            self._graph.anchors[path].detach().copy_(saved["trained"][path])
        by_weight = {name: {} for name in self._graph.parameters} | saved["by_weight"]
        changes = _in_place(changes, Description(self._graph).tree)
        _restore(self._setting, self._graph, changes, by_weight)


def _in_place(node: Any, present: Any) -> Any:
    """Returns changes that refill the containers that are there, which a hook may hold on to."""
    if not all(isinstance(each, dict) and "items" in each for each in (node, present)):
        return node
    if any(node.get(key) != present.get(key) for key in ("class", "maxlen")):
        return node
    there, items = present["items"], node["items"]
    if not node["patch"]:
        items = items | {text: {"kind": "removed"} for text in there if text not in items}
    items = {text: _in_place(item, there.get(text)) for text, item in items.items()}
    return node | {"items": items, "patch": True}


def _unsaveable(changes: Saved, now: Description) -> Iterator[tuple[str, str]]:
    """Yields the path and class of each change that could not be restored."""
    yield from objects.unsaveable(changes)
    pending = [("", changes)]
    while pending:
        path, node = pending.pop()
        if isinstance(now.objects.get(path), nn.Module) and node.get("patch") is False:
            yield path, node["class"]  # One that is built anew would lack its hooks.
        items = node.get("items", {}).items()
        pending += [(f"{path}/{text}", item) for text, item in items if isinstance(item, dict)]


def _restore(setting: str, graph: ObjectGraph, changes: Saved, by_weight: Saved) -> None:
    try:
        Restoration(graph, by_weight, {}, has_same_parameters=True).apply(changes)
    except objects.UnrestorableError as error:
        raise UsageError(
            f"{setting} cannot get back its {_shown(str(error))}. Go on with the code and the "
            "layout that saved it, or start anew with fresh=true."
        ) from None


def _cannot_save(path: str, kind: str) -> str:
    return f"{_shown(path)} is a {kind.removeprefix('builtins.')}, which cannot be saved"


def _shown(path: str) -> str:
    return path.strip("/").replace("/", ".")
