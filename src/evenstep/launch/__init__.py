"""From a command line to running processes: Hydra, ranks and signals."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries conf/ inside the package. A checkout has it at the top, where edits are live.
BUILT_IN_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
