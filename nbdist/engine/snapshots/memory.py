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

    def open(self, slot: Slot, part: str) -> Block:
        """It stays mapped and pinned, since doing that takes longer than a copy."""
        key = OpenPart(slot.number, part)
        if key not in self._mapped:
            path, size = self._ask_keeper(key), slot.sizes[part]
            data = torch.from_file(path, True, size, dtype=torch.uint8, device="cpu")
            block, address = Block(data), ctypes.c_void_p(data.data_ptr())
            # A loader's workers would keep it alive after it is dropped.
            ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), mmap.MADV_DONTFORK)
            if get_device().type == "cuda":
                _pin(block, address, size)
            self._mapped[key] = block
        return self._mapped[key]


def _pin(block: Block, address: ctypes.c_void_p, size: int) -> None:
    """Through the driver, whose refusal leaves no error behind. Copies are then only slower."""
    driver = ctypes.CDLL("libcuda.so.1")
    if driver.cuMemHostRegister_v2(address, ctypes.c_size_t(size), _PORTABLE) == 0:
        # The tensor is an argument, so that it is unmapped only afterwards.
        unpin = weakref.finalize(block, lambda _: driver.cuMemHostUnregister(address), block.data)
        unpin.atexit = False
