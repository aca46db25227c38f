"""A module's own object becomes the twin of the notebook's, since others may have imported it."""

from __future__ import annotations

from typing import Any

from nbdist.engine.names.copies import Copies, Twin
from nbdist.engine.names.differences import is_per_process
from nbdist.wire import as_imported, objects, scopes
from nbdist.wire.as_imported import digest
from nbdist.wire.offers import Offer
from nbdist.wire.twins import reach

_LOST = (
    "both sides changed `{name}`, and the notebook's has replaced the ranks'. "
    "Make their change again in a %%prun cell"
)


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
            kept, loses = _merge(offer, own, new)
            self._kept.append((own, kept))
            self.notes += [_LOST.format(name=scopes.shown(offer.name))] * loses

    def staying(self) -> set[int]:
        """The ids of the rank's objects that the notebook's do not displace."""
        items = (item for _, kept in self._kept for item in kept.values())
        return {id(own) for own, _ in self._kept} | reach(items).keys()

    def put_back(self) -> None:
        """Once the twins are as the notebook has them."""
        for own, kept in self._kept:
            for key, item in kept.items():
                objects.put(own, key, item)


def _merge(offer: Offer, own: Any, new: Any) -> tuple[dict[Any, Any], bool]:
    """The keys that the rank keeps, and whether a change of its is lost."""
    first, unchanged = as_imported.first(offer.name), as_imported.unchanged_keys(offer.name, own)
    if first is None or first.digest is None:
        return {}, False
    if unchanged is None:
        return {}, digest(own) not in (first.digest, digest(new))
    ours, theirs = objects.contents(own), objects.contents(new)
    differing = {k for k in ours if k not in theirs or digest(ours[k]) != digest(theirs[k])}
    # Its import may have made some of its own place, as `cfg.rank`.
    own_keys = differing if is_per_process(offer.name) else differing - unchanged
    if offer.as_imported is None:
        kept = set()
    else:
        added = ours.keys() - theirs.keys() - (first.keys or {}).keys()
        kept = own_keys & (offer.as_imported | added)
    return {key: ours[key] for key in kept}, bool(differing - unchanged - kept)
