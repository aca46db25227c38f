"""Plain text about a running pool: `%nbdist status` and `%nbdist stacks`."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist.cluster import loop
from nbdist.pool.device_pool import DevicePool
from nbdist.supervisor.places import format_stacks


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def status(pool: DevicePool) -> str:
    waiting = pool._supervisor.waiting
    rows: list[Sequence[object]] = [("rank", "host", "device", "state", "pid", "uuid")]
    for member in pool._cluster.members:
        device, state = member.device, member.state.value
        name = f"GPU {device.id}: {device.name}" if device.is_gpu else "CPU"
        if member.rank in waiting:
            state += f" in {waiting[member.rank].operation}"
        rows.append((member.rank, member.hostname, name, state, member.pid, member.uuid or "-"))
    footer = pool._cluster.broken or f"backend: {pool._cluster.members[0].spec.backend}"
    return f"{table(rows)}\n{footer}"


def stacks(pool: DevicePool) -> str:
    snapshots = loop.schedule(pool._supervisor.watcher.snapshots(patience=2)).result()
    return format_stacks({rank: snapshots.get(rank) for rank in range(pool.number_of_devices)})
