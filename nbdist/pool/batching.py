"""How many of a map's items go in one call, and how many calls may be under way."""

from __future__ import annotations

from nbdist.engine.mapping import BATCH_BYTES

BATCH_SECONDS = 0.02  # Long beside a round trip, short beside anyone's patience.
_MAX_ITEMS = 1024
_WINDOW_BYTES = 128 << 20
_WINDOW_PER_RANK = 64  # How far the others may run ahead of one slow batch.


class Pace:
    def __init__(self, ranks: int) -> None:
        self.batch_size = 1
        self._ranks = ranks
        self._batch_bytes = _WINDOW_BYTES  # Until the first answer, expect the worst.

    def learn(self, items: int, seconds: float, size: int) -> None:
        """From a batch that has run. `size` counts its bytes in both directions."""
        by_time = items * BATCH_SECONDS / max(seconds, 1e-9)
        by_size = items * BATCH_BYTES / size
        self.batch_size = max(1, int(min(by_time, by_size, _MAX_ITEMS)))
        self._batch_bytes = size * self.batch_size // items

    def has_room(self, unfinished: int, unread: int) -> bool:
        """Whether to start another batch. A rank's next one is queued before it falls idle."""
        held = unfinished + unread
        if held <= self._ranks:
            return True
        bounded = held < _WINDOW_PER_RANK * self._ranks and held * self._batch_bytes < _WINDOW_BYTES
        return bounded and unfinished < 2 * self._ranks
