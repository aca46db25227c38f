"""Cheap signs that an array has changed."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import resource
from collections.abc import Iterable
from typing import Any

import numpy
import xxhash

from nbdist.values import kinds
from nbdist.wire.offers import GLANCE_BYTES
from nbdist.wire.twins import NEAR, reach

_SAMPLES = 128
_PAGES_AT_ONCE = 1 << 13
_PRESENT, _SWAPPED = 0b100, 0b010  # The top bits of a page's entry. The third is for a file's.
_WORDS: dict[int, Any] = {1: "B", 2: "H", 4: "I"}


def count(array: Any) -> Any:
    if not kinds.is_tensor(array):
        return None
    try:
        # A fused optimizer's step does not count, and a tensor on a GPU is not sampled.
        trains = array.is_cuda and array.is_leaf and array.grad is not None
        local = kinds.local_part(array)
        return array._version, local._version, local.data_ptr(), trains
    except (RuntimeError, ValueError):  # An inference or sparse tensor.
        return None


def sample(array: Any) -> Any:
    """Edits through `.data` or NumPy do not show in a tensor's count."""
    with contextlib.suppress(Exception):  # Not every kind of array can be viewed so.
        if type(array) is bytearray:
            return len(array), xxhash.xxh3_64_digest(array[:GLANCE_BYTES])
        if (flat := _flat(array := kinds.local_part(array))) is not None:
            if flat.nbytes > GLANCE_BYTES:
                flat = flat[:: len(flat) // _SAMPLES + 1]
            return tuple(array.shape), xxhash.xxh3_64_digest(flat.tobytes())
    return None


def _flat(array: Any) -> Any:
    """None for one with gaps, and for a tensor on a GPU, since reading that would wait for it."""
    if not kinds.is_tensor(array):
        return array.ravel("K") if array.flags.forc else None
    storage, size = array.untyped_storage(), array.nbytes
    start = array.data_ptr() - storage.data_ptr()
    # FSDP frees the storage of a tensor that keeps its shape.
    if array.is_cpu and array.is_contiguous() and 0 < size <= storage.nbytes() - start:
        # torch's own views would cost more than the hash.
        data = memoryview((ctypes.c_ubyte * size).from_address(array.data_ptr())).cast("B")
        return data.cast(_WORDS.get(array.element_size(), "Q"))
    return None


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays of a library's object, such as a DataFrame's columns."""
    return list(filter(kinds.is_ndarray, reach([value], NEAR).values()))


def sample_parts(value: Any) -> list[Any]:
    """Of a library's object. Arrow's arrays cannot change, so they count by which they are."""
    if kinds.is_tokenizer(value):
        with contextlib.suppress(Exception):  # Another thread has it, or a stage is in Python.
            return _sample_tokenizer(value)
    return [
        sample(part) if kinds.is_ndarray(part) else (key, part.nbytes)
        for key, part in reach([value], NEAR).items()
        if kinds.is_ndarray(part) or kinds.is_a(part, "pyarrow", "ChunkedArray")
    ]


def _sample_tokenizer(tokenizer: Any) -> list[Any]:
    """Writing out all of its vocabulary takes tens of milliseconds."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    stages = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    return [
        size,
        len(tokenizer.get_added_tokens_decoder()),
        *map(tokenizer.id_to_token, range(0, size, size // _SAMPLES + 1)),
        *(repr(getattr(tokenizer, stage)) for stage in stages),
    ]


def unsampled_bytes(array: Any) -> int:
    """Its size, if `sample` sees only a part, and hashing it would wait for no GPU."""
    with contextlib.suppress(Exception):  # A sparse or lazy tensor, or another kind of array.
        is_at_hand = array.is_cpu if kinds.is_tensor(array) else not array.dtype.hasobject
        if is_at_hand and not kinds.is_cupy_array(array) and array.nbytes > GLANCE_BYTES:
            return int(array.nbytes)
    return 0


def page_faults() -> int:
    """While this stays the same, so does `own_pages`."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def own_pages(spans: Iterable[tuple[int, int]]) -> int:
    """How many of their pages are in no file. Asking is fifteen times as fast as hashing.

    A large array arrives as a copy-on-write mapping, so any write gives it a page of its own.
    """
    found = 0
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        for start, end in spans:
            pages = range(start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE))
            for first in pages[::_PAGES_AT_ONCE]:
                size = 8 * min(_PAGES_AT_ONCE, pages.stop - first)
                flags = numpy.frombuffer(os.pread(table.fileno(), size, 8 * first), "u8") >> 61
                found += int(numpy.count_nonzero((flags == _PRESENT) | (flags == _SWAPPED)))
    return found


def hash_memory(arrays: list[Any]) -> list[int]:
    """An array of objects counts by their addresses, since pickling them is slow."""
    whole = (array.ravel("K") for array in arrays if array.flags.forc)
    return [
        xxhash.xxh3_64_intdigest((ctypes.c_ubyte * flat.nbytes).from_address(flat.ctypes.data))
        for flat in whole
    ]
