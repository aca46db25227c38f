"""A rank's twins of the notebook's objects: how each was when it came, and whether it still is."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from typing import Any

from nbdist.engine.names import samples
from nbdist.values import kinds
from nbdist.wire import objects, scopes
from nbdist.wire.codec import Namespace
from nbdist.wire.objects import ATOMS, Form
from nbdist.wire.offers import GLANCE_BYTES, GLANCE_OBJECTS
from nbdist.wire.outline import Outliner, digest_of, inert_digest
from nbdist.wire.twins import NEAR, Entry, Table, reach

_KEYS = 1024  # A larger dict or list is not compared key by key, and a glance sees only its ends.
_SAMPLED_ARRAYS = 32
_CONTAINERS: tuple[type[Any], ...] = (dict, list, set, deque)
_EMPTY = (digest_of({}), digest_of([]))
_NONE: frozenset[int] = frozenset()
UNPICKLABLE = b"unpicklable"
SEARCH = 50_000  # How many objects to look through for a model.


class Twin(Entry):
    __slots__ = (
        "base",
        "behind",
        "count",
        "faults",
        "former",
        "is_changed",
        "name",
        "pages",
        "sample",
        "settings",
        "unsampled",
        "was",
        "worked",
    )

    def __init__(self, number: int, form: Form, version: int, name: str) -> None:
        super().__init__(number, form, version)
        self.name = name  # What to call it, or what it is in.
        self.base: dict[Any, Any] | None = None  # Its outline as the notebook has it, if keyed.
        self.settings: dict[objects.Place, Any] = {}  # The same for an opaque one.
        self.count: Any = None  # A tensor's own count of its changes, or a frame's hash.
        self.sample: Any = None  # Of an object that is too large to hash after every call.
        self.unsampled = 0  # Its bytes in large arrays in the host's memory.
        self.pages = self.faults = 0  # Its own pages in those, as of so many page faults.
        self.is_changed = False  # The notebook has been told so.
        self.former: tuple[Twin, ...] = ()  # Those that it took the place of.
        self.was: tuple[int, ...] = ()  # Its numbers before another took its place.
        self.behind: frozenset[int] = _NONE  # Its numbers whose objects a fetch did not update.
        self.worked = False  # It is the rank's work, though the notebook's is now equal to it.

    @property
    def is_disguised(self) -> bool:
        """The notebook fetched it in another form: whole, or without the wrappers in it."""
        return self.keeps is not None

    def numbers(self) -> tuple[int, ...]:
        """Of the notebook's objects whose changes matter to it."""
        return self.was or (self.number, *self.aliases)


