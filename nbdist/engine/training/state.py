"""Finds a rank's training state: models, optimizers, schedulers and scalers, wherever held.

    named(variables)   what the user's variables reach, by name, and what is replicated or sharded
    find()             all that there is on the heap, with no names

It reads private attributes, since `state_dict()` may communicate and may run users' code. It
never touches a device. Tried with torch 2.11 and 2.13.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import heapq
import itertools
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from nbdist.engine.groups import heap

# Classes that add no state to what they wrap, and the attribute that holds it.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_forward_module",
    "_FabricOptimizer": "optimizer",
    "LightningOptimizer": "_optimizer",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}
_TRAINERS = ("transformers.", "lightning.", "pytorch_lightning.")
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, torch.Tensor)
_OPAQUE_PACKAGES = {"nbdist", "IPython", "ipykernel", "logging", "matplotlib", "pandas", "numpy"}
_MODULE_PARTS = frozenset(vars(torch.nn.Module()))
_DEPTH = 6
_LONG = 64  # A longer container is taken for data, unless its first or last items hold state.


class Kind(enum.Enum):
    MODEL = "model"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    OTHER = "object"  # It has `state_dict` and `load_state_dict`.
    TRAINER = "trainer"  # transformers' or Lightning's.


class Layout(enum.Enum):
    REPLICATED = enum.auto()  # Meant to be equal on all ranks, though a fault may have parted them.
    SHARDED = enum.auto()  # This rank has only a part.
    OWN = enum.auto()  # Nothing says how the ranks' values relate.


@dataclass(frozen=True)
class Found:
    name: str  # An expression that gives `value`, such as `trainer.optimizers[0]`.
    variable: str  # The variable that the name starts with.
    value: Any
    kind: Kind


class Named:
    """Each object once, by its plainest name. A model's layers and wrappers are not listed too."""

    def __init__(self, met: list[Found]) -> None:
        self.trainers = [found for found in met if found.kind is Kind.TRAINER]
        met = [found for found in met if found.kind is not Kind.TRAINER]
        self._met = met
        self._models = list({id(f.value): f.value for f in met if f.kind is Kind.MODEL}.values())
        first = {id(unwrap(found.value)): found for found in reversed(met)}
        cores = [unwrap(found.value) for found in first.values() if found.kind is Kind.MODEL]
        layers = {id(layer) for core in cores for layer in submodules(core)[1:]}
        self.found = [
            f for f in met if first[key := id(unwrap(f.value))] is f and key not in layers
        ]

    @property
    def modules(self) -> list[torch.nn.Module]:
        """Every layer and wrapper of the models, each once."""
        return list({id(m): m for model in self._models for m in submodules(model)}.values())

    def of(self, *kinds: Kind) -> list[Found]:
        return [found for found in self.found if found.kind in kinds]

    def places(self, value: Any) -> list[str]:
        """Where the user's dicts and lists hold it, as `results['a']`."""
        return self._places.get(id(unwrap(value)), [])

    @functools.cached_property
    def _places(self) -> dict[int, list[str]]:
        places: dict[int, list[str]] = {}
        owners = {found.variable for found in self.trainers}
        for found in self._met:
            is_public = found.variable not in owners and "._" not in f".{found.name}"
            if is_public and "[" in found.name and not found.name.endswith(".optimizer"):
                own = places.setdefault(id(unwrap(found.value)), [])
                own += [found.name] * (found.name.removesuffix(".module") not in own)
        return places

    def is_trained(self, model: Any) -> bool:
        return self.trains(parameters_of(model))

    def trains(self, tensors: Iterable[Any]) -> bool:
        return not self._trained.isdisjoint(map(id, tensors))

    @functools.cached_property
    def _trained(self) -> set[int]:
        return {
            id(p) for found in self.of(Kind.OPTIMIZER) for p in parameters_of(unwrap(found.value))
        }

    def wrappers(self, model: Any) -> list[Any]:
        """What is wrapped around a model, as far as the variables reach it. The outermost first."""
        chains = [
            _chain(other) for other in (model, *self._models) if unwrap(other) is unwrap(model)
        ]
        inwards = sorted((m for chain in chains for m in chain), key=lambda m: -len(_chain(m)))
        return list({id(module): module for module in inwards}.values())

    @functools.cached_property
    def weights(self) -> set[int]:
        """The ids of the models' parameters."""
        return {id(parameter) for model in self._models for parameter in parameters_of(model)}

    def layout(self, value: Any) -> Layout:
        """Of a parameter, a model or an optimizer. An optimizer's state is as its parameter is."""
        if isinstance(value, torch.Tensor):
            return _placed(value) or self._wrapped.get(id(value), Layout.OWN)
        if is_a(value := unwrap(value), "ZeroRedundancyOptimizer"):
            return Layout.SHARDED
        layouts = set(map(self.layout, parameters_of(value)))
        if Layout.SHARDED in layouts:
            return Layout.SHARDED
        return layouts.pop() if len(layouts) == 1 else Layout.OWN

    @functools.cached_property
    def _wrapped(self) -> dict[int, Layout]:
        layouts: dict[int, Layout] = {}
        modules = self.modules
        for module in modules:
            if isinstance(module, DistributedDataParallel) and _spans_all_ranks(module):
                layouts.update(dict.fromkeys(map(id, _averaged(module)), Layout.REPLICATED))
        # FSDP2 shows plain tensors between a forward and a backward pass.
        for module in among(modules, "FullyShardedDataParallel", "FSDPModule"):
            layouts.update(dict.fromkeys(map(id, parameters_of(module)), Layout.SHARDED))
        return layouts


