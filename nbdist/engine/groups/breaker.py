"""Whether a rank's groups are broken, and waits that end when they break."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
BROKEN = "the pool's process groups are broken"


def broken() -> RuntimeError:
    return dist.DistBackendError(
        f"{BROKEN}, so no collective or message can run until they are rebuilt. "
        "Code that needs no other rank still runs"
    )


class Breaker:
    def __init__(self) -> None:
        self.tripped = True  # Until the rank first joins.
        self._waiting: set[SimpleQueue[tuple[Any, BaseException | None]]] = set()

    def trip(self) -> None:
        self.tripped = True
        for outcome in list(self._waiting):
            outcome.put((None, broken()))

    def reset(self) -> None:
        self.tripped = False

    def check(self) -> None:
        if self.tripped:
            raise broken()

    def wait_for(self, call: Callable[[], T], *, grace: float = 1.0) -> T:
        """For a wait that nothing can end. A spare thread makes the call, and a trip abandons it.

        It first gets `grace` seconds to fail by itself, so that its logs come before the error.
        An abandoned call may still return, so it must change nothing that others use.
        """
        outcome: SimpleQueue[tuple[T | Any, BaseException | None]] = SimpleQueue()

        def make_call() -> None:
            try:
                outcome.put((call(), None))
            except BaseException as error:
                outcome.put((None, error))

        self._waiting.add(outcome)
        try:
            self.check()
            thread = threading.Thread(target=make_call, daemon=True)
            thread.start()
            value, error = outcome.get()
            if error is not None:
                thread.join(grace)
                raise error
            return value
        finally:
            self._waiting.discard(outcome)
            error = None  # A cycle through its traceback would keep half-made connections open.
