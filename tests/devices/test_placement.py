"""What a rank is told of its GPUs, on the stand-in for NVML."""

import pynvml
import pytest

from nbdist.devices.discovery import discover
from nbdist.devices.selection import check_placement, placement
from nbdist.errors import NbdistError
from tests.devices.fake_nvml import mig_instance


def placed(ids, rank, **environ):
    gpus = discover(environ).gpus
    return placement([gpus[index] for index in ids], rank)


def test_gpus_go_by_the_machines_own_numbers(nvml):
    assert placed([3, 1, 3], 1) == ("3,1", 1)
    assert placed([1, 0], 0, CUDA_VISIBLE_DEVICES="2,3") == ("3,2", 0)
    assert placed([0, 1], 1, CUDA_VISIBLE_DEVICES="GPU-c,GPU-a0") == ("3,0", 1)


def test_a_card_that_a_cgroup_hides_is_not_counted(nvml):
    nvml.cards[0].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert placed([0, 2], 1) == ("0,2", 1)


def test_uuids_are_used_where_cuda_may_count_differently(nvml):
    last = nvml.cards[3].uuid
    assert placed([3], 0, CUDA_DEVICE_ORDER="FASTEST_FIRST") == (last, 0)
    nvml.cards[0].mig_slots = [instance := mig_instance("d4444444")]
    assert [placed([0, 3], rank) for rank in (0, 1)] == [(instance.uuid, 0), (last, 0)]
    nvml.cards[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert placed([2], 0) == (last, 0)


def test_a_rank_on_another_gpu_than_was_named_is_an_error(nvml):
    first, second, *_ = discover({}).gpus
    check_placement(first, first.uuid)
    with pytest.raises(NbdistError, match=f"{second.uuid} in place of {first.uuid}.*--env"):
        check_placement(first, second.uuid)


def test_ranks_count_in_bus_order(pool):
    assert pool.run(lambda _: __import__("os").environ["CUDA_DEVICE_ORDER"]) == ["PCI_BUS_ID"] * 2
