"""The text of the experiment file."""

import json
import re
import textwrap
from collections.abc import Iterator

from evenstep.config import yaml_files
from evenstep.config.settings import CHOOSABLE, REQUIRED, Settings
from evenstep.importers.common import file_name
from evenstep.importers.conversion import Imported
from evenstep.importers.table import TITLES

HEADER = "# @package _global_\n# Imported from "

_WIDTH = 100


def experiment_text(imported: Imported) -> str:
    settings = imported.settings
    lines = [f"{HEADER}{file_name(imported.path.name)}, a file of {TITLES[imported.trainer]}."]
    lines.append("defaults:")
    for group in (group for group in CHOOSABLE if group in settings):
        lines += _setting(f"- override /{group}", group, imported, "  ")
    lines.append("")
    for section in Settings.setting_names():
        keys = [key for key in settings if key.startswith(f"{section}.")]
        if keys:
            lines.append(f"{section}:")
        elif section in settings and section not in CHOOSABLE:
            lines += _setting(section, section, imported, "")
        for key in keys:
            lines += _setting(key.partition(".")[2], key, imported, "  ")
    return "\n".join(lines) + "\n"


def _setting(label: str, key: str, imported: Imported, indent: str) -> Iterator[str]:
    value = imported.settings[key]
    if why := imported.required.get(key):
        yield from (f"{indent}# {line}" for line in textwrap.wrap(f"Required. {why}", _WIDTH - 4))
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield f"{indent}{label}:"
        yield from (f"{indent}  - {_written(item)}" for item in value)
    else:
        yield f"{indent}{label}: {_written(value)}"


def _written(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_written(item)}' for key, item in value.items())}}}"
    if value == REQUIRED:
        return REQUIRED
    if isinstance(value, str):
        # Hydra would resolve ${oc.env:SECRET}, and what a stranger's file says must stay text.
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        if not re.fullmatch(r"[\w./][\w./%@+-]*", value):
            return json.dumps(value, ensure_ascii=False)
    return yaml_files.dump({"": value}).partition(": ")[2].rstrip()
