"""The step guard's decisions and parts, with no pool."""

import time

import pytest
import torch

from nbdist.devices.cgroups import free_host_bytes
from nbdist.engine.training import verdict
from nbdist.engine.training.gate import Gate
from nbdist.engine.training.verdict import Extent, Position


def test_a_copy_counts_only_if_the_gpu_stood_still_while_it_was_taken():
    stuck = Position(begun=5, queued=2, in_a_step=True, unseen=False)
    assert Position(5, 9, True, False).stands_as(stuck)
    assert not Position(6, 1, True, False).stands_as(stuck)
    assert not Position(5, 0, False, False).stands_as(Position(5, 0, True, False))
    assert Position(5, 0, False, True).at_risk and not Position(5, 0, False, False).at_risk


@pytest.mark.parametrize(
    ("room", "extent"), [(9, Extent.NOTHING), (10, Extent.TRAINED), (30, Extent.EVERYTHING)]
)
def test_no_more_is_copied_than_fits(room, extent):
    assert verdict.extent(10, 30, room) is extent


def test_slow_steps_get_longer_to_end():
    paces = [(0, 0), (1, 0), (100, 1), (10, 5), (2, 600)]
    assert [verdict.quiet_seconds(*pace) for pace in paces] == [0.1, 0.1, 0.1, 1, 3]


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)  # fmt: skip
def test_a_jobs_memory_limit_counts(tmp_path, line, folder, names):
    group = tmp_path / "sys/fs/cgroup" / folder
    files = {
        tmp_path / "proc/self/cgroup": f"2:cpu:/other\n{line}\n",
        group / "step" / names[0]: "max",
        group / names[0]: "1000",
        group / names[1]: "700",
        group / "memory.stat": f"anon 600\n{names[2]} 50\n",
    }
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert free_host_bytes(tmp_path) == 350


def test_no_rank_passes_the_gate_while_another_is_untold_or_copying(pool, tmp_path):
    def abort(rank, path):
        gate = Gate(path)
        gate.enter()
        torch.distributed.barrier()
        time.sleep(0.1 * rank)
        gate.start_copying()
        time.sleep(0.1 * rank)
        copied = time.monotonic()
        gate.wait_for_all()
        gate.leave()
        return copied, time.monotonic()

    copied, passed = zip(*pool.run(abort, str(tmp_path / "cleaned" / "gate")), strict=True)
    assert min(passed) >= max(copied)
