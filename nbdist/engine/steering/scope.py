"""A look's variables: it sees the job's, and rebinds only those that it declares `global`."""

from __future__ import annotations

import ast
import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from nbdist.engine.steering.frames import Scope
from nbdist.wire import definitions, identity
from nbdist.wire.messages import Cell

_GONE = object()


@dataclass(frozen=True)
class Wishes:
    """What a cell's text says about names."""

    mentioned: frozenset[str] = frozenset()
    declared: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()  # Outside any loop, so probably not a temporary.


def wishes(source: str) -> Wishes:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Running it reports that.
        return Wishes()
    nodes = list(ast.walk(tree))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    return Wishes(frozenset(mentioned), frozenset(declared), frozenset(_assigned(tree)))


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
    elif not isinstance(node, (ast.For, ast.AsyncFor, ast.While, ast.comprehension, ast.withitem)):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


class LookScope:
    """Functions find their globals in the rank's one namespace, so a look borrows that."""

    def __init__(self, namespace: Scope, tell: Callable[[str], None]) -> None:
        self._namespace = namespace
        self._tell = tell
        self._made: dict[str, Any] = {}  # Marks of what looks at this job made, which is not its.
        self._loan: tuple[dict[str, Scope], Scope, Scope] | None = None

    def new_job(self) -> None:
        self._made = {}

    @contextlib.contextmanager
    def borrowed(
        self, cell: Cell | None, functions: Iterable[Scope], used: Set[str]
    ) -> Iterator[None]:
        """`functions` are the locals of the job's frames, outermost first. Its code has `used`."""
        namespace, asked = self._namespace, None if cell is None else wishes(cell.source)
        homes = {name: scope for scope in functions for name in scope}
        if asked is not None:
            homes = {name: homes[name] for name in self._lent(asked, homes)}
        own = {n for n, mark in self._made.items() if identity.is_marked(namespace.get(n), mark)}
        own -= used
        before = dict(namespace)
        namespace.update({name: scope[name] for name, scope in homes.items()})
        shown = dict(namespace)
        self._loan = homes, before, shown
        try:
            yield
        finally:
            self._loan, refused = None, []
            for name in sorted(_changed(shown, namespace), key=str):
                is_jobs = name in homes or name in vars(builtins) or name in before.keys() - own
                if not is_jobs:
                    self._made[name] = identity.mark(namespace.get(name))
                elif asked is not None and name not in asked.declared:
                    refused += [name] * (name in asked.assigned or name not in asked.mentioned)
                    _bind(namespace, name, before.get(name, _GONE))
                elif name in homes and name in namespace:
                    homes[name][name] = namespace[name]
            for name in homes:
                _bind(namespace, name, before.get(name, _GONE))
            if refused:
                names = ", ".join(f"`{name}`" for name in refused)
                self._tell(
                    f"the job keeps its own {names}. To rebind the job's, start the cell with: "
                    f"global {', '.join(refused)}"
                )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a rollback, which tells the job's globals from its locals, and rebinds both."""
        if self._loan is None:
            yield
            return
        namespace, (homes, before, shown) = self._namespace, self._loan
        lent = {name: namespace.get(name, _GONE) for name in homes}
        for name in homes:
            _bind(namespace, name, before.get(name, _GONE))
        old_globals, old_locals = dict(namespace), {name: homes[name][name] for name in homes}
        try:
            yield
        finally:
            for name in _changed(old_globals, namespace):
                for scope in (before,) if name in homes else (before, shown):
                    _bind(scope, name, namespace.get(name, _GONE))
            for name, home in homes.items():
                if home[name] is not old_locals[name]:
                    lent[name] = shown[name] = home[name]
                _bind(namespace, name, lent[name])

    def _lent(self, asked: Wishes, homes: dict[str, Scope]) -> set[str]:
        """The locals that a cell needs. No other may hide a global from its helpers."""
        namespace, read = self._namespace, _read_by_helpers(asked.mentioned, self._namespace)
        lent = homes.keys() & (asked.mentioned | (read - namespace.keys() - vars(builtins).keys()))
        for name in sorted(read & homes.keys() & namespace.keys()):
            if homes[name][name] is not namespace[name]:
                self._tell(
                    f"`{name}` is both a global and a local of the job, and the functions that "
                    f"this cell calls read the {'local' if name in lent else 'global'} one. To "
                    "choose, pass it as an argument"
                )
        return lent


def _read_by_helpers(names: Set[str], namespace: Scope) -> set[str]:
    read: set[str] = set()
    while helpers := [f for n in names if type(f := namespace.get(n)) is FunctionType]:
        codes = (helper.__code__ for helper in helpers if helper.__globals__ is namespace)
        names = {name for code in codes for name in definitions.globals_of(code).reads} - read
        read |= names
    return read


def _changed(before: Scope, after: Scope) -> set[str]:
    return {
        n for n in before.keys() | after.keys() if before.get(n, _GONE) is not after.get(n, _GONE)
    }


def _bind(namespace: Scope, name: str, value: Any) -> None:
    if value is _GONE:
        namespace.pop(name, None)
    else:
        namespace[name] = value
