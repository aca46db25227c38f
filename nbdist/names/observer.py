"""Notices what the notebook assigns, and which of its objects change. Stamps number the calls."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from nbdist.errors import TransferError
from nbdist.names.views import Layout, layout_of
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.values.split import split
from nbdist.wire import definitions, identity, objects, residents, scopes
from nbdist.wire.codec import Namespace, TryAgain, explaining_failure
from nbdist.wire.objects import GONE, Form
from nbdist.wire.outline import Outliner, digest_of
from nbdist.wire.survey import survey
from nbdist.wire.twins import Entry, Table, descendants

EVERY_RANK = -1
_keys = itertools.count(time.time_ns() // 1000)  # Above those of any earlier kernel.
_NONE: frozenset[str] = frozenset()
_SMALL_OBJECTS, _SMALL_BYTES = 1000, 1 << 20


class Code(NamedTuple):
    """What the code in a value uses."""

    reads: frozenset[str] = _NONE
    writes: frozenset[str] = _NONE
    words: frozenset[str] = _NONE
    homes: frozenset[str] = _NONE  # Modules, and classes and functions that stay in theirs.
    classes: frozenset[str] = _NONE  # The notebook's names of its classes.

    @staticmethod
    def union(parts: Iterable[Code]) -> Code:
        return Code(*(_NONE.union(*sets) for sets in zip(Code(), *parts, strict=True)))


class Node(Entry):
    """One of the notebook's mutable objects."""

    __slots__ = ("born", "code", "epoch", "layout", "size")

    def __init__(self, number: int, form: Form, stamp: int) -> None:
        super().__init__(number, form, stamp)
        self.born = stamp
        self.epoch = -1  # When it was last looked at.
        self.size = 0
        self.code: Code | None = None
        self.layout: Layout | None = None  # Of an array.


@dataclass(eq=False)
class Group:
    """Some objects, with all that is inside them."""

    nodes: list[Node]
    key: int = field(default_factory=_keys.__next__)
    stamp: int = 0  # When any of it last changed.
    epoch: int = -1
    code: Code = field(default_factory=Code)
    problem: str = ""  # Why it cannot be sent.
    kept: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.keep_if_small()

    def keep_if_small(self) -> None:
        """The notebook may change an object and then drop it, while a rank still holds its twin."""
        small = (
            len(self.nodes) <= _SMALL_OBJECTS and sum(n.size for n in self.nodes) <= _SMALL_BYTES
        )
        self.kept = [node.get() for node in self.nodes] if small else []

    def is_alive(self) -> bool:
        return any(node.get() is not None for node in self.nodes)


@dataclass(eq=False)
class Look:
    """What one rank, or every rank, would get for a name."""

    key: int
    digest: bytes  # Of the value, with its mutable objects only as numbers.
    group: Group
    root: Node | None
    own: tuple[int, ...]  # The group's numbers, less what is only in an instance's class.
    weights: frozenset[int]
    has_generator: bool
    has_gradient_hook: bool
    _edited: tuple[int, int] = (-1, -1)  # The group's stamp, and the answer for it.

    def edited(self) -> int:
        """When the notebook last changed one of its objects in place, as of the last look."""
        if self._edited[0] != self.group.stamp:
            edits = {n.number: n.version for n in self.group.nodes if n.version > n.born}
            own = (edits[number] for number in edits.keys() & self.own)
            self._edited = self.group.stamp, max(own, default=-1)
        return self._edited[1]


@dataclass(eq=False)
class Binding:
    """A name, from one assignment to the next."""

    mark: Any
    bound: int
    doubt: int = 0  # When it may have been assigned again, to the same object.
    replaced: int = -1  # When all that it held was last replaced in place.
    fetched: int = -1  # When it came from the ranks.
    sources: tuple[int, ...] = ()  # From which.
    epoch: int = -1
    looks: dict[int, Look] = field(default_factory=dict)  # By rank, or for EVERY_RANK.
    problem: str = ""
    failed: int = 0  # Since when it has had the problem.
    whole: Look | None = None  # Of a scattered value, whose slices are kept until it changes.
    slices: dict[int, Any] = field(default_factory=dict)


