"""A traceback lives until a full collection. The data of its call must not."""

import contextlib
import os

import pytest

from tests.named.helpers import until

SETUP = """
import gc, signal
gc.disable()
big = torch.zeros(16 << 20)
def batches():
    while True: yield big
def fail(*_): raise ValueError
def stop(*_): signal.pthread_kill(__import__("threading").main_thread().ident, signal.SIGINT)
def stopped():
    yield from [big] * 3
    stop()
"""
# The stop comes once a writer has filled a segment.
IN_PACKING = """
from unittest import mock
from nbdist.wire import parcel
fill, once = parcel._fill, iter([stop])
def filled(content, advance):
    segment = fill(content, advance)
    if segment.size > 1 << 20: next(once, int)()
    return segment
with mock.patch.object(parcel, "_fill", filled): pool.run(fail, big)"""


def shared_bytes(process):
    total = 0
    for entry in os.scandir(f"/proc/{process.pid}/fd"):
        with contextlib.suppress(OSError):
            total += os.stat(entry).st_size * ("memfd:nbdist" in os.readlink(entry))
    return total


@pytest.mark.parametrize(
    "code, error",
    [
        ("list(pool.map(fail, batches()))", "RankError"),
        ("list(pool.map(len, stopped()))", "KeyboardInterrupt"),
        ("try: list(pool.map(fail, batches()))\nexcept nbdist.RankError: pass", None),
        (IN_PACKING, "KeyboardInterrupt"),
    ],
    ids=["failed map", "stopped map", "caught error", "stopped packing"],
)
def test_shared_memory_comes_back_without_a_collection(kernel, code, error):
    kernel.run(SETUP)
    kernel.run(code, error)
    until(lambda: shared_bytes(kernel.process) < 1 << 20)