def named(variables: Mapping[str, Any], preferred: Container[str] = ()) -> Named:
    """Follows containers, attributes and closures. From any thread; it runs no code of users."""
    return Named(list(_walk(dict(variables), _DEPTH, preferred)))


def _walk(variables: dict[str, Any], depth: int, preferred: Container[str] = ()) -> Iterator[Found]:
    """Preferred variables first, then public names before private, then short before long."""
    order, seen, kinds = itertools.count(), set(), dict[int, Kind]()
    queue: list[tuple[int, int, int, str, str, Any, Kind | None]] = [
        (
            name.startswith("_") + _DEPTH * (name not in preferred),
            0,
            next(order),
            name,
            name,
            value,
            None,
        )
        for name, value in variables.items()
    ]
    heapq.heapify(queue)
    while queue:
        private, steps, _, name, variable, value, owner = heapq.heappop(queue)
        if kinds.get(id(value), Kind.TRAINER) is not Kind.TRAINER:  # One more of its names.
            yield Found(name, variable, value, kinds[id(value)])
        if id(value) in seen or _is_opaque(type(value)):
            continue
        seen.add(id(value))
        kind = kind_of(value)
        # A `state_dict` covers an object's helpers, but not the optimizer or model that it serves.
        covered = owner is not None if kind is Kind.OTHER else kind is owner is Kind.SCHEDULER
        if kind is not None and not covered:
            yield Found(name, variable, value, kinds.setdefault(id(value), kind))
        owner = owner if kind in (None, Kind.MODEL) else kind
        for step, part in _parts(value, depth - steps - 1) if steps < depth else ():
            if not _is_opaque(type(part)):
                cost = (private + step.startswith("._"), steps + 1, next(order))
                heapq.heappush(queue, (*cost, name + step, variable, part, owner))


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def parts_of(value: Any) -> list[tuple[str, Any]]:
    """As `named` follows them. A long container gives its items only if they hold state."""
    return [] if _is_opaque(type(value)) else _parts(value, 0)


