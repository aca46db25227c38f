"""Readings in words. One that is unavailable is "n/a", never zero."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from nbdist.devices.device import Device
from nbdist.notebook.widget.monitor import RankView
from nbdist.supervisor.places import cell_name
from nbdist.wire.memory import in_units
from nbdist.wire.traffic import Frame

UNAVAILABLE = "n/a"
NEARLY_FULL = 0.9
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def size(count: int | None) -> str:
    return UNAVAILABLE if count is None else in_units(count)


def measure(value: float | None, unit: str) -> str:
    return UNAVAILABLE if value is None else f"{value:.0f}{unit}"


def share_of(used: int | None, total: int | None) -> str:
    if used is None or total is None:
        return size(used)
    return f"{used / 2**30:.1f} / {total / 2**30:.0f} GiB"


def device_name(device: Device) -> str:
    return device.name.removeprefix("NVIDIA ") if device.name != "NVIDIA GPU" else device.name


def state(view: RankView) -> str:
    return f"waiting in {view.collective}" if view.collective else view.state


def memory(view: RankView) -> str:
    used, total = view.reading.memory_used, view.reading.memory_total
    return share_of(used, total) if view.device.is_gpu else size(used)


def percent_if_nearly_full(view: RankView) -> int | None:
    used, total = view.reading.memory_used, view.reading.memory_total
    return 100 * used // total if used and total and used >= NEARLY_FULL * total else None


def allocation(view: RankView) -> str:
    if not view.device.is_gpu:
        return "resident"
    cupy = view.holdings.cupy_bytes
    return f"torch {size(view.holdings.torch_bytes)}" + (f" · CuPy {size(cupy)}" if cupy else "")


def heat(view: RankView) -> str:
    if not view.device.is_gpu:
        return f"pid {view.pid or UNAVAILABLE}"
    celsius, watts = measure(view.reading.temperature, ""), measure(view.reading.power, "")
    return f"GPU {view.device.id} · {celsius} °C · {watts} W"


def place(frame: Frame) -> str:
    where = cell_name(frame.filename) or os.path.basename(frame.filename)
    return f"{where} line {frame.line}" + (
        "" if frame.function[0] == "<" else f", in {frame.function}"
    )


def last_lines(output: str, count: int = 8) -> str:
    """The end of a rank's raw output, with each bar as it was last drawn."""
    lines = (line.rstrip().rpartition("\r")[2] for line in _ESCAPES.sub("", output).split("\n"))
    return "\n".join([line for line in lines if line][-count:])


def census(views: Sequence[RankView]) -> str:
    counts = Counter(view.state for view in views)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def table(views: Sequence[RankView]) -> list[list[str]]:
    """The pool as rows of text under a heading."""
    rows = [
        [
            str(view.rank),
            view.host,
            view.device.name,
            state(view),
            measure(view.reading.utilization, "%"),
            memory(view),
        ]
        for view in views
    ]
    return [["rank", "host", "device", "state", "use", "memory"], *rows]
