"""Follows references from variables, and gives each block of memory to the first that reaches it.

It runs none of the users' code, and remembers objects by their ids, so it keeps none alive.
"""

from __future__ import annotations

import array
import contextlib
import enum
import functools
import io
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from gc import get_referents
from itertools import chain, compress, filterfalse
from operator import not_
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine import frames
from nbdist.engine.groups import heap
from nbdist.engine.memory import graphs
from nbdist.engine.memory.blocks import Block, blocks
from nbdist.engine.memory.graphs import Trust
from nbdist.engine.training import state
from nbdist.wire.codec import main_namespace
from nbdist.wire.memory import HOST, Part

_BUILT_IN = {str, bytes, bytearray, int, float, list, tuple, dict, set, frozenset, deque}
_BUILT_IN |= {array.array, io.BytesIO, io.StringIO}
# Their objects lead to the whole process, and to nothing that is the variable's own.
_CLOSED_PACKAGES = {"nbdist", "IPython", "ipykernel", "ipyparallel", "logging", "asyncio", "zmq"}
_OPEN_MODULES = ("nbdist.values.", "nbdist.spmd.")
_MANY_KEYS = 64
_DATA = (Part.TENSORS, Part.ARRAYS)


class Sort(enum.Enum):
    PLAIN = enum.auto()
    CLOSED = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    MODULE = enum.auto()
    FRAME = enum.auto()
    SAVED = enum.auto()


def is_a(sort: Sort, value: object) -> bool:
    kind: Any = type(value)
    return sort_of(kind) is sort


@functools.lru_cache(4096)
def sort_of(kind: type) -> Sort:
    module = str(kind.__module__)
    if issubclass(kind, (torch.Tensor, torch.UntypedStorage, numpy.ndarray)) or any(
        (c.__module__, c.__name__) == ("cupy", "ndarray") for c in kind.__mro__
    ):
        return Sort.ARRAY
    for kinds, sort in (
        (torch.nn.Module, Sort.MODULE),
        (type, Sort.CLASS),
        (torch._C._autograd.SavedTensor, Sort.SAVED),
        ((FrameType, TracebackType), Sort.FRAME),
        ((ModuleType, CodeType), Sort.CLOSED),
    ):
        if issubclass(kind, kinds):
            return sort
    closed = module.partition(".")[0] in _CLOSED_PACKAGES and not module.startswith(_OPEN_MODULES)
    return Sort.CLOSED if closed and not issubclass(kind, BaseException) else Sort.PLAIN


@dataclass(eq=False)
class Account:
    """One variable's."""

    usual: Part | None = None  # What its tensors are, if it is known.
    sizes: Counter[tuple[str, Part]] = field(default_factory=Counter)  # By device and part.
    viewed: Counter[str] = field(default_factory=Counter)
    graphs: Counter[str] = field(default_factory=Counter)


@dataclass
class _Claim:
    account: Account
    part: Part
    shown: int


