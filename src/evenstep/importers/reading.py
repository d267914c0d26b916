"""From a file to a tree of plain values. Nothing in it is run or interpolated."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.config import yaml_files
from evenstep.errors import UsageError
from evenstep.importers.redaction import redacted

Tree = dict[str, Any]

_MAX_BASES = 20


def read_tree(path: Path, repeated: list[str]) -> Tree:
    """Of a key that appears twice the last value holds, and the key is added to `repeated`."""
    text = yaml_files.read_text(path)
    tree = _as_json(text, path, repeated)
    if tree is None:
        tree = yaml_files.parse_mapping(text, path, repeated)
    if not tree:
        raise UsageError(f"{path} is empty: it holds no settings.")
    return redacted(tree)


def with_bases(tree: Tree, path: Path, repeated: list[str]) -> Tree:
    """On top of the files that its `base_config` names, as mindformers reads them."""
    opened: list[Path] = []

    def expand(tree: Tree, chain: list[Path]) -> Tree:
        names, below = tree.get("base_config") or [], Tree()
        for name in names if isinstance(names, list) else [names]:
            base = chain[-1].parent / str(name)
            if not _is_file(base):
                raise UsageError(
                    f"{chain[-1]} builds on {base}, which is not a file. Put it there, or correct "
                    "base_config."
                )
            opened.append(base)
            if any(map(base.samefile, chain)) or len(opened) > _MAX_BASES:
                raise UsageError(
                    f"{path}: base_config leads in a circle, or to over {_MAX_BASES} files."
                )
            below = _merged(below, expand(read_tree(base, repeated), [*chain, base]))
        return _merged(below, tree)

    return expand(tree, [path])


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A name that is too long.
        return path.is_file()
    return False


def _merged(below: Tree, above: Tree) -> Tree:
    return below | {
        key: _merged(below[key], value)
        if isinstance(value, dict) and isinstance(below.get(key), dict)
        else value
        for key, value in above.items()
    }


def _as_json(text: str, path: Path, repeated: list[str]) -> Tree | None:
    """YAML would refuse JSON that is indented with tabs."""

    def mapping(pairs: list[tuple[str, Any]]) -> Tree:
        repeated.extend(key for key, n in Counter(key for key, _ in pairs).items() if n > 1)
        return dict(pairs)

    if not text.lstrip().startswith("{"):
        return None
    try:
        tree: Tree = json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() != ".json":
            return None
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    yaml_files.check_size(tree, path)
    return tree
