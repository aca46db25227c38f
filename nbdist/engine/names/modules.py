"""Notices when a user's own module is edited after this rank imported it."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from nbdist.wire.messages import Reloading
from nbdist.wire.scopes import is_users_module, modification_time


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
                self._modified[name] = modification_time(name)

    def follow_edits(self, reloading: Reloading) -> list[str]:
        """Reload edited modules as the notebook has, or else return a note, once for each edit."""
        notes = []
        for name, known in self._modified.items():
            now = modification_time(name)
            if now in (known, 0):
                continue
            if (name, now) in reloading.files:
                self._modified[name] = now
                importlib.reload(sys.modules[name])
            elif reloading.everything:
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
