"""All of the notebook that one call can reach: by name, and through the ranks' own values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from nbdist.names.accounts import Account, Link
from nbdist.names.modules import ModuleSettings
from nbdist.names.observer import EVERY_RANK, Binding, Code, Group, Look, Observer
from nbdist.names.reads import Usage
from nbdist.values import kinds
from nbdist.wire import scopes

_SNAPSHOTS = ("snapshot", "rollback")  # They act on variables that their caller does not name.


def look_for(binding: Binding | None, rank: int) -> Look | None:
    return (binding.looks.get(rank) or binding.looks.get(EVERY_RANK)) if binding else None


@dataclass
class Scope:
    observer: Observer
    accounts: Mapping[int, Account]
    is_notebooks: Callable[[str], bool]
    modules: ModuleSettings

    bindings: dict[str, Binding] = field(default_factory=dict)
    groups: set[Group] = field(default_factory=set)  # Held by the ranks' own values.
    names: set[str] = field(default_factory=set)  # Also those that only the ranks have.
    needed: set[str] = field(default_factory=set)  # Surely read, if that line runs.
    later_reads: set[str] = field(default_factory=set)  # By code that a value could keep.
    writes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    homes: set[str] = field(default_factory=set)
    in_modules: set[str] = field(default_factory=set)  # Their variables, whoever has set them.
    settings: set[str] = field(default_factory=set)  # Those that the notebook has.
    _todo: list[tuple[str, bool]] = field(default_factory=list)
    _assigned_first: frozenset[str] = frozenset()

    def follow(self, usage: Usage, forced: set[str]) -> None:
        self._assigned_first = frozenset(usage.writes)
        self.later_reads |= usage.later_reads
        self.writes |= usage.writes
        self.words |= usage.words
        self.homes |= usage.homes
        self._todo += [(name, True) for name in usage.reads | forced]
        guesses = usage.may_read
        while True:
            self._todo += [(name, False) for name in guesses]
            while self._todo:
                self._add(*self._todo.pop(), forced)
            for account in self.accounts.values():  # The call may drop an array that is viewed.
                for link in (x for name in self.writes for x in account.holding(name)):
                    self._add_link(link)
            if not ((guesses := self._guesses()) or self._todo):
                return

    def _add(self, name: str, certain: bool, forced: set[str]) -> None:
        if name in self.needed or (name in self.names and not certain):
            return
        self.names.add(name)
        self.needed.update([name] * certain)
        binding = None
        if self.is_notebooks(name):
            binding = self.bindings[name] = self.observer.observe(name)
        looks, links = set(), set()
        for rank, account in self.accounts.items():
            look = look_for(binding, rank)
            links.update(account.links(name, look))
            if binding and binding.bound > account.settled.get(name, -1):
                links.update(account.holding(name))
            assigned = account.assigned.get(name, -1)
            if (
                binding
                and look
                and (name in forced or max(binding.bound, look.edited()) > assigned)
            ):
                looks.add(look)
        for look in looks:
            self._add_code(look.group.code, certain)
        for link in links:
            self._add_link(link)

    def _add_link(self, link: Link) -> None:
        self._add_code(Code(link.reads, words=link.words, homes=link.homes), False)
        for group in link.groups - self.groups:
            self.groups.add(group)
            self.observer.refresh(group)
            self._add_code(group.code, False)

    def _add_code(self, code: Code, certain: bool) -> None:
        self._todo += [(n, certain and n not in self._assigned_first) for n in code.reads]
        self._todo += [(name, False) for name in code.classes]
        self.later_reads |= code.reads
        self.writes |= code.writes
        self.words |= code.words
        self.homes |= code.homes

    def _guesses(self) -> set[str]:
        """Names that the call may read, though its code does not have them as variables."""
        if not self.names and not self.words:  # It may still be a function of the user's module.
            return self._set_in_modules()
        sent = {name for account in self.accounts.values() for name in account.settled}
        found = {word[1:] for word in self.words if word[0] == "@"}  # As in df.query("x > @low").
        if scopes.reads_any_name(self.names, self.words):
            found |= sent | set(filter(self.is_notebooks, self.words))
        elif not self.words.isdisjoint(("load", "loads")):  # A pickle finds its classes by name.
            found |= {name for name in sent if isinstance(self.observer.value(name), type)}
        if not self.words.isdisjoint(_SNAPSHOTS) or not self.names.isdisjoint(_SNAPSHOTS):
            found |= {n for n in sent if n in self.words or kinds.has_state(self.observer.value(n))}
        if any(not self.names.isdisjoint(account.held) for account in self.accounts.values()):
            found |= self.modules.held()
        return (found | self._set_in_modules()) - self.names

    def _set_in_modules(self) -> set[str]:
        if not self.homes:
            return set()
        self.in_modules = self.modules.variables(self.homes, set(self.words))
        self.settings = self.modules.set_among(self.in_modules, self.homes, self.words)
        return self.settings - self.names

    def outdated(self) -> frozenset[str]:
        """In one kernel, editing these would edit the ranks' own, which other values may hold."""
        found = set()
        for rank, account in self.accounts.items():
            names = account.assigned.keys() - self.names if account.held else set()
            if self.names.isdisjoint(account.held):  # It reads no holder, but may leave one behind.
                names &= self.writes
            found |= names & account.outdated
            for name in names:
                look = look_for(self.observer.current(name), rank)
                was_written = look and look.root and look.root.version > look.group.stamp
                if look and (look.group.kept or was_written):  # A large one is not hashed in vain.
                    look = look_for(self.observer.observe(name), rank)
                since = max(account.assigned[name], account.seen.get(look.key, 0) if look else 0)
                if look and look.edited() > since >= self.observer.bindings[name].bound:
                    found.add(name)
        return frozenset(found)

    def link(self) -> Link:
        """What a value that the call makes or changes may hold."""
        groups = {look.group for b in self.bindings.values() for look in b.looks.values()}
        holdable = frozenset(group for group in groups | self.groups if group.nodes)
        return Link(
            holdable, frozenset(self.later_reads), frozenset(self.words), frozenset(self.homes)
        )

    def imports(self) -> set[str]:
        found = submodules((home for home in self.homes if ":" not in home), self.words)
        if variables := {name for name in self.bindings if ":" in name}:
            # They are set after the imports, as they were here.
            modules = {name.partition(":")[0] for name in variables | self.in_modules | self.homes}
            found.update(filter(scopes.is_users_module, modules))
        return found


def submodules(modules: Iterable[str], words: set[str]) -> set[str]:
    """Imported submodules that code may reach as attributes, as after `import xml.dom.minidom`."""
    found: set[str] = set()
    todo = list(modules)
    while todo:
        parent = todo.pop()
        children = {name for word in words if (name := f"{parent}.{word}") in sys.modules} - found
        found |= children
        todo += children
    return found
