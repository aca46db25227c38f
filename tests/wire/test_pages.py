"""Shared memory in huge pages."""

import ctypes
import mmap
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import nbdist
from nbdist.wire import pages
from nbdist.wire.pages import HUGE_BYTES
from nbdist.wire.parcel import Package, Segment


def huge_bytes():
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"ShmemPmdMapped: +(\d+)", rollup)[1]) << 10


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def shared(size):
    segment = Segment.shared(size)
    return segment, pages.map_files([(segment.fd, 0, size)], mmap.MAP_SHARED)


@pytest.fixture
def huge_pages():
    """Asks Linux with none of the code under test."""
    segment = Segment.shared(2 * HUGE_BYTES)
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with mmap.mmap(-1, 2 * HUGE_BYTES) as room:
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        edge, size = ctypes.c_void_p(start + -start % HUGE_BYTES), ctypes.c_size_t(HUGE_BYTES)
        segment.write(0, b"x")
        libc.mmap(edge, size, 3, mmap.MAP_SHARED | 0x10, segment.fd, ctypes.c_long(0))
        if libc.madvise(edge, size, 25):
            pytest.skip("this system gives shared memory no huge pages")


@pytest.mark.parametrize("size", [1, 5000, HUGE_BYTES, 3 * HUGE_BYTES + 1, 35 * HUGE_BYTES - 1])
def test_asking_changes_no_byte_while_others_ask_and_write(size):
    segment, _ = shared(size)
    expected = np.random.default_rng(0).integers(0, 256, size, "u1")

    def work(share):
        memory = pages.map_files([(segment.fd, 0, size)], mmap.MAP_SHARED)
        pages.make_huge(memory, share / 4)
        np.frombuffer(memory, "u1")[share::4] = expected[share::4]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert segment.read(0, size) == expected.tobytes()


def test_a_view_is_one_mapping_and_leaves_none():
    segment, _ = shared(3 * HUGE_BYTES)
    segment.write(mmap.PAGESIZE, b"first")
    before = mappings()
    extent = segment.fd, mmap.PAGESIZE, HUGE_BYTES + 1
    views = [pages.map_files([extent], mmap.MAP_PRIVATE) for _ in range(200)]
    assert {bytes(view[:5]) for view in views} == {b"first"}
    assert mappings() - before < 220
    del views
    assert mappings() - before < 20


def test_a_reader_gets_huge_pages_and_its_writes_stay_its_own(huge_pages):
    size = 21 * HUGE_BYTES
    package = Package([np.ones(size, "u1").data])
    one, other = (np.frombuffer(package.parcel.open()[0], "u1") for _ in range(2))
    before = huge_bytes()
    assert one.sum() == size
    assert huge_bytes() - before > size // 2
    one[::1000] = 0
    assert other.sum() == size


def test_a_snapshot_lies_in_huge_pages(huge_pages):
    def take(_):
        torch.manual_seed(0)
        model = torch.nn.Linear(4096, 4096, bias=False)
        before = huge_bytes()
        nbdist.snapshot()
        weight = model.weight.detach().clone()
        torch.nn.init.zeros_(model.weight)
        nbdist.rollback()
        return torch.equal(weight, model.weight), (huge_bytes() - before) / weight.nbytes

    with nbdist.DevicePool(cpus=2) as pool:
        for is_back, share in pool.run(take):
            assert is_back and share > 0.5
