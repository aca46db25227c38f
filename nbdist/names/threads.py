"""Whether the user's code can run while no cell does."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import threading
from typing import Any

_HARMLESS_CLASSES = ("ipykernel.", "IPython.", "ipyparallel.", "tqdm.", "_pydev", "pydev")
_HARMLESS_NAMES = re.compile(r"nbdist|asyncio_|IOPub|MainThread|.*\(_watch_pipe_fd\)")


def users_code_may_run(namespace: dict[str, Any]) -> bool:
    if not _are_harmless(*threading.enumerate()):
        return True
    with contextlib.suppress(RuntimeError):  # No event loop is running.
        frames = (getattr(task.get_coro(), "cr_frame", None) for task in asyncio.all_tasks())
        return any(frame and frame.f_globals is namespace for frame in frames)
    return False


@functools.lru_cache(maxsize=1)
def _are_harmless(*threads: threading.Thread) -> bool:
    kinds = ((type(thread).__module__, thread.name) for thread in threads)
    return all(m.startswith(_HARMLESS_CLASSES) or _HARMLESS_NAMES.match(name) for m, name in kinds)
