"""Waits for a call in the caller's thread, where the stop button and the keyboard are."""

from __future__ import annotations

import contextlib
import getpass
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbdist.errors import interruption
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.call import Call
from nbdist.wire import sigint
from nbdist.wire.messages import Prompt

_DEBUGGER_EXITS = {"c", "cont", "continue", "q", "quit", "exit", None}
_DEBUGGER_TURN_SECONDS = 3.0  # Its next step may be a collective, which needs the others.
_WAKE_SECONDS = 0.25  # A signal that lands as a wait begins, or in another thread, does not end it.


def wait(
    call: Call, interrupt: Callable[[], None], answer: Callable[[int, str | None], None], ask: bool
) -> Outcome:
    """With `ask`, the ranks' prompts go to the user, one at a time."""
    asking: dict[int, Prompt] = {}
    debugging: int | None = None  # This rank keeps the floor while its debugger asks again.
    pressed = False

    def on_interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        asking.clear()
        interrupt()

    # A handler, since a second KeyboardInterrupt could land while the first is being caught.
    with _on_sigint(signal.default_int_handler, on_interrupt):
        while not call.outcome.done():
            rank = next(iter(asking), None) if debugging is None else debugging
            if rank is None or (prompt := asking.pop(rank, None)) is None:
                try:
                    patience = _DEBUGGER_TURN_SECONDS if asking else _WAKE_SECONDS
                    asking.update(filter(None, [call.inbox.get(timeout=patience)]))
                except queue.Empty:
                    debugging = None if asking else debugging
                continue
            if pressed and prompt.interrupted != call.order.stamp:  # The stop has ended it.
                continue
            call.console.flush()
            try:
                with _on_sigint(on_interrupt, signal.default_int_handler):
                    text = _read(rank, prompt) if ask else None
            except KeyboardInterrupt:
                on_interrupt()
                continue
            answer(rank, text)
            debugging = rank if prompt.debugger and text not in _DEBUGGER_EXITS else None
    outcome = call.outcome.result()
    if pressed and not (outcome.interrupted or outcome.error):
        # It ended first, but a loop of short calls must stop too.
        text = f"the {call.order.noun} was interrupted as it ended"
        return replace(outcome, error=interruption(text))
    return outcome


def _read(rank: int, prompt: Prompt) -> str | None:
    try:
        return (getpass.getpass if prompt.password else input)(f"[{rank}] {prompt.text}")
    except (EOFError, NotImplementedError, OSError):  # There is no keyboard.
        return None


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """For a short change that must be made whole."""
    return _on_sigint(signal.default_int_handler, lambda *_: None)


@contextlib.contextmanager
def _on_sigint(expected: Any, handler: Any) -> Iterator[None]:
    """Swap the handler, unless the program has installed one of its own."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or sigint.handler() is not expected:
        yield
        return
    sigint.handle_with(handler)
    try:
        yield
    finally:
        sigint.handle_with(expected)
