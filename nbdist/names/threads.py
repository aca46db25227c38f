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
    if not all(_is_harmless(type(t).__module__, t.name) for t in threading.enumerate()):
        return True
    with contextlib.suppress(RuntimeError):  # No event loop is running.
        frames = (getattr(task.get_coro(), "cr_frame", None) for task in asyncio.all_tasks())
        return any(frame and frame.f_globals is namespace for frame in frames)
    return False


@functools.lru_cache(maxsize=64)
def _is_harmless(module: str, name: str) -> bool:
    return module.startswith(_HARMLESS_CLASSES) or bool(_HARMLESS_NAMES.match(name))
