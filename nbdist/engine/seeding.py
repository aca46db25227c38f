"""Random numbers that depend on a map's item alone, and not on the rank that runs it."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbdist.spmd.where import get_array_module, get_device

_ODD_STRIDE = 0x9E3779B97F4A7C15


@contextlib.contextmanager
def by_item(seed: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds for an item. Afterwards the rank's own streams go on."""
    if seed is None:
        yield lambda index: None
        return
    import numpy

    generators = torch_generators()
    cupy = _cupy()
    base = int(numpy.random.SeedSequence(seed).generate_state(1, numpy.uint64)[0])

    def reseed(index: int) -> None:
        # torch's CPU generator keeps only 32 bits, in which hashed seeds would collide.
        number = (base + index * _ODD_STRIDE) % 2**64
        for generator in generators:
            generator.manual_seed(number)
        # All three are Mersenne Twisters, and equal keys would give them equal streams.
        numpy.random.seed([*divmod(number, 2**32), 1])
        random.seed(number)
        if cupy:
            cupy.random.set_random_state(cupy.random.RandomState(number))

    with streams_kept():
        yield reseed


@contextlib.contextmanager
def streams_kept() -> Iterator[None]:
    """Afterwards the global generators are where they were."""
    import numpy

    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(numpy.random.set_state, numpy.random.get_state())
        for generator in torch_generators():
            restore.callback(generator.set_state, generator.get_state())
        if "cupy" in sys.modules and (cupy := _cupy()):
            # Its state cannot be read, so another generator takes its place meanwhile.
            restore.callback(cupy.random.set_random_state, cupy.random.get_random_state())
            cupy.random.set_random_state(cupy.random.RandomState())
        yield


def torch_generators() -> list[Any]:
    import torch

    device = get_device()
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _cupy() -> Any:
    """Imported now, since an item that imported it first would find it unseeded."""
    with contextlib.suppress(ImportError):  # A broken CuPy must not stop work that never uses it.
        if (module := get_array_module()).__name__ == "cupy":
            return module
    return None
