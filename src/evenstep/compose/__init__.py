"""Turns a command line and config files into validated settings, with Hydra."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries these inside the package. A checkout has them at the top, where edits are live.
_TOP = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]
BUILT_IN_CONF = _TOP / "conf"
BUILT_IN_SWEEPS = _TOP / "sweeps"
