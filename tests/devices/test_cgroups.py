import os

import pytest

from nbdist.devices.cgroups import usable_cores

V1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/job/step", {"job/cpu.max": "150000 100000\n", "job/step/cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/", {}, 64),
        ("3:cpu,cpuacct:/job", {**V1, "cpu,cpuacct/job/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu,cpuacct:/job", {**V1, "cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_cores_are_counted_from_the_quota(tmp_path, monkeypatch, line, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": f"{line}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
