"""The variables that a snapshot is taken from or restored to, and the state that they reach."""

from __future__ import annotations

import ast
import contextlib
import functools
import random
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.engine.snapshots import data, trainers
from nbdist.engine.snapshots.bindings import Stack, Variables
from nbdist.engine.snapshots.packing import is_storable
from nbdist.engine.training import counters, state
from nbdist.engine.training.state import Kind, Layout, Named
from nbdist.errors import SpecError
from nbdist.values import kinds
from nbdist.wire import objects, scopes
from nbdist.wire.catalog import variable_of

GENERATOR, PROGRESS, VALUE = "random generator", "trainer's progress", "value"
MODEL, OPTIMIZER, OBJECT = Kind.MODEL.value, Kind.OPTIMIZER.value, Kind.OTHER.value

_PLAIN_DEPTH = 3
MOST_PARTS = 64  # A longer container is data, and its items are not looked at.
_NOT_STATE = (type, ModuleType, FunctionType, MethodType)


@dataclass(frozen=True)
class Item:
    """Something that can become an entry."""

    name: str
    kind: str
    value: Any
    trainer: str = ""
    is_shadow: bool = False  # It is compared between the ranks, as weights are.


class Owner(NamedTuple):
    variable: str
    class_name: str
    global_name: str  # Empty if no global has the object.


def parse_names(only: str | Iterable[str] | None) -> list[str] | None:
    """Variables, or their attributes and items."""
    if only is None:
        return None
    texts = list(only) if isinstance(only, (list, tuple, set)) else [only]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise SpecError("only takes the names of variables, as in only=['model', 'step']")
    try:
        trees = [ast.parse(f"[{text}]", mode="eval").body for text in texts]
    except SyntaxError:
        trees = []
    nodes = [node for tree in trees for node in getattr(tree, "elts", [None])]
    if not nodes or not all(map(_is_a_name, nodes)):
        raise SpecError(f"{','.join(map(str, texts))!r} is not a list of variables' names")
    return list(dict.fromkeys(map(ast.unparse, nodes)))


def _is_a_name(node: object) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_a_name(node.value)
    return _is_a_name(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))


def kind_of(value: Any) -> str:
    if kinds.is_random_generator(value) and not isinstance(value, random.SystemRandom):
        return GENERATOR
    if data.counts_epochs(value):
        return GENERATOR
    kind = state.kind_of(value)
    if kind is Kind.OPTIMIZER and _has_own_format(state.unwrap(value)):
        return OBJECT
    return kind.value if kind else VALUE


def _has_own_format(optimizer: Optimizer) -> bool:
    """ZeRO's `state_dict` gathers. This rank's part is in the optimizer inside it."""
    is_zero = state.is_a(optimizer, "ZeroRedundancyOptimizer")
    return type(optimizer).state_dict is not Optimizer.state_dict and not is_zero


