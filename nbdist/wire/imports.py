"""Has the user's modules recorded as they are imported. `%load_ext` loads this, so it is light."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from nbdist.errors import is_users_file


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and is_users_file(spec.origin or ""):
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)  # The module keeps its loader, to be pickled.
                from nbdist.wire import as_imported

                try:
                    with as_imported.recording(name, loader.path):
                        loader.exec_module(module)
                except BaseException as error:
                    # Without this frame, Python also leaves its own out of the traceback.
                    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                    raise

            loader.exec_module = exec_module
        return spec


def watch() -> None:
    """Modules that are imported already are recorded as they are now."""
    finders: list[Any] = sys.meta_path
    if _Finder not in finders and PathFinder in finders:
        finders.insert(finders.index(PathFinder), _Finder)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name != "__main__" and is_users_file(str(file)):
                from nbdist.wire import as_imported

                as_imported.record_late(name)
