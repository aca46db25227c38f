"""Plain text about a running pool: `%nbdist status`, `who` and `stacks`."""

from __future__ import annotations

from nbdist.devices.selection import format_ranks
from nbdist.pool.device_pool import DevicePool
from nbdist.pool.named.listing import rank_table
from nbdist.supervisor.places import format_stacks
from nbdist.values.tables import table


def status(pool: DevicePool) -> str:
    now = pool._control.status()
    footer = [] if now.broken else [f"backend: {now.backend}"]
    footer += [f"name: {pool.name}"] if pool.name else []
    ranks = rank_table([rank.as_row() for rank in now.ranks])
    return "\n".join(filter(None, [ranks, *footer, now.trouble]))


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
