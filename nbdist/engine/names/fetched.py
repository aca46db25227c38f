"""Makes the objects of a fetch twins of the notebook's, once the notebook says that it has them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbdist.engine.names.copies import Copies, Twin, by_key, inside_of
from nbdist.wire.objects import Form
from nbdist.wire.offers import Fetched, Path
from nbdist.wire.twins import descendants

_STATE = ("digest", "base", "count", "sample", "settings", "children", "worked", "is_changed")


class Links:
    def __init__(self, copies: Copies) -> None:
        self.token = ""  # Of the fetch that waits for the notebook's word.
        self._copies = copies
        self._links: dict[str, dict[Path, tuple[Twin, list[Any]]]] = {}

    def prepare(
        self,
        token: str,
        parts: Mapping[str, Mapping[Path, Any]],
        as_fetched: Callable[[Any, Form], Any],
        digest: Callable[[Any], bytes],
    ) -> frozenset[str]:
        """Notes how each object is now. Returns the names that hold the rank's work."""
        copies, by_id = self._copies, self._copies.table.by_id
        values = {id(part): (name, part) for name in parts for part in parts[name].values()}
        new = {
            copies.add_own(part, name) for name, part in values.values() if id(part) not in by_id
        }
        states = {}
        for key, (_, part) in values.items():
            twin = by_id[key]
            now = twin if twin in new else copy.copy(twin)
            copies.settle(now, digest(part) if twin.form is Form.ARRAY else b"")
            now.worked = twin.worked or now.digest != twin.digest
            if (contents := as_fetched(part, twin.form)) is not None:
                now.base = by_key(copies.outliner.of_contents(contents), twin)
                own = set(map(id, inside_of(part, twin.form)))
                made = (item for item in inside_of(contents, Form.KEYED) if id(item) not in own)
                twin.keeps = [item for item in made if isinstance(item, (dict, list))]
            states[key] = twin, [getattr(now, field) for field in _STATE]
        self.token = token
        self._links = {
            name: {path: states[id(part)] for path, part in found.items()}
            for name, found in parts.items()
        }
        worked = _STATE.index("worked")
        return frozenset(
            name
            for name, links in self._links.items()
            if any(state[worked] for path, (_, state) in links.items() if "__class__" not in path)
        )

    def confirm(self, fetched: Iterable[Fetched]) -> list[Twin]:
        """Returns the twins that are now as the notebook has them."""
        table, found = self._copies.table, []
        for one in fetched:
            links = self._links.get(one.name, {})
            for path, (number, version) in one.parts.items():
                if path not in links or links[path][0].get() is None:
                    table.report_dropped(number)
                    continue
                twin, state = links[path]
                if twin.digest != state[_STATE.index("digest")]:
                    twin.behind = frozenset([twin.number, *twin.aliases])
                twin.behind -= {number}
                for field, value in zip(_STATE, state, strict=True):
                    setattr(twin, field, value)
                twin.version, twin.was = version, ()
                table.alias(twin, number)
                found.append(twin)
        self._fold_unlinked(found)
        self.token, self._links = "", {}
        return found

    def _held_by(self, twin: Twin) -> Iterable[Twin]:
        held = inside_of(twin.get(), twin.form)
        return filter(None, map(self._copies.table.by_id.get, map(id, held)))

    def _fold_unlinked(self, linked: list[Twin]) -> None:
        """The notebook's `__setstate__` kept copies of some parts. They count with their holder."""
        copies = self._copies
        holders = {
            twin: own
            for twin in linked
            if twin.form is Form.OPAQUE
            if (own := descendants(filter(_is_unlinked, self._held_by(twin)), _is_unlinked))
        }
        same = [twin for twin, own in holders.items() if not any(map(copies.differs, [twin, *own]))]
        for twin in set().union(*holders.values()):
            copies.table.drop(twin)
        for twin in same:
            copies.settle(twin)


def _is_unlinked(twin: Twin) -> bool:
    return twin.number < 0 and not (twin.aliases or twin.was)
