"""`nbdist.log` returns at once, and loses nothing for it."""

import os
from types import SimpleNamespace

import pytest
import torch

import nbdist
from nbdist.engine import metrics
from nbdist.wire.messages import Logs


def test_every_entry_arrives_in_order_also_a_long_one_and_the_last_before_a_death():
    def work(_):
        for number in range(30_000):
            nbdist.log(n=number, **({f"x{i}": i for i in range(900)} if number == 7 else {}))
        os._exit(3)

    with nbdist.DevicePool(cpus=1) as pool:
        with pytest.raises(nbdist.RankDiedError):
            pool.run(work)
        rows = pool.metrics
    assert [(row["step"], row["n"]) for row in rows] == [(n, n) for n in range(30_000)]
    assert rows[7]["x899"] == 899


def test_a_number_on_a_gpu_waits_for_its_copy_and_keeps_its_place(monkeypatch):
    """The GPU is a stand-in, whose copies arrive when the test says so."""
    events = []

    def mark(_):
        events.append(event := SimpleNamespace(done=False, query=lambda: event.done))
        return event

    def arrived():
        try:
            return [(e.step, e.values) for e in Logs(os.read(reader, 1 << 16)).entries()]
        except BlockingIOError:
            return []

    monkeypatch.setattr(metrics, "_mark", mark)
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    log = metrics.Metrics(writer, pytest.fail)
    log.record(torch.tensor(1), {"loss": torch.tensor([0.5], requires_grad=True)})
    log.record(2.0, {"rate": 0.1})
    log.record(3.0, {"loss": torch.tensor(0.25)})
    assert arrived() == []
    events[0].done = True
    log.send_arrived()
    assert arrived() == [(1, {"loss": 0.5}), (2, {"rate": 0.1})]
    log.drop_waiting()  # An abort follows, so the last would be garbage.
    events[1].done = True
    log.finish()
    assert arrived() == []
    os.close(reader), os.close(writer)
