"""What an expression in the notebook's code leads to. It looks at values, and runs no code."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Mapping
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from nbdist.names.observer import Observer
from nbdist.names.steps import Program
from nbdist.values import kinds
from nbdist.wire import as_imported, definitions, scopes
from nbdist.wire.objects import ATOMS, GONE, MODULE_TABLES

LOOPED = 64
_SAME_MEMORY = {"data", "detach", "numpy"}
_SAME_MODEL = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
_SAME_MODEL |= {"train", "eval", "requires_grad_"}
_PARAMETERS = ("parameters", "named_parameters")
_ITEMS = {"values", "items", "buffers", "modules", "children", *_PARAMETERS}
_SAME_ITEMS = {"enumerate", "list", "tuple", "sorted", "reversed", "tqdm"}
_LAYERS = ("Sequential", "ModuleList", "ModuleDict")


class Found(NamedTuple):
    """What an expression leads to."""

    value: Any
    inside: bool = False  # It is something within that value.
    home: str = ""  # The module's variable that it is in, as "module:attribute".
    as_dict: bool = False  # It is that value's `vars`.


UNKNOWN_ITEM = Found(GONE, inside=True)


class Resolver:
    """For one program, with the variables that it has now."""

    def __init__(
        self,
        observer: Observer,
        program: Program,
        namespace: dict[str, Any],
        variables: Mapping[str, Any],
    ) -> None:
        self._observer = observer
        self._program = program
        self._namespace = namespace
        self._variables = variables
        self._prefix = "" if namespace is observer.namespace else f"{namespace.get('__name__')}:"
        self.aliases: dict[str, list[Found]] = {}
        self._to_come: Counter[str] = Counter()  # Assignments in later steps.
        self._volatile: set[str] = set()  # Globals that any later call may have assigned.
        self._resized: Counter[str] = Counter()  # The same for changes to which items it has.

    def _is_global(self, name: str) -> bool:
        return name not in self._program.locals and not name.startswith(".")

    def _resolve(self, node: ast.expr | None) -> list[Found]:
        match node:
            case ast.Constant(value):
                return [Found(value)]
            case ast.Name(name):
                return self._look_up(name)
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
                return [one._replace(as_dict=True) for one in self._resolve(owner)]
            case ast.Attribute(owner, name):
                return list(filter(None, (attribute_of(one, name) for one in self._resolve(owner))))
            case ast.Call(ast.Name("getattr"), [owner, key, *_]):
                pairs = itertools.product(self._resolve(owner), self._atoms(key))
                return list(filter(None, itertools.starmap(attribute_of, pairs)))
            case ast.IfExp(test, yes, no) if (truth := self._truth(test)) is not None:
                return self._resolve(yes if truth else no)
            case ast.IfExp(_, first, second) | ast.BoolOp(_, [first, second]):
                either = (*self._resolve(first), *self._resolve(second))
                return [one._replace(inside=True) for one in either]
            case ast.Subscript(owner, key) | ast.Call(
                ast.Attribute(owner, "get" | "setdefault"), [key, *_]
            ):
                owners, keys = self._resolve(owner), self._atoms(key)
                keys = [GONE] if owners[1:] and keys[1:] else keys  # Each may have had its own.
                return [_item(one, each) for one in owners for each in keys]
            case ast.Call(ast.Attribute(owner, name)) if name in _SAME_MEMORY:
                return self._resolve(owner)
            case ast.Call(ast.Attribute(owner, name)) if name in _SAME_MODEL:
                return [one for one in self._resolve(owner) if kinds.is_module(one.value)]
            case ast.Call(ast.Name("globals")):
                return [Found(self._namespace)]
            case ast.Call(function, [], []):
                return self._result(self._exact(function))
        return []

    def _value(self, node: ast.expr | None) -> list[Found]:
        """The same, where no name can hold it. So it may be a new list or dict."""
        match node:
            case ast.List(parts) | ast.Tuple(parts):
                return [Found(list(map(self._exact, parts)))]
            case ast.Dict(keys, parts):
                pairs = zip(map(self._atom, keys), map(self._exact, parts), strict=True)
                return [Found(dict(pairs))]
        return self._resolve(node)

    def _look_up(self, name: str) -> list[Found]:
        if name in self.aliases:
            return self.aliases[name]
        if self._to_come[name]:
            value = self._observer.last_seen(name) if self._is_global(name) else GONE
        elif self._is_global(name):
            value = self._namespace.get(name, vars(builtins).get(name, GONE))
        else:
            value = self._variables.get(name, GONE)
        if value is GONE:
            return []
        is_modules = self._prefix and self._is_global(name)
        return [Found(value, home=self._prefix + name) if is_modules else self._with_home(value)]

    def _with_home(self, value: Any) -> Found:
        """A module's object may go by other names, as after `from config import CFG`."""
        has_none = type(value) in ATOMS or callable(value) or type(value) is ModuleType
        return Found(value, home="" if has_none else self._homes.get(id(value), ""))

    @functools.cached_property
    def _homes(self) -> dict[int, str]:
        loaded = ((name, sys.modules.get(name)) for name in reversed(list(as_imported.modules)))
        tables = ((name, dict(getattr(module, "__dict__", {}))) for name, module in loaded)
        return {id(v): f"{name}:{key}" for name, table in tables for key, v in table.items()}

    def _result(self, function: Any) -> list[Found]:
        """Of a call with no arguments, if it is a getter's."""
        if definitions.is_cached(function):
            return list(map(Found, results_of(function)))
        if type(function) is FunctionType and scopes.is_users_module(str(function.__module__)):
            home = f"{function.__module__}:{_returned(function.__code__)}"
            value = self._observer.value(home)
            return [] if value is GONE else [Found(value, home=home)]
        return []

    def _items(self, node: ast.expr | None) -> list[Found]:
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                return [found for part in parts for found in self._resolve(part) or [UNKNOWN_ITEM]]
            case ast.Call(ast.Name(name), [items, *_]) if name in _SAME_ITEMS:
                return self._items(items)
            case ast.Call(ast.Name("range")) if len(numbers := self._range(node) or ()) <= LOOPED:
                return list(map(Found, numbers))
            case ast.Call(ast.Attribute(table, "keys")):
                return list(map(Found, self._keys(table)))
            case _ if isinstance(node, ast.Dict) or type(self._exact(node)) is dict:
                return list(map(Found, self._keys(node)))
            case _ if parameters := self._parameters(node):
                return parameters
            case ast.Call(ast.Attribute(owner, name)) if name in _ITEMS:
                return self._members(owner, (dict,))
        return self._members(node, (list, tuple))

    def _parameters(self, node: ast.expr | None) -> list[Found]:
        """For `model.parameters()`."""
        match node:
            case ast.Call(ast.Attribute(owner, name), [], []) if name in _PARAMETERS:
                return parameters_of(self._exact(owner))
        return []

    def _members(self, node: ast.expr | None, containers: tuple[type, ...]) -> list[Found]:
        found = []
        for one in self._value(node):
            is_known = not one.inside and not self._is_resized(node)
            if is_known and type(one.value) in containers and len(one.value) <= LOOPED:
                values = one.value.values() if type(one.value) is dict else one.value
                found += [one._replace(value=item) for item in values]
            else:
                found.append(one._replace(inside=True))
        return found

    def _is_resized(self, node: ast.expr | None) -> bool:
        """Whether it may have had other items than it has now."""
        return isinstance(node, ast.Name) and self._resized[node.id] > 0

    def _exact(self, node: ast.expr | None) -> Any:
        found = self._resolve(node)
        return found[0].value if len(found) == 1 and not found[0].inside else GONE

    def _atom(self, node: ast.expr | None) -> Any:
        value = self._exact(node)
        return value if type(value) in ATOMS else GONE

    def _atoms(self, node: ast.expr | None) -> list[Any]:
        """Each value that it had, as in a loop. GONE stands for any that are not known."""
        found = self._resolve(node) or [UNKNOWN_ITEM]
        return [one.value if type(one.value) in ATOMS and not one.inside else GONE for one in found]

    def _keys(self, table: ast.expr | None) -> list[Any]:
        if isinstance(table, ast.Dict):
            return [atom for key in table.keys for atom in self._atoms(key)]
        found = GONE if self._is_resized(table) else self._exact(table)
        if any(one.as_dict for one in self._resolve(table)):
            found = getattr(found, "__dict__", GONE)
        return list(found) if type(found) is dict and len(found) <= LOOPED else [GONE]

    def _range(self, call: ast.Call) -> range | None:
        with contextlib.suppress(TypeError, ValueError):
            return range(*map(self._atom, call.args))[: LOOPED + 1]
        return None

    def _truth(self, test: ast.expr | None) -> bool | None:
        """None if it is not known."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self._truth(operand)) is None else not truth
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant(name)]):
                return bool(name == self._namespace.get("__name__"))
            case ast.Compare(
                ast.Name() as left, [ast.Is() | ast.IsNot() as how], [ast.Constant(None)]
            ):
                if left.id in self.aliases and (value := self._exact(left)) is not GONE:
                    return (value is None) == isinstance(how, ast.Is)
            case ast.Compare(
                ast.Name() as left, [ast.Eq() | ast.NotEq() as how], [ast.Constant(other)]
            ):
                # A later call may have assigned a global, so its value now decides nothing.
                if left.id in self.aliases and (value := self._atom(left)) is not GONE:
                    return bool(value == other) == isinstance(how, ast.Eq)
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
                return bool(parts)
            case ast.Call(ast.Name("range")):
                return None if (numbers := self._range(test)) is None else bool(numbers)
            case ast.Call(ast.Attribute(owner, "keys" | "values" | "items")):
                return self._truth(owner)
            case ast.Call(ast.Name(name), [items, *_]) if name in _SAME_ITEMS:
                return self._truth(items)
            case ast.Call() if self._parameters(test):
                return True
            case ast.Name(name) if name in self._volatile and self._is_global(name):
                return None
            case ast.Name() | ast.Constant() if (value := self._atom(test)) is not GONE:
                return bool(value)
            case _ if type(value := self._exact(test)) in (list, tuple, dict) and value:
                return True  # One that is empty now may have been emptied by the block itself.
        return None


@functools.lru_cache(maxsize=256)
def _returned(code: CodeType) -> str:
    """The global that it returns, if any."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    loads = (a for a, b in pairs if (a.opname, b.opname) == ("LOAD_GLOBAL", "RETURN_VALUE"))
    return next((str(load.argval) for load in loads), "")


