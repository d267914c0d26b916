"""Whether stored runs have read different versions of one input."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from evenstep.errors import UsageError
from evenstep.inputs.digests import digest_in
from evenstep.inputs.record import Inputs

Contents = dict[str, str | None]


class Records:
    """Reads the records of many runs. Those that are equal are parsed once."""

    def __init__(self) -> None:
        self._by_text: dict[bytes, Contents] = {}

    def contents(self, file: Path) -> Contents:
        """Returns a digest for each input, by a name that does not depend on the machine."""
        with suppress(OSError, UsageError):
            text = file.read_bytes()
            values = Inputs.loads(text, file, head_only=True).values
            key = hashlib.sha256(text.partition(b"\n")[2] + repr(values).encode()).digest()
            if key not in self._by_text:
                self._by_text[key] = _contents_of(Inputs.loads(text, file))
            return self._by_text[key]
        return {}


def versions_of(runs: Iterable[Contents]) -> list[int]:
    """Returns a number for each run. Those that share one agree on all that they have both read."""
    versions: list[Contents] = []
    numbers, known = [], dict[int, int]()
    for contents in list(runs):
        if id(contents) not in known:
            agreeing = (n for n, version in enumerate(versions) if not conflicts(version, contents))
            if (number := next(agreeing, len(versions))) == len(versions):
                versions.append({})
            versions[number] |= contents
            known[id(contents)] = number
        numbers.append(known[id(contents)])
    return numbers


def conflicts(one: Contents, other: Contents) -> list[str]:
    return [name for name, digest in other.items() if one.get(name, digest) != digest]


def _contents_of(record: Inputs) -> Contents:
    found: Contents = {path: digest_in(entry) for path, entry in record.files.items()}
    found |= record.folders
    found |= {
        module["name"] or path: module["outline"][""] for path, module in record.modules.items()
    }
    inside = record.workdir + os.sep
    return {name.removeprefix(inside): digest for name, digest in found.items()} | record.values
