"""Turns the classes and functions that `evenstep.run` is given into settings."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evenstep.config.job import key_of
from evenstep.config.user_code import COLLECTIONS, SentCode, take_snapshot
from evenstep.errors import UsageError, closest, listing
from evenstep.inputs.definitions import Definitions, dump, import_path, sources_of, unlike_source

Setting = tuple[str, list[Any]]
"""A key with its value, or in a sweep with several."""


class Targets:
    """One call's keyword arguments as settings, and what must be sent to the run for them."""

    def __init__(self, overrides: Sequence[str], given: Mapping[str, object]) -> None:
        self._overridden = {key_of(text): text for text in overrides}
        self._sent: dict[str, tuple[object, Definitions]] = {}
        self._imported: set[str] = set()
        self.settings: list[Setting] = []
        for key, value in given.items():
            if value is not None:
                self.settings += (
                    self._callbacks(value) if key == "callbacks" else self._group(key, value)
                )
        self._texts = [*overrides, *(f"{key}={values}" for key, values in self.settings)]
        for text in self._texts:
            for name in _names_in(text) - self._sent.keys():
                self._sent[name] = (value := _in_main(name, text)), Definitions(name, value)

    def write(self, file: Path) -> SentCode:
        """Pickles what the run cannot import, and returns the description of it."""
        found = {name: definitions for name, (_, definitions) in self._sent.items()}
        for target, definitions in found.items():
            for name, error in definitions.unpicklable.items():
                user = f"`{name}`, which {target} uses," if name not in ("", target) else target
                raise UsageError(
                    f"{user} cannot be sent to the run's process: {error}. Make or open that "
                    "inside the function or class that needs it."
                )
        _refuse_outdated(self._imported.union(*(each.modules for each in found.values())))
        values = {name: value for name, (value, _) in self._sent.items()}
        values[COLLECTIONS] = {
            name: (held, len(held))
            for definitions in found.values()
            for name, held in definitions.collections.items()
        }
        with file.open("wb") as opened:
            dump(values, opened)
        return SentCode(
            str(file),
            {name: definitions.digests for name, definitions in found.items()},
            {name: frozenset(definitions.modules) for name, definitions in found.items()},
            sources_of({file for definitions in found.values() for file in definitions.files}),
        )

    def of_model(self) -> dict[str, object]:
        """Returns those of the values to send that the model's settings name."""
        texts = (text for text in self._texts if key_of(text).partition(".")[0] == "model")
        return {name: self._sent[name][0] for text in texts for name in _names_in(text)}

    def _group(self, key: str, value: object) -> Iterator[Setting]:
        values = value if isinstance(value, list) else [value]
        if not values:
            raise UsageError(f"{key}=[]: give at least one, or leave it out.")
        if self._overridden.get(key, "custom").rpartition("=")[2] != "custom":
            raise UsageError(f"{self._overridden[key]}: {key}= is given too. Leave one out.")
        if all(isinstance(one, str) and "." not in one for one in values):
            yield key, values
        else:
            yield from [(key, ["custom"])] * (key not in self._overridden)
            yield from self._section(key, values)

    def _callbacks(self, given: object) -> Iterator[Setting]:
        named: dict[str, object] = dict(given) if isinstance(given, Mapping) else {}
        if not isinstance(given, Mapping):
            for one in given if isinstance(given, list | tuple) else [given]:
                name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", _name_of(one)).lower()
                named[f"{name}_{len(named) + 1}" if name in named else name] = one
        for name, one in named.items():
            if not (isinstance(name, str) and name.isidentifier()):
                raise UsageError(f"callbacks: {name!r} is no name. Use letters, digits and _.")
            if isinstance(one, str) and "." not in one:
                yield f"+callbacks.{one}", [{}]
            else:
                yield from self._section(f"callbacks.{name}", [one])

    def _section(self, key: str, values: list[Any]) -> Iterator[Setting]:
        if text := self._overridden.get(f"{key}._target_"):
            raise UsageError(f"{text}: {key}= is given too. Leave one out.")
        nodes = [self._node(key, value) for value in values]
        if len(nodes) > 1 and any(len(node) > 1 for node in nodes):
            yield key, nodes
            return
        for name in nodes[0]:
            if f"{key}.{name}" not in self._overridden:
                yield f"+{key}.{name}", [node[name] for node in nodes]

    def _node(self, key: str, value: Any) -> dict[str, Any]:
        """Returns a target with its arguments. Those of a `partial` become settings."""
        if isinstance(value, str):
            return {"_target_": value}
        if isinstance(value, partial):
            arguments = {name: self._argument(name, item) for name, item in value.keywords.items()}
            positional = [self._argument("argument", item) for item in value.args]
            return (
                self._node(key, value.func)
                | arguments
                | ({"_args_": positional} if positional else {})
            )
        if key == "task" and _is_module(value) and not list(value.parameters()):
            return {"_target_": self._send(_name_of(value), lambda: value)}  # Such as a loss.
        _refuse_instance(key, value)
        if path := import_path(value):
            self._imported.add(path)
        return {"_target_": path or self._send(_name_of(value), value)}

    def _argument(self, name: str, value: Any) -> Any:
        """Returns an argument as a setting: itself if it is plain, or a target that gives it."""
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if _is_plain(value):
            return value
        if type(value) is tuple and _is_plain(list(value)):
            return {"_target_": "builtins.tuple", "_args_": [list(value)]}
        if isinstance(value, Path) and _is_plain(str(value)):
            return {"_target_": "pathlib.Path", "_args_": [str(value)]}
        return {"_target_": self._send(name, lambda: value)}

    def _send(self, name: str, value: object) -> str:
        """Returns the path under which the run finds a value.

        What has no name in `__main__` is named after its content, so that two lambdas or closures
        are two experiments, and not two versions of one.
        """
        is_named = vars(sys.modules["__main__"]).get(name) is value
        definitions = Definitions(name if is_named else "", value)
        if not is_named:
            digest = definitions.digests.pop("__main__.")
            name = f"{name}_{digest[:8]}"
            definitions.digests[f"__main__.{name}"] = digest
        self._sent[name] = value, definitions
        return f"__main__.{name}"