def results_of(cached: Any) -> list[Any]:
    """What a function under `lru_cache` has kept, if that is one object."""
    if cached.cache_info().currsize != 1:
        return []
    if cached.cache_info().maxsize is None:  # Only its own attributes are in another dict.
        tables = (x for x in gc.get_referents(cached) if type(x) is dict and x is not vars(cached))
        return [*next(tables).values()]
    return [x for x in gc.get_referents(cached) if not callable(x) or kinds.is_module(x)][1:2]


def parameters_of(model: Any) -> list[Found]:
    return list(map(Found, model.parameters())) if kinds.is_model(model) else []


def home_of(owner: Any, attribute: str) -> str:
    """The name of a module's variable, or of an attribute of a class or function in a module."""
    if isinstance(owner, ModuleType):
        return attribute if owner.__name__ == "__main__" else f"{owner.__name__}:{attribute}"
    if isinstance(owner, (type, FunctionType)) and scopes.is_users_module(str(owner.__module__)):
        return (
            ""
            if "<" in owner.__qualname__
            else f"{owner.__module__}:{owner.__qualname__}.{attribute}"
        )
    return ""


def attribute_of(owner: Found, name: Any) -> Found | None:
    """One that code computes is taken to be something within the owner."""
    value = owner.value
    if owner.inside or (kinds.is_tensor(value) and name in _SAME_MEMORY):
        return owner
    if type(name) is not str:
        return owner._replace(inside=True)
    found = inspect.getattr_static(value, name, GONE)
    if found is GONE and kinds.is_module(value):
        tables = (vars(value).get(table, {}) for table in MODULE_TABLES)
        found = next((table[name] for table in tables if name in table), GONE)
    if type(found) in (staticmethod, classmethod):
        found = found.__func__
    elif type(found) is MemberDescriptorType and not isinstance(value, type):
        found = getattr(value, name, GONE)
    elif found is GONE and isinstance(value, dict) and dict.__contains__(value, name):
        return _item(owner, name)
    elif found is GONE and (node := omegaconf_node(owner, name)):
        return node
    elif type(found) is property and scopes.is_users_class(type(value)):
        return owner._replace(inside=True)
    home = home_of(value, name)
    return None if found is GONE else Found(found, home=home if ":" in home else owner.home)


