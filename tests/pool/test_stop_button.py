"""The stop button, pressed at the worst moments."""

import queue
import signal
import threading
import time
from dataclasses import replace

import pytest


@pytest.fixture(autouse=True)
def stop_button():
    """A test runner in the background may have been told to ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def stall(_):
    time.sleep(600)


@pytest.mark.parametrize("way", ["run", "submit"])
def test_a_press_just_after_the_hand_over_stops_the_call(pool, monkeypatch, way):
    start = pool._dispatcher.start

    def start_then_press(call):
        start(call)
        press()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool._dispatcher, "start", start_then_press)
        getattr(pool, way)(stall)
    assert pool.run(abs) == [0, 1]


@pytest.mark.parametrize("way", ["run", "map"])
def test_a_press_just_before_the_hand_over_spares_the_work_ahead(pool, monkeypatch, way):
    ahead = pool.submit(stall)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool._dispatcher, "start", lambda call: press())
        getattr(pool, way)(max, [1])
    assert not ahead.done()
    ahead.interrupt()
    assert isinstance(ahead.exception(), KeyboardInterrupt)


def test_a_press_that_does_not_wake_the_waiting_thread_is_noticed(pool):
    class Inbox(queue.Queue):
        def _qsize(self):  # Asked as the wait begins.
            if presser.ident is None:
                presser.start()
            return super()._qsize()

    def press_in_this_thread():
        with call.inbox.mutex:  # Free only once the wait has begun.
            press()

    presser = threading.Thread(target=press_in_this_thread)
    call = replace(pool._dispatcher.function_call([0], stall, [0]), inbox=Inbox())
    with pytest.raises(KeyboardInterrupt):
        pool._dispatcher.run(call)
    assert pool.run(abs) == [0, 1]


def test_a_press_as_a_call_ends_is_not_lost(pool):
    class Inbox(queue.Queue):
        def get(self, timeout):
            pool._dispatcher.start(call)
            call.outcome.result()
            press()

    call = replace(pool._dispatcher.function_call([0], abs, [1]), inbox=Inbox())
    with pytest.raises(KeyboardInterrupt, match="as it ended"):
        pool._dispatcher.result(call, pool._dispatcher.wait(call))
