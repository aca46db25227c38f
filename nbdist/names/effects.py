"""What the steps of the notebook's code wrote and read. It looks at values, and runs no code."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from nbdist.names import steps
from nbdist.names.modules import ModuleSettings
from nbdist.names.observer import Observer
from nbdist.names.steps import END, REPLACES_ALL, START, Block, Program, Step
from nbdist.values import kinds
from nbdist.wire import scopes
from nbdist.wire.objects import ATOMS, GONE

# Methods that may leave an object as it was. Those such as `append` always show.
_MAY_RESET = re.compile(
    r"(reset|sort|seed|manual_seed|set_state|setstate|set_epoch|discard|add|update|reverse)"
    r"|reset_parameters|load_state_dict|[a-z]\w*[^_]_"
)
_FILLS_ARGUMENT = {"zeros_", "ones_", "constant_"}
_SAME_MEMORY = {"data", "detach", "numpy"}
_ITEMS = {"values", "items", "parameters", "named_parameters", "buffers", "modules", "children"}
_LAYERS = ("Sequential", "ModuleList", "ModuleDict")
_SEEDS = {"manual_seed", "manual_seed_all", "seed", "set_seed", "seed_everything"}
_STEPS = 3000  # Of the functions that the code calls, this many are read.
_DEPTH = 4
_LOOPED = 64


class Found(NamedTuple):
    """What an expression leads to."""

    value: Any
    inside: bool = False  # It is something within that value.
    home: str = ""  # The module's variable that it is in, as "module:attribute".


class Effects:
    def __init__(
        self, observer: Observer, modules: ModuleSettings, on_read: Callable[[str], None]
    ) -> None:
        self.observer = observer
        self.modules = modules
        self.on_read = on_read
        self.seeding = ""  # The line that would seed the ranks as the notebook seeded itself.
        self.budget = 0

    def apply(
        self,
        program: Program,
        ran: Sequence[tuple[Step, tuple[Block, ...]]],
        frame: FrameType | None = None,
    ) -> None:
        self.budget = _STEPS
        variables = frame.f_locals if frame and program.locals and ran else {}
        _Reading(self, program, self.observer.namespace, variables, 0).run(ran, surely=True)


class _Reading:
    """Of one program. It is done after the fact, so a name has its latest value."""

    def __init__(
        self,
        effects: Effects,
        program: Program,
        namespace: dict[str, Any],
        variables: Mapping[str, Any],
        depth: int,
    ) -> None:
        self._effects, self._observer = effects, effects.observer
        self._program = program
        self._namespace = namespace
        self._variables = variables
        self._depth = depth
        is_main = namespace is self._observer.namespace
        self._prefix = "" if is_main else f"{namespace.get('__name__')}:"
        self.aliases: dict[str, list[Found]] = {}
        self.cells: dict[str, CellType] = {}  # Of a closure.
        self._to_come: Counter[str] = Counter()  # Assignments in later steps.

    def run(self, ran: Sequence[tuple[Step, tuple[Block, ...]]], *, surely: bool) -> None:
        targets = (step.node for step, _ in ran if isinstance(step.node, ast.Name))
        self._to_come.update(node.id for node in targets if isinstance(node.ctx, ast.Store))
        for step, doubts in ran:
            entered = {self._truth(block.test) for block in doubts}
            sure = surely and None not in entered
            match step.node:
                case ast.Name(name, ast.Store()) if False in entered:
                    self._to_come[name] -= 1
                case _ if False in entered:
                    pass
                case ast.Name(name, ast.Load()):
                    self._read(name)
                case ast.Name(name):
                    self._assign(name, step, sure)
                case ast.Attribute(owner, attribute):
                    self._write(self._resolve(owner), attribute, sure, is_attribute=True)
                case ast.Subscript(owner, index):
                    self._write_item(self._resolve(owner), index, sure)
                case ast.Call() as call:
                    self._call(call, sure)

    def _is_global(self, name: str) -> bool:
        return name not in self._program.locals and not name.startswith(".")

    def _read(self, name: str) -> None:
        ours = self._is_global(name) and not self._prefix
        if ours and (self._to_come[name] or self._observer.current(name)):
            self._effects.on_read(name)

    def _assign(self, name: str, step: Step, sure: bool) -> None:
        found = self._items(step.source) if step.is_item else self._resolve(step.source)
        self._to_come[name] -= 1
        self.aliases[name] = found
        if self._is_global(name):
            self._assigned(self._prefix + name, sure)
        elif name in self.cells:
            self._observer.wrote(self.cells[name], "cell_contents", sure, inside=False)
        if not found and not self._to_come[name]:
            del self.aliases[name]

    def _assigned(self, name: str, sure: bool) -> None:
        if ":" in name:
            self._effects.modules.was_set(name)
        self._observer.assigned(name, surely=sure)

    def _write(self, owners: list[Found], key: Any, sure: bool, *, is_attribute: bool) -> None:
        for owner in owners:
            if is_attribute and not owner.inside and (home := _home_of(owner.value, key)):
                self._assigned(home, sure)
                continue
            if owner.home:
                self._effects.modules.was_set(owner.home)
            self._observer.wrote(owner.value, key, sure and not owner.inside, inside=owner.inside)

    def _write_item(self, owners: list[Found], index: ast.expr, sure: bool) -> None:
        match index:
            case ast.Slice(None, None, None) | ast.Constant(builtins.Ellipsis):
                self._write(owners, ..., sure, is_attribute=False)
            case _:
                key = self._atom(index)
                if [owner.value is self._namespace for owner in owners] == [
                    True
                ] and key is not GONE:
                    self._assigned(self._prefix + str(key), sure)
                elif key is GONE:
                    self._write(owners, ..., False, is_attribute=False)
                else:
                    self._write(owners, key, sure, is_attribute=False)

    def _call(self, call: ast.Call, sure: bool) -> None:
        owners = self._resolve(call.func.value) if isinstance(call.func, ast.Attribute) else []
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if name in REPLACES_ALL and sure:
            for found in owners:
                self._observer.replaced(found.value)
        receivers: list[Found | None] = [*owners] or [None]
        for owner in receivers:
            callee = (
                _attribute(owner, name) if owner else next(iter(self._resolve(call.func)), None)
            )
            if callee and not callee.inside and (function := _users_function(callee.value)):
                self._follow(function, owner, call, sure)
            elif owner is None or isinstance(owner.value, ModuleType):
                self._function(name, call, sure and callee is not None)
            else:
                self._method(owner, name, call, sure)

    def _function(self, name: str, call: ast.Call, sure: bool) -> None:
        if name in _SEEDS and sure:
            seed = self._atom(call.args[0]) if call.args else GONE
            function = ast.unparse(call.func)
            if type(seed) is int and not (self._effects.seeding and "torch" not in function):
                self._effects.seeding = f"{function}({seed} + rank)"
        elif name in ("Thread", "Timer"):
            for given in map(self._exact, [*call.args, *(k.value for k in call.keywords)]):
                if _is_users(given):
                    self._follow(given, None, ast.Call(call.func, [], []), sure=False)
        elif name == "exec" and call.args and type(source := self._atom(call.args[0])) is str:
            homes = [self._exact(home) for home in call.args[1:]]
            in_globals = homes or not self._program.locals
            if in_globals and all(home is self._namespace for home in homes):
                self._exec(steps.program_of_source(source), sure)
        elif name in _FILLS_ARGUMENT and call.args:
            self._write(self._resolve(call.args[0]), ..., sure, is_attribute=False)
        elif name == "setattr" and call.args[1:] and type(key := self._atom(call.args[1])) is str:
            self._write(self._resolve(call.args[0]), key, sure, is_attribute=True)

    def _method(self, owner: Found, name: str, call: ast.Call, sure: bool) -> None:
        keys: list[Any] = []
        if isinstance(owner.value, dict) and name == "pop":
            keys = [self._atom(key) for key in call.args[:1]]
        elif isinstance(owner.value, dict) and name == "update":
            keys = [keyword.arg or GONE for keyword in call.keywords]
            for argument in call.args:
                keys += self._keys(argument)
        elif name in ("train", "eval") and kinds.is_module(owner.value) and not owner.inside:
            self._observer.set_mode(owner.value, sure)
        elif name in REPLACES_ALL and name != "load_state_dict":
            keys = [...]
        elif _MAY_RESET.fullmatch(name) and name != "requires_grad_":
            return self._write([owner._replace(inside=True)], ..., False, is_attribute=False)
        for key in keys:
            known = key is not GONE
            self._write([owner], key if known else ..., sure and known, is_attribute=False)

    def _exec(self, program: Program, sure: bool) -> None:
        if self._depth < _DEPTH:
            reading = _Reading(self._effects, program, self._namespace, {}, self._depth + 1)
            reading.run(steps.between(program, START, END), surely=sure)

    def _keys(self, table: ast.expr) -> list[Any]:
        if isinstance(table, ast.Dict):
            return list(map(self._atom, table.keys))
        found = self._exact(table)
        return list(found) if type(found) is dict and len(found) <= _LOOPED else [GONE]

    def _follow(self, function: Any, owner: Found | None, call: ast.Call, sure: bool) -> None:
        code = function.__code__
        program = steps.program_of(code, code.co_filename)
        waits = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if program is None or waits or self._depth == _DEPTH or self._effects.budget <= 0:
            return
        self._effects.budget -= len(program.steps)
        reading = _Reading(self._effects, program, function.__globals__, {}, self._depth + 1)
        parameters = code.co_varnames[: code.co_argcount]
        defaults = zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
        reading.aliases.update({name: [Found(value)] for name, value in defaults})
        reading.cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in reading.cells.items():
            with contextlib.suppress(ValueError):  # The cell is empty.
                reading.aliases[name] = [Found(cell.cell_contents)]
        arguments = list(map(self._resolve, call.args))
        if owner and not isinstance(owner.value, ModuleType) and parameters[:1] in _RECEIVERS:
            is_cls = parameters[0] == "cls" and not isinstance(owner.value, type)
            arguments.insert(0, [Found(type(owner.value)) if is_cls else owner])
        reading.aliases.update(zip(parameters, arguments, strict=False))
        reading.aliases.update({k.arg: self._resolve(k.value) for k in call.keywords if k.arg})
        reading.run(steps.between(program, START, END), surely=sure)

    # What expressions lead to

    def _resolve(self, node: ast.expr | None) -> list[Found]:
        match node:
            case ast.Constant(value):
                return [Found(value)]
            case ast.Name(name):
                return self._look_up(name)
            case ast.Attribute(owner, name):
                return list(filter(None, (_attribute(one, name) for one in self._resolve(owner))))
            case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "get"), [key, *_]):
                return [_item(one, self._atom(key)) for one in self._resolve(owner)]
            case ast.Call(ast.Attribute(owner, name)) if name in _SAME_MEMORY:
                return self._resolve(owner)
            case ast.Call(ast.Name("globals")):
                return [Found(self._namespace)]
        return []

    def _look_up(self, name: str) -> list[Found]:
        if name in self.aliases:
            return self.aliases[name]
        if self._to_come[name]:
            value = self._observer.last_seen(name) if self._is_global(name) else GONE
        elif self._is_global(name):
            value = self._namespace.get(name, vars(builtins).get(name, GONE))
        else:
            value = self._variables.get(name, GONE)
        home = self._prefix + name if self._prefix and self._is_global(name) else ""
        return [] if value is GONE else [Found(value, home=home)]

    def _items(self, node: ast.expr | None) -> list[Found]:
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                return [found for part in parts for found in self._resolve(part)]
            case ast.Call(ast.Name("enumerate"), [items, *_]):
                return self._items(items)
            case ast.Call(ast.Attribute(owner, name)) if name in _ITEMS:
                return self._members(owner, (dict,))
        return self._members(node, (list, tuple))

    def _members(self, node: ast.expr | None, containers: tuple[type, ...]) -> list[Found]:
        found = []
        for one in self._resolve(node):
            if not one.inside and type(one.value) in containers and len(one.value) <= _LOOPED:
                values = one.value.values() if type(one.value) is dict else one.value
                found += [one._replace(value=item) for item in values]
            else:
                found.append(one._replace(inside=True))
        return found

    def _exact(self, node: ast.expr | None) -> Any:
        found = self._resolve(node)
        return found[0].value if len(found) == 1 and not found[0].inside else GONE

    def _atom(self, node: ast.expr | None) -> Any:
        value = self._exact(node)
        return value if type(value) in ATOMS else GONE

    def _truth(self, test: ast.expr | None) -> bool | None:
        """None if it is not known."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self._truth(operand)) is None else not truth
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant(name)]):
                return bool(name == self._namespace.get("__name__"))
            case ast.Tuple(parts) | ast.List(parts):
                return bool(parts)
            case ast.Call(ast.Name("range"), arguments):
                with contextlib.suppress(TypeError, ValueError):
                    return bool(range(*map(self._atom, arguments)))
            case ast.Call(ast.Attribute(owner, "values" | "items")):
                return self._truth(owner)
            case ast.Name() | ast.Constant() if (value := self._atom(test)) is not GONE:
                return bool(value)
            case _ if type(value := self._exact(test)) in (list, tuple, dict) and value:
                return True  # One that is empty now may have been emptied by the block itself.
        return None


