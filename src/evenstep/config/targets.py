"""Imports and calls a `_target_`. This runs the user's code."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from evenstep.config.credentials import reveal
from evenstep.config.fields import Target
from evenstep.config.settings import show
from evenstep.config.user_code import sent_values
from evenstep.errors import UsageError, choices, closest

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def locate(key: str, dotted: str) -> Callable[..., Any]:
    """Imports the class or function at a dotted path, which the setting `key` gives."""
    top, *rest = parts = dotted.split(".")
    if not rest or not all(part.isidentifier() for part in parts):
        raise UsageError(f"{key}={dotted}: write a dotted path, such as my_module.MyClass.")
    found, path = _import_if_there(top), top
    if top == "__main__":
        found = _main_with(rest[0], f"{key}={dotted}")
    if found is None:
        raise UsageError(
            f"{key}={dotted}: there is no module {top} in the working folder ({Path.cwd()}) or "
            "among the installed packages. Run from the folder that holds it, or install it."
        )
    for name in rest:
        parent, found = found, getattr(found, name, None)
        if found is None and hasattr(parent, "__path__"):
            found = _import_if_there(f"{path}.{name}")
        if found is None:
            guess = closest(name, dir(parent))
            fix = f"Did you mean {path}.{guess}?" if guess else "Check the spelling."
            raise UsageError(f"{key}={dotted}: {path} has no {name}. {fix}")
        path = f"{path}.{name}"
    if not callable(found):
        raise UsageError(f"{key}={dotted}: this is not callable. Name a class or a function.")
    return found


def _main_with(name: str, setting: str) -> object:
    """Returns `__main__`, or under `evenstep.run` what the caller has sent of its own."""
    values = sent_values()
    main = sys.modules["__main__"] if values is None else SimpleNamespace(**values)
    if not hasattr(main, name):
        raise UsageError(
            f"{setting}: {name} belongs to a notebook or a script. Give it to evenstep.run there, "
            "and use the run that it returns. For commands and files, move it into a module."
        )
    return main


def bind(key: str, node: Target, supplied: int = 0) -> partial[Any]:
    """Returns the target with checked arguments. The caller adds `supplied` positional ones."""
    function = locate(f"{key}._target_", node.target)
    arguments = {name: _build(f"{key}.{name}", value) for name, value in node.arguments.items()}
    positional = arguments.pop("_args_", [])
    check_arguments(key, node, function, supplied + len(positional))
    return partial(function, *positional, **arguments)


def missing_arguments(function: Callable[..., Any], node: Target) -> list[str]:
    """Returns the arguments that a function needs and the node does not set."""
    return _missing(_parameters(function)[len(node.arguments.get("_args_", ())) :], node)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return [inspect.Parameter("anything", inspect.Parameter.VAR_KEYWORD)]


def _missing(parameters: list[inspect.Parameter], node: Target) -> list[str]:
    given = {*node.arguments, *type(node).model_fields}
    required = (p.name for p in parameters if p.kind in _NAMED and p.default is p.empty)
    return [name for name in required if name not in given]


def check_arguments(key: str, node: Target, function: Callable[..., Any], positional: int) -> None:
    parameters = _parameters(function)
    named = [parameter for parameter in parameters[positional:] if parameter.kind in _NAMED]
    names = [parameter.name for parameter in named]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name, value in node.arguments.items():
        if name not in (*names, "_args_") and not takes_any:
            hint = choices(name, names) if names else "It takes none."
            raise UsageError(
                f"{key}.{name}={show(value)}: {node.target} has no such argument. {hint}"
            )
    for name in _missing(named, node):
        setting = f"{key}.{name}"
        raise UsageError(f"{setting} is missing: {node.target} needs it. Add +{setting}=VALUE.")


def _build(key: str, value: Any) -> Any:
    """Returns an argument with the targets in it called, as Hydra's `instantiate` does."""
    if isinstance(value, list):
        return [_build(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return reveal(key, value)
    if "_target_" not in value:
        return {name: _build(f"{key}.{name}", item) for name, item in value.items()}
    node = dict(value, _target_=str(value["_target_"]))
    if not node.pop("_partial_", False):
        return bind(key, Target.model_validate(node))()
    function = locate(f"{key}._target_", node.pop("_target_"))
    return partial(function, *_build(key, node.pop("_args_", [])), **_build(key, node))


def _import_if_there(name: str) -> object | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise  # The module exists, and something that it imports does not.
        return None
