"""What a rank's allocators hold, and giving some back.

The side thread must never wait for the GPU: behind a stuck collective, only it can end the wait.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from nbdist.engine import stack
from nbdist.engine.frames import stacks
from nbdist.wire.messages import Holdings


def weigh(device: torch.device) -> Holdings:
    readable = device.type == "cuda" and not _allocator_is_locked()
    pool = _cupy_pool(device)
    return Holdings(
        torch.cuda.memory_allocated(device) if readable else None,
        None if pool is None else pool.used_bytes(),
    )


def allocated_and_reserved(device: torch.device) -> tuple[int | None, int | None]:
    """By torch and CuPy together."""
    if device.type != "cuda" or _allocator_is_locked():
        return None, None
    counters, pool = torch.cuda.memory_stats(device), _cupy_pool(device)
    used, total = (0, 0) if pool is None else (pool.used_bytes(), pool.total_bytes())
    return (
        counters.get("allocated_bytes.all.current", 0) + used,
        counters.get("reserved_bytes.all.current", 0) + total,
    )


def _cupy_pool(device: torch.device) -> Any:
    get = getattr(sys.modules.get("cupy"), "get_default_memory_pool", None)
    return get() if get and device.type == "cuda" else None


def _allocator_is_locked() -> bool:
    """`empty_cache` holds the lock that a reading needs, for as long as it waits for the GPU."""
    main = stacks([threading.main_thread()]).values()
    return any(frames[-1].f_code is torch.cuda.empty_cache.__code__ for frames in main)


class Cache:
    """Frees cached memory on the main thread, between calls, once the GPU is sure to finish."""

    def __init__(self, device: torch.device, on_main: Callable[[Callable[[], None]], Any]) -> None:
        self._device = device
        self._on_main = on_main
        self._wanted = self._held = False

    def free_soon(self) -> None:
        """From any thread."""
        self._wanted = True
        self._on_main(self._free_if_due)

    def hold(self, held: bool) -> None:
        """Whether a collective may be stuck on the GPU."""
        self._held = held
        if self._wanted:
            self._on_main(self._free_if_due)

    def _free_if_due(self) -> None:
        if self._wanted and not self._held:
            self._wanted = False
            free_cache(self._device)


def free_cache(device: torch.device) -> None:
    """Waits for the GPU."""
    with stack.probing:  # A later probe cannot find the frames that have ended.
        pass
    gc.collect()
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
            if cupy := sys.modules.get("cupy"):
                cupy.get_default_memory_pool().free_all_blocks()