def _parts(value: Any, depth: int) -> list[tuple[str, Any]]:
    """What it holds, each with the text that leads there."""
    kind = type(value)
    if kind is FunctionType:
        # Comparing with an empty cell does not look at the contents.
        filled = [(i, cell) for i, cell in enumerate(value.__closure__ or ()) if cell != CellType()]
        return [(f".__closure__[{i}].cell_contents", cell.cell_contents) for i, cell in filled]
    if kind is MethodType:
        return [(".__self__", value.__self__)]
    parts = [(f".{_public(kind, name)}", part) for name, part in _attributes(value).items()]
    base = next((base for base in (dict, list, tuple, deque) if issubclass(kind, base)), None)
    if base is None or not _holds_state(value, base, depth):
        return parts
    items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
    return parts + [(f"[{k!r}]", part) for k, part in list(items) if type(k) in (str, int, float)]


def _holds_state(container: Any, base: Any, depth: int) -> bool:
    if base.__len__(container) <= _LONG:
        return True
    if base is dict:  # Its values are of all sorts, as those of `globals()` are.
        base, container = list, list(dict.values(container))
        if any(map(_kind_of_class, set(map(type, container)))):
            return True
    ends = {str(index): base.__getitem__(container, index) for index in (0, 1, -1)}
    return any(_walk(ends, depth))


def _attributes(value: Any) -> dict[str, Any]:
    """Past any `__getattr__`. Of a model, its layers only where it is a wrapper."""
    kind = type(value)
    found = {}
    with contextlib.suppress(AttributeError, TypeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):  # It is empty.
            found[slot.__name__] = slot.__get__(value)
    if issubclass(kind, torch.nn.Module):
        inner = found.get("_modules", {}) if _wrapped_in(kind) else {}
        return {name: part for name, part in found.items() if name not in _MODULE_PARTS} | inner
    if issubclass(kind, Optimizer):
        return {name: part for name, part in found.items() if name not in ("state", "param_groups")}
    return {name: part for name, part in found.items() if type(name) is str}


def _slots(kind: type) -> list[MemberDescriptorType]:
    slotted = [c for c in kind.__mro__ if "__slots__" in vars(c) or c is functools.partial]
    return [s for c in slotted for s in vars(c).values() if type(s) is MemberDescriptorType]


def _public(kind: type, name: str) -> str:
    """`_optimizers` is what a property called `optimizers` gives."""
    bare = name.removeprefix("_")
    return bare if bare != name and isinstance(getattr(kind, bare, None), property) else name


def kind_of(value: object) -> Kind | None:
    kind = _kind_of_class(type(value))
    return _kind_of_class(type(unwrap(value))) if kind is Kind.OTHER else kind


def _kind_of_class(kind: type) -> Kind | None:
    if issubclass(kind, torch.nn.Module):
        return Kind.MODEL
    if issubclass(kind, Optimizer):
        return Kind.OPTIMIZER
    if issubclass(kind, LRScheduler):
        return Kind.SCHEDULER
    if issubclass(kind, torch.amp.GradScaler):
        return Kind.SCALER
    if any(c.__name__ == "Trainer" and c.__module__.startswith(_TRAINERS) for c in kind.__mro__):
        return Kind.TRAINER
    methods = (getattr(kind, name, None) for name in ("state_dict", "load_state_dict"))
    return Kind.OTHER if all(map(callable, methods)) else None


def unwrap(value: Any) -> Any:
    """What is inside DDP, FSDP1, `torch.compile`, and accelerate's and Lightning's wrappers."""
    return _chain(value)[-1]


def _chain(value: Any) -> list[Any]:
    name = _wrapped_in(type(value))
    inner = _own(value, "_modules").get(name, vars(value).get(name)) if name else None
    return [value] if inner is None else [value, *_chain(inner)]


def _wrapped_in(kind: type) -> str | None:
    return next((_WRAPPERS[c.__name__] for c in kind.__mro__ if c.__name__ in _WRAPPERS), None)


def is_a(value: object, *class_names: str) -> bool:
    """By name, since importing these classes takes seconds."""
    return bool([kind for kind in type(value).__mro__ if kind.__name__ in class_names])


