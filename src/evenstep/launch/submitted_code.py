"""Lets a queued job import the user's modules as they were when it was submitted."""

import linecache
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from evenstep.config.user_code import Module, Snapshot


def import_from(snapshot: Snapshot) -> None:
    sys.meta_path[:] = [_Finder(snapshot), *(f for f in sys.meta_path if type(f) is not _Finder)]


def changed_files(snapshot: Snapshot) -> list[str]:
    def is_unchanged(file: Path, source: bytes) -> bool:
        return file.is_file() and file.read_bytes() == source

    modules = snapshot.modules.values()
    return [m.file for m in modules if m.file and not is_unchanged(Path(m.file), m.source)]


class _Finder(MetaPathFinder):
    def __init__(self, snapshot: Snapshot) -> None:
        self._modules = snapshot.modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if (module := self._modules.get(name)) is None:
            return None
        spec = ModuleSpec(name, _Loader(name, module) if module.file else None, origin=module.file)
        # With its real place, so that it finds the files that lie beside it.
        spec.has_location = module.file is not None
        if module.package_folders is not None:
            spec.submodule_search_locations = list(module.package_folders)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, str(module.file))
        self._source = module.source

    def get_source(self, name: str) -> str:
        return decode_source(self._source)

    def get_code(self, name: str) -> CodeType:
        # Tracebacks then quote the lines that ran.
        lines = self.get_source(name).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)
