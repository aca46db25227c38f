"""Whether a fresh keeper would load the same code as this one has."""

from __future__ import annotations

import contextlib
import importlib
import os
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


class _Misses:
    """The last finder, so it hears of the packages that no other has."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None:
            self.names.add(name)

    def find_distributions(self, context: Any) -> Iterable[Any]:
        if context.name:
            self.names.add(context.name.replace("-", "_"))
        return ()


@contextlib.contextmanager
def noting_misses() -> Iterator[set[str]]:
    """torch looks for optional packages, such as optree, only as it is imported."""
    sys.meta_path.append(finder := _Misses())
    try:
        yield finder.names
    finally:
        sys.meta_path.remove(finder)


class Installation:
    """As it is when this is made. `missed` has the packages that were looked for in vain."""

    def __init__(self, missed: Iterable[str] = ()) -> None:
        files = {name: _file_of(name) for name in list(sys.modules)}
        self._packages = {
            name: file
            for name, file in files.items()
            if file and "." not in name and name not in sys.stdlib_module_names
        }
        self._packages |= {name: os.devnull for name in missed if not PathFinder.find_spec(name)}
        self._hooks = _start_up_hooks()
        loaded = {*files.values(), *_native_libraries(), *self._hooks} - {""}
        self._stamps = {file: _stamp(file) for file in loaded}

    def find_change(self, path: Sequence[str] | None) -> str:
        """A file that makes the difference, if packages were looked for on `path`."""
        importlib.invalidate_caches()
        for name, file in self._packages.items():
            found = PathFinder.find_spec(name, path)
            if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(file):
                return found.origin
        changed = (file for file, stamp in self._stamps.items() if _stamp(file) != stamp)
        return min(_start_up_hooks() - self._hooks, default="") or next(changed, "")


def _file_of(module: str) -> str:
    """Some modules stand in for others, or name a file that they did not come from."""
    spec: Any = getattr(sys.modules[module], "__dict__", {}).get("__spec__")
    is_plain = getattr(spec, "has_location", False) and spec.name == module
    return str(spec.origin) if is_plain else ""


def _start_up_hooks() -> set[str]:
    """Python reads these only as it starts, and `pip install -e` adds one."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return {str(file) for folder in folders for file in Path(folder).glob("*.pth")}


def _native_libraries() -> set[str]:
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        return {line[line.index("/") : -1] for line in maps if "/" in line and ".so" in line}
    return set()


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
