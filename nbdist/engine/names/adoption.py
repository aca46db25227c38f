"""A module's own object becomes the twin of the notebook's, since others may have imported it."""

from __future__ import annotations

from typing import Any

from nbdist.engine.names.copies import Copies, Twin
from nbdist.engine.names.differences import is_per_process
from nbdist.wire import as_imported, objects, scopes
from nbdist.wire.as_imported import digest
from nbdist.wire.offers import Offer
from nbdist.wire.twins import reach


class Adoptions:
    """For one delivery."""

    def __init__(self, copies: Copies) -> None:
        self.twins: dict[int, Twin] = {}
        self.notes: list[str] = []
        self._copies = copies
        self._kept: list[tuple[Any, dict[Any, Any]]] = []

    def consider(self, offer: Offer, own: Any, new: Any) -> None:
        table = self._copies.table
        if ":" not in offer.name or not offer.root or offer.is_lent or type(own) is not type(new):
            return
        form = self._copies.outliner.form(own)
        is_known = offer.root in table.by_number or id(own) in table.by_id
        if not is_known and form is not objects.Form.CODE:
            twin = self.twins[offer.root] = Twin(offer.root, form, -1, offer.name)
            twin.pin = own
            self.notes += _overwritten(offer, own, new)
            self._kept.append((own, _own_keys(offer, own, new)))

    def staying(self) -> set[int]:
        """The ids of the rank's objects that the notebook's do not displace."""
        items = (item for _, kept in self._kept for item in kept.values())
        return {id(own) for own, _ in self._kept} | reach(items).keys()

    def put_back(self) -> None:
        """Once the twins are as the notebook has them."""
        for own, kept in self._kept:
            for key, item in kept.items():
                objects.put(own, key, item)


def _own_keys(offer: Offer, own: Any, new: Any) -> dict[Any, Any]:
    """What each side's import made of its own place, and neither has changed, as `cfg.rank`."""
    keys = offer.as_imported & as_imported.unchanged_keys(offer.name, own)
    if not (keys and is_per_process(offer.name)):
        return {}
    ours, theirs = objects.contents(own), objects.contents(new)
    return {key: ours[key] for key in keys if digest(ours[key]) != digest(theirs.get(key))}


def _overwritten(offer: Offer, own: Any, new: Any) -> list[str]:
    """A note if a change of the rank's is about to be lost."""
    first = as_imported.first(offer.name)
    if not (first and first.digest) or digest(own) in (first.digest, digest(new)):
        return []
    if type(own) is dict:  # Both sides' imports may have filled it, as they do a registry.
        keys = own.keys() - as_imported.unchanged_keys(offer.name, own)
        if keys and all(key in new and digest(own[key]) == digest(new[key]) for key in keys):
            return []
    return [
        f"both sides changed `{scopes.shown(offer.name)}`, and the notebook's has replaced the "
        "ranks'. Make their change again in a %%prun cell"
    ]
