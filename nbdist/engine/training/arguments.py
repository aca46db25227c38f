"""Whether a call trains the models that came with its function or its arguments."""

from __future__ import annotations

import contextlib
from typing import Any

from nbdist.values import kinds
from nbdist.wire.twins import reach

_SEARCH, _SAMPLE = 50_000, 8


class GivenModels:
    def __init__(self, given: list[Any]) -> None:
        weights = filter(kinds.is_parameter, reach(given, _SEARCH).values())
        self._before = [(weight, _ends(weight)) for weight in weights]

    def trained(self) -> frozenset[tuple[int, ...]]:
        """The shapes of those weights."""
        pairs = ((weight, before, _ends(weight)) for weight, before in self._before)
        return frozenset(tuple(w.shape) for w, old, new in pairs if old and new and old != new)


def _ends(weight: Any) -> list[Any]:
    """Its count of writes would not do: DDP's broadcast adds to it, and `.data` does not."""
    with contextlib.suppress(RuntimeError, ValueError):  # A lazy, sparse or meta tensor.
        if weight.untyped_storage().nbytes() >= weight.nbytes:  # FSDP frees it.
            flat = weight.detach().flatten()
            return [*flat[:_SAMPLE].tolist(), *flat[-_SAMPLE:].tolist()]
    return []
