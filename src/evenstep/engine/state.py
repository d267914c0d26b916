"""Optimizer state as pieces of whole tensors, so that any layout can load what another saved."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from evenstep.engine.parallel.surgery import bare_name
from evenstep.engine.trained import TrainedTensors
from evenstep.protocols import Piece, Stored


def as_pieces(state: dict[str, Any], trained: TrainedTensors) -> dict[str, Any]:
    """An updater's state, less what another rank saves."""
    parameters = {
        name: _like(trained.pieces[name], own) if name in trained.pieces else own
        for name, own in state["parameters"].items()
        if name in trained.saved_here or name not in trained.pieces
    }
    return state | {"parameters": parameters}


def own_share(state: dict[str, Any], pieces: Mapping[str, Piece]) -> dict[str, Any]:
    """Reads from a saved state what this rank's updater needs."""
    parameters = {
        name: _read(saved, pieces.get(name))
        for name, saved in state["parameters"].items()
        if name in pieces or name not in state["dtypes"]
    }
    others = {key: _read(value, None) for key, value in state.items() if key != "parameters"}
    return others | {"parameters": parameters}


def without(saved: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """An engine's saved optimizer state, less all that belongs to these weights."""

    def others(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if bare_name(name) not in names}

    updater = saved["updater"] | {"parameters": others(saved["updater"]["parameters"])}
    return saved | {"updater": updater, "weights": others(saved["weights"])}


def _like(piece: Piece, tree: Any) -> Any:
    def place(leaf: Any) -> Any:
        is_elementwise = isinstance(leaf, Tensor) and leaf.shape == piece.values.shape
        return replace(piece, values=leaf) if is_elementwise else leaf

    return tree_map(place, tree)


def _read(tree: Any, piece: Piece | None) -> Any:
    def read(leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        return leaf[piece.region if piece and tuple(leaf.shape) == piece.shape else ()]

    return tree_map(read, tree)
