"""The memory of a host's snapshots. The keeper holds it, so it outlives any rank."""

from __future__ import annotations

from nbdist.wire.catalog import Catalog, OpenPart, SyncCatalog, newest
from nbdist.wire.parcel import Segment


class Vault:
    def __init__(self) -> None:
        self._catalog = Catalog()
        self._parts: dict[OpenPart, Segment] = {}

    def handle(self, request: SyncCatalog | OpenPart) -> Catalog | str | None:
        if isinstance(request, SyncCatalog):
            self._catalog = newest([self._catalog, request.catalog])
            listed = self._catalog.slots
            self._parts = {key: part for key, part in self._parts.items() if key.slot in listed}
            return self._catalog
        spare = self._catalog.spare
        if request not in self._parts and spare and spare.number == request.slot:
            self._parts[request] = Segment.shared(spare.sizes[request.part])
        return self._parts[request].label.path
