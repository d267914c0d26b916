"""Keeps credentials out of the settings, which are recorded, uploaded and reported.

An argument of a `_target_` that takes a secret from the environment holds the reference
`${oc.env:NAME}` in its place. Only the call of the target and the run id's hash see the value.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evenstep import masking
from evenstep.config.settings import GROUPS, kind_of
from evenstep.errors import UsageError, without_credentials

Tree = dict[str, Any]
KeyPath = tuple[Any, ...]
"""The keys and list indices that lead to a value."""

_OWN_VARIABLES = (
    "WANDB_API_KEY",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
_OWN_ASSIGNMENT = re.compile(rf"""\b(?:{"|".join(_OWN_VARIABLES)})=["']?\w""")
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*+:[^\s/@$][^\s/@]*+@")
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*["']?([\w.-]+)""")
_REFERENCE = re.compile(r"(\\*+)\$\{oc\.env:([\w.-]+)\}")
"""As in OmegaConf, backslashes before it are doubled, and one more makes it plain text."""
_PUBLIC = re.compile(r"(.*_)?(USER|USERNAME|LOGNAME|HOST|HOSTNAME|PORT|REGION)")
"""Variables that stand beside a secret, and are none."""
_DISTINCTIVE = 8
"""A shorter value may be part of a text by chance."""
_WHY = "settings are recorded with the run, so they must hold no credentials"


def conceal(written: Tree, resolved: Tree) -> Tree:
    """Returns the resolved settings with references in place of the environment's secrets."""
    if "${" not in repr(written):
        return resolved
    secrets = secret_variables(written, resolved)

    def concealed(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str) or not _is_argument(resolved, path):
            return value
        text = _REFERENCE.sub(lambda match: f"{match[1]}\\{match[0]}", value)
        if names := {secrets[name]: name for name in _taken(written, path, value, secrets)}:
            values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
            text = re.sub(
                rf"(\\*)({values})", lambda m: f"{m[1] * 2}{reference(names[m[2]])}", text
            )
        return text

    return dict(_mapped(resolved, concealed))


