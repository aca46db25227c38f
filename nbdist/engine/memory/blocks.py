"""The memory behind a tensor or an array, by address, so that sharing it counts it once."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

from nbdist.values import kinds
from nbdist.wire.memory import HOST

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Block(NamedTuple):
    device: str
    start: int
    size: int


def blocks(value: Any) -> Iterator[tuple[Block, int]]:
    """Each with the bytes of it that the value shows. A shard gives only what is on this rank."""
    if isinstance(value, torch.Tensor):
        yield from _of_tensor(value)
    elif isinstance(value, torch.UntypedStorage):
        yield from _of_storage(value)
    elif kinds.is_cupy_array(value):
        memory = value.data.mem
        yield Block(f"cuda:{memory.device_id}", memory.ptr, memory.size), value.nbytes
    else:
        yield from ((block, value.nbytes) for block in _of_ndarray(value))


def _of_tensor(tensor: torch.Tensor) -> Iterator[tuple[Block, int]]:
    if hasattr(type(tensor), "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    elif tensor.layout is not torch.strided:
        inner = [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS.get(tensor.layout, ())]
    else:
        for block, size in _of_storage(tensor.untyped_storage()):
            yield block, size if tensor.is_nested else tensor.nbytes
        return
    for part in inner:
        if isinstance(part, torch.Tensor):
            yield from _of_tensor(part)


def _of_storage(storage: torch.UntypedStorage) -> Iterator[tuple[Block, int]]:
    if (device := str(storage.device)) != "meta" and (size := storage.nbytes()):
        yield Block(device, storage.data_ptr(), size), size


def _of_ndarray(array: Any) -> Iterator[Block]:
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    if isinstance(array.base, torch.Tensor):
        yield from (block for block, _ in _of_tensor(array.base))
    elif not isinstance(array.base, mmap.mmap):  # The system can drop a file's pages.
        yield Block(HOST, array.__array_interface__["data"][0], array.nbytes)
