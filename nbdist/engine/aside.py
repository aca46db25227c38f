"""Slow answers get a thread of their own, since the side thread has probes and aborts to serve."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from nbdist.spmd.where import use_own_device

T = TypeVar("T")


def aside(work: Callable[..., T], *args: Any) -> Future[T]:
    def run() -> None:
        try:
            use_own_device()
            answer.set_result(work(*args))
        except Exception as error:
            answer.set_exception(error)

    answer: Future[T] = Future()
    threading.Thread(target=run, name="nbdist-aside", daemon=True).start()
    return answer
