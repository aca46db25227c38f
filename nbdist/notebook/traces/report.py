"""Fetches the ranks' traces, shows them under the cell, and writes the file."""

from __future__ import annotations

import gzip
import os
import re
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path

from nbdist.devices.selection import name_ranks
from nbdist.errors import SpecError
from nbdist.notebook import rich
from nbdist.notebook.traces import timeline
from nbdist.notebook.traces.breakdown import Lane, break_down
from nbdist.notebook.traces.verdict import verdict, worth_judging
from nbdist.notebook.units import duration
from nbdist.output.outlet import Outlet
from nbdist.pool.control import Control
from nbdist.supervisor.actions import Outcome
from nbdist.values import tables
from nbdist.values.durations import UNITS
from nbdist.wire.traces import OF_JOB, Ending, RankTrace

Lanes = Mapping[int, Lane]
A_TIME = re.compile(rf"[-+]?\.?\d[\d.]*(({'|'.join(UNITS)})[\d.]*)*", re.IGNORECASE)


class Tracing:
    """Made before the recording starts, so that a wrong path does not cost it."""

    def __init__(self, file: str, key: str = "") -> None:
        if A_TIME.fullmatch(file):
            raise SpecError(
                f"--trace takes a file, not a time. --timeout {file} stops the cell after that long"
            )
        self.key = key or uuid.uuid4().hex
        self._began = time.time()
        self._outlet = Outlet()
        self._file = file
        self._path = Path(file).expanduser().absolute() if file else None
        path = self._path
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise SpecError(f"cannot write the trace to {file}; name a file in a writable folder")

    def show_call(self, control: Control, outcome: Outcome) -> None:
        if outcome.busy:  # The others' GPUs may be stuck behind them.
            self._outlet.write("stderr", f"No trace: {name_ranks(outcome.busy)} did not stop.\n")
            control.forget(self.key)
        else:
            self.show(control, outcome.results.keys() - outcome.deaths.keys() - outcome.killed)

    def show(self, control: Control, ranks: Collection[int]) -> None:
        answers = control.traces(self.key, ranks, self._began, with_events=bool(self._path))
        traces = {r: trace for r, trace in answers.items() if isinstance(trace, RankTrace)}
        missing: dict[str, list[int]] = {}
        for rank, why in answers.items():
            if isinstance(why, str):
                missing.setdefault(why, []).append(rank)
        notes = [f"No trace from {name_ranks(some)}: {why}." for why, some in missing.items()]
        if traces and self._path:
            notes.append(write(traces, self._path, self._file))
        if traces:
            for data in render(traces, notes, of_job=self.key == OF_JOB):
                self._outlet.display({"data": data, "metadata": {}})
        elif notes:
            self._outlet.write("stderr", "\n".join([*notes, ""]))


def write(traces: Mapping[int, RankTrace], path: Path, name: str) -> str:
    """Returns a line for the user."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
            file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
            parts = filter(None, (gzip.decompress(trace.events) for trace in traces.values()))
            for number, part in enumerate(parts):
                file.write(b"," * bool(number) + part)
            file.write(b"]}")
    except OSError as error:
        return f"The trace could not be written to {name}: {error.strerror}."
    return f"The trace is saved in {name}. Open it in Perfetto."


def render(
    traces: Mapping[int, RankTrace], notes: list[str], *, of_job: bool = False
) -> list[dict[str, str]]:
    """The verdict over the table, and then the timeline."""
    lanes = break_down(traces)
    if not worth_judging(lanes):
        return [{"text/plain": " ".join(["The cell ran too briefly for a verdict.", *notes])}]
    said, rows = verdict(lanes), table(lanes)
    footer = " ".join([window(lanes, of_job=of_job), *notes])
    html = [*map(rich.paragraph, said.split("\n")), rich.table(rows), rich.footnote(footer)]
    return [
        {"text/plain": f"{said}\n\n{tables.table(rows)}\n{footer}", "text/html": "".join(html)},
        {"text/plain": timeline.text(lanes), "image/svg+xml": timeline.svg(lanes)},
    ]


def table(lanes: Lanes) -> list[list[str]]:
    activities = timeline.shown(lanes)
    stepped = all(lane.steps for lane in lanes.values())
    rows = [["rank", *(activity.value for activity in activities), *["step"] * stepped]]
    for rank, lane in lanes.items():
        shares = (f"{lane.share(activity):.0%}" for activity in activities)
        rows.append([str(rank), *shares, *[duration(lane.step_seconds or 0)] * stepped])
    return rows


def window(lanes: Lanes, *, of_job: bool) -> str:
    lane = max(lanes.values(), key=lambda lane: lane.seconds)
    trace, seconds = lane.trace, duration(lane.seconds)
    if of_job:
        count = len(lane.steps) - 1
        return f"Recorded {seconds} of the job{f', in {count} steps' * (count > 1)}."
    if lane.steps:
        first, last = trace.first_step, trace.first_step + len(lane.steps) - 2
        steps = f"steps {first} to {last}" if last > first else f"step {first}"
        return f"Recorded {steps} ({seconds})."
    endings = {lane.trace.ending for lane in lanes.values()}
    if age := max(lane.trace.age for lane in lanes.values()):
        return f"Recorded {seconds}, from {duration(age)} into the cell."
    if endings == {Ending.FINISHED}:
        return f"Recorded the whole cell ({seconds})."
    return f"Recorded the first {seconds} of the cell."
