"""What the engine tells the helpers. Under torchrun or in a lone process, nobody does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass
class _Context:
    device: torch.device | None = None
    record: Callable[[float | None, dict[str, float]], None] | None = None
    gpus: Sequence[str | None] = ()  # The UUIDs of those that the rank sees, in CUDA's order.
    is_alone: bool = False


current = _Context()


def bind(
    device: torch.device,
    gpus: Sequence[str | None],
    record: Callable[[float | None, dict[str, float]], None],
) -> None:
    """Make `device` what `get_device` returns, and hand what `log` gets to `record`."""
    current.device, current.gpus, current.record = device, gpus, record


@contextmanager
def alone() -> Iterator[None]:
    """Mark work that no other rank joins, so that waiting for them is an error and not a hang."""
    before = current.is_alone
    try:
        current.is_alone = True
        yield
    finally:
        current.is_alone = before
