"""Plain text about a running pool: `%nbdist status`, `who` and `stacks`."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist.devices.selection import format_ranks
from nbdist.pool.device_pool import DevicePool
from nbdist.supervisor.places import format_stacks


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def status(pool: DevicePool) -> str:
    now = pool._control.status()
    rows: list[Sequence[object]] = [("rank", "host", "device", "state", "pid", "uuid")]
    for rank in now.ranks:
        device, state = rank.device, rank.status.value
        name = f"GPU {device.id}: {device.name}" if device.is_gpu else "CPU"
        if rank.silent:
            state += ", not answering"
        elif rank.wait:
            state += f" in {rank.wait.operation}"
        rows.append((rank.rank, rank.host, name, state, rank.pid, rank.uuid or "-"))
    footer = [] if now.broken else [f"backend: {now.backend}"]
    return "\n".join(filter(None, [table(rows), *footer, now.trouble]))


def who(pool: DevicePool) -> str:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, variables in pool._fetcher().who().items():
        for one, here in variables:
            alike.setdefault((one.name, one.kind, one.size, one.device, here), []).append(rank)
    rows = [
        (*row[:-1], format_ranks(ranks), row[-1])
        for row, ranks in sorted(alike.items(), key=lambda pair: (pair[0][0], pair[1]))
    ]
    head = ("name", "type", "size", "device", "ranks", "the notebook's")
    return table([head, *rows]) if rows else "The ranks have no variables yet."


def stacks(pool: DevicePool) -> str:
    return format_stacks(pool._control.stacks())
