"""Sees what the user's code opens, lists, imports and writes, through Python's audit events."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from evenstep.cache import cache_folder
from evenstep.inputs import modules, native
from evenstep.inputs.record import (
    LATER,
    Digests,
    Inputs,
    Kind,
    entry_for,
    stamp_of,
    status_of,
    with_digests,
)

_CALLERS_OF_TARGETS = {
    "evenstep.config.targets",
    "evenstep.data.batches",
    "evenstep.data",
    "evenstep.data.streams",
    "evenstep.models",
    "evenstep.optim.build",
    "evenstep.optim.custom",
    "evenstep.protocols",
    "evenstep.tasks.custom",
    "evenstep.train.callbacks.custom",
    "evenstep.tasks.metrics",
}
"""A target may be a library's class, and then no frame of the user's lies below these."""
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton")
_MACHINERY = (*_COMPILERS, "importlib._bootstrap", "importlib.metadata", "linecache", "inspect")
"""What these read is the libraries' own business, whoever has called them."""
_SYSTEM = ["/bin", "/etc", "/lib", "/proc", "/sys", "/usr/bin", "/usr/lib", "/usr/local/bin"]
_SYSTEM += [f"/usr/share/{name}" for name in ("fonts", "locale", "zoneinfo")]
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_READERS = ("numpy", "pandas", "PIL", "torch.serialization", *native.OPENERS.keys() - {"torch"})
"""These open only what they are told to, so with them a file counts in a cache folder too."""
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class Tracer:
    """Collects the inputs of this process. An audit hook cannot be removed, so there is one."""

    def __init__(self) -> None:
        self.current = Inputs()
        self.imported = Inputs()
        """The user's modules, and what they read on import. Later runs of a process share these."""
        self.search_path = list(sys.path)
        self.early_modules: dict[str, str] = {}
        """The files of the user's modules that were imported before the tracing began."""
        self._is_installed = False
        self._journal: _Journal | None = None
        self._own_folder = "\0"
        self._busy = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "exec": self._on_exec,
            "import": self._on_import,
            "os.listdir": self._on_list,
            "os.scandir": self._on_list,
            "os.mkdir": self._on_mkdir,
            "os.remove": self._on_write,
            "os.rename": lambda _source, target, _, folder: self._on_write(target, folder),
            "shutil.rmtree": lambda path, *_: self._on_write(path),
            "sqlite3.connect": self._on_database,
            "subprocess.Popen": self._on_command,
            native.READ: self._on_native_read,
            native.WRITE: self._on_write,
        }

    def install(self) -> None:
        """Starts tracing. A run without a `_target_` has no need of it."""
        if self._is_installed:
            return
        self._is_installed, self.search_path = True, list(sys.path)
        self.early_modules = modules.own_modules()
        native.announce_native_opens()
        handlers = self._handlers

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not getattr(self._busy, "is_set", False):
                self._busy.is_set = True
                try:
                    handlers[event](*arguments)
                finally:
                    self._busy.is_set = False

        sys.addaudithook(hook)

    @contextmanager
    def apart(self) -> Iterator[Inputs]:
        """Collects what is read inside the block by itself, for a result that runs may share."""
        outer, self.current = self.current, Inputs()
        try:
            yield self.current
        finally:
            self.current = outer

    def seen(self) -> Inputs:
        seen = Inputs()
        seen.add(self.imported)
        seen.add(self.current)
        return seen

    @contextmanager
    def recording(self, folder: Path, record: Inputs, is_main: bool) -> Iterator[None]:
        """Lets all ranks and data workers of the run in `folder` add to its record."""
        seen = Inputs()
        for kind, path, value in self.seen().entries():
            if path not in record.table(kind):
                seen.table(kind)[path] = value
        outer, self.current = self.current, record
        self._own_folder, self._journal = f"{folder}{os.sep}", _Journal(folder)
        try:
            for entry in with_digests(seen, Digests()).entries():
                self._note(*entry)
            yield
        finally:
            self._journal.close(removes_all=is_main)
            self.current, self._own_folder, self._journal = outer, "\0", None

    def collect(self) -> bool:
        """Takes in what the run's other processes have read. Returns whether anything is new."""
        return self._journal is not None and self._journal.read_all(self.current)

    def flush(self) -> None:
        if self._journal:
            self._journal.flush()

    def note_module(self, file: str, source: bytes, into: Inputs) -> None:
        into.modules[file] = self._module_entry(file, source)

    def _module_entry(self, file: str, source: bytes) -> dict[str, Any]:
        name = modules.name_of(file, self.search_path)
        return {"name": name, "outline": modules.outline_of(source)}

    def _on_open(self, path: object, _mode: object, flags: int) -> None:
        if not flags & _WRITING:
            self._on_read(path)
        elif not os.path.isdir(_absolute(path) or ""):  # tempfile names the folder.
            self._on_write(path)

    def _on_read(self, given: object, *_: object) -> None:
        path = _absolute(given)
        if not path or path in self.current.files or not (inputs := self._concerned(path)):
            return
        if path.endswith(".py"):
            self._read_module(path, inputs)
        elif self._journal:
            self._journal.read_own(self.current)  # Another process may have taken its digest.
            if path not in self.current.files and ((status := status_of(path)) or _is_absent(path)):
                self._note("files", path, entry_for(path, status))
        elif (status := status_of(path)) or _is_absent(path):
            # Only a stamp for now, since the run may turn out to have finished.
            inputs.files.setdefault(path, status and stamp_of(status))

    def _on_database(self, name: object) -> None:
        is_uri = isinstance(name, str) and name.startswith("file:")
        self._on_read(unquote(urlsplit(str(name)).path) if is_uri else name)

    def _on_native_read(self, given: object) -> None:
        for path in filter(None, map(_absolute, given if isinstance(given, list) else [given])):
            if not os.path.isdir(path) and "*" not in path:
                self._on_read(path)
            elif path not in self.current.folders and (inputs := self._concerned(path)):
                self._note("folders", path, Digests().folder(path), inputs)

    def _on_command(self, _program: object, arguments: Any, cwd: Any, _env: object) -> None:
        """Takes another program to read the files, and the project's folders, that it is given."""
        for argument in arguments[1:] if isinstance(arguments, list | tuple) else ():
            path = os.path.abspath(os.path.join(os.fsdecode(cwd or ""), os.fsdecode(argument)))
            if status_of(path) or (path.startswith(os.getcwd() + os.sep) and os.path.isdir(path)):
                self._on_native_read(path)

    def _on_list(self, given: object) -> None:
        path = _absolute("." if given is None else given)
        if path and path not in self.current.listings and (inputs := self._concerned(path)):
            with suppress(OSError):
                self._note("listings", path, sorted(os.listdir(path)), inputs)

    def _on_write(self, given: object, folder_descriptor: int = -1) -> None:
        path = _absolute(given) if folder_descriptor < 0 else None
        if path and path not in self.current.written and (inputs := self._concerned(path)):
            self._note("written", path, LATER, inputs)

    def _on_mkdir(self, given: object, _mode: int, folder_descriptor: int) -> None:
        if (path := _absolute(given)) and _is_absent(path):
            self._on_write(path, folder_descriptor)

    def _on_exec(self, code: object) -> None:
        if (
            isinstance(code, CodeType)
            and code.co_name == "<module>"
            and "<" not in code.co_filename
        ):
            path = os.path.abspath(code.co_filename)
            if self._concerned(path, _COMPILERS):
                self._read_module(path, self.imported)

    def _on_import(self, _name: str, file: object, *_: object) -> None:
        """Only a compiled extension comes with its file."""
        if (path := _absolute(file)) and self._concerned(path, _COMPILERS):
            self._note("files", path, entry_for(path, status_of(path)), self.imported)

    def _read_module(self, path: str, inputs: Inputs) -> None:
        with suppress(OSError):
            self._note("modules", path, self._module_entry(path, Path(path).read_bytes()), inputs)

    def _note(self, kind: Kind, path: str, value: Any, inputs: Inputs | None = None) -> None:
        if inputs is self.imported:
            inputs.table(kind)[path] = value
        if inputs is not self.imported or self._journal:
            self.current.table(kind).setdefault(path, value)
        if self._journal:
            self._journal.write(kind, path, value)

    def _concerned(self, path: str, ignored: tuple[str, ...] = _MACHINERY) -> Inputs | None:
        """Returns where an access belongs, or None if it is Evenstep's or a library's own."""
        folder, _, name = path.rpartition(os.sep)
        is_library = modules.is_library(folder) and modules.is_library(path)
        if is_library or path.startswith(self._own_folder) or name == ".env" or _is_system(folder):
            return None
        frame: FrameType | None = sys._getframe(1)
        is_users, is_direct = False, True
        while frame:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            frame = frame.f_back
            if module in (__name__, native.__name__):
                continue
            if module.startswith("evenstep."):
                is_users = is_users or (module in _CALLERS_OF_TARGETS and not _is_cache(folder))
                return self.current if is_users else None
            if module == "__main__" or _is_users_file(code.co_filename):
                if not is_direct and _is_cache(folder):
                    return None
                if code.co_name == "<module>" and module != "__main__":
                    return self.imported
                is_users = True
            elif not is_users:
                if module.startswith(ignored):
                    return None
                is_direct &= module.startswith(_READERS) or module in sys.stdlib_module_names
        # A pool's thread runs what it is given, such as `numpy.load`, without a caller.
        is_pooled = threading.current_thread() is not threading.main_thread()
        return self.current if is_users or (is_pooled and not _is_cache(folder)) else None


