"""What a program's variables held at each of its steps, as far as the source can tell."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbdist.names.resolving import LOOPED, UNKNOWN_ITEM, Found, Resolver
from nbdist.names.steps import UNKNOWN, Block, Step
from nbdist.wire.objects import GONE

_RESIZES = {"append", "extend", "insert", "remove", "pop", "clear", "update", "setdefault"}


class _Scoped(NamedTuple):
    """An alias that holds only inside a block."""

    block: Block
    after: list[Found]
    is_repeated: bool  # It has the values of all rounds of a loop.


class Aliases(Resolver):
    _scoped: dict[str, _Scoped]
    _decided: dict[Block, bool | None]

    def _begin(self, steps: Iterable[Step]) -> None:
        self._scoped, self._decided = {}, {}
        for step in steps:
            if isinstance(step.node, ast.Name) and isinstance(step.node.ctx, ast.Store):
                self._to_come[step.node.id] += 1
            self._resized[_resized_by(step)] += 1

    def _reach(self, step: Step) -> bool:
        """False if it is in a loop that may have been left before all of its items were met."""
        self._resized[_resized_by(step)] -= 1
        for name, scoped in list(self._scoped.items()):
            if scoped.block not in step.blocks:
                del self._scoped[name]
                self.aliases[name] = scoped.after
                if self._is_global(name) and not self._to_come[name]:
                    del self.aliases[name]
        loops = [scoped.block for scoped in self._scoped.values() if scoped.is_repeated]
        return not any(map(self._may_be_left, loops))

    def _was_entered(self, block: Block, doubts: tuple[Block, ...]) -> bool | None:
        """Decided at its first step, since it may assign what it tests. None if it is not known."""
        if block not in self._decided:
            is_repeated = any(other.loop for other in doubts[: doubts.index(block)])
            parts = ast.walk(block.test) if block.test and is_repeated else ()
            varies = any(self._to_come[part.id] for part in parts if isinstance(part, ast.Name))
            self._decided[block] = None if varies else self._truth(block.test)
        return self._decided[block]

    def _may_be_left(self, loop: Block) -> bool:
        return any(at in loop and left in (loop, None) for at, left in self._program.exits)

    def _bind(self, name: str, step: Step, doubts: tuple[Block, ...]) -> None:
        """Unless a loop calls the pool, all of its rounds are read as one."""
        whole = UNKNOWN in doubts or name.startswith(".")
        loops = [block for block in step.blocks if block.loop and (whole or block in doubts)]
        unsure = [b for b in step.blocks if b in doubts and self._was_entered(b, doubts) is None]
        if step.is_item:
            found = self._items(step.source) if loops else []
        else:
            found = self._resolve(step.source)
        before = self._look_up(name)
        self._to_come[name] -= 1
        self.aliases[name] = found
        self._scoped.pop(name, None)
        if not found and not self._to_come[name]:
            del self.aliases[name]
            if loops and self._atom(step.node) is not GONE:  # Its last value is one of many.
                found = self.aliases[name] = [UNKNOWN_ITEM, *self._look_up(name)]
        if name not in self.aliases and self._is_global(name):
            return
        either = [one._replace(inside=True) for one in (*before, *found)]
        if unsure and not (loops and loops[-1].start > unsure[-1].start):
            self._scoped[name] = _Scoped(unsure[-1], either, bool(loops and found[1:]))
        elif loops:
            is_last = not (unsure or self._may_be_left(loops[-1]))
            self._scoped[name] = _Scoped(
                loops[-1], found[-1:] if is_last else either, bool(found[1:])
            )

    def _keywords(self, call: ast.Call) -> dict[Any, Any]:
        """GONE stands for keys and values that are not known."""
        found: dict[Any, Any] = {}
        for keyword in call.keywords:
            keys = [keyword.arg] if keyword.arg else self._keys(keyword.value)
            found |= dict.fromkeys(keys, self._exact(keyword.value) if keyword.arg else GONE)
        return found

    def _arguments(
        self, function: Any, first: list[Found], call: ast.Call
    ) -> dict[str, list[Found]]:
        """Its parameters in this call. `first` are the arguments that come before the call's."""
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        rest = list(code.co_varnames[len(named) :])
        defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
        bound = {
            name: [self._with_home(value)]
            for name, value in (*defaults, *(function.__kwdefaults__ or {}).items())
        }
        keywords, given = self._keywords(call), [[one] for one in first]
        is_spread = False  # Over arguments that are not known.
        for argument in call.args:
            if not isinstance(argument, ast.Starred):
                given.append(self._value(argument))
            elif type(items := self._exact(argument.value)) in (list, tuple):
                given += [[Found(item)] for item in items[:LOOPED]]
            else:
                is_spread = True
                break
        for name, default in bound.items():
            if is_spread or name in keywords or GONE in keywords:
                bound[name] = [default[0]._replace(inside=True)]
        if code.co_flags & inspect.CO_VARARGS:
            more = [one[0].value if _is_exact(one) else GONE for one in given[len(positional) :]]
            bound[rest.pop(0)] = [Found((*more, *[GONE] * is_spread))]
        if code.co_flags & inspect.CO_VARKEYWORDS:
            bound[rest[0]] = [Found({key: v for key, v in keywords.items() if key not in named})]
        bound.update(zip(positional, given, strict=False))
        return bound | {
            k.arg: self._value(k.value) for k in call.keywords if k.arg and k.arg in named
        }


def _is_exact(found: list[Found]) -> bool:
    return len(found) == 1 and not found[0].inside


def _resized_by(step: Step) -> str:
    """The name of the list or dict to which it may add items, or from which it may take some."""
    match step.node:
        case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _RESIZES:
            return name
        case ast.Subscript(ast.Name(name), ast.Constant()):
            return name
    return ""
