import os
import shlex
from pathlib import Path

from evenstep.cli.common import make_parser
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


def main(argv: list[str]) -> int:
    parser = make_parser("init")
    parser.add_argument("folder", metavar="DIR", help="a new or an existing folder")
    folder = Path(os.path.expanduser(parser.parse_args(argv).folder))  # noqa: PTH111

    try:
        _check_room(folder)
        for name in _FILES:
            _copy(name, folder)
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


def _check_room(folder: Path) -> None:
    files = [folder / name for name in _FILES]
    parents = sorted({parent for file in files for parent in file.parents})
    needed = [parent for parent in parents if not parent.is_dir()] + files
    if taken := [path for path in needed if os.path.lexists(path)]:
        raise UsageError(
            f"The project would overwrite {listing(taken)}, so nothing was written. "
            "Name a new folder."
        )


def _copy(name: str, folder: Path) -> None:
    # Stored without its dot, the template's .gitignore cannot act on git or on the wheel's build.
    content = (_TEMPLATE / name.removeprefix(".")).read_bytes()
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("xb") as file:
        file.write(content)
