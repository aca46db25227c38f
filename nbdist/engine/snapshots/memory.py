"""A rank's view of the keeper's snapshots: the catalog, and the parts that it has mapped."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nbdist.devices.cgroups import free_host_bytes
from nbdist.spmd.where import get_device
from nbdist.wire import pages
from nbdist.wire.catalog import Catalog, OpenPart, Slot, SyncCatalog

_RESERVE_BYTES = 256 << 20
_RESERVE_SHARE = 0.1
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE


def room() -> int:
    """How much more the host can take, and still leave the ranks some."""
    free = free_host_bytes()
    return max(0, free - max(_RESERVE_BYTES, int(_RESERVE_SHARE * free)))


class Block:
    """Bytes in the host's memory, which hold tensors."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def view(
        self, offset: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
    ) -> torch.Tensor:
        if dtype not in self._typed:
            self._typed[dtype] = self.data.view(dtype)
        typed = self._typed[dtype]
        return typed.as_strided(shape, stride, typed.storage_offset() + offset // dtype.itemsize)


class Memory:
    def __init__(self, ask_keeper: Callable[[Any], Any]) -> None:
        self._ask_keeper = ask_keeper
        self._mapped: dict[OpenPart, Block] = {}

    def mapped(self) -> list[torch.Tensor]:
        return [block.data for block in list(self._mapped.values())]

    def sync(self, catalog: Catalog | None = None) -> Catalog:
        """The newer of this one and the keeper's. Lets go of what that no longer lists."""
        current: Catalog = self._ask_keeper(SyncCatalog(catalog or Catalog()))
        listed = current.slots
        self._mapped = {key: block for key, block in self._mapped.items() if key.slot in listed}
        return current

    def open(self, slot: Slot, part: str, start: float = 0) -> Block:
        """It stays mapped and pinned, since doing that takes longer than a copy.

        Ranks that share a new part each `start` to prepare it elsewhere, from 0 to 1.
        """
        key = OpenPart(slot.number, part)
        if key not in self._mapped:
            path, size = self._ask_keeper(key), slot.sizes[part]
            with open(path, "r+b", buffering=0) as file:
                mapped = pages.map_files([(file.fileno(), 0, size)], mmap.MAP_SHARED)
            # A loader's workers would keep it alive after it is dropped.
            pages.advise(mapped, mmap.MADV_DONTFORK)
            if not slot.is_written:
                pages.make_huge(mapped, start)
            block = Block(torch.frombuffer(mapped, dtype=torch.uint8))
            if get_device().type == "cuda":
                _pin(block)
            self._mapped[key] = block
        return self._mapped[key]


def _pin(block: Block) -> None:
    """Through the driver, whose refusal leaves no error behind. Copies are then only slower."""
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(block.data.data_ptr())
    if driver.cuMemHostRegister_v2(address, ctypes.c_size_t(len(block.data)), _PORTABLE) == 0:
        # The tensor is an argument, so that it is unmapped only afterwards.
        unpin = weakref.finalize(block, lambda _: driver.cuMemHostUnregister(address), block.data)
        unpin.atexit = False