def reveal(key: str, value: Any) -> Any:
    """Returns an argument with the environment's values in place of its references."""

    def revealed(path: KeyPath, text: Any) -> Any:
        def look_up(match: re.Match[str]) -> str:
            slashes, name = match.groups()
            kept = slashes[: len(slashes) // 2]
            if len(slashes) % 2:
                return kept + reference(name)
            if name not in os.environ:
                raise UsageError(
                    f"{_dotted((key, *path))} takes a secret from the environment variable {name}, "
                    f"which is not set. The run does not store it, so export {name} first."
                )
            masking.remember(os.environ[name])
            return kept + os.environ[name]

        return _REFERENCE.sub(look_up, text) if isinstance(text, str) else text

    return _mapped(value, revealed)


def reveal_arguments(tree: Tree) -> Tree:
    """Returns the settings as the user's code gets them."""
    if not referenced_variables(tree):
        return tree
    return dict(_mapped(tree, lambda p, v: reveal(_dotted(p), v) if _is_argument(tree, p) else v))


def referenced_variables(tree: Tree) -> list[str]:
    return list(dict.fromkeys(_VARIABLE.findall(repr(tree))))


def secret_variables(written: Tree, resolved: Tree) -> dict[str, str]:
    """Returns the variables in use that hold secrets, by their names, values or settings."""
    if "oc.env" not in repr(written):
        return {}
    used = {name: os.environ[name] for name in referenced_variables(written) if name in os.environ}
    secrets = masking.secrets_in_environment()
    secrets |= {n: value for n, value in used.items() if masking.is_secret_variable(n, value)}
    used = {name: value for name, value in used.items() if not _PUBLIC.fullmatch(name)}
    for path, text in _leaves(resolved):
        for name in _taken(written, path, str(text), used):
            value = used[name]
            is_named = any(masking.is_secret_variable(str(key), value) for key in path)
            in_context = re.search(rf"(?:Bearer|Basic|Token) {re.escape(value)}$", str(text))
            if is_named or in_context or value in masking.secrets_in(str(text)):
                secrets[name] = value
    for value in secrets.values():
        masking.remember(value)
    return secrets


def objections(written: Tree, tree: Tree, overrides: Sequence[str]) -> tuple[str, ...]:
    """Returns a message for each secret that the concealed settings, or the command, still hold.

    It refuses at once those that no stored run can hold: a URL's password, and Evenstep's tokens.
    """
    ambient, secrets = masking.secrets_in_environment(), secret_variables(written, tree)
    own = [value for name, value in ambient.items() if name in _OWN_VARIABLES]
    certain = {
        name: value
        for name, value in secrets.items()
        if len(value) >= _DISTINCTIVE and masking.is_secret(name, value)
    }
    found = []
    for path, value in _leaves(tree):
        text, held = str(value), _written_secrets(path, value, ambient)
        if secrets:
            held += [secrets[name] for name in _taken(written, path, text, certain)]
            source = _source(written, path)
            if "oc.decode" in source and secrets.keys() & _VARIABLE.findall(source):
                held.append(text)
        for secret in held:
            masking.remember(secret)
        if _OWN_ASSIGNMENT.search(text) or any(secret in text for secret in own):
            raise UsageError(_explain(tree, path))
        if _PASSWORD_IN_URL.search(text):
            raise UsageError(_explain(tree, path, f"={without_credentials(text)[:100]}"))
        if held:
            found.append(_explain(tree, path))
    # Such as the default of an interpolation, or a value that a later override replaces.
    for text in () if found else overrides:
        if any(masking.secrets_in(text)):
            found.append(
                f"{text.partition('=')[0]}: the command is recorded with the run, so it must hold "
                "no credentials. Remove the secret from it, or put it in the environment and "
                "write '${oc.env:NAME}' without a default."
            )
    return tuple(dict.fromkeys(found))


def shareable(tree: Tree, overrides: Sequence[str] = (), like: Tree | None = None) -> Tree:
    """Returns a run's settings with secrets masked, since a stored run may have them written out.

    Which values came from a secret variable shows in the `overrides` that started the run, and in
    the references of other settings that it is `like`.
    """
    ambient = masking.secrets_in_environment()
    references = {
        _dotted(path): text for path, text in _leaves(like or {}) if _REFERENCE.search(str(text))
    }
    for key, _, text in (override.lstrip("+").partition("=") for override in overrides):
        if any(masking.is_secret_variable(name, "secret") for name in _VARIABLE.findall(text)):
            references[key] = text if _REFERENCE.fullmatch(text) else masking.MASK

    def safe(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str | int) or _REFERENCE.search(str(value)):
            return value
        if references and isinstance(value, str) and _is_argument(tree, path):
            keys = (_dotted(path[:length]) for length in range(len(path), 1, -1))
            key = next((key for key in keys if key in references), None)
            # Beside a reference in a list or a mapping, the other values are no secrets.
            if key and (key == _dotted(path) or not referenced_variables(tree)):
                return references[key]
        for secret in sorted(_written_secrets(path, value, ambient), key=len, reverse=True):
            value = str(value).replace(secret, masking.MASK)
        return value

    return dict(_mapped(tree, safe))


def shareable_overrides(overrides: Sequence[str]) -> list[str]:
    """Returns a recorded command's arguments with the secrets in them masked."""
    return [masking.masked(text) if any(masking.secrets_in(text)) else text for text in overrides]


def _written_secrets(path: KeyPath, value: Any, ambient: Mapping[str, str]) -> list[str]:
    name = next(key for key in reversed(path) if not isinstance(key, int))
    is_reference = isinstance(value, str) and _REFERENCE.search(value)
    if not is_reference and masking.is_secret(str(name), value):
        return [str(value)]
    if not isinstance(value, str) or len(value) < _DISTINCTIVE:
        return []
    return [*masking.secrets_in(value), *(text for text in ambient.values() if text in value)]


def _explain(tree: Tree, path: KeyPath, value: str = "") -> str:
    key = _dotted(path)
    if _is_argument(tree, path):
        fix = f"Put it in the environment, and write '+{key}=${{oc.env:NAME}}'"
    elif path[:2] == ("hardware", "setup"):
        fix = "Jobs inherit the environment, so write $NAME, or read it with $(cat FILE)"
    else:
        fix = "Put them in the environment, which jobs inherit"
    return f"{key}{value}: {_WHY}. {fix}."


def _is_argument(tree: Tree, path: KeyPath) -> bool:
    """Tells whether the value goes to a user's `_target_`, and is not one of Evenstep's own."""
    group = path[0]
    if group == "callbacks" and len(path) > 2:
        return "_target_" in tree[group][path[1]] and path[2] != "_target_"
    if len(path) < 2 or group not in GROUPS or kind_of(group, tree[group]) != "custom":
        return False
    kind = GROUPS[group].get("custom")
    return kind is not None and path[1] not in kind.setting_names()


def _taken(written: Tree, path: KeyPath, text: str, variables: Mapping[str, str]) -> list[str]:
    """Returns those of the variables whose values an interpolation has put into the text."""
    if not variables or "${" not in (source := _source(written, path)):
        return []
    named = _VARIABLE.findall(source)
    return [
        name
        for name, value in variables.items()
        if value and value in text
        if name in named or len(value) >= _DISTINCTIVE or (value == text and not named)
    ]


def _source(written: Any, path: KeyPath) -> str:
    """Returns the value as it was written, or the interpolation that gave its list or mapping."""
    for key in path:
        if not isinstance(written, dict | list | tuple):
            break
        written = written[key]
    return str(written)


def reference(name: str) -> str:
    return f"${{oc.env:{name}}}"


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the texts and whole numbers, which are all that can hold a secret."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if type(child) in (str, int):
            yield (*path, key), child
        elif isinstance(child, dict | list | tuple):
            yield from _leaves(child, (*path, key))


def _mapped(node: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if isinstance(node, dict):
        return {key: _mapped(child, change, (*path, key)) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_mapped(child, change, (*path, n)) for n, child in enumerate(node))
    return change(path, node)
