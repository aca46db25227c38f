"""What the engine tells the helpers. Under torchrun or in a lone process, nobody does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


class Place(NamedTuple):
    """In the pool."""

    rank: int
    world_size: int


@dataclass
class _Context:
    device: torch.device | None = None
    record: Callable[[Any, dict[str, Any]], None] | None = None
    gpus: Sequence[str | None] = ()  # The UUIDs of those that the rank sees, in CUDA's order.
    alone: Place | None = None  # Set in a world of one, where torch no longer knows it.
    snapshots: Any = None  # The engine's service for them.
    pause_point: Callable[[FrameType], None] | None = None


current = _Context()


def bind(
    device: torch.device,
    gpus: Sequence[str | None],
    record: Callable[[Any, dict[str, Any]], None],
) -> None:
    """Make `device` what `get_device` returns, and hand what `log` gets to `record`."""
    current.device, current.gpus, current.record = device, gpus, record


@contextmanager
def alone(rank: int, world_size: int) -> Iterator[None]:
    """Mark work that no other rank joins, so that waiting for them is an error and not a hang."""
    current.alone = Place(rank, world_size)
    try:
        yield
    finally:
        current.alone = None
