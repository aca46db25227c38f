"""The errors that nbdist raises, and how IPython shows them."""

from __future__ import annotations

import contextlib
import csv
import functools
import glob
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import TracebackType

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib")
_PLUMBING = (
    PACKAGE_FOLDER,
    os.path.join("", "IPython", "core", ""),
    os.path.join("", "concurrent", "futures", ""),
)


def is_plumbing(filename: str) -> bool:
    """Whether frames from this file are noise in a user's traceback."""
    return any(part in filename for part in _PLUMBING)


@functools.lru_cache(1 << 14)
def is_library(filename: str) -> bool:
    if "-packages" + os.sep in filename or filename.startswith((_STDLIB, "<frozen ")):
        return True
    return any(_is_installed_in(str(entry), filename) for entry in sys.path)


def _is_installed_in(entry: str, filename: str) -> bool:
    """As by `pip install --target`. The user's own files may lie beside such a library."""
    try:
        folder = os.path.join(os.path.abspath(entry), "")
    except OSError:  # The working folder is gone.
        return False
    pattern, inside = glob.escape(folder) + "*.dist-info/RECORD", filename.removeprefix(folder)
    return inside != filename and inside in _listed_in(*glob.glob(pattern))


@functools.lru_cache
def _listed_in(*records: str) -> frozenset[str]:
    files: set[str] = set()
    for record in records:
        with contextlib.suppress(OSError), open(record, errors="replace") as lines:
            files.update(row[0] for row in csv.reader(lines) if row)
    return frozenset(files)


@functools.cache
def is_users_file(path: str) -> bool:
    return path.endswith(".py") and not (is_library(path) or path.startswith(PACKAGE_FOLDER))


def render(error: BaseException, tb: TracebackType | None) -> list[str]:
    """The user's own frames, then the message: what IPython shows for our errors."""
    frames = [frame for frame in traceback.extract_tb(tb) if not is_plumbing(frame.filename)]
    frames = [frame for frame in frames if "run_cell_magic" not in (frame.line or "")]
    lines = "".join(traceback.format_list(frames)).splitlines()
    return [*lines, *f"\x1b[31m{type(error).__name__}\x1b[0m: {error}".splitlines()]


def clear_our_frames(error: BaseException | None) -> None:
    """IPython keeps tracebacks until a full collection, and with them what our frames held."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            may_go_on = frame.f_code.co_flags & inspect.CO_COROUTINE
            if is_plumbing(frame.f_code.co_filename) and not may_go_on:
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        error = error.__context__


class NbdistError(Exception):
    """The base of every error that nbdist raises."""

    def _render_traceback_(self) -> list[str]:
        return render(self, self.__traceback__)


class SpecError(NbdistError, ValueError):
    """A choice of devices, ranks or options that cannot be met. Magics show it as a UsageError."""


class TransferError(NbdistError):
    """A value cannot be sent to the ranks, or rebuilt where it arrives."""


class TimeLimitError(NbdistError, TimeoutError):
    """A call ran past its `timeout` and was interrupted."""


class RankError(NbdistError):
    """Code failed on `ranks`. The rank's own exception is `__cause__`, if it could be rebuilt."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class DeadlockError(RankError):
    """`ranks` waited for a collective or a message that could never come."""


class RankDiedError(RankError):
    """The processes of `ranks` ended, and their variables with them."""


def interruption(message: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that IPython shows without our frames."""
    error = KeyboardInterrupt(message)
    lines = render(error, None)
    error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
    return error
