"""Says where a rank is, in the terms of the notebook."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence

from nbdist.devices.selection import name_ranks
from nbdist.errors import is_library, is_plumbing
from nbdist.wire.traffic import Frame, Snapshot

CELL_PREFIX = "<prun "


def users_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame that is not in a library."""
    return next((frame for frame in reversed(stack) if not is_library(frame.filename)), None)


def place(stack: Sequence[Frame]) -> str:
    """Such as "cell line 4" or "step, In[2] line 7"."""
    frame = users_frame(stack)
    if frame is None:
        return ""
    if frame.filename == stack[0].filename and frame.filename.startswith(CELL_PREFIX):
        return f"cell line {frame.line}"
    source = cell_name(frame.filename) or os.path.basename(frame.filename)
    return f"{frame.function}, {source} line {frame.line}"


def crash_stack(dump: str) -> list[Frame]:
    """The user's frames in faulthandler's text, outermost first."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', dump.partition(" in _as_user_code")[0])
    frames = [Frame(filename, int(line), function, "") for filename, line, function in found]
    return [frame for frame in reversed(frames) if not is_plumbing(frame.filename)]


def cell_name(filename: str) -> str | None:
    """ "In[3]" if this is the file name of a cell."""
    if filename.startswith(CELL_PREFIX):
        return filename.removeprefix(CELL_PREFIX).partition("]")[0] + "]"
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    count = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(filename)
    return None if count is None else f"In[{count}]"


def name_cells(traceback: str) -> str:
    def rename(match: re.Match[str]) -> str:
        name = cell_name(match[1])
        return f"Cell {name}" if name else match[0]

    return re.sub(r'File "([^"]+)"', rename, traceback).replace(", in <module>", "")


def format_stacks(snapshots: Mapping[int, Snapshot | None]) -> str:
    """Every rank's stack, with equal ones merged. None is a rank that did not answer."""
    alike: dict[str, list[int]] = {}
    for rank, snapshot in snapshots.items():
        if snapshot is None:
            text = "  no answer: it is dead, or in native code that holds the GIL"
        else:
            frames = [
                f'  File "{f.filename}", line {f.line}, in {f.function}\n    {f.text}'
                for f in snapshot.stack
            ]
            text = name_cells("\n".join(frames)) or "  idle"
        alike.setdefault(text, []).append(rank)
    return "\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in alike.items())