_RECEIVERS = (("self",), ("cls",))


def _is_users(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    module = str(value.__globals__.get("__name__"))
    return module == "__main__" or scopes.is_users_module(module)


def _users_function(value: Any) -> Any:
    """Also from under decorators such as `torch.no_grad()`. None if there is none."""
    for _ in range(_DEPTH):
        inner = inspect.getattr_static(value, "__wrapped__", None)
        if inner is None:
            break
        value = inner
    return value if _is_users(value) else None


def _home_of(owner: Any, attribute: str) -> str:
    """The name of a module's variable, or of an attribute of a class that stays in its module."""
    if isinstance(owner, ModuleType):
        return attribute if owner.__name__ == "__main__" else f"{owner.__name__}:{attribute}"
    if isinstance(owner, type) and scopes.is_users_module(str(owner.__module__)):
        return (
            ""
            if "<" in owner.__qualname__
            else f"{owner.__module__}:{owner.__qualname__}.{attribute}"
        )
    return ""


def _attribute(owner: Found, name: str) -> Found | None:
    value = owner.value
    if owner.inside or (kinds.is_tensor(value) and name in _SAME_MEMORY):
        return owner
    found = inspect.getattr_static(value, name, GONE)
    if found is GONE and kinds.is_module(value):
        tables = (vars(value).get(table, {}) for table in ("_modules", "_parameters", "_buffers"))
        found = next((table[name] for table in tables if name in table), GONE)
    if type(found) in (staticmethod, classmethod):
        found = found.__func__
    elif type(found) is MemberDescriptorType and not isinstance(value, type):
        found = getattr(value, name, GONE)
    home = _home_of(value, name)
    return None if found is GONE else Found(found, home=home if ":" in home else owner.home)


def _item(owner: Found, key: Any) -> Found:
    if not owner.inside and any(kinds.is_a(owner.value, "torch.nn", kind) for kind in _LAYERS):
        layers = vars(owner.value).get("_modules", {})
        owner = owner._replace(value=list(layers.values()) if type(key) is int else layers)
    base: Any = next((b for b in (dict, list, tuple) if isinstance(owner.value, b)), None)
    if base and not owner.inside:
        with contextlib.suppress(LookupError, TypeError):
            if base is not dict or dict.__contains__(owner.value, key):
                return owner._replace(value=base.__getitem__(owner.value, key))
    return owner._replace(inside=True)
