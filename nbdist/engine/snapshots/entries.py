"""What a snapshot takes: an entry for each model, optimizer and so on that the variables reach.

An entry has tensors that are loaded in place, by key, and a pickle of the rest.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from nbdist.engine.snapshots import holders, trainers, unsaved
from nbdist.engine.snapshots.bindings import Binding
from nbdist.engine.snapshots.generators import generator_digests, generator_state, global_generators
from nbdist.engine.snapshots.packing import Pickled, Table, Target, digest_heads, is_storable
from nbdist.engine.snapshots.scope import (
    GENERATOR,
    MODEL,
    OBJECT,
    OPTIMIZER,
    PROGRESS,
    VALUE,
    Item,
    Owner,
    Scope,
    assignable,
    is_flattened,
    is_within,
    kind_of,
)
from nbdist.engine.snapshots.team import describe
from nbdist.engine.training import counters, state, wrappers
from nbdist.engine.training.state import Layout
from nbdist.errors import SpecError
from nbdist.wire.catalog import variable_of

WEIGHT, STATE, GROUP = "weight", "state", "group"  # The first word of an optimizer's keys.
_FEW = 4096
Outline = list[tuple[tuple[str, str] | None, tuple[int, ...] | None]]


class Entry(NamedTuple):
    name: str
    kind: str
    class_name: str
    aliases: tuple[str, ...]  # The other variables, and places in a list or dict, that were it.
    trainer: str  # The name of the one that holds it.
    is_replicated: bool
    tensors: dict[Any, int]
    rest: Pickled
    is_vital: bool = False  # A model that an optimizer trains, or that the user named.
    owner: Owner | None = None
    bindings: tuple[Binding, ...] = ()  # Of a plain variable.
    shares: tuple[holders.Share, ...] = ()  # Likewise.
    marks: unsaved.Marks | None = None  # Of an object with a `state_dict`.


class SavedModel(NamedTuple):
    extra: dict[str, Any]  # What its `state_dict` has beside parameters and buffers.
    had_gradients: bool
    is_new: bool  # Its DDP has yet to take a step.
    sends_buffers: bool  # Its DDP's next pass starts from rank 0's.


class SavedOptimizer(NamedTuple):
    """Without the tensors that are loaded in place."""

    state: dict[int, dict[Any, Any]]  # By its parameter's place.
    shared: dict[Any, Any]
    groups: list[dict[str, Any]]
    parameters: Outline
    had_gradients: bool
    steps: int
    on_cpu: bool


class Capture:
    """The entries of one snapshot on one rank. Their tensors are still the live ones."""

    def __init__(self, scope: Scope) -> None:
        self.table = Table()
        self.entries: list[Entry] = []
        self.models: dict[str, Any] = {}
        self.random = b""
        self.other_generators: dict[str, bytes] = {}  # Digests of those that `only` leaves out.
        self.contents: dict[str, list[str]] = {}  # Of the named objects that go part by part.
        self.notes: list[str] = []
        self.step_counts: dict[str, int] = {}  # By optimizer.
        self.joint: list[str] = []  # The entries that are replicated or sharded.
        self._trained: dict[str, list[int]] = {}  # By entry: unsharded weights and their state.
        self.scope = scope

    def add_all(self, items: Iterable[Item], only: Sequence[str] | None = None) -> None:
        self.random = pickle.dumps(list(map(generator_state, global_generators())))
        for item in items:
            try:
                self._add(item, is_named=only is not None)
            except Exception as error:
                why = f"`{item.name}` cannot be saved ({describe(error)})"
                # Loaders and the like often have a `state_dict` that only some settings allow.
                if item.kind not in (OBJECT, GENERATOR, VALUE) or item.name in (only or ()):
                    raise SpecError(f"{why}; name the other variables with --only") from error
                self.notes.append(f"{why}, and is left out")
        if only is not None:
            others = (x for x in self.scope.generators() if x.name not in only)
            shuffles = {id(item.value) for item in self.scope.shuffles}
            self.other_generators = generator_digests(
                x for x in others if id(x.value) not in shuffles
            )
        for name in set(only or ()) - {entry.name for entry in self.entries}:
            if self.scope.has(name) and kind_of(value := self.scope.evaluate(name)) == VALUE:
                self.contents[name] = list(assignable(name, value))

    def add_again(self, entry: Entry, value: Any) -> None:
        """An earlier snapshot's plain entry, with the value that it has now."""
        if not any(own.kind == VALUE and is_within(entry.name, own.name) for own in self.entries):
            with contextlib.suppress(Exception):  # It has become something that does not pickle.
                self.entries.append(entry._replace(rest=self.table.pickle(value)))
                self._trained[entry.name] = []

    @property
    def local(self) -> tuple[str, ...]:
        """The objects that only a function's variables reach."""
        objects = (entry for entry in self.entries if entry.kind != VALUE)
        lasting = self.scope.lasting
        return tuple(
            entry.name
            for entry in objects
            if variable_of(entry.name) not in lasting
            and not (entry.owner and entry.owner.global_name)
        )

    @functools.cached_property
    def comparable(self) -> dict[str, list[int]]:
        """The tensors that other ranks may have too. Each counts for one entry."""
        found, taken = {}, set[int]()
        for entry in sorted(self.entries, key=lambda e: (not e.is_replicated, e.name)):
            if own := [i for i in dict.fromkeys(self._trained[entry.name]) if i not in taken]:
                found[entry.name] = own
                taken.update(own)
        return found

    def samples(self) -> dict[str, bytes]:
        """They tell most entries that differ apart, at no cost."""
        return {name: self.table.sample(own[-1]) for name, own in self.comparable.items()}

    def plain_digests(self) -> dict[str, bytes]:
        found = {}
        for name, own in ((e.name, e.rest) for e in self.entries if e.kind == VALUE):
            heads = digest_heads(self.table.tensors[i] for i in (*own.tensors, *own.buffers))
            found[name] = xxhash.xxh3_64_digest(own.data + heads)
        return found

    def has_nan(self) -> bool:
        """One spreads to all weights in a step or two, so a few tell."""
        few = (self.table.flat(own[0])[:_FEW] for own in self.comparable.values())
        return any(t.isnan().any() for t in few if t.is_floating_point() and t.itemsize > 1)

    def digests(
        self, names: Iterable[str], targets: Mapping[int, Target] | None = None
    ) -> dict[str, bytes]:
        return {name: self.table.digest(self.comparable[name], targets or {}) for name in names}

    def _add(self, item: Item, *, is_named: bool) -> None:
        """Nothing is added for an object with no state, such as a loss function."""
        core = state.unwrap(item.value)
        tensors: dict[Any, Any] = {}
        owners: dict[Any, Any] = {}  # For each trained tensor's key, its parameter.
        rest: Any
        if item.kind == MODEL:
            tensors, extra = self.scope.model_state(item.name, item.value)
            owners = {k: t for k, t in tensors.items() if isinstance(t, torch.nn.Parameter)}
            if not tensors and not extra:
                return
            rest = SavedModel(extra, _have_gradients(core), *self._ddp_state(item.value))
        elif item.kind == OPTIMIZER:
            tensors, owners, rest = self._optimizer(item.name, core)
        elif item.kind == GENERATOR:
            rest = generator_state(core)
        elif item.kind == PROGRESS and (resume := core.pending):
            rest = resume.progress
            for entry in resume.waiting:
                self._carry(entry, resume, item.trainer)
        elif item.kind == PROGRESS:
            rest = trainers.Progress(core.is_unfinished, core.position())
        elif item.kind == VALUE:
            rest = item.value
        elif (rest := core.state_dict()) is None or (isinstance(rest, dict) and not rest):
            return
        pickled = self.table.pickle(rest)
        indices = {key: self.table.add(tensor) for key, tensor in tensors.items()}
        distinct = {id(parameter): parameter for parameter in owners.values()}
        layouts = {key: self.scope.named.layout(p) for key, p in distinct.items()}
        whole = (key for key, p in owners.items() if layouts[id(p)] is not Layout.SHARDED)
        self.models.update({item.name: core} if item.kind == MODEL else {})
        self._trained[item.name] = [indices[key] for key in whole]
        self._trained[item.name] += pickled.tensors * item.is_shadow
        self.joint += [item.name] * any(layout is not Layout.OWN for layout in layouts.values())
        is_variable = item.kind == VALUE and item.name.isidentifier()
        self.entries.append(
            Entry(
                item.name,
                item.kind,
                type(core).__name__,
                self.scope.aliases(item),
                item.trainer,
                set(layouts.values()) == {Layout.REPLICATED},
                indices,
                pickled,
                item.kind == MODEL and (is_named or self.scope.named.is_trained(core)),
                self.scope.owner(item.name),
                self.scope.stack.bindings(item.name) if is_variable else (),
                holders.find(self.scope, item.name, item.value) if item.kind == VALUE else (),
                None if item.kind in (VALUE, GENERATOR, PROGRESS) else unsaved.marks(core),
            )
        )

    def _carry(self, entry: Entry, resume: trainers.Resume, trainer: str) -> None:
        """A trainer that has not started since a rollback will go on from this."""
        table, unpacker = self.table, resume.unpacker
        kept = {i: unpacker.read(i) for i in (*entry.tensors.values(), *entry.rest.tensors)}
        for index, tensor in kept.items():
            table.stored[table.add(tensor)] = unpacker.stored[index]
        name, rest = trainer + entry.name.removeprefix(resume.name), unpacker.load(entry.rest, kept)
        tensors = {key: table.add(kept[index]) for key, index in entry.tensors.items()}
        carried = entry._replace(
            name=name, trainer=trainer, tensors=tensors, rest=table.pickle(rest)
        )
        self.entries = [*(other for other in self.entries if other.name != name), carried]
        self._trained[name] = []
        if isinstance(rest, SavedOptimizer):
            self.step_counts[name] = rest.steps

    def _ddp_state(self, model: Any) -> tuple[bool, bool]:
        for ddp in self.scope.ddp_wrappers(model):
            is_new = not (wrappers.has_rebuilt_buckets(ddp) or self._has_stepped(ddp))
            return is_new, ddp.require_forward_param_sync
        return False, True

    def _has_stepped(self, model: Any) -> bool:
        return _have_gradients(model) or self.scope.has_stepped(model)

    def _optimizer(
        self, name: str, optimizer: Any
    ) -> tuple[dict[Any, Any], dict[Any, Any], SavedOptimizer]:
        parameters = state.parameters_of(optimizer)
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        tensors = loose_weights(parameters, self.scope)
        owners = dict(tensors)

        def split(values: Mapping[Any, Any], word: str, place: int) -> dict[Any, Any]:
            rest = {}
            for key, value in values.items():
                if not is_storable(value):
                    rest[key] = value
                    continue
                tensors[word, place, key] = value
                if word == STATE:
                    owners[word, place, key] = parameters[place]
            return rest

        entries = dict(optimizer.state)
        by_place = sorted((places[id(p)], e) for p, e in entries.items() if id(p) in places)
        own_count = by_place[0][1].get("step", 0) if by_place else 0  # A compiled step has it.
        self.step_counts[name] = counters.steps(optimizer) or int(own_count)
        rest = SavedOptimizer(
            {place: split(entry, STATE, place) for place, entry in by_place},
            {key: value for key, value in entries.items() if not isinstance(key, torch.Tensor)},
            [
                split({**group, "params": len(group["params"])}, GROUP, number)
                for number, group in enumerate(optimizer.param_groups)
            ],
            outline(parameters, self.scope),
            _have_gradients(optimizer),
            counters.steps(optimizer),
            all(parameter.is_cpu for parameter in parameters),
        )
        return tensors, owners, rest


def loose_weights(parameters: list[torch.Tensor], scope: Scope) -> dict[Any, Any]:
    """An optimizer's parameters that no model has."""
    return {
        (WEIGHT, place): parameter
        for place, parameter in enumerate(parameters)
        if id(parameter) not in scope.named.weights and not is_flattened(parameter)
    }


def outline(parameters: list[torch.Tensor], scope: Scope) -> Outline:
    """Which each parameter is, and its shape."""
    return [
        (scope.labels.get(id(p)), None if is_flattened(p) else tuple(p.shape)) for p in parameters
    ]


def _have_gradients(owner: object) -> bool:
    return any(p.is_leaf and p.grad is not None for p in state.parameters_of(owner))
