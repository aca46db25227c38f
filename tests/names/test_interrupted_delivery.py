"""Rebuilding a value on a rank runs users' code, which must be as easy to stop as a cell."""

import sys
import time

import pytest

from nbdist.cluster import loop
from nbdist.errors import TransferError
from nbdist.wire import messages as m

SLOW = """
class Slow:
    def __init__(self, flag):
        self.flag = flag
    def __setstate__(self, state):
        import os, time
        while os.path.exists(state["flag"]):
            time.sleep(0.01)
        vars(self).update(state)
"""


def test_an_interrupted_delivery_binds_nothing_and_is_made_again(pool, tmp_path, monkeypatch):
    main = sys.modules["__main__"]
    for name in ("Slow", "slow", "beside"):
        monkeypatch.setattr(main, name, 1, raising=False)
    exec(SLOW, vars(main))
    (flag := tmp_path / "flag").touch()
    main.slow = main.Slow(str(flag))
    view, cluster = pool.options(ranks=0), pool._cluster
    read = eval("lambda _: (slow.flag, beside)", vars(main))
    job = view.submit(read)

    async def probe():
        return await cluster.ask(0, m.Probe())

    deadline = time.monotonic() + 60
    while "__setstate__" not in [frame.function for frame in loop.schedule(probe()).result().stack]:
        assert time.monotonic() < deadline
    loop.soon(cluster.tell, 0, m.Interrupt(pool._names._ledger.clock))
    with pytest.raises(TransferError, match=r"`slow` was interrupted"):
        job.result(60)
    assert view.run(lambda _: hasattr(sys.modules["__main__"], "beside")) == [False]
    flag.unlink()
    assert view.run(read) == [(str(flag), 1)]