class _Journal:
    """The files through which a run's processes tell each other what they read, one for each host.

    Appending is atomic only among the processes of one machine.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, f".inputs-{socket.gethostname()}.partial"
        self._descriptors: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        self._has_news = False

    def write(self, kind: Kind, path: str, value: Any) -> None:
        os.write(self._open(self._own), json.dumps([kind, path, value]).encode() + b"\n")

    def flush(self) -> None:
        if self._own in self._descriptors:
            os.fsync(self._descriptors[self._own])

    def read_own(self, into: Inputs) -> None:
        self._read(self._own, self._open(self._own), into)

    def read_all(self, into: Inputs) -> bool:
        for file in self._folder.glob(".inputs-*.partial"):
            with file.open("rb") as opened:  # Anew, for NFS to show another host's lines.
                self._read(file.name, opened.fileno(), into)
        has_news, self._has_news = self._has_news, False
        return has_news

    def close(self, removes_all: bool) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
        for file in self._folder.glob(".inputs-*.partial") if removes_all else ():
            file.unlink(missing_ok=True)

    def _open(self, name: str) -> int:
        if name not in self._descriptors:
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
            self._descriptors[name] = os.open(self._folder / name, flags, 0o666)
        return self._descriptors[name]

    def _read(self, name: str, descriptor: int, into: Inputs) -> None:
        offset = self._offsets.get(name, 0)
        text = os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)
        self._offsets[name] = offset + text.rfind(b"\n") + 1
        for line in text.split(b"\n")[:-1]:
            kind, path, value = json.loads(line)
            into.table(kind).setdefault(path, value)
            self._has_news = True


TRACER = Tracer()


def _absolute(given: object) -> str | None:
    if not isinstance(given, str | bytes | os.PathLike) or not given or given == ":memory:":
        return None
    return os.path.abspath(os.fsdecode(given))


def _is_absent(path: str) -> bool:
    return not os.path.lexists(path)


@cache
def _is_users_file(file: str) -> bool:
    return not file.startswith("<") and not modules.is_library(file)


@cache
def _is_system(folder: str) -> bool:
    """Whether a folder belongs to the system, a library, git, or the caches of compiled code."""
    parts = folder.split(os.sep)
    is_compiled = any(part.startswith(("__pycache__", "torchinductor_")) for part in parts)
    is_device = folder.startswith("/dev") and not folder.startswith("/dev/shm/")
    return is_compiled or is_device or ".git" in parts or _lies_in(folder, _SYSTEM)


@cache
def _is_cache(folder: str) -> bool:
    """Whether a folder is one where libraries keep their downloads and settings."""
    home = Path.home()
    named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return _lies_in(folder, [*map(str, home.glob(".*")), *named, str(cache_folder())])


def _lies_in(folder: str, places: list[str]) -> bool:
    """A place that holds the working folder does not count."""
    here = os.getcwd() + os.sep
    roots = tuple(root for place in places if not here.startswith(root := place.rstrip("/") + "/"))
    return (folder + os.sep).startswith(roots)
