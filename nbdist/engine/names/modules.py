"""Notices when a user's own module is edited, and when this rank's code sets its variables."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbdist.engine.adapters.patching import after_import
from nbdist.wire import as_imported
from nbdist.wire.as_imported import digest
from nbdist.wire.messages import Reloading
from nbdist.wire.scopes import is_users_module, look_up, modification_time


class ModuleVariables:
    """Those that the notebook has not set, and that so have no twin."""

    def __init__(self, glimpse: Callable[[Any], object]) -> None:
        self._glimpse = glimpse
        self._first: dict[str, object] = {}
        self._sure: set[str] = set()

    def watch(self, names: Iterable[str]) -> None:
        """Before code that can reach them runs. It may be the one to import their modules."""
        for name in names:
            if name not in self._first:
                self._first[name] = None
                after_import(name.partition(":")[0], functools.partial(self._remember, name))

    def _remember(self, name: str, module: object) -> None:
        self._glimpse(value := look_up(name, {}))  # The first read makes each `__dict__`.
        self._first[name] = self._glimpse(value)

    def changed(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(filter(self._has_changed, names))

    def _has_changed(self, name: str) -> bool:
        first, value = as_imported.first(name), look_up(name, {})
        if self._first.get(name) is None or (now := self._glimpse(value)) == self._first[name]:
            return False
        # A later import may have done it, as when it fills a registry.
        if name not in self._sure and first and first.digest and first.digest == digest(value):
            self._first[name] = now
            return False
        self._sure.add(name)
        return True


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

                if not (reloading.patches and self._patch(name)):
                    superreload(sys.modules[name], importlib.reload, self._old_objects)
                self._modified[name] = now
            elif (name, now) not in self._reported:
                self._reported.add((name, now))
                notes.append(
                    f"module `{name}` was edited, and the ranks hold the old version. "
                    "Use %load_ext autoreload and %autoreload 2, or %nbdist restart"
                )
        return notes

    def _patch(self, name: str) -> bool:
        """As in the notebook, the module's variables then stay as they are."""
        from IPython.extensions.deduperreload.deduperreload import DeduperReloader

        if (module := as_imported.modules.get(name)) is None:
            return False
        patcher = DeduperReloader()
        patcher.source_by_modname[name] = module.source
        is_patched = patcher.maybe_reload_module(sys.modules[name])
        as_imported.modules[name] = module._replace(source=patcher.source_by_modname[name])
        return is_patched
