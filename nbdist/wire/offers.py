"""What the notebook and a rank tell each other about names. Mutable objects go by number."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from nbdist.wire.frozen import frozen

Path = tuple[Any, ...]  # The keys that lead to an object inside a value.

# After a call, a rank looks for changes in this much of what the call reached.
GLANCE_OBJECTS, GLANCE_BYTES = 64, 1 << 16


@frozen
class Offer:
    """A notebook name that a rank may take, or whose objects changed. Stamps number the calls."""

    name: str  # As "module:attribute" for a module's. Empty for objects that go by no name.
    key: int  # It is another each time the name is assigned.
    stamp: int  # When anything here last changed.
    bound: int = 0  # When the name was assigned.
    doubt: int = 0  # When it may have been assigned again, to the value that it had.
    replaced: int = -1  # When all that it held was last replaced in place.
    has_value: bool = False
    root: int | None = None  # The number of the value itself.
    numbers: tuple[int, ...] = ()  # Of the objects in it, outermost first.
    edited: dict[int, int] = field(default_factory=dict)  # When some of them changed.
    weights: frozenset[int] = frozenset()  # Those that are parameters.
    lenders: dict[str, tuple[int, frozenset[int]]] = field(default_factory=dict)  # Key, weights.
    shared: frozenset[int] = frozenset()  # Those that other names hold, if it is pushed.
    forced: bool = False
    follows_forced: bool = False  # It shares parameters with a name that is being pushed.
    from_out: bool = False
    from_others: bool = False  # It was fetched from other ranks only.
    is_scattered: bool = False
    is_lent: bool = False  # It is for one look, and must not reach the job.
    as_imported: frozenset[Any] | None = None  # Of a module's variable, the keys that still are.
    was_edited: bool = False  # Its last value was, after the rank assigned its own.


@frozen
class Fetched:
    """The notebook has this name from a fetch, and its objects go by these numbers."""

    token: str  # The fetch's, and so is the stamp.
    stamp: int
    name: str
    key: int
    numbers: tuple[int, ...]
    parts: dict[Path, tuple[int, int]]  # Each object's number and version.
    is_work: bool  # The rank had assigned it or changed it.


@frozen
class Watch:
    """What a call can reach, and so what the rank looks at afterwards."""

    reads: frozenset[str] = frozenset()  # It is told of any dispute that these lead to.
    names: frozenset[str] = frozenset()  # Also those that it only may read.
    holders: frozenset[str] = frozenset()  # Its code stores into these.
    numbers: frozenset[int] = frozenset()  # Objects that it reaches through the rank's own values.
    outdated: frozenset[str] = frozenset()  # Edited here after the ranks assigned their own.
    assigns: frozenset[str] = frozenset()  # Those of the outdated that its code may assign.
    in_modules: frozenset[str] = frozenset()  # Variables that only an import has set here.
    expected: dict[str, bytes] = field(default_factory=dict)  # What the notebook's imports gave.
    withheld: tuple[str, ...] = ()  # Variables that a module's code set for the notebook's process.
    loads: frozenset[str] = frozenset()  # Its code loads all the weights of these models.
    uncounted: bool = False  # Its code can write to a tensor past the count of its changes.
    is_batch: bool = False  # One of a map's many.


@frozen
class Inside:
    """What of the notebook's a rank's value holds, so that a change to it matters to that value."""

    numbers: frozenset[int]
    reads: frozenset[str]  # By its code.
    words: frozenset[str]
    homes: frozenset[str]  # The user's modules in it, and their classes and functions.


@frozen
class Introduction:
    """What a notebook must know of a rank that it did not start."""

    stamps: dict[str, int]  # For each name, when it was bound.
    own: frozenset[str]  # Those that the rank assigned.
    scattered: frozenset[str]
    inside: Inside  # Of all its values together.
    classes: dict[Any, str]  # The tokens of the earlier notebook's classes, by their likeness.
    job: tuple[int, frozenset[str]] | None  # The stamp of the call that runs, and its names.


@frozen
class NamesReport:
    """What a call did to a rank's names. Mutable objects go by the notebook's numbers for them."""

    assigned: frozenset[str] = frozenset()
    inert: dict[str, bytes] = field(default_factory=dict)  # Digests of those that can hold nothing.
    changed: frozenset[int] = frozenset()
    dropped: frozenset[int] = frozenset()
    holders: frozenset[str] = frozenset()  # Their values may now hold what the call reached.
    held: dict[str, Inside | None] | None = None  # Now and then, by name. None is "not known".
    in_modules: frozenset[str] = frozenset()  # Those of the watch's that it has set or changed.
    attributes: dict[int, frozenset[str]] = field(default_factory=dict)  # Changed ones of layers.
