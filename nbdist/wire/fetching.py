"""What crosses in a fetch, and the decisions that the ranks and the notebook must make alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from types import FunctionType
from typing import Any, NamedTuple

from nbdist.devices.selection import name_ranks
from nbdist.values import kinds
from nbdist.wire import objects
from nbdist.wire.frozen import frozen
from nbdist.wire.objects import ATOMS, Form
from nbdist.wire.offers import Path
from nbdist.wire.outline import stands_alone

_PARTS, _ITEMS = 50_000, 2000  # A longer list is data, whose items are not followed one by one.
_STATE_DEPTH = 2
ENCLOSED = "__getstate__"  # In the way to a part that its holder's `__setstate__` may look at.


@frozen
class Summary:
    """One rank's value of a name."""

    digest: bytes = b""  # Of all but its shards.
    shards: bytes = b""
    layout: tuple[Any, ...] = ()  # The shapes of the sharded tensors, as they are gathered.
    peers: frozenset[int] = frozenset()  # The ranks that have the shards.
    problem: str = ""
    uses: frozenset[str] = frozenset()  # The constants and definitions that its code reads.
    attributes: dict[str, bytes] = field(
        default_factory=dict
    )  # Of a model, where it may collect results.


Summaries = dict[int, dict[str, Summary]]


class Part(NamedTuple):
    """A mutable object in a fetched value."""

    value: Any
    numbers: tuple[int, ...]  # Of the notebook's objects that it is the twin of.
    body: Any = None  # A class's attributes, which a pickle leaves out where the class is known.


@frozen
class Answer:
    summaries: dict[str, Summary]
    buffers: Sequence[Any] = ()  # A pickle of two dicts by name: values, and their parts by path.
    linked: frozenset[str] = frozenset()  # Its globals, as against a running function's locals.
    worked: frozenset[str] = frozenset()
    in_a_job: bool = False
    known: Sequence[str] = field(default_factory=tuple)  # All its names, if it lacks one.
    disputed: frozenset[str] = frozenset()  # It keeps these against a change of the notebook's.


@frozen
class Variable:
    """A row of `%nbdist who`, for one rank."""

    name: str
    kind: str
    size: str
    device: str
    stamp: int  # The notebook's assignments up to this one are old news to it.
    changed: bool  # Since the notebook sent it or fetched it.
    disputed: bool
    digest: bytes | None  # For a value that is small enough to compare.


def owners(summaries: Summaries, name: str, ranks: Iterable[int]) -> list[int]:
    return [rank for rank in ranks if name in summaries.get(rank, ())]


def senders(summaries: Summaries, name: str, ranks: Iterable[int]) -> list[int]:
    """One rank if all that have the name agree, or else each of them."""

    def identity(rank: int) -> tuple[bytes, ...]:
        own = summaries[rank][name]
        return own.digest, *(summaries[peer][name].shards for peer in sorted(own.peers))

    have = owners(summaries, name, ranks)
    return have[:1] if len(set(map(identity, have))) == 1 else have


def own_attributes(summaries: Summaries, name: str, ranks: Sequence[int]) -> list[str]:
    """Those in which the replicas of a model differ."""
    found = [summaries[rank][name].attributes for rank in ranks]
    return [key for key in sorted(set().union(*found)) if len({f.get(key) for f in found}) > 1]


def obstacle(summaries: Summaries, names: Iterable[str]) -> str:
    """Why these cannot be fetched. Unequal collectives could end the ranks, so this comes first."""
    for name in names:
        found = {rank: summaries[rank][name] for rank in owners(summaries, name, summaries)}
        for own in found.values():
            if own.problem:
                return own.problem
            if missing := own.peers - found.keys():
                return f"`{name}` is sharded, and the part on {name_ranks(sorted(missing))} is lost"
            if any(found[peer].layout != own.layout for peer in own.peers):
                return f"the shards of `{name}` do not fit together; fetch its parts one by one"
    return ""


def same(value: Any) -> Any:
    """Lets one object be pickled as another."""
    return value


def parts(
    value: Any,
    form_of: Callable[[Any], Form],
    real: Callable[[Any], Any] = same,
    shown: Callable[[Any], Any] = same,
    *,
    enclosed: bool = False,
) -> dict[Path, Any]:
    """The mutable objects in a value, each by the first way to it. Equal values have equal ways.

    With `enclosed`, also those to which only another object's own pickling leads.
    """
    found: dict[Path, Any] = {}
    seen: set[int] = set()
    queue: deque[tuple[Path, Any]] = deque([((), value)])
    later: deque[tuple[Path, Any]] = deque()
    while queue or later:
        path, held = (queue or later).popleft()
        if id(part := real(held)) in seen:
            continue
        seen.add(id(part))
        if (form := form_of(part)) is not Form.VALUE:
            found[path] = part
        if len(seen) + len(queue) + len(later) >= _PARTS or path[-1:] == ("__class__",):
            continue
        if form is not Form.OPAQUE or kinds.is_module(part) or kinds.is_optimizer(part):
            inside = _inside(shown(part), form)
            queue += [((*path, key), item) for key, item in inside if type(item) not in ATOMS]
        elif enclosed:
            later += [
                ((*path, ENCLOSED, key), item)
                for key, item in _pickled_as_they_are(part)
                if form_of(item) is not Form.OPAQUE or stands_alone(part, item)
            ]
    return found


def _pickled_as_they_are(value: Any) -> list[tuple[Any, Any]]:
    """Of its attributes, and its items if it extends a container."""
    held = {key: item for key, item in objects.attributes(value).items() if type(item) not in ATOMS}
    if not (held or isinstance(value, (dict, list))):
        return []
    reduction = objects.reduction_of(value)
    level = list(reduction[1:3])
    met: set[int] = set()
    for _ in range(_STATE_DEPTH):
        tables = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, tuple))
        level = [item for table in tables if len(table) <= _ITEMS for item in table]
        met.update(map(id, level))
    found: list[tuple[Any, Any]] = [pair for pair in held.items() if id(pair[1]) in met]
    if isinstance(value, (dict, list)) and len(value) <= _ITEMS and any(reduction[3:5]):
        items = dict.values(value) if isinstance(value, dict) else list.__iter__(value)
        found += [(n, item) for n, item in enumerate(items) if type(item) not in ATOMS]
    return found


def _is_by_parameter(contents: Any) -> bool:
    """As an optimizer's groups and state are."""
    return kinds.is_tensor(next(iter(contents)))


def _inside(value: Any, form: Form) -> Iterable[tuple[Any, Any]]:
    if form is Form.OPAQUE:
        return _pickled_as_they_are(value)
    if form is Form.VALUE and isinstance(value, tuple):
        return enumerate(value)
    if form not in (Form.ITEMS, Form.KEYED, Form.CODE) or type(value) is set:
        return ()
    if len(contents := objects.contents(value)) > _ITEMS and not _is_by_parameter(contents):
        return ()
    if type(contents) is list:
        return enumerate(contents)
    keyed = [
        (key if type(key) in ATOMS else (index,), item)
        for index, (key, item) in enumerate(contents.items())
    ]
    return [*keyed, *enumerate(value.__closure__ or () if type(value) is FunctionType else ())]
