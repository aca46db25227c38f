"""Loaders, samplers and datasets. They are never copied, but their shuffles go back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from nbdist.engine.training import state
from nbdist.values import kinds

_ACCELERATES = ("DataLoaderShard", "DataLoaderDispatcher")
_DEPTH = 4  # As in accelerate's `loader.base_dataloader.batch_sampler.batch_sampler.sampler`.


def is_data(value: Any) -> bool:
    return issubclass(type(value), (DataLoader, Dataset, Sampler)) or state.is_a(
        value, *_ACCELERATES
    )


def counts_epochs(value: Any) -> bool:
    """accelerate's loader seeds its sampler with that count, which is then all of its state."""
    return state.is_a(value, *_ACCELERATES) and not value.use_stateful_dataloader


def generators(name: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    yield from [(name, value)] * counts_epochs(value)
    for step, part in state.parts_of(value):
        if kinds.is_random_generator(part):
            yield name + step, part
        elif depth and is_data(part):
            yield from generators(name + step, part, depth - 1)
