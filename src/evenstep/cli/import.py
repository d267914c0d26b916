import json
import shlex
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path

from evenstep.cli.common import add_json, make_parser, print_text
from evenstep.compose.overrides import spell
from evenstep.config import yaml_files
from evenstep.config.wording import as_argument
from evenstep.errors import UsageError
from evenstep.importers.conversion import RULES, import_file
from evenstep.importers.output import HEADER, as_json, experiment_text, in_words

_MAX_DEVICES = 1_000_000
_SEAL = "# Checksum as imported: "


def main(argv: list[str]) -> int:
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
        _write(arguments.out, experiment_text(imported))
    if arguments.json:
        print(json.dumps(as_json(imported), indent=2))
    elif arguments.out:
        print_text(f"{in_words(imported)}\n\nWrote {arguments.out}. {_use(arguments.out)}")
    else:
        with redirect_stdout(sys.stderr):
            print_text(f"{in_words(imported)}\n")
        print_text(experiment_text(imported), end="")
    return 0


def _write(out: Path, text: str) -> None:
    try:
        before = yaml_files.read_text(out).replace("\r", "") if out.is_file() else ""
        if before and not before.startswith(HEADER):
            raise UsageError(f"--out {out}: this file exists and is no import. Choose another.")
        if before not in ("", text, _sealed(before.rpartition(_SEAL)[0])):
            raise UsageError(
                f"--out {out}: this import may have been edited, and the edits would be lost. "
                "Choose another file, or remove it."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(_sealed(text), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}.") from None


def _sealed(text: str) -> str:
    """Adds the checksum by which a later import knows that the file has not been edited."""
    return f"{text}{_SEAL}{zlib.crc32(text.encode()):08x}\n"


def _use(out: Path) -> str:
    if out.parent.name != "experiment" or out.suffix not in yaml_files.SUFFIXES:
        return "Save it as conf/experiment/NAME.yaml, and then: evenstep plan +experiment=NAME"
    folder = out.parent.parent
    flags = [] if folder == Path("conf") else ["--config-dir", as_argument(str(folder))]
    return f"Next: {shlex.join(['evenstep', 'plan', *flags, f'+experiment={spell(out.stem)}'])}"
