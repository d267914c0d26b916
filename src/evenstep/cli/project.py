"""The commands that write files for a project: `init` and `import`."""

import json
import os
import shlex
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path

from evenstep.cli.common import add_json, make_parser, print_text
from evenstep.config.wording import as_argument
from evenstep.errors import UsageError, listing

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    "model.py": "the network",
    "data.py": "the data set",
    "conf/experiment/spirals.yaml": "how to train one on the other",
    "sweeps/rates.yaml": "a grid of learning rates and seeds",
    "README.md": "how to make it yours",
    ".gitignore": "keeps runs out of git",
}
_NEXT_COMMANDS = (
    "evenstep plan +experiment=spirals",
    "evenstep run +experiment=spirals",
    "evenstep run -m +sweep=rates",
)

_MAX_DEVICES = 1_000_000
_CHECKSUM_LINE = "# Checksum as imported: "


def init_command(argv: list[str]) -> int:
    parser = make_parser("init")
    parser.add_argument("folder", metavar="DIR", help="a new or an existing folder")
    folder = Path(os.path.expanduser(parser.parse_args(argv).folder))  # noqa: PTH111

    try:
        _refuse_overwriting(folder)
        for name in _FILES:
            _copy_template(name, folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None

    print(f"Wrote a project to {folder}:")
    for name, purpose in _FILES.items():
        print(f"  {name:<30}{purpose}")
    print("\nNext:")
    if not folder.samefile("."):
        print(f"  cd {shlex.quote(as_argument(str(folder)))}")
    for command in _NEXT_COMMANDS:
        print(f"  {command}")
    return 0


def _refuse_overwriting(folder: Path) -> None:
    files = [folder / name for name in _FILES]
    parents = sorted({parent for file in files for parent in file.parents})
    needed = [parent for parent in parents if not parent.is_dir()] + files
    if taken := [path for path in needed if os.path.lexists(path)]:
        raise UsageError(
            f"The project would overwrite {listing(taken)}, so nothing was written. "
            "Name a new folder."
        )


def _copy_template(name: str, folder: Path) -> None:
    # Stored without its dot, the template's .gitignore cannot act on git or on the wheel's build.
    content = (_TEMPLATE / name.removeprefix(".")).read_bytes()
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("xb") as file:
        file.write(content)


def import_command(argv: list[str]) -> int:
    from evenstep.importers.conversion import RULES, import_file
    from evenstep.importers.output import as_json, experiment_text, in_words

    parser = make_parser("import")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a YAML or JSON file")
    add("--from", dest="trainer", choices=RULES, help="whose file it is; by default recognised")
    add("--devices", type=int, metavar="N", help="how many devices the file was meant for")
    add("--out", type=Path, metavar="FILE", help="such as conf/experiment/mine.yaml; else printed")
    add_json(parser)
    arguments = parser.parse_args(argv)
    if arguments.devices is not None and not 0 < arguments.devices <= _MAX_DEVICES:
        raise UsageError(f"--devices {arguments.devices}: give a count from 1 to {_MAX_DEVICES:,}.")

    imported = import_file(arguments.file, arguments.trainer, arguments.devices)
    if arguments.out:
        _write_import(arguments.out, experiment_text(imported))
    if arguments.json:
        print(json.dumps(as_json(imported), indent=2))
    elif arguments.out:
        print_text(f"{in_words(imported)}\n\nWrote {arguments.out}. {_next_step(arguments.out)}")
    else:
        with redirect_stdout(sys.stderr):
            print_text(f"{in_words(imported)}\n")
        print_text(experiment_text(imported), end="")
    return 0


def _write_import(out: Path, text: str) -> None:
    from evenstep.config import yaml_files
    from evenstep.importers.output import HEADER

    try:
        before = yaml_files.read_text(out).replace("\r", "") if out.is_file() else ""
        if before and not before.startswith(HEADER):
            raise UsageError(f"--out {out}: this file exists and is no import. Choose another.")
        if before not in ("", text, _with_checksum(before.rpartition(_CHECKSUM_LINE)[0])):
            raise UsageError(
                f"--out {out}: this import may have been edited, and the edits would be lost. "
                "Choose another file, or remove it."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(_with_checksum(text), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}.") from None


def _with_checksum(text: str) -> str:
    """Adds the checksum by which a later import knows that the file has not been edited."""
    return f"{text}{_CHECKSUM_LINE}{zlib.crc32(text.encode()):08x}\n"


def _next_step(out: Path) -> str:
    from evenstep.compose.overrides import spell
    from evenstep.config import yaml_files

    if out.parent.name != "experiment" or out.suffix not in yaml_files.SUFFIXES:
        return "Save it as conf/experiment/NAME.yaml, and then: evenstep plan +experiment=NAME"
    folder = out.parent.parent
    flags = [] if folder == Path("conf") else ["--config-dir", as_argument(str(folder))]
    return f"Next: {shlex.join(['evenstep', 'plan', *flags, f'+experiment={spell(out.stem)}'])}"