class Scope:
    def __init__(
        self,
        homes: Sequence[Variables],
        hidden: Container[str],
        held: Container[str],
        stack: Stack | None = None,
    ):
        """`homes` are the globals, then each function's locals. A job's locals are `held`."""
        self.stack = stack or Stack(homes[0])
        self.hidden = hidden
        self.variables = {n: v for home in homes for n, v in dict(home).items() if n not in hidden}
        # An object goes by a global name if it has one, since that outlasts a function's.
        self.lasting = {
            name
            for name, value in self.variables.items()
            if name not in held and homes[0].get(name) is value
        }
        self.named = state.named(self.variables, self.lasting)
        self.labels: dict[int, tuple[str, str]] = {}  # A parameter's model and key.

    def items(self, only: Sequence[str] | None) -> list[Item]:
        """Models first. Raises if a name has no value."""
        chosen = self.variables if only is None else {n: self.evaluate(n) for n in only}
        named = self.named if only is None else state.named(chosen)
        items = list(_items(named))
        for name, value in chosen.items():
            if only is not None or kind_of(value) == GENERATOR:
                items += _plain_items(name, value, _PLAIN_DEPTH)
            if _accumulates(value):
                items.append(Item(f"{name}.step", VALUE, value.step))
        taken = {id(item.value) for item in items if item.kind == GENERATOR}
        items += [item for item in self.shuffles if id(item.value) not in taken]
        return sorted(items, key=lambda item: item.kind != MODEL)

    @functools.cached_property
    def shuffles(self) -> list[Item]:
        """What orders the loaders' data. It is part of the random state, so it is always taken."""
        found: dict[int, Item] = {}
        for variable, value in self.variables.items():
            for name, part in () if variable.startswith("_") else _data_in(variable, value):
                for path, own in data.generators(name, part):
                    if kind_of(own) == GENERATOR:
                        found.setdefault(id(own), Item(path, GENERATOR, own))
        return list(found.values())

    def generators(self) -> list[Item]:
        """The variables that are one."""
        return [Item(n, GENERATOR, v) for n, v in self.variables.items() if kind_of(v) == GENERATOR]

    def has(self, name: str) -> bool:
        with contextlib.suppress(Missing):
            self.evaluate(name)
            return True
        return False

    def evaluate(self, name: str) -> Any:
        try:
            return eval(name, {"__builtins__": {}}, self.variables)
        except (NameError, AttributeError, LookupError, TypeError):
            raise Missing(f"there is no `{name}`") from None

    def owner(self, name: str) -> Owner | None:
        """Of an attribute or an item, if a function's variable has it."""
        variable = variable_of(name)
        if variable == name or variable in self.lasting or variable not in self.variables:
            return None
        value, namespace = self.variables[variable], self.stack.homes[0]
        names = (n for n, own in namespace.items() if own is value and not n.startswith("_"))
        return Owner(variable, type(value).__name__, next(names, ""))

    def recall(self, owners: Iterable[Owner]) -> None:
        """`self` may by now be a helper's, or be gone while a global still has the object."""
        namespace, *functions = self.stack.homes
        for variable, class_name, global_name in owners:
            found = [home.get(variable) for home in reversed(functions)]
            found.append(namespace.get(global_name))
            own = next((value for value in found if type(value).__name__ == class_name), None)
            if own is not None and own is not self.variables.get(variable):
                self.variables[variable] = own
                self.named = state.named(self.variables, self.lasting)

    def assign(self, name: str, value: Any) -> None:
        """To an attribute or an item."""
        exec(f"{name} = _value", {"_value": value}, self.variables)

    def aliases(self, item: Item) -> tuple[str, ...]:
        if item.kind == VALUE:
            return ()
        core = state.unwrap(item.value)
        same = (name for name, value in self.variables.items() if state.unwrap(value) is core)
        names = (*same, *self.named.places(core))
        return tuple(name for name in names if name != item.name and not name.startswith("_"))

    def model_state(self, name: str, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its parameters and buffers, and whatever else its `state_dict` has."""
        outer = self.named.wrappers(model)[0]
        if state.among(state.submodules(outer), "FullyShardedDataParallel"):
            return _fsdp1_shards(outer), {}
        everything = state.unwrap(model).state_dict(keep_vars=True)  # FSDP2 reshards for this.
        own = set(map(id, state.tensors_of(state.unwrap(model))))
        tensors = {key: t for key, t in everything.items() if id(t) in own and is_storable(t)}
        for key, tensor in tensors.items():
            self.labels.setdefault(id(tensor), (name, key))
        return tensors, {key: value for key, value in everything.items() if key not in tensors}

    def is_sharded(self, value: Any) -> bool:
        """Or serves something that is, as a scheduler does."""
        inside = state.named({"value": value}).found
        return any(self.named.layout(found.value) is Layout.SHARDED for found in inside)

    def has_stepped(self, model: Any) -> bool:
        """Whether one of its optimizers has."""
        optimizers = (state.unwrap(found.value) for found in self.named.of(Kind.OPTIMIZER))
        stepped = {
            id(p) for o in filter(counters.steps, optimizers) for p in state.parameters_of(o)
        }
        return not stepped.isdisjoint(map(id, state.parameters_of(model)))

    def ddp_wrappers(self, model: Any) -> list[Any]:
        return [m for m in self.named.wrappers(model) if isinstance(m, DistributedDataParallel)]


class Missing(SpecError):
    pass


def _items(named: Named) -> Iterator[Item]:
    adapted = {found.name: trainers.adapt(found.value) for found in named.trainers}
    for found in named.found:
        holder = next((name for name in adapted if is_within(found.name, name)), "")
        if data.counts_epochs(found.value):
            continue  # Its `state_dict` only raises.
        if not (holder and found.kind is Kind.OTHER):  # Its progress stands for its own helpers.
            yield Item(found.name, kind_of(found.value), found.value, holder)
    for name, trainer in adapted.items():
        yield Item(f"{name}.{trainer.progress_name}", PROGRESS, trainer, name)


def _plain_items(name: str, value: Any, depth: int) -> list[Item]:
    """One that holds a model or a loader goes part by part, since a copy would hold another."""
    if (kind := kind_of(value)) != VALUE:
        return [Item(name, kind, value)] * (kind == GENERATOR)
    inside = state.named({name: value})
    if not (inside.found or inside.trainers or _data_in(name, value)):
        return [Item(name, VALUE, value)]
    parts = assignable(name, value).items() if depth else ()
    kept = (
        (n, part) for n, part in parts if not (isinstance(part, _NOT_STATE) or data.is_data(part))
    )
    return [item for path, part in kept for item in _plain_items(path, part, depth - 1)]


def _data_in(name: str, value: Any) -> list[tuple[str, Any]]:
    """The loaders and the like that it is, or has directly in it."""
    is_long = isinstance(value, (dict, list)) and len(value) > MOST_PARTS
    parts = {name: value, **({} if is_long else assignable(name, value))}
    return [(path, part) for path, part in parts.items() if data.is_data(part)]


def assignable(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{key!r}]": part for key, part in items if type(key) in (str, int, float)}
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    has_own = scopes.is_users_class(type(value)) or kinds.is_plain_instance(value)
    own = objects.attributes(value) if has_own and not is_frozen else {}
    return {f"{name}.{key}": part for key, part in own.items() if key.isidentifier()}


def _accumulates(value: Any) -> bool:
    """accelerate counts the micro-steps itself."""
    is_accelerator = kinds.is_a(value, "accelerate", "Accelerator")
    return is_accelerator and getattr(value, "gradient_accumulation_steps", 1) > 1


def _fsdp1_shards(outer: torch.nn.Module) -> dict[str, Any]:
    """Its private shards, since its `state_dict()` would gather them."""
    found = {}
    for path, module in outer.named_modules():
        if handle := vars(module).get("_handle"):
            found[f"{path}.shard"] = getattr(handle.flat_param, "_local_shard", handle.flat_param)
        for key, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            if not is_flattened(tensor):
                found[f"{path}.{key}"] = tensor
    return found


def is_flattened(tensor: torch.Tensor) -> bool:
    """FSDP1's, whose shape changes in the course of a step."""
    return "_fsdp_flattened" in vars(tensor) or type(tensor).__name__ == "FlatParameter"
