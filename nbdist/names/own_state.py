"""Which of a module's variables its own code keeps for each process, judged from its source.

A setter passes a setting on. But what a function makes when it is missing, or makes from the rank,
says only what the notebook's process has done. The ranks run the same code, and make their own.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

PLACE = re.compile(r"rank|world|is_initialized|is_main|process_index|getpid|cuda|device", re.I)
_ADDS = ("append", "add", "update", "extend")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class OwnState(NamedTuple):
    lazy: frozenset[str]  # Caches, singletons and flags, and what is set under their guard.
    placed: frozenset[str]  # Assigned by code that asks for the rank or the device.
    settings: frozenset[str]  # Given a function's argument.


class _Write(NamedTuple):
    name: str
    value: ast.expr | None
    rebinds: bool


@functools.lru_cache(maxsize=256)
def own_state(source: str) -> OwnState:
    lazy: set[str] = set()
    placed: set[str] = set()
    settings: set[str] = set()
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)):
        nodes = list(ast.walk(function))
        writes = list(_writes(nodes))
        given = {node.arg for node in nodes if isinstance(node, ast.arg)}
        words = (getattr(node, field, "") for node in nodes for field in ("id", "attr", "value"))
        for write in writes:
            passes_on = isinstance(write.value, ast.Name) and write.value.id in given
            settings.update([write.name] * (passes_on and not PLACE.search(write.name)))
        if guards := {write.name for write in writes}.intersection(_guards(nodes)):
            lazy |= guards | {write.name for write in writes if write.rebinds}
        elif any(
            type(word) is str and word.isidentifier() and PLACE.search(word) for word in words
        ):
            placed.update(write.name for write in writes if write.rebinds)
    return OwnState(*map(frozenset, (lazy - settings, placed - settings - lazy, settings)))


def _writes(nodes: list[ast.AST]) -> Iterator[_Write]:
    outer = (node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)))
    declared = {name for node in outer for name in node.names}
    values = {t: node.value for node in nodes if isinstance(node, ast.Assign) for t in node.targets}
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) if name in declared:
                yield _Write(name, values.get(node), True)
            case ast.Subscript(ast.Name(name), _, ast.Store()):
                yield _Write(name, values.get(node), False)
            case ast.Call(ast.Attribute(ast.Name(name), "setdefault"), [_, value]):
                yield _Write(name, value, False)
            case ast.Call(ast.Attribute(ast.Name(name), method), [value]) if method in _ADDS:
                yield _Write(name, value if method != "add" else None, False)


def _guards(nodes: list[ast.AST]) -> Iterator[str]:
    """The names of which a function asks whether they are there yet."""
    for node in nodes:
        match node:
            case ast.If(test, body) if not isinstance(body[0], ast.Raise):
                yield from _asked(test)
            case ast.Try([ast.Return(ast.Subscript(ast.Name(name)))]):
                yield name
            case ast.Assign(_, ast.Call(ast.Attribute(ast.Name(name), "get"), [_])):
                yield name
            case ast.Assign([ast.Name(name)], ast.BoolOp(ast.Or(), [ast.Name(same), *_])):
                yield from [name] * (name == same)


def _asked(test: ast.expr) -> Iterator[str]:
    match test:
        case ast.Name(name) | ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()]):
            yield name
        case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.Name(name)]):
            yield name
        case ast.UnaryOp(ast.Not(), operand):
            yield from _asked(operand)
        case ast.BoolOp(_, values):
            for value in values:
                yield from _asked(value)
