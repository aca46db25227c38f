"""Which snapshots a pool has. Each keeper holds a copy of the catalog, and the newest copy counts.

A snapshot enters it only when all ranks have written their parts, and a keeper frees the memory
that it does not list. So whenever a rank dies, each listed snapshot is whole.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field, replace
from numbers import Integral

from nbdist.errors import SpecError
from nbdist.wire.frozen import frozen
from nbdist.wire.messages import Request, Urgent
from nbdist.wire.parcel import Label

UNNAMED = "unnamed"
AUTOMATIC = "death-"
_LISTED_NAMES = 8


def read_name(name: object) -> str:
    """A number will do, such as the step's."""
    if isinstance(name, (str, Integral)) and re.fullmatch(r"\w[\w.=+-]*", str(name)):
        return str(name)
    shown = repr(name) if isinstance(name, str) else f"an object of class {type(name).__name__}"
    raise SpecError(
        f"a snapshot's name is a word such as warm or step-100, not {shown}. Variables are "
        "named with --only model,step or only=['model', 'step']"
    )


def variable_of(name: str) -> str:
    return re.split(r"[.\[]", name)[0]


def list_names(names: Collection[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in list(names)[:_LISTED_NAMES])
    return shown + f" and {len(names) - _LISTED_NAMES} more" * (len(names) > _LISTED_NAMES)


@frozen
class Slot:
    """The memory of one snapshot: a part for each rank, and one that each host's ranks share."""

    number: int
    sizes: Mapping[str, int]
    is_written: bool = False  # Until then, the system has not handed out its pages.

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


@frozen
class Record:
    name: str
    slot: Slot
    time: float
    names: tuple[str, ...]  # Of what it holds.
    steps: int | None  # Of its busiest optimizer.
    # By rank, plain variables that it does not restore and that a rollback should name.
    numbers: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    step_counts: Mapping[str, int] = field(default_factory=dict)  # By optimizer, in a user's own.
    plain: tuple[str, ...] = ()  # Of its names, the plain values that the user asked for.
    unequal: tuple[str, ...] = ()  # Those of them that each rank has its own of.
    local: tuple[str, ...] = ()  # Of the others, those that only a function's variables reach.
    # Only for one that was taken after a death:
    digest: bytes = b""
    restored: bool = False
    source: str = ""  # The user's snapshot that it is, kept from being replaced.
    lent: Mapping[str, bytes] = field(default_factory=dict)  # What may have been one rank's own.
    lender: int = 0
    counts: tuple[str, ...] = ()  # Notes on plain counters that may not fit the optimizer's steps.
    due: tuple[str, ...] = ()  # The schedulers that had yet to follow their optimizer's last step.

    @property
    def is_automatic(self) -> bool:
        return self.name.startswith(AUTOMATIC)

    def supersedes(self, other: Record) -> bool:
        """A model that was built again and died at once is no successor of a trained one."""
        follows = self.is_automatic or self.name == other.source
        return follows and other.restored and (self.steps or 0) >= (other.steps or 0)

    def unfinished(self, restored: Collection[str]) -> list[str]:
        return [
            f"`{name}` is one step behind its optimizer. If the death came between their steps, "
            f"run `{name}.step()` once on the ranks, and count that step as done"
            for name in self.due
            if name in restored
        ]

    @property
    def variables(self) -> set[str]:
        return set(map(variable_of, self.names))

    @property
    def contents(self) -> str:
        steps = (
            f" after {self.steps:,} optimizer step{'s' * (self.steps != 1)}" if self.steps else ""
        )
        return list_names(self.names) + (" before any optimizer step" if self.steps == 0 else steps)


@frozen
class Catalog:
    version: int = 0
    records: tuple[Record, ...] = ()  # The latest comes last.
    spare: Slot | None = None  # Where the next is written. Fresh memory is several times slower.

    @property
    def slots(self) -> set[int]:
        slots = [self.spare, *(record.slot for record in self.records)]
        return {slot.number for slot in slots if slot}

    def find(self, name: str | None) -> Record | None:
        """None asks for the latest."""
        return next((r for r in reversed(self.records) if name in (None, r.name)), None)

    def require(self, name: str | None) -> Record:
        if record := self.find(name):
            return record
        if not self.records:
            raise SpecError("this pool has no snapshot; %nbdist snapshot takes one")
        others = list_names([record.name for record in reversed(self.records)])
        raise SpecError(f"there is no snapshot {name!r}; the pool has {others}")

    def with_spare(self, slot: Slot | None) -> Catalog:
        return Catalog(self.version + 1, self.records, slot)

    def with_record(self, new: Record) -> Catalog:
        """What a name held before becomes the spare, since that name is likely to come again."""
        old = self.find(new.name)
        kept = [r for r in self.records if r is not old and not new.supersedes(r)]
        is_free = old and all(old.slot != record.slot for record in (*kept, new))
        spare = old.slot if old and is_free else None
        return Catalog(self.version + 1, (*kept, new), spare)

    def automatic(self) -> list[Record]:
        return [record for record in self.records if record.is_automatic]

    def next_automatic_name(self) -> str:
        taken = (int(record.name.removeprefix(AUTOMATIC)) for record in self.automatic())
        return f"{AUTOMATIC}{max(taken, default=0) + 1}"

    def with_restored(self, slot: Slot) -> Catalog:
        """Itself, if no snapshot after a death was waiting for that."""
        waiting = [r for r in self.automatic() if r.slot == slot and not r.restored]
        if not waiting:
            return self
        records = (replace(r, restored=True) if r in waiting else r for r in self.records)
        return Catalog(self.version + 1, tuple(records), self.spare)

    def without(self, names: Collection[str]) -> Catalog:
        return Catalog(self.version + 1, tuple(r for r in self.records if r.name not in names))


def newest(catalogs: Iterable[Catalog]) -> Catalog:
    return max(catalogs, key=lambda catalog: catalog.version, default=Catalog())


@frozen
class Report:
    """On a snapshot that was taken or restored."""

    record: Record
    notes: tuple[str, ...] = ()


# To a keeper


@frozen
class SyncCatalog(Urgent[Catalog]):
    """It takes this one if it is newer, and answers with the one that it then has."""

    catalog: Catalog = field(default_factory=Catalog)


@frozen
class OpenPart(Request[str]):
    """The answer is a path to the memory. Only the spare slot's parts are made if missing."""

    slot: int
    part: str


@frozen
class Inherit(Urgent[None]):
    """A new keeper takes over an earlier one's snapshots."""

    catalog: Catalog
    parts: Mapping[OpenPart, Label]


@frozen
class Bequeath(Urgent[Inherit]):
    """The keeper is about to end. From now on its snapshots stay as they are."""