def omegaconf_node(owner: Found, key: Any) -> Found | None:
    """OmegaConf keeps each value in an object of its own."""
    if owner.inside or not kinds.is_a(owner.value, "omegaconf", "DictConfig"):
        return None
    content = vars(owner.value).get("_content")
    return owner._replace(value=content[key]) if type(content) is dict and key in content else None


def receiver_of(owner: Found, name: str) -> Found | None:
    """The first argument that calling this attribute passes."""
    value = owner.value
    method = inspect.getattr_static(value, name, GONE)
    if type(method) is classmethod:
        return owner if isinstance(value, type) else Found(type(value))
    is_the_classes = inspect.getattr_static(type(value), name, None) is method
    return owner if is_the_classes and type(method) is not staticmethod else None


def _item(owner: Found, key: Any) -> Found:
    if not owner.inside and any(kinds.is_a(owner.value, "torch.nn", kind) for kind in _LAYERS):
        layers = vars(owner.value).get("_modules", {})
        owner = owner._replace(value=list(layers.values()) if type(key) is int else layers)
    base: Any = next((b for b in (dict, list, tuple) if isinstance(owner.value, b)), None)
    if base and not owner.inside:
        with contextlib.suppress(LookupError, TypeError):
            if base is not dict or dict.__contains__(owner.value, key):
                return owner._replace(value=base.__getitem__(owner.value, key))
    return omegaconf_node(owner, key) or owner._replace(inside=True)
