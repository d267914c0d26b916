"""A pipeline calls the plan's layers in place of the model. This checks that it is the same."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from evenstep.engine.parallel.parts import Parts
from evenstep.engine.precision import call
from evenstep.errors import UsageError


def check_chain(model: nn.Module, parts: Parts, inputs: Any) -> None:
    layers, alive = parts.before | parts.blocks | parts.after, list[Any]()
    taken: list[tuple[nn.Module, list[Any]]] = []
    calls: list[tuple[nn.Module, list[Any], list[Any]]] = []

    def marks(value: Any) -> list[Any]:
        alive.extend(leaves := [leaf for leaf in tree_leaves(value) if leaf is not None])
        return [(id(leaf), leaf._version if isinstance(leaf, Tensor) else 0) for leaf in leaves]

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        taken.append((layer, marks((args, kwargs))))

    def after(_layer: nn.Module, _args: Any, output: Any) -> None:
        called = taken.pop()
        if not taken:  # A layer may be used within another too.
            calls.append((*called, marks(output)))

    for layer in set(layers.values()):
        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(after)
    passed, source = marks(dict(inputs) if hasattr(inputs, "keys") else inputs), "the input"
    output = marks(call(model, inputs))
    remaining = iter(calls)
    for name, layer in layers.items():
        called, took, gave = next(remaining, (None, [], []))
        if called is not layer or sorted(took) != sorted(passed):
            _refuse(f"{name} is not called next with just {source}")
        passed, source = gave, f"the output of {name}"
    if output != passed:
        _refuse(f"it does not return just {source}")


def _refuse(finding: str) -> None:
    raise UsageError(
        "parallel.plan: a pipeline calls before, blocks and after in turn, each on the output of "
        f"the last. The model's forward does something else: {finding}. Move what lies between "
        "into a module, and list that too."
    )