def _names_in(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w/.])__main__\.(?!py\b)(\w+)", text))


def _in_main(name: str, setting: str) -> object:
    namespace = vars(sys.modules["__main__"])
    if name not in namespace:
        guess = closest(name, namespace)
        fix = f"Did you mean {guess}?" if guess else "Run the cell that defines it."
        raise UsageError(f"{setting}: {name} is not defined. {fix}")
    return namespace[name]


def _name_of(value: Any) -> str:
    if isinstance(value, partial):
        return _name_of(value.func)
    name = value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
    return re.sub(r"\W", "", name.rpartition(".")[2], flags=re.ASCII) or "target"


def _is_plain(value: Any) -> bool:
    """Returns whether a value comes back unchanged from being a setting."""
    if type(value) is list:
        return len(value) <= 32 and all(map(_is_plain, value))
    if type(value) is str:
        return len(value) <= 500 and value.isprintable() and not re.search(r"\$\{|\?\?\?|\\", value)
    return type(value) in (bool, int, type(None)) or (type(value) is float and math.isfinite(value))


def _refuse_outdated(paths: set[str]) -> None:
    """Refuses a module of the user's that the run would import otherwise than it is here."""
    for name, stored in take_snapshot(paths).modules.items():
        module = sys.modules.get(name)
        if module and (names := list(unlike_source(module, stored.source))):
            raise UsageError(
                f"{name} differs from its file in {listing(names, 4)}, and a run imports the file. "
                f"After an edit, call importlib.reload({name}). To change a module from here, "
                "derive a class or give an argument instead."
            )


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _refuse_instance(key: str, value: object) -> None:
    """Refuses what has been built already, where the run must build it after seeding."""
    if callable(value) and not _is_module(value):
        return
    kind, keyword = type(value).__name__, key.partition(".")[0]
    fix = f"Give the class {kind}, or functools.partial({kind}, ...) with its arguments"
    if key == "data":
        fix = (
            'Give a function that returns the splits, as in data=lambda: {"train": ..., "val": ...}'
        )
    elif type(value).__module__ == "builtins":
        fix = "Give a class or a function"
    raise UsageError(
        f"{keyword}= was given an instance of {kind}, and each run must build its own. {fix}."
    )