def among(modules: list[torch.nn.Module], *class_names: str) -> list[torch.nn.Module]:
    """Those of these classes. A model has far fewer classes than layers."""
    samples = dict(zip(map(type, modules), modules, strict=True))
    wanted = {kind for kind, module in samples.items() if is_a(module, *class_names)}
    return [module for module in modules if type(module) in wanted]


def _averaged(model: DistributedDataParallel) -> list[torch.Tensor]:
    if not (ignored := model.parameters_to_ignore):
        return parameters_of(model.module)
    return [p for name, p in model.module.named_parameters() if name not in ignored]


def _spans_all_ranks(model: DistributedDataParallel) -> bool:
    group = vars(model).get("process_group")
    return isinstance(group, dist.ProcessGroup) and group.size() == dist.get_world_size()


def _placed(tensor: Any) -> Layout | None:
    if type(tensor) is torch.nn.Parameter or not is_a(tensor, "DTensor"):
        return None
    whole = all(placement.is_replicate() for placement in tensor.placements)
    everywhere = tensor.device_mesh.size() == dist.get_world_size()
    return Layout.REPLICATED if whole and everywhere else Layout.SHARDED


def submodules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The model first. Unlike `modules()`, it bears with one that is half built."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        if children := module.__dict__.get("_modules"):
            for child in list(children.values()):
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
    return found


@dataclass(frozen=True)
class TrainingState:
    modules: list[torch.nn.Module]  # Every one, so a model's layers too.
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scalers: list[Any]

    def trained(self) -> Iterator[torch.Tensor]:
        """What training changes: the optimizers' parameters and state, buffers and loss scales."""
        for optimizer in self.optimizers:
            held = [*_own(optimizer, "param_groups"), *_own(optimizer, "state").values()]
            yield from _tensors(tree_leaves(held))
        for module in self.modules:
            caches = _own(module, "_non_persistent_buffers_set")
            buffers = list(_own(module, "_buffers").items())
            yield from _tensors(buffer for name, buffer in buffers if name not in caches)
        for scaler in self.scalers:
            yield from _tensors(vars(scaler).values())

    def parameters(self) -> Iterator[torch.Tensor]:
        """Also those that no optimizer has: frozen ones, and averages of trained ones."""
        for module in self.modules:
            yield from _tensors(_own(module, "_parameters").values())


def find() -> TrainingState:
    """Searches the heap, which takes too long to do in every step."""
    kinds = (torch.nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
    found = heap.instances(*kinds)
    return TrainingState(*([x for x in found if issubclass(type(x), kind)] for kind in kinds))


def _own(owner: object, name: str) -> Any:
    """A wrapper or a half-built object may lack it."""
    return vars(owner).get(name, {})


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in list(values) if isinstance(value, torch.Tensor)]


def storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The memory that this rank has of them: a DTensor's shard, a wrapper's parts. May repeat."""
    found = []
    for tensor in tensors:
        if type(tensor) is torch.nn.Parameter or not hasattr(tensor, "__tensor_flatten__"):
            if tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor):
                found.append(tensor.untyped_storage())
        else:
            names, _ = tensor.__tensor_flatten__()
            found += storages(_tensors(getattr(tensor, name) for name in names))
    return found


def parameters_of(owner: object) -> list[torch.Tensor]:
    """An optimizer's or a model's, each once. Anything else has none."""
    if isinstance(owner, Optimizer):
        return [p for group in getattr(owner, "param_groups", ()) for p in group["params"]]
    modules = submodules(owner) if isinstance(owner, torch.nn.Module) else []
    found = _listed(modules, "_parameters")
    return list(dict(zip(map(id, found), found, strict=True)).values())


def tensors_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers. May repeat."""
    modules = submodules(model)
    return _listed(modules, "_parameters") + _listed(modules, "_buffers")


def _listed(modules: list[torch.nn.Module], table: str) -> list[torch.Tensor]:
    tables = filter(None, [module.__dict__.get(table) for module in modules])
    return [tensor for own in tables for tensor in list(own.values()) if tensor is not None]
