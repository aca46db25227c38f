"""Where the main thread is, seen from the side thread."""

from __future__ import annotations

import linecache
import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from types import FrameType
from typing import Any

import torch

from nbdist.engine.frames import local_variables, stacks
from nbdist.errors import is_library, is_plumbing
from nbdist.spmd.snapshots import rollback, snapshot
from nbdist.wire.traffic import NEW_GROUP, Frame, Operation

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NEVER_WAITS_FOR_A_PEER = tuple(_TORCH + part for part in ("utils", "serialization", "multiproc"))
_WAITING_CALL = re.compile(r"\.(wait|result|synchronize)\(")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_SNAPSHOTS = (snapshot.__code__, rollback.__code__)
_THREAD_WAITS = (threading.Thread.join.__code__, Future.result.__code__)
# Held during a probe, whose frames keep their variables alive though their code has ended.
probing = threading.Lock()


def main_thread_frames() -> list[FrameType]:
    """The frames of the running cell or function, outermost first. Empty when idle."""
    frames = next(iter(stacks([threading.main_thread()]).values()), [])
    starts = [at for at, frame in enumerate(frames) if frame.f_code.co_name == "_as_user_code"]
    return frames[starts[-1] :] if starts else []


def is_users(filename: str) -> bool:
    return not is_plumbing(filename) and not is_library(filename)


def visible(frames: list[FrameType]) -> tuple[Frame, ...]:
    return tuple(_frame(frame) for frame in frames if not is_plumbing(frame.f_code.co_filename))


def _frame(frame: FrameType) -> Frame:
    filename, line = frame.f_code.co_filename, frame.f_lineno or 0
    return Frame(filename, line, frame.f_code.co_name, linecache.getline(filename, line).strip())


def _distributed_calls(frames: list[FrameType]) -> list[str]:
    return [f.f_code.co_name for f in frames if f.f_code.co_filename.endswith("_c10d.py")]


def with_root(operations: tuple[Operation, ...], frames: list[FrameType]) -> tuple[Operation, ...]:
    """The flight recorder leaves out a collective's root, but the frame that waits has it."""
    if not operations or not frames or _distributed_calls(frames[-1:]) != [operations[-1].name]:
        return operations
    variables = local_variables(frames[-1])
    if operations[-1].name not in _ROOTED or "work" not in variables:  # It has not started yet.
        return operations
    root = getattr(variables.get("opts"), "rootRank", None)
    return (*operations[:-1], replace(operations[-1], root=root))


def _running_expression(frame: FrameType) -> str:
    """Its source. Before Python 3.11, the whole line."""
    code = frame.f_code
    spans: Iterable[Any] = getattr(code, "co_positions", tuple)()
    first, last, start, end = next(islice(spans, frame.f_lasti // 2, None), (None,) * 4)
    line = linecache.getline(code.co_filename, first or frame.f_lineno or 0).encode()
    return line[start : end if first == last else None].decode(errors="replace")


def blocked_in(frames: list[FrameType], *, on_stream: bool) -> str | None:
    """What to call the wait, if this stack can be one that waits for another rank.

    With collectives queued `on_stream`, any line that touches the GPU can be where it waits.
    """
    if not frames or frames[-1].f_code.co_name == "_stand_still":
        return None
    top = _frame(frames[-1])
    calls = _distributed_calls(frames)
    if not calls and any(frame.f_code in _THREAD_WAITS for frame in frames):
        others = stacks(threading.enumerate()).values()
        calls = next(filter(None, map(_distributed_calls, others)), [])
    if calls and (ours := [f.f_code for f in frames if f.f_code in _SNAPSHOTS]):
        return f"nbdist.{ours[0].co_name}"
    if calls:
        return NEW_GROUP if "_new_process_group_helper" in calls else calls[0]
    in_torch = top.filename.startswith(_TORCH) and not top.filename.startswith(
        _NEVER_WAITS_FOR_A_PEER
    )
    running = _running_expression(frames[-1])
    if in_torch or _WAITING_CALL.search(running) or (on_stream and "sleep(" not in running):
        return ""
    return "" if any(frame.f_code.co_name == "wait_for_any_sender" for frame in frames) else None
