"""Faults on top of faults, on real ranks: every wait ends, and a living rank keeps its variables."""

import logging
import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist.cluster import loop
from nbdist.notebook.widget.monitor import Monitor
from nbdist.supervisor.repair import Repair, Step


def total(rank):
    x = torch.tensor(rank + 1)
    dist.all_reduce(x)
    return x.item()


def pids(pool):
    return [rank.pid for rank in pool._control.status().ranks]


@pytest.fixture(scope="module")
def own_pool():
    with nbdist.DevicePool(cpus=3) as pool:
        yield pool


@pytest.fixture
def pool(own_pool):
    yield own_pool
    assert own_pool.run(total) == [6] * 3


@pytest.mark.parametrize(
    ("first", "step", "second"),
    [
        (1, Step.LEAVE, 2),
        (2, Step.SPAWN, 0),
        (1, Step.OPEN_STORE, 0),
        (1, Step.JOIN, 0),
        (0, Step.JOIN, 2),
        (2, Step.JOIN, 2),
        (0, Step.SETTLE, 1),
    ],
)
def test_a_second_death_in_a_repair_costs_only_that_rank(pool, monkeypatch, first, step, second):
    def enter(repair, entered):
        if entered is step:
            monkeypatch.undo()
            os.kill(pids(pool)[second], signal.SIGKILL)
        original(repair, entered)

    original, before = Repair._enter, pids(pool)
    monkeypatch.setattr(Repair, "_enter", enter)
    with pytest.raises(nbdist.RankDiedError) as caught:
        pool.run(lambda rank: os._exit(1) if rank == first else dist.barrier())
    replaced = {rank for rank, pid in enumerate(pids(pool)) if pid != before[rank]}
    assert replaced == set(caught.value.ranks) == {first, second}


@pytest.mark.parametrize(
    "place",
    [
        "machine.Machine._record",
        "watch.Watch._judge",
        "repair.Repair._remember",
        "supervisor.Supervisor._serve",
    ],
)
def test_an_exception_of_our_own_ends_the_call_with_it(pool, monkeypatch, place):
    before = pids(pool)
    with monkeypatch.context() as patch:
        patch.setattr(f"nbdist.supervisor.{place}", lambda *_: 1 / 0)
        error = pool.submit(lambda rank: rank and dist.barrier()).exception()
    assert isinstance(error.__cause__, ZeroDivisionError) and "ZeroDivisionError" in str(error)
    assert pool.run(total) == [6] * 3 and pids(pool) == before


def test_a_rank_that_is_replaced_under_the_widget_is_heard_again(pool):
    monitor = Monitor(pool)
    process = psutil.Process(pids(pool)[1])
    job = pool.submit(lambda _: time.sleep(600))
    process.suspend()
    while loop.schedule(monitor.sample()).result()[1].state != "running":
        pass
    process.kill()
    job.interrupt()
    while not job.done():  # It asks all through the repair.
        loop.schedule(monitor.sample()).result()
        pool._control.stacks()
    with pytest.raises(nbdist.DeadlockError):
        pool.run(lambda rank: rank == 1 and dist.barrier())
    assert all(pool._control.stacks().values())


def test_the_log_tells_a_calls_story_only_when_asked(pool, caplog):
    def fail(rank):
        if rank == 1:
            raise ValueError("a secret")
        dist.barrier()

    pool.submit(fail).exception()
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "nbdist"):
        pool.submit(fail).exception()
        pool.sync()
    story = [
        "is queued",
        "starts on ranks 0-2",
        "rank 1 raised ValueError",
        "is sent Join",
        "ended",
    ]
    places = [caplog.text.index(part) for part in story]
    assert places == sorted(places) and "a secret" not in caplog.text
