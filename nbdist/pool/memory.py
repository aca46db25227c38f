"""Asks the ranks what holds their memory, and makes rows that add up to each device's total."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypedDict

from nbdist.cluster.polling import Poller
from nbdist.cluster.roster import Roster
from nbdist.devices.readings import Reading
from nbdist.errors import NbdistError
from nbdist.wire.memory import HOST, Census, Holder, Part, TakeCensus, in_units
from nbdist.wire.messages import Sample

_CENSUS_SECONDS = 20.0
_READING_SECONDS = 2.0
_WORTH_ADVICE = 1 << 20
_MANY_GRAPHS = 4  # A running step has a few of its own.


class Row(TypedDict):
    rank: int
    device: str
    kind: str  # "free", "other processes", "context", "cache", "variable" or "unnamed".
    name: str
    bytes: int
    parts: dict[str, int]
    advice: str


async def gather(cluster: Roster, ranks: Iterable[int]) -> list[Row]:
    """A rank that does not answer has no rows."""
    if cluster.broken:
        raise NbdistError(cluster.broken)
    poller = Poller(cluster)  # A shared one could give an answer from before the last cell.
    censuses = await poller.ranks(dict.fromkeys(ranks, TakeCensus()), _CENSUS_SECONDS)
    hosts = await poller.keepers(Sample(), _READING_SECONDS)
    readings = {rank: reading for host in hosts.values() for rank, reading in host.items()}
    return [
        row
        for rank, census in censuses.items()
        for row in rows(rank, census, readings.get(rank, Reading()))
    ]


def rows(rank: int, census: Census, reading: Reading) -> list[Row]:
    found = []
    for device in dict.fromkeys([census.device, *(x.device for x in census.holders), HOST]):
        holders = [holder for holder in census.holders if holder.device == device]
        outside, allocated = _levels(device, census, reading)
        found += [_row(rank, device, *level) for level in outside]
        for holder in holders:
            row = _row(rank, device, "variable", holder.label.replace("`", ""), holder.size)
            row["parts"] = {part.value: size for part, size in holder.parts.items()}
            row["advice"] = " ".join(_advice(holder, running=census.running))
            found.append(row)
        if allocated is not None:
            rest = allocated - sum(holder.size for holder in holders)
            found.append(_row(rank, device, "unnamed", _unnamed(device, rest, census), rest))
    return found


def _row(rank: int, device: str, kind: str, name: str, size: int) -> Row:
    return Row(rank=rank, device=device, kind=kind, name=name, bytes=size, parts={}, advice="")


def _levels(
    device: str, census: Census, reading: Reading
) -> tuple[list[tuple[str, str, int]], int | None]:
    """The kind, name and size of all that is not the rank's to name, and the size of the rest."""
    if device == HOST:
        others = max(census.host_total - census.host_available - census.resident, 0)
        free = census.host_total - others - census.resident
        return [("free", "free", free), ("other processes", "other processes", others)], (
            census.resident
        )
    if device != census.device or census.allocated is None or census.reserved is None:
        return [], None
    cache = ("cache", "the allocator's cache", census.reserved - census.allocated)
    total, used, own = reading.memory_total, reading.memory_used, reading.process_memory
    if total is None or used is None:
        return [cache], census.allocated
    # NVML was read a moment apart from the allocator.
    own = None if own is None else max(own, census.reserved)
    used = max(used, own or census.reserved)
    levels = [("free", "free", total - used)]
    if own is None:  # A container hides which process has what.
        levels.append(("context", "the context and other processes", used - census.reserved))
    else:
        levels.append(("other processes", "other processes and the driver", used - own))
        levels.append(("context", "the context, NCCL and libraries", own - census.reserved))
    return [*levels, cache], census.allocated


def _unnamed(device: str, size: int, census: Census) -> str:
    if not census.complete:
        return "not reached: there were too many objects to look at"
    if census.in_backward:
        return "with gradients and a graph that a backward pass is working on"
    if size < 0:
        return "untouched or swapped out" if device == HOST else "freed, or from another allocator"
    return "Python, libraries and freed memory" if device == HOST else "not held by a variable"


def _advice(holder: Holder, *, running: bool) -> Iterator[str]:
    sizes = {part: in_units(n) for part, n in holder.parts.items() if n >= _WORTH_ADVICE}
    name, count = holder.label, holder.graphs
    if Part.GRAPHS in sizes and (count >= _MANY_GRAPHS or not running):
        if not holder.is_array:
            remedy = "append `loss.item()`, or `.detach()` what it stores"
        elif count > 1:
            remedy = "add up `loss.item()`"
        else:
            remedy = "`.detach()` it, or compute it under `torch.no_grad()`"
        graphs = f"{count} autograd graphs" if count > 1 else "an autograd graph"
        yield f"{name} keeps {graphs}, {sizes[Part.GRAPHS]}; {remedy}."
    if Part.BASES in sizes:
        views, them = ("is a view", "it") if holder.is_array else ("holds views", "them")
        yield (
            f"{name} {views} of {in_units(holder.viewed)}, and so keeps {sizes[Part.BASES]}; "
            f"`.clone()` or `.copy()` {them}."
        )
    if Part.TRACEBACK in sizes and holder.name.startswith("%"):
        yield f"The last error keeps {sizes[Part.TRACEBACK]} for {name}, until the next cell."
    elif Part.TRACEBACK in sizes:
        yield (
            f"{name} keeps a traceback, and with it {sizes[Part.TRACEBACK]} of local variables; "
            "store `str(error)`."
        )
