"""Tells where this rank's import of a module gave something else than the notebook's."""

from __future__ import annotations

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Collection

from nbdist.wire import as_imported, scopes
from nbdist.wire.messages import Run
from nbdist.wire.objects import GONE
from nbdist.wire.outline import digest_of

# A value that is made with any of these is meant to be each process's own.
_PER_PROCESS = re.compile(
    r"rank|world|process|pid$|main|master|host|^dist$|distributed|cuda|device|gpu|cpu|threads|"
    r"__file__|cwd|te?mp(dir|file)|argv|isatty|ipython|rng$|^generator$|^randomstate$",
    re.IGNORECASE,
)
_CLOCKS = {"time", "perf_counter", "monotonic"}
_VALUE = (
    "the ranks' import gave `{name}` another value than the notebook has. "
    "`{name} = {name}` in an ordinary cell sends the notebook's"
)
_WITHHELD = (
    "`{name}` was set in the notebook by code that asks for the rank or the device, so it is not "
    "sent. Run that code on the ranks too"
)
_SOURCE = (
    "the ranks imported another version of `{name}` than the notebook has. If you have edited it, "
    "importlib.reload({name}) gives the notebook the new one too"
)


def notes(request: Run, changed: Collection[str]) -> list[str]:
    """After a call, which may have been the one to import. It has `changed` some variables."""
    # A rank may well have set one to the value that it had, as rank 0 does with `RANK = 0`.
    unset = request.watch.withheld if all(map(_is_unset, request.watch.withheld)) else ()
    found = [_WITHHELD.format(name=scopes.shown(n)) for n in unset]
    edited = set()  # The advice on a variable of these would undo the edit.
    for name, expected in sorted(request.watch.expected.items()):
        if module := as_imported.modules.get(name):
            differs = not module.is_late and _digest(module.source) != expected
            is_newest = module.modified == scopes.modification_time(name)
            if differs and is_newest and not request.reloading.everything:
                found.append(_SOURCE.format(name=name))
                edited.add(name)
        elif name.partition(":")[0] in edited:
            continue
        elif (first := as_imported.first(name)) and first.digest not in (None, expected):
            is_same = as_imported.digest(scopes.look_up(name, {})) == expected
            if not (is_same or name in changed or is_per_process(name)):
                found.append(_VALUE.format(name=scopes.shown(name)))
    return found


_digest = functools.lru_cache(maxsize=256)(digest_of)


def _is_unset(name: str) -> bool:
    first, value = as_imported.first(name), scopes.look_up(name, {})
    if first is None:
        return value is GONE
    return first.id == id(value)


def is_per_process(name: str) -> bool:
    sources = tuple(module.source for module in list(as_imported.modules.values()))
    words = _words_behind(name.partition(":")[2].partition(".")[0], sources)
    is_a_time = type(scopes.look_up(name, {})) is float and not _CLOCKS.isdisjoint(words)
    return is_a_time or any(map(_PER_PROCESS.search, words))


@functools.lru_cache(maxsize=256)
def _words_behind(name: str, sources: tuple[str, ...]) -> list[str]:
    """Those of the statements that make it, and of those that make these, in any module."""
    made_from, words = _makings(sources), [name]
    for word in words:
        words += made_from.get(word, set()).difference(words)
    return words


@functools.lru_cache(maxsize=1)
def _makings(sources: tuple[str, ...]) -> dict[str, set[str]]:
    found: defaultdict[str, set[str]] = defaultdict(set)
    for statement in (part for source in sources for part in ast.parse(source).body):
        nodes = list(ast.walk(statement))
        words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "value")}
        match statement:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                made = {name}
            case ast.If(ast.Compare(ast.Name("__name__"))):
                continue
            case _:
                targets = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
                made = {n.id for target in targets for n in ast.walk(target) if type(n) is ast.Name}
        for name in made:
            found[name] |= {word for word in words if type(word) is str and word.isidentifier()}
    return found
