"""Snapshots on two SSH hosts."""

import re

import pytest

from tests.snapshots.cells import Training

pytestmark = [pytest.mark.multihost, pytest.mark.usefixtures("ssh")]


def test_each_host_keeps_a_copy_and_a_host_with_no_survivor_gets_one(open_notebook):
    kernel = open_notebook()
    kernel.run("%nbdist start --hosts a:2,b:1 --cpus 2 --interface eth0")
    kernel.run("pool = nbdist.current_pool()")
    training = Training(kernel)
    training.build()
    training.train(2)
    kernel.run("%nbdist snapshot warm")
    sizes = kernel.eval("pool._control.catalog().records[0].slot.sizes")
    assert sizes["host 0"] == sizes["host 1"] > 10 * sizes["rank 0"]
    first = training.train(2)
    kernel.run("%nbdist rollback")
    assert training.train(2) == first

    trained = training.mark(buffers=False)
    line = re.search(r"%nbdist rollback \S+", training.kill(2))[0]
    training.build("seed=1")
    kernel.run(line)
    assert training.mark(buffers=False) == trained
    kernel.run("%nbdist stop")
