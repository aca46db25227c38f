"""Notices when a user's own module is edited after this rank imported it."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from nbdist.wire.scopes import is_users_module, path_of


class UserModules:
    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self._count = len(sys.modules)
        self._modified: dict[str, int] = {}
        self._reported: set[tuple[str, int]] = set()
        self._old_objects: dict[Any, Any] = {}

    def notice_imports(self) -> None:
        if len(sys.modules) == self._count:
            return
        self._count = len(sys.modules)
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            if is_users_module(name):
                self._modified[name] = _modification_time(path_of(name))

    def follow_edits(self, autoreload: bool) -> list[str]:
        """Reload edited modules, or else return a note, once for each edit."""
        notes = []
        for name, known in self._modified.items():
            now = _modification_time(path_of(name))
            if now in (known, 0):
                continue
            if autoreload:
                from IPython.extensions.autoreload import superreload

                superreload(sys.modules[name], importlib.reload, self._old_objects)
                self._modified[name] = now
            elif (name, now) not in self._reported:
                self._reported.add((name, now))
                notes.append(
                    f"module `{name}` was edited, and the ranks hold the old version. "
                    "Use %load_ext autoreload and %autoreload 2, or %nbdist restart"
                )
        return notes


def _modification_time(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
