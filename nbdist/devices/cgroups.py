"""What a container or a Slurm job may use of its host. cgroups v1 and v2 name their files apart."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import psutil

_ROOT = Path("/")


def free_host_bytes(root: Path = _ROOT) -> int:
    return min([psutil.virtual_memory().available, *_limits(root, "memory", _free_bytes)])


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(quota for quota in _limits(root, "cpu", _quota) if quota > 0)])


def _limits(root: Path, controller: str, read: Callable[[Path], int]) -> list[int]:
    """Those of this process's group, and of the groups above it."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            applies = not controllers or controller in controllers.split(",")
            for group in (own, *own.parents) if applies else ():
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(read(root / "sys/fs/cgroup" / controllers / group))
    return limits


def _free_bytes(group: Path) -> int:
    names = ("memory.max", "memory.current", "inactive_file")
    if (group / "memory.limit_in_bytes").exists():
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
    limit, used = (int((group / name).read_text()) for name in names[:2])
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - used + int(counts.get(names[2], 0))


def _quota(group: Path) -> int:
    """In cores. v1 writes -1 for no limit, which gives 0."""
    names = (
        ["cpu.max"] if (group / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    )
    quota, period = " ".join((group / name).read_text() for name in names).split()
    return math.ceil(int(quota) / int(period))
