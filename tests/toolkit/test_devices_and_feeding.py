import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import nbdist
from nbdist.devices.device import Device
from nbdist.devices.discovery import Inventory
from nbdist.pool.choosing import choose
from nbdist.pool.request import PoolRequest
from nbdist.spmd import context

GPUS = tuple(Device(id, "card", (id + 1) << 30, f"GPU-{id}") for id in range(3))


def test_a_filtered_pool_has_the_devices_that_passed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("NBDIST_REQUIRE_GPU", raising=False)
    with nbdist.DevicePool(compute_devices=[0, 1], compute_device_filter=lambda d: d.id) as pool:
        (device,) = pool.compute_devices
        assert (device.id, device.name, pool.number_of_devices) == (1, "CPU", 1)
        assert device.memory > 0
        assert pool.run(lambda _: nbdist.get_device(device)) == [torch.device("cpu")]


def test_ids_and_device_objects_name_gpus(monkeypatch):
    monkeypatch.setattr("nbdist.pool.request.discover", lambda _: Inventory(gpus=GPUS))
    request, devices = choose(PoolRequest(), [GPUS[2], np.int64(0), torch.device("cuda:1")], None)
    assert (request.gpus, devices) == ([2, 0, 1], [GPUS[2], GPUS[0], GPUS[1]])
    assert choose(PoolRequest(), None, lambda d: d.memory > 1 << 30)[0].gpus == [1, 2]
    assert choose(PoolRequest(), [torch.device("cpu")] * 2, None)[0].cpus == 2


@pytest.mark.parametrize(
    ("error", "text", "options"),
    [
        (TypeError, r"compute_devices\[1\] is 'gpu'", {"compute_devices": [0, "gpu"]}),
        (TypeError, r"compute_devices\[0\] is 1.0", {"compute_devices": [1.0]}),
        (TypeError, "a list", {"compute_devices": 2}),
        (ValueError, "empty", {"compute_devices": []}),
        (ValueError, "mixes", {"compute_devices": [0, torch.device("cpu")]}),
        (ValueError, "not both", {"compute_devices": [0], "cpus": 1}),
        (TypeError, "function", {"compute_device_filter": 1}),
        (ValueError, "left no device", {"cpus": 2, "compute_device_filter": lambda _: False}),
    ],
)
def test_bad_devices_are_named(error, text, options):
    with pytest.raises(error, match=text):
        nbdist.DevicePool(**options)


def test_get_device_finds_a_pools_gpu_under_the_ranks_own_number(monkeypatch):
    assert nbdist.get_device(GPUS[2]) == torch.device("cuda:2")
    monkeypatch.setattr(context.current, "device", torch.device("cuda:0"))
    monkeypatch.setattr(context.current, "gpus", ["GPU-2", "GPU-0"])
    assert nbdist.get_device(GPUS[0]) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="cannot see GPU 1"):
        nbdist.get_device(GPUS[1])


Pair = namedtuple("Pair", "x y")
ONES, LABELS = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ([(np.ones(3, "f4"), 0), (np.ones(3, "f4"), 1)], (ONES, LABELS)),
        ([[torch.ones(3), np.int64(0)], [torch.ones(3), np.int64(1)]], (ONES, LABELS)),
        ([Pair([1.0] * 3, 0), Pair([1.0] * 3, 1)], Pair(ONES, LABELS)),
        ([{"x": torch.ones(3), "y": y} for y in (0, 1)], {"x": ONES, "y": LABELS}),
        ([torch.ones(3), torch.ones(3)], ONES),
        ([ONES, LABELS], (ONES, LABELS)),
        ({"x": np.ones((2, 3), ">f4")[::-1], "y": [0, 1]}, {"x": ONES, "y": LABELS}),
    ],
)
def test_each_rank_gets_its_batch_as_tensors(pool, batch, expected):
    first, second = pool.run(lambda _, batch: batch, pool.feed_parallel([[7], batch]))
    assert_close(first, torch.tensor([7]))
    assert_close(second, expected)
    assert type(second) is type(expected)
    assert not vars(ONES)


def test_text_stays_text(pool):
    assert pool.feed_parallel([[{"t": "a"}, {"t": "b"}], ["c"]]) == [{"t": ["a", "b"]}, ["c"]]


def test_bad_batches_are_named(pool):
    with pytest.raises(ValueError, match="each of the 2 ranks, but got 3"):
        pool.feed_parallel([[1], [2], [3]])
    with pytest.raises(ValueError, match="but got more"):
        pool.feed_parallel(itertools.repeat([1]))
    masked = np.ma.array([1.0, -999.0], mask=[False, True])
    for batch in (masked, {"x": masked}, [(masked, 0), (masked, 1)]):
        with pytest.raises(ValueError, match="masked"):
            pool.feed_parallel([batch, batch])
    with pytest.raises(ValueError, match="cannot collate"):
        pool.feed_parallel([[(np.ones(2), 0), (np.ones(3), 1)], [1]])


def test_a_large_batch_from_an_iterator_keeps_its_order_in_memory(pool):
    batch = torch.randn(4, 3, 200, 200).to(memory_format=torch.channels_last)
    for fed in pool.run(lambda _, x: x, pool.feed_parallel(iter([batch, batch]))):
        assert fed.stride() == batch.stride() and torch.equal(fed, batch)