class Observer:
    def __init__(self, namespace: Namespace, world_size: int) -> None:
        self.namespace = namespace
        self.table: Table[Node] = Table()
        self.bindings: dict[str, Binding] = {}
        self.scattered: set[str] = set()
        self.stamp = 0
        self.epoch = 0  # Grows whenever notebook code may have run.
        self._world_size = world_size
        self._outliner = Outliner(namespace, self.table.by_id, self._number)
        self.form = self._outliner.form

    def value(self, name: str) -> Any:
        return scopes.look_up(name, self.namespace)

    def share(self, name: str, rank: int) -> Any:
        """What that rank gets."""
        value = self.value(name)
        if isinstance(value, PerRank):
            return value.by_rank[rank]
        return self.bindings[name].slices[rank] if name in self.scattered else value

    def current(self, name: str) -> Binding | None:
        """The name's binding, unless the name has since been given another object."""
        binding = self.bindings.get(name)
        return binding if binding and identity.is_marked(self.value(name), binding.mark) else None

    def observe(self, name: str) -> Binding:
        value = self.value(name)
        binding = self.current(name) or Binding(identity.mark(value), self.stamp)
        self.bindings[name] = binding
        if binding.epoch == self.epoch:
            return binding
        try:
            looks = {
                rank: self._look(name, share, binding.looks.get(rank))
                for rank, share in self._shares(name, value, binding).items()
            }
        except TryAgain:
            for node in filter(None, map(self.table.by_id.get, residents.ids())):
                self.table.drop(node)
            self.epoch += 1
            return self.observe(name)
        except TransferError as error:
            newly = binding.looks and not binding.problem
            binding.problem, binding.failed = str(error), self.stamp if newly else binding.failed
        else:
            if any(looks.get(r, old).key != old.key for r, old in binding.looks.items()):
                binding.bound = self.stamp  # As when a new tuple has the address of the old one.
            binding.looks, binding.problem, binding.failed = looks, "", 0
        binding.epoch = self.epoch
        return binding

    def _shares(self, name: str, value: Any, binding: Binding) -> dict[int, Any]:
        if isinstance(value, PerRank):
            return dict(value.by_rank)
        if name not in self.scattered:
            return {EVERY_RANK: value}
        before = binding.whole and (binding.whole.key, binding.whole.group.stamp)
        whole = self._look(name, value, binding.whole)
        if before != (whole.key, whole.group.stamp):
            slices = dict(enumerate(split(value, self._world_size, name)))
            for rank, old in binding.slices.items():
                self._succeed(old, slices[rank])
            binding.slices = slices
        binding.whole = whole
        return binding.slices

    def _succeed(self, old: Any, new: Any) -> None:
        """A new slice counts as the old one, changed, since the rank's objects may hold that."""
        node = self.table.by_id.get(id(old))
        if node is not None and type(old) is type(new) and id(new) not in self.table.by_id:
            self.table.drop(node)
            self.table.add(node, new).epoch = -1

    def _look(self, name: str, value: Any, old: Look | None) -> Look:
        outliner = self._outliner
        with explaining_failure({scopes.shown(name): value}, self.namespace):
            tops = outliner.children = []
            homes = outliner.homes = set()
            digest = digest_of(outliner.summary(value))
            nodes = self._visit(tops)
        has_hook = any(map(_has_gradient_hook, _values(nodes, Form.ARRAY)))
        same = old is not None and old.digest == digest
        if old is not None and same and old.group.nodes == nodes:
            self._sum_up(old.group, homes)
            old.has_gradient_hook = has_hook
            return old
        root = self.table.by_id.get(id(value))
        own = nodes if isinstance(value, type) else _outside_classes(tops)
        look = Look(
            old.key if old is not None and same else next(_keys),
            digest,
            Group(nodes),
            root,
            tuple(node.number for node in own),
            frozenset(
                n.number for n in own if n.form is Form.ARRAY and kinds.is_parameter(n.get())
            ),
            any(map(kinds.is_random_generator, _values(nodes, Form.OPAQUE))),
            has_hook,
        )
        self._sum_up(look.group, homes)
        return look

    def refresh(self, group: Group) -> None:
        """Look again at objects that a rank's own value holds, whatever names they have here."""
        if group.epoch != self.epoch:
            try:
                group.nodes, group.problem = self._visit(group.nodes), ""
            except Exception as error:  # A value's own __reduce__ can raise anything.
                group.problem = str(error)
            self._sum_up(group, ())

    def _sum_up(self, group: Group, homes: Iterable[str]) -> None:
        group.epoch = self.epoch
        group.keep_if_small()
        group.stamp = max([group.stamp, *(node.version for node in group.nodes)])
        codes = {node.code for node in group.nodes if node.code}
        group.code = Code.union([Code(homes=frozenset(homes)), *codes])

    def _visit(self, tops: Iterable[Any]) -> list[Node]:
        found = [node for node in dict.fromkeys(tops) if node.get() is not None]
        seen, inlined = set(found), {}
        for node in found:
            if node.epoch != self.epoch and (parts := self._examine(node)):
                inlined[node] = parts
            for child in node.children:
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        # A part that was numbered after it was hashed would look like a change the next time.
        for node, parts in inlined.items():
            if node.version == self.stamp and not self.table.by_id.keys().isdisjoint(parts):
                node.digest = b""
                self._examine(node)
                found += [child for child in dict.fromkeys(node.children) if child not in seen]
                seen.update(node.children)
        return found

    def _examine(self, node: Node) -> list[int]:
        """Returns the ids of the parts that it hashed with the object."""
        outliner, value = self._outliner, node.get()
        if value is None:
            return []
        children = outliner.children = []
        outliner.inlined = []
        homes = outliner.homes = set()
        outliner.size = 0
        outline = outliner.outline(value, node.form)
        digest = outline if node.form is Form.ARRAY else digest_of(outline)
        if node.form is Form.ARRAY:
            node.layout = layout_of(value)
        if digest != node.digest:
            node.code = self._code(value, node.form, homes)
            node.version = self.stamp if node.digest else node.version
            node.digest, node.size = digest, outliner.size
        node.children, node.epoch = tuple(children), self.epoch
        return outliner.inlined

    def _code(self, value: Any, form: Form, homes: set[str]) -> Code | None:
        if form is not Form.CODE:
            return Code(homes=frozenset(homes)) if homes else None
        if type(value) is FunctionType:
            return Code(*definitions.globals_of(value.__code__), frozenset(homes))
        found = survey(value, self.namespace)  # Also what dataclasses and the like keep for it.
        used = (found.reads, found.writes, found.words, found.homes, found.named_classes)
        return Code(*map(frozenset, used))

    def _number(self, value: Any, form: Form) -> Node:
        return self.table.add(Node(next(_keys), form, self.stamp), value)

    def take_as_old(self, name: str, bound: int = 0) -> None:
        """The ranks have just assigned this name, so what the notebook has now came before."""
        if (value := self.value(name)) is not GONE and self.current(name) is None:
            self.bindings[name] = Binding(identity.mark(value), bound)

    def last_seen(self, name: str) -> Any:
        """The object that the name had at the last look, or GONE."""
        binding = self.bindings.get(name)
        if binding is None or identity.is_marked(self.value(name), binding.mark):
            return self.value(name) if binding else GONE
        if type(binding.mark) is tuple:
            return binding.mark[0]
        look = binding.looks.get(EVERY_RANK)
        value = look and look.root and look.root.get()
        return GONE if value is None else value

    def assigned(self, name: str, *, surely: bool) -> None:
        """The notebook's code assigned it, perhaps the same object, which no look could tell."""
        if binding := self.bindings.get(name):
            if binding.fetched >= 0 and self.current(name) and kinds.is_module(self.value(name)):
                return  # As in `model = model.cpu()`, though the ranks' is in a wrapper.
            if surely or self.current(name) is None:
                binding.bound = self.stamp + 1
            else:
                binding.doubt = self.stamp + 1

    def replaced(self, value: Any) -> None:
        for name, binding in self.bindings.items():
            if self.value(name) is value:
                binding.replaced = self.stamp + 1

    def wrote(self, value: Any, key: Any, surely: bool, *, inside: bool) -> None:
        """The same for a key of an object, or with `inside`, of objects somewhere in it.

        The key `...` stands for all of them.
        """
        top = self.table.by_id.get(id(value))
        if top is None:
            return
        if not inside and key is not ... and not (_is_keyed(top) or _has_key(top, key)):
            key, surely = ..., False
        nodes = _outside_classes([top])[:_SMALL_OBJECTS] if inside else [top]
        if inside and key is ... and kinds.is_model(value):  # A metric may keep lists.
            nodes = [node for node in nodes if node.form is Form.ARRAY]
        elif inside and key is ... and (kinds.is_optimizer(value) or kinds.is_scheduler(value)):
            nodes = [node for node in nodes if not kinds.is_parameter(node.get())]
        for node in nodes:
            if node is not top and node.size > _SMALL_BYTES:  # It is not sent on a guess.
                continue
            if not inside or key is ... or _has_key(node, key):
                node.version, written = self.stamp + 1, node.written or {}
                is_sure = surely or written.get(key) == (node.version, True)
                node.written = {**written, key: (node.version, is_sure)}

    def set_mode(self, model: Any, surely: bool) -> None:
        """The notebook called its `train` or `eval`."""
        for node in descendants(filter(None, [self.table.by_id.get(id(model))])):
            if kinds.is_module(node.get()):
                self.wrote(node.get(), "training", surely, inside=False)

    def sweep(self) -> None:
        """Let go of what the notebook has deleted."""
        stale = [name for name in self.bindings if self.current(name) is None]
        looks = [look for name in stale for look in self.bindings.pop(name).looks.values()]
        roots = [look.root for look in looks if look.root]
        del looks
        self.table.sweep(surely=bool(roots))
        if roots:
            self.table.sweep_cycles(roots, list(self.namespace.values()))


def _values(nodes: list[Node], form: Form) -> list[Any]:
    return [node.get() for node in nodes if node.form is form]


def _is_keyed(node: Node) -> bool:
    return node.get() is not None and (
        node.form in (Form.KEYED, Form.CODE) or type(node.get()) is list
    )


def _has_key(node: Node, key: Any) -> bool:
    if node.form is Form.ARRAY:
        return key == objects.REQUIRES_GRAD and kinds.is_tensor(node.get())
    if node.form is Form.OPAQUE:
        return any(own == key for _, own in objects.settings_of(node.get()))
    return _is_keyed(node) and node.form is not Form.ITEMS and key in objects.contents(node.get())


def _outside_classes(tops: Iterable[Any]) -> list[Node]:
    return descendants(tops, lambda node: node.form is not Form.CODE or not _is_class(node))


def _is_class(node: Node) -> bool:
    return isinstance(node.get(), type)


def _has_gradient_hook(value: Any) -> bool:
    return kinds.is_tensor(value) and bool(
        value._backward_hooks or value._post_accumulate_grad_hooks
    )
