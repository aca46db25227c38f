"""What a rank holds in memory, and giving some back.

The side thread must never wait for the GPU: behind a stuck collective, only it can end the wait.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from nbdist.values import kinds
from nbdist.wire.messages import Holdings, Variable


def weigh(variables: dict[str, Any], device: torch.device, largest: int) -> Holdings:
    cupy = sys.modules.get("cupy") if device.type == "cuda" else None
    cupy_bytes = None
    if cupy is not None and hasattr(cupy, "get_default_memory_pool"):
        cupy_bytes = cupy.get_default_memory_pool().used_bytes()
    found = [_describe(name, value) for name, value in variables.items()] if largest else []
    sized = sorted(filter(None, found), key=lambda variable: -variable.size)
    readable = device.type == "cuda" and not _allocator_is_locked()
    torch_bytes = torch.cuda.memory_allocated(device) if readable else None
    return Holdings(torch_bytes, cupy_bytes, tuple(sized[:largest]))


def _allocator_is_locked() -> bool:
    """`empty_cache` holds the lock that a reading needs, for as long as it waits for the GPU."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_code is torch.cuda.empty_cache.__code__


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
    gc.collect()
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
            if cupy := sys.modules.get("cupy"):
                cupy.get_default_memory_pool().free_all_blocks()


def _describe(name: str, value: Any) -> Variable | None:
    try:
        arrays = _arrays(value)
        if not arrays:
            return None
        first = arrays[0]
        shape = tuple(value.shape) if first is value else None
        place = f"cuda:{first.device.id}" if kinds.is_cupy_array(first) else None
        place = place or str(getattr(first, "device", "cpu"))
        size = sum(getattr(array, "_local_tensor", array).nbytes for array in arrays)
        dtype = str(first.dtype).removeprefix("torch.")
        return Variable(name, type(value).__name__, shape, dtype, place, size)
    except (RuntimeError, ValueError):  # The main thread is changing it, or it has no plain size.
        return None


def _arrays(value: Any) -> list[Any]:
    if kinds.is_module(value):
        items = [*value.parameters(), *value.buffers()]
    elif kinds.is_optimizer(value):
        items = [item for state in value.state.values() for item in state.values()]
        items.reverse()  # Step counters come first, and say nothing of the dtype or device.
    elif type(value) in (list, tuple) or issubclass(type(value), dict):
        items = list(value.values() if isinstance(value, dict) else value)[:10_000]
    else:
        items = [value]
    return [i for i in items if kinds.is_tensor(i) or kinds.is_ndarray(i) or kinds.is_cupy_array(i)]
