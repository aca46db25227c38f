"""The pickle that carries names to a rank. It refers to the objects that the rank already has.

It has three parts: (name, value) pairs, the objects that changed, and the objects that are new.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.wire import definitions, objects
from nbdist.wire.codec import Encoder, Namespace
from nbdist.wire.objects import ATOMS, Form
from nbdist.wire.parcel import Buffer
from nbdist.wire.twins import Entry, Written


class Change(NamedTuple):
    number: int
    version: int
    written: Written
    body: Any  # What `objects.overwrite` takes.


class New(NamedTuple):
    number: int
    version: int
    digest: bytes  # To spare the rank the hashing, where that is slow or runs users' code.
    written: Written | None
    value: Any


def body_of(value: Any, form: Form) -> Any:
    whole = form in (Form.ARRAY, Form.OPAQUE)
    return value if whole else objects.contents(value).copy()


def _build(make: Callable[..., Any], arguments: Any, state: Any, *rest: Any) -> Any:
    rest[-1](value := make(*arguments), state)
    return value


class Writer(Encoder):
    def __init__(
        self, namespace: Namespace, known: Mapping[int, Entry], has: Callable[[int], bool]
    ) -> None:
        """`known` gives entries by id, and `has` tells which numbers the receiver has."""
        self.new: dict[int, New] = {}
        self._known = known
        self._has = has
        self._whole: Any = None  # This one is written out once, though the receiver has it.
        self._body: Any = None
        super().__init__(namespace)

    def write_values(self, values: Namespace) -> None:
        for pair in values.items():
            self.dump(pair)
        self.dump(None)

    def write_change(self, change: Change) -> None:
        self._whole = self._body = change.body
        self.dump(tuple(change))

    def finish(self) -> list[memoryview]:
        self._whole = self._body = None
        self.dump(None)
        new = self.new.values()
        # Only the values need our pickler, which is asked about each object that it meets.
        self.dump((pickle.dumps([item[:-1] for item in new]), [item.value for item in new]))
        return self.buffers()

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        is_body = value is self._body and self._whole is None
        if is_body and type(reduction) is tuple and reduction[5:] and reduction[2] is not None:
            return _build, reduction  # Pickle would give the state to the receiver's own object.
        return reduction

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in ATOMS:
            return None
        entry = self._known.get(id(definitions.cell_behind(value)))
        if entry is None:
            return None
        if self._has(entry.number):
            if value is not self._whole:
                return entry.number
            if entry.form is not Form.ARRAY:  # A tensor comes up again, to take its attributes.
                self._whole = None
        elif entry.number not in self.new:
            self.new[entry.number] = New(
                entry.number, entry.version, entry.digest, entry.written, value
            )
        return None


class Reader(pickle.Unpickler):
    def __init__(self, buffers: Sequence[Buffer], resolve: Callable[[int], Any]) -> None:
        super().__init__(io.BytesIO(buffers[0]), buffers=buffers[1:])
        self._resolve = resolve

    def persistent_load(self, number: int) -> Any:
        return self._resolve(number)

    def values(self) -> Iterator[tuple[str, Any]]:
        return iter(self.load, None)

    def changes(self) -> list[Change]:
        return [Change(*fields) for fields in iter(self.load, None)]

    def new(self) -> list[New]:
        records, values = self.load()
        pairs = zip(pickle.loads(records), values, strict=True)
        return [New._make((*fields, value)) for fields, value in pairs]