class Walk:
    def __init__(self, fenced: Iterable[object], seconds: float, trust: Trust) -> None:
        """`fenced` objects are entered only as roots, so each counts under its own name."""
        self.complete = True
        self._deadline = time.monotonic() + seconds
        namespaces = heap.module_namespaces()
        self._seen = {*map(id, namespaces), id(sys.modules), id(main_namespace()), *map(id, fenced)}
        self._claims: dict[Block, _Claim] = {}
        self._buffers: set[int] = set()
        self._graphs = graphs.Graphs(trust)
        self._trust = trust
        # What a variable holds outright comes before what another keeps by accident.
        self._frames: list[tuple[Account, list[Any]]] = []
        self._results: deque[tuple[Account, torch.Tensor]] = deque()

    def add(self, account: Account, value: object, *, fenced: bool) -> None:
        if fenced:
            self._seen.discard(id(value))
        self._follow(account, [value], None)

    def finish(self) -> None:
        """Fills in the accounts."""
        while self._frames:
            self._follow(*self._frames.pop(0), Part.TRACEBACK)
        while self._results and self._has_time():
            self._follow_graph(*self._results.popleft())
        self._results.clear()
        reach: dict[str, int] = defaultdict(int)
        for block in sorted(self._claims, key=lambda block: (block.start, -block.size)):
            claim, end = self._claims[block], block.start + block.size
            size = end - max(block.start, reach[block.device])  # Two libraries can share memory.
            if size > 0:
                reach[block.device] = end
                is_view = claim.part in _DATA and claim.shown < block.size / 2
                claim.account.sizes[block.device, Part.BASES if is_view else claim.part] += size
                claim.account.viewed[block.device] += claim.shown * is_view

    def _has_time(self) -> bool:
        self.complete &= time.monotonic() < self._deadline
        return self.complete

    def _follow(self, account: Account, level: list[Any], through: Part | None) -> None:
        """A million objects pass through here, so no Python code runs for each."""
        while level and self._has_time():
            level = self._unseen(level)
            level = self._enter_all(account, level, through)

    def _unseen(self, values: list[Any]) -> list[Any]:
        """Most objects have one holder, so they come only once and need not be remembered."""
        values.append([object()])
        values += get_referents(values[-1])
        counts = list(map(sys.getrefcount, values))
        del values[-2:]
        shared = list(map(counts[-1].__lt__, counts))
        several = list(compress(values, shared))
        found = dict(zip(map(id, several), several, strict=True))
        fresh = list(filterfalse(self._seen.__contains__, found))
        self._seen.update(fresh)
        single = list(compress(values, map(not_, shared)))
        if not self._seen.isdisjoint(map(id, single)):  # A root, such as `trainer.model`.
            single = [value for value in single if id(value) not in self._seen]
        return [*single, *map(found.__getitem__, fresh)]

    def _enter_all(self, account: Account, level: list[Any], through: Part | None) -> list[Any]:
        types = list(map(type, level))
        kinds: dict[Sort, set[type]] = defaultdict(set)
        for kind in set(types):
            kinds[sort_of(kind)].add(kind)
        following: list[Any] = []
        for sort, wanted in kinds.items():
            is_all = len(kinds) == 1
            values = level if is_all else list(compress(level, map(wanted.__contains__, types)))
            following += self._enter(account, sort, values, through)
        return following

    def _enter(self, account: Account, sort: Sort, values: list[Any], through: Part | None) -> Any:
        """Returns what the values hold."""
        if sort is Sort.CLOSED:
            return []
        if sort is Sort.CLASS:
            return get_referents(*(c for c in values if vars(c).get("__module__") == "__main__"))
        if sort is Sort.SAVED:
            values = values if self._trust is Trust.ALL else []
            return self._take_saved(account, chain.from_iterable(map(graphs.contents, values)))
        if sort is Sort.FRAME:
            values = frames.ended(values)
            if through is None:
                self._frames.append((account, get_referents(*values)))
                return []
        held = get_referents(*values)
        if sort is Sort.PLAIN:
            account.sizes[HOST, through or Part.OBJECTS] += _python_size(values)
            # The collector skips a dict's keys where all are strings.
            dicts = _of_type(values, {dict})
            held += chain.from_iterable(compress(dicts, map(_MANY_KEYS.__lt__, map(len, dicts))))
        elif sort is Sort.MODULE:
            for module in values:
                self._note_module(account, module, through)
        elif sort is Sort.ARRAY:
            for value in values:
                held += self._take(account, value, through) if self._has_time() else []
        return held

    def _note_module(self, account: Account, module: Any, through: Part | None) -> None:
        own = vars(module)
        self._buffers.update(map(id, list(own.get("_buffers", {}).values())))
        if isinstance(module, DistributedDataParallel) and not own.get("gradient_as_bucket_view"):
            trained = [p for p in state.parameters_of(module) if p.requires_grad]
            for parameter in trained if "reducer" in own else ():  # C++ holds a copy of each.
                account.sizes[str(parameter.device), through or Part.BUCKETS] += parameter.nbytes

    def _take(self, account: Account, value: Any, through: Part | None) -> list[Any]:
        """Returns the Python objects in an array."""
        if not isinstance(value, torch.Tensor):
            self._claim(account, value, through or Part.ARRAYS)
            has_objects = isinstance(value, numpy.ndarray) and value.dtype == object
            return list(value.flat) if has_objects else []
        part = Part.BUFFERS if id(value) in self._buffers else account.usual or Part.TENSORS
        part = Part.WEIGHTS if isinstance(value, torch.nn.Parameter) else part
        self._claim(account, value, through or part)
        with contextlib.suppress(RuntimeError):  # A view whose base has been changed in place.
            if self._trust is not Trust.TENSORS and value.grad_fn is not None:
                self._results.append((account, value))
            has_gradient = self._trust is Trust.ALL and (value.is_leaf or value.retains_grad)
            if has_gradient and value.grad is not None:
                self._claim(account, value.grad, through or Part.GRADIENTS)
        return []

    def _claim(self, account: Account, value: Any, part: Part) -> None:
        # The main thread may be changing it, and some kinds of tensor have no memory to show.
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):
            for block, shown in blocks(value):
                claim = self._claims.setdefault(block, _Claim(account, part, 0))
                is_whole = part in _DATA and shown >= block.size / 2 > claim.shown
                is_better = is_whole or part in (Part.WEIGHTS, Part.GRADIENTS)
                if claim.part in _DATA and is_better:
                    self._claims[block] = _Claim(account, part, shown)
                elif claim.account is account:
                    claim.shown += shown

    def _take_saved(self, account: Account, values: Iterable[Any]) -> list[Any]:
        """Returns those that are no tensors. The tensors' ids last only for this moment."""
        others = []
        for value in values:
            if isinstance(value, torch.Tensor):
                self._claim(account, value, Part.GRAPHS)
            elif value is not None:
                others.append(value)
        return others

    def _follow_graph(self, account: Account, result: torch.Tensor) -> None:
        claimed = len(self._claims)
        others = self._take_saved(account, self._graphs.saved(result.grad_fn))
        self._follow(account, others, Part.GRAPHS)
        new = zip(range(len(self._claims) - claimed), reversed(self._claims), strict=False)
        for device in {block.device for _, block in new}:
            account.graphs[device] += graphs.terms(result.grad_fn)


def _of_type(values: list[Any], kinds: set[Any]) -> list[Any]:
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def _python_size(values: list[Any]) -> int:
    """Only built-in types are asked, since `__sizeof__` may be the user's."""
    counts = Counter(map(type, values))
    others = sum(kind.__basicsize__ * n for kind, n in counts.items() if kind not in _BUILT_IN)
    return others + sum(map(sys.getsizeof, _of_type(values, _BUILT_IN)))
