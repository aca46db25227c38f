"""The memory of a host's snapshots. The keeper holds it, so it outlives any rank."""

from __future__ import annotations

from nbdist.wire.catalog import Bequeath, Catalog, Inherit, OpenPart, SyncCatalog, newest
from nbdist.wire.parcel import Segment

VaultRequest = SyncCatalog | OpenPart | Bequeath | Inherit


class Vault:
    def __init__(self) -> None:
        self._catalog = Catalog()
        self._parts: dict[OpenPart, Segment] = {}
        self._is_sealed = False

    def handle(self, request: VaultRequest) -> Catalog | Inherit | str | None:
        match request:
            case SyncCatalog(catalog):
                if not self._is_sealed:
                    self._catalog = newest([self._catalog, catalog])
                    self._parts = self._parts_of(self._catalog)
                return self._catalog
            case OpenPart(slot, part):
                spare = self._catalog.spare
                if request not in self._parts and spare and spare.number == slot:
                    self._parts[request] = Segment.shared(spare.sizes[part])
                return self._parts[request].label.path
            case Bequeath():
                # A job may still take snapshots, and would soon write over a listed one.
                self._is_sealed, left = True, self._catalog.with_spare(None)
                return Inherit(left, {key: s.label for key, s in self._parts_of(left).items()})
            case Inherit(catalog, parts):
                self._parts = {key: Segment.attach(label) for key, label in parts.items()}
                self._catalog = catalog
                return None

    def _parts_of(self, catalog: Catalog) -> dict[OpenPart, Segment]:
        listed = catalog.slots
        return {key: part for key, part in self._parts.items() if key.slot in listed}