class Copies:
    def __init__(self, namespace: Namespace) -> None:
        self.table: Table[Twin] = Table()
        self.table.dropped = []
        self._namespace = namespace
        self.outliner = Outliner(namespace, self.table.by_id, lambda value, form: None)

    def add(self, number: int, version: int, value: Any, name: str) -> Twin:
        """Call `settle` once all that is inside it has been added too."""
        return self.table.add(Twin(number, self.outliner.form(value), version, name), value)

    def add_own(self, value: Any, name: str) -> Twin:
        """For an object that the rank made, and that the notebook has yet to number."""
        twin = self.add(-id(value), 0, value, name)
        twin.worked = True
        return twin

    def of(self, numbers: Iterable[int]) -> list[Twin]:
        return list(filter(None, map(self.table.by_number.get, numbers)))

    def among(self, inside: Mapping[int, Any]) -> list[Twin]:
        """The twins among these objects, and those whose memory any of them views."""
        by_id = self.table.by_id
        found = [by_id[key] for key in inside.keys() & by_id.keys()]
        views = (item for key, item in inside.items() if key not in by_id)
        if starts := sorted(span[0] for span in map(_memory, views) if span):
            for twin in list(by_id.values()):
                span = twin.form is Form.ARRAY and _memory(twin.get())
                if span and bisect.bisect_left(starts, span[0]) < bisect.bisect_left(
                    starts, span[1]
                ):
                    found.append(twin)
        return found

    def outline(self, value: Any, form: Form) -> Any:
        outliner = self.outliner
        outliner.children, outliner.inlined, outliner.homes, outliner.size = [], [], set(), 0
        try:
            return outliner.outline(kinds.local_part(value) if form is Form.ARRAY else value, form)
        except Exception:  # The rank has put something in it that cannot be pickled.
            return UNPICKLABLE

    def digest(self, value: Any, form: Form) -> bytes:
        outline = self.outline(value, form)
        return outline if form is Form.ARRAY else digest_of(outline)

    def digest_among(self, value: Any, new: Mapping[int, int]) -> bytes:
        """Of an opaque object, as it will be once the objects with these ids have these numbers."""
        inside = reach([value], NEAR).keys() & new.keys()
        coming: Any = {key: Entry(new[key], Form.VALUE, 0) for key in inside}
        known: Any = ChainMap(self.table.by_id, coming)
        outliner = Outliner(self._namespace, known, lambda value, form: None)
        with contextlib.suppress(Exception):  # Its `__getstate__` may raise.
            return digest_of(outliner.outline(value, Form.OPAQUE))
        return UNPICKLABLE

    def settle(self, twin: Twin, digest: bytes = b"") -> None:
        """It is now as the notebook has it."""
        value, twin.is_changed = twin.get(), False
        if twin.form is Form.ARRAY:
            twin.digest = digest or self.digest(value, twin.form)
            twin.count, twin.sample = samples.count(value), samples.sample(value)
            twin.unsampled = samples.unsampled_bytes(value)
            return
        twin.settings = objects.settings_of(value) if twin.form is Form.OPAQUE else {}
        if twin.form is Form.OPAQUE and scopes.is_users_class(type(value)):
            # Its `__getstate__` may do anything, so it runs only once its surface has changed.
            is_as_sent = digest and not self._own_containers(value)
            twin.digest = digest if is_as_sent else self.digest(value, twin.form)
            twin.sample = self._surface(value)
            return
        self.rebase(twin, self.outline(value, twin.form))
        twin.children = tuple(self.outliner.children)
        if twin.form is Form.OPAQUE:
            is_large = self.outliner.size > GLANCE_BYTES
            arrays = samples.arrays_in(value) if is_large else []
            twin.sample = samples.sample_parts(value) if is_large else None
            twin.count = samples.hash_memory(arrays)
            twin.unsampled = sum(array.nbytes for array in arrays)
        elif isinstance(value, (list, dict, set)):
            twin.sample = self._ends(value) if len(value) > _KEYS else None

    def rebase(self, twin: Twin, outline: Any) -> None:
        twin.digest = digest_of(outline)
        twin.base = by_key(outline, twin) if len(outline) <= _KEYS else None

    def _own_containers(self, value: Any) -> list[Any]:
        """Those among its attributes that have no twin, as when `__setstate__` made them."""
        found = (x for x in objects.attributes(value).values() if type(x) in (dict, list, set))
        return [item for item in found if id(item) not in self.table.by_id]

    def _surface(self, value: Any) -> list[bytes]:
        """Its attributes, and the items of a container that it extends. None of its code runs."""
        parts: list[Any] = [objects.attributes(value)]
        if self.outliner.form(value) is Form.OPAQUE:
            parts += self._own_containers(value)
        parts += [list(base.__iter__(value)) for base in _CONTAINERS if isinstance(value, base)]
        parts += [list(dict.values(value))] if isinstance(value, dict) else []
        return [self._ends(p) if len(p) > _KEYS else self.digest(p, Form.ITEMS) for p in parts]

    def _ends(self, value: Any) -> bytes:
        items = value.values() if isinstance(value, dict) else value
        last = () if isinstance(value, set) else itertools.islice(reversed(items), 64)
        ends = [len(value), *itertools.islice(items, 64), *last]
        return self.digest(ends, Form.ITEMS)

    def glimpse(self, value: Any) -> list[Any]:
        """For a value with no twins: something that a glance finds changed when it is."""
        if self.outliner.form(value) in (Form.VALUE, Form.OPAQUE, Form.CODE):
            return [inert_digest(value) or id(value)]
        found: list[Any] = [id(value)]
        for part in reach([value], GLANCE_OBJECTS).values():
            if (form := self.outliner.form(part)) is Form.ARRAY:
                found.append((samples.count(part), samples.sample(part)))
            elif form in (Form.ITEMS, Form.KEYED):
                found.append(self._surface(part))
        return found

    def differs(self, twin: Twin) -> bool:
        """Whether the rank has changed it. This hashes all of it."""
        return (value := twin.get()) is not None and self.digest(value, twin.form) != twin.digest

    def is_work(self, twin: Twin) -> bool:
        return twin.worked or self.differs(twin)

    def differs_only_in_mode(self, twin: Twin) -> bool:
        if twin.worked or not kinds.is_module(layer := twin.get()):
            return False
        own = vars(layer)
        own["training"] = not (mode := own["training"])  # A copy would have another outline.
        try:
            return not self.differs(twin)
        finally:
            own["training"] = mode

    def glance(self, groups: list[list[Twin]], spare_bytes: float, *, uncounted: bool) -> set[int]:
        """Those that have newly changed, as far as a few microseconds for each can tell.

        A sample misses a small write, so `spare_bytes` of NumPy's memory are hashed whole, and so
        is whatever has new pages. Tensors are included if the call can make `uncounted` writes.
        """
        found, array = [], Form.ARRAY
        share = max(GLANCE_OBJECTS // max(len(groups), 1), 16)
        for group in groups:
            arrays = list(filter(_is_unchanged, (t for t in group if t.form is array)))
            full = (t for t in group if t.form is not array and not _is_still_empty(t))
            others = filter(_is_unchanged, full)
            sampled = arrays[:: len(arrays) // _SAMPLED_ARRAYS + 1]
            new = [twin for twin in arrays if samples.count(twin.get()) != twin.count]
            new += [twin for twin in sampled if samples.sample(twin.get()) != twin.sample]
            new += filter(self._seems_changed, itertools.islice(others, share))
            for twin in new:
                twin.is_changed = True
            found += new
        large = {twin: twin.unsampled for group in groups for twin in group if twin.unsampled}
        large = {t: size for t, size in large.items() if uncounted or not kinds.is_tensor(t.get())}
        for twin in sorted(filter(_is_unchanged, large), key=large.__getitem__):
            spare_bytes -= twin.unsampled
            if (spare_bytes >= 0 or _has_new_pages(twin)) and self._has_new_bytes(twin):
                twin.is_changed = True
                found.append(twin)
        for twin in large:  # Only now, since looking may itself cause some.
            twin.faults = samples.page_faults()
        return {number for twin in found for number in (twin.number, *twin.aliases)}

    def changed_attributes(self, twins: Iterable[Twin]) -> dict[int, frozenset[str]]:
        """The plain ones of a model's first layers, such as `training`, which no load brings."""
        layers = (t for t in twins if t.is_changed and t.base and kinds.is_module(t.get()))
        found = {}
        for twin in itertools.islice(layers, GLANCE_OBJECTS):
            base, now = twin.base or {}, vars(twin.get()).items()
            plain = ((key, value) for key, value in now if type(value) in ATOMS and key[0] != "_")
            found[twin.number] = frozenset(k for k, value in plain if base.get(k, value) != value)
        return found

    def _seems_changed(self, twin: Twin) -> bool:
        if twin.sample is None:
            return self.differs(twin)
        if twin.form is not Form.OPAQUE:
            return bool(self._ends(twin.get()) != twin.sample)
        is_users = scopes.is_users_class(type(value := twin.get()))
        before = twin.sample
        twin.sample = self._surface(value) if is_users else samples.sample_parts(value)
        return before != twin.sample and self.differs(twin)

    def _has_new_bytes(self, twin: Twin) -> bool:
        if twin.form is Form.ARRAY:
            return self.differs(twin)
        before, twin.count = twin.count, samples.hash_memory(samples.arrays_in(twin.get()))
        return before != twin.count and self.differs(twin)

    def is_trained(self, values: Iterable[Any]) -> bool:
        """Whether these hold a model or an optimizer with tensors of the rank's own making."""
        inside = reach(values, SEARCH).values()
        if not (has_weights(inside) or any(map(kinds.is_parameter, inside))):
            return False
        twins = [self.table.by_id.get(id(item)) for item in inside if kinds.is_tensor(item)]
        return any(twin is None or self.is_work(twin) for twin in twins)

    def take_dropped(self) -> frozenset[int]:
        dropped, self.table.dropped = self.table.dropped or [], []
        return frozenset(number for number in dropped if number not in self.table.by_number)


def _is_unchanged(twin: Twin) -> bool:
    return not twin.is_changed and twin.get() is not None


def _has_new_pages(twin: Twin) -> bool:
    if twin.faults == samples.page_faults():
        return False
    arrays = [twin.get()] if twin.form is Form.ARRAY else samples.arrays_in(twin.get())
    before, twin.pages = twin.pages, samples.own_pages(filter(None, map(_memory, arrays)))
    return before != twin.pages


def _is_still_empty(twin: Twin) -> bool:
    """Most of a model's objects are empty tables of hooks."""
    return twin.digest in _EMPTY and not twin.get()


def has_weights(inside: Iterable[Any]) -> bool:
    others = (item for item in inside if type(item) not in (dict, list, tuple))
    return any(kinds.is_optimizer(item) or kinds.is_model(item) for item in others)


def by_key(outline: Any, twin: Twin) -> dict[Any, Any] | None:
    """None for an object that cannot be changed a key at a time."""
    if type(outline) is dict:
        return dict(outline)
    return dict(enumerate(outline)) if type(twin.get()) is list else None


def _memory(array: Any) -> tuple[int, int] | None:
    """Where an array's bytes begin and end."""
    kind = type(array)
    if kind is dict or kind is list:
        return None
    with contextlib.suppress(RuntimeError, ValueError):  # A sparse or lazy tensor.
        if kinds.is_tensor(array := kinds.local_part(array)):
            return array.data_ptr(), array.data_ptr() + array.nbytes
        if kinds.is_ndarray(array):
            return array.ctypes.data, array.ctypes.data + array.nbytes
    return None


def inside_of(value: Any, form: Form) -> list[Any]:
    """What is directly in an object, or in a change's body."""
    if form is Form.ARRAY:
        return []
    found = objects.attributes(value) if form is Form.OPAQUE else objects.contents(value)
    return list(found.values() if type(found) is dict else found)
