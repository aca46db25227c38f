"""Which of a module's variables the notebook has set, as with `settings.LR = 2`.

A rank imports a module for itself, and rightly gets its own `RANK` or `DEVICE`. So only what was
set after the import is sent.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from nbdist.names.module_reach import names_in_reach
from nbdist.names.observer import Observer
from nbdist.names.own_state import PLACE, OwnState, own_state
from nbdist.values import kinds
from nbdist.wire import as_imported, scopes
from nbdist.wire.objects import ATOMS
from nbdist.wire.outline import digest_of
from nbdist.wire.twins import NEAR, reach

_IMMUTABLE = ATOMS | {tuple, frozenset}


class ModuleSettings:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.reloaded: frozenset[tuple[str, int]] = frozenset()  # Each with its file's time.
        self._set: set[str] = set()  # As "module:attribute".
        self.cleared: dict[str, int] = {}  # Cached functions, each with the stamp of its clearing.
        self._first: dict[str, bytes] = {}  # When it was first reached, if its import gave none.
        self._checked: dict[str, int] = {}
        self._unread: dict[int, set[str]] = {}  # Large ones, by id, not read since their last hash.
        self._keys: defaultdict[str, set[Any]] = defaultdict(set)  # Written. `...` is any.

    def was_set(self, name: str, key: Any = ..., *, by_module: bool = False) -> None:
        """The notebook's code assigned it or wrote into it, or called a module's code that did."""
        module = name.partition(":")[0]
        if scopes.is_users_module(module):
            if not (by_module and _is_per_process(name)):
                self._set.add(name)
                self._keys[name].add(key)
        elif module.partition(".")[0] not in _PROCESS_BOUND:
            self._set.update([name] * (type(self._observer.value(name)) in ATOMS))

    def was_read(self, value: Any) -> None:
        self._unread.pop(id(value), None)

    def unchanged_keys(self, name: str) -> frozenset[Any] | None:
        if (keys := as_imported.unchanged_keys(name, value := self._observer.value(name))) is None:
            return None
        same = (keys for other, keys in self._keys.items() if self._observer.value(other) is value)
        written = set().union(*same)
        return None if ... in written else keys - written

    def withheld(self, variables: set[str]) -> tuple[str, ...]:
        placed = sorted(n for n in variables - self._set if _attribute(n) in _state(n).placed)
        firsts = ((name, as_imported.first(name)) for name in placed)
        return tuple(n for n, x in firsts if not x or x.id != id(self._observer.value(n)))

    def was_reloaded(self, module: str) -> None:
        self.reloaded |= {(module, scopes.modification_time(module))}

    def set_in(self, module: str, others: set[str]) -> list[str]:
        """Those of these and of the notebook's that the module's own source assigns."""
        own = (name for name in self._set | others if name.partition(":")[0] == module)
        return [name for name in own if as_imported.first(name) and not _is_per_process(name)]

    def is_set(self, name: str) -> bool:
        """As far as is known without looking."""
        return name in self._set

    def set_among(self, variables: set[str], homes: set[str], words: set[str]) -> set[str]:
        """With those in libraries and classes that code with these homes and words can read."""
        if not (variables or self._set):
            return set()
        # Nothing need spell a class's attribute, such as `forward`, to use it.
        found = {n for n in self._set if "." in (path := n.partition(":")[2]) or path in words}
        libraries = {home.partition(":")[0].partition(".")[0] for home in homes}
        found |= {n for n in self._set if not scopes.is_users_module(n.partition(":")[0])}
        found = {n for n in found if n.partition(":")[0].partition(".")[0] in libraries}
        return found | set(filter(self._turns_out_set, variables))

    def held(self) -> set[str]:
        """Those that a rank's own value may hold, as after `options = settings.OPTIONS` there."""
        mutable = (name for name in self._checked if type(self._observer.value(name)) not in ATOMS)
        return set(filter(self._turns_out_set, mutable))

    def variables(self, homes: set[str], words: set[str]) -> set[str]:
        """Those that code can read which has these modules, classes and functions, and words."""
        return {
            name
            for name in names_in_reach(homes, words)
            if name in self._set
            or not (as_imported.is_definition(self._observer.value(name)) or _is_own(name))
        }

    def _turns_out_set(self, name: str) -> bool:
        observer = self._observer
        if name not in self._set and self._checked.get(name) != observer.epoch:
            self._checked[name] = observer.epoch
            self._set.update([name] * self._has_changed(name, observer.value(name)))
        return name in self._set

    def _has_changed(self, name: str, value: Any) -> bool:
        first = as_imported.first(name)
        if _is_own(name) or _is_per_process(name) or kinds.is_random_generator(value):
            return False
        if first and not first.digest and first.id == id(value) and type(value) not in ATOMS:
            unread = self._unread.setdefault(id(value), set())
            if name in unread and id(value) not in self._observer.table.by_id:
                return False
            unread.add(name)
        if (now := as_imported.digest(value)) is None:
            return False
        if first is None and name.partition(":")[0] in as_imported.modules:
            return True
        then = (first and first.digest) or self._first.setdefault(name, now)
        # After `from settings import OPTIONS`, the two names must stay one object on the ranks.
        parts = value if type(value) is tuple else [value]
        if now != then or any(id(part) in self._observer.table.by_id for part in parts):
            return True
        others = {id(x) for x in map(self._observer.value, self._set) if type(x) not in _IMMUTABLE}
        return bool(others) and not others.isdisjoint(reach([value], NEAR))

    def expected(self, variables: set[str], homes: set[str]) -> dict[str, bytes]:
        """What the ranks' own imports should have given. A module's own name is for its source."""
        plain = (name for name in variables - self._set if not _is_private(name))
        firsts = ((n, as_imported.first(n)) for n in plain if not _is_per_process(n))
        found = {name: x.digest for name, x in firsts if x and x.digest and x.is_data}
        for name in {home.partition(":")[0] for home in homes | variables}:
            if (module := as_imported.modules.get(name)) and not module.is_late:
                found[name] = _digest_of_source(module.source)
        return found


_digest_of_source = functools.lru_cache(maxsize=256)(digest_of)
# Switches and streams, which are followed in another way or belong to one process.
_PROCESS_BOUND = {"sys", "os", "builtins", "torch", "logging", "nbdist", "__main__"}


def is_of_interest(name: str) -> bool:
    """Whether the notebook should hear that the ranks have changed it."""
    return not (_attribute(name) in _state(name).lazy or PLACE.search(_attribute(name)))


def is_setting(name: str) -> bool:
    """Whether the module's code stores its caller's argument in a variable of that name."""
    return _attribute(name) in _state(name).settings


def _is_per_process(name: str) -> bool:
    state = _state(name)
    return _attribute(name) in state.lazy or _attribute(name) in state.placed


def _state(name: str) -> OwnState:
    module = as_imported.modules.get(name.partition(":")[0])
    return own_state(module.source if module else "")


def _attribute(name: str) -> str:
    return name.partition(":")[2]


def _is_own(name: str) -> bool:
    """Only a private object that the import made can be a setting, as behind a getter."""
    first = as_imported.first(name)
    return _is_private(name) and not (first and first.id == id(scopes.look_up(name, {})))


def _is_private(name: str) -> bool:
    """Its value may say what this process has done, as `_initialized` does."""
    attribute = name.rpartition(":")[2].rpartition(".")[2]
    return attribute.startswith("_") and attribute not in scopes.DEFAULTS
