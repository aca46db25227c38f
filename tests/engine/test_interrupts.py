"""A stop that comes where it cannot be raised."""

import gc
import signal
import sys
import weakref

import pytest

from nbdist.engine.interrupts import Interrupts


@pytest.fixture(autouse=True)
def own_hooks(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


def in_a_collection(callback):
    gc.callbacks.append(once := lambda phase, _: phase == "start" and callback())
    try:
        gc.collect(0)
    finally:
        gc.callbacks[:] = [other for other in gc.callbacks if other is not once]


@pytest.mark.parametrize("run", [in_a_collection, lambda f: weakref.finalize(set(), f)])
def test_a_stop_in_a_callback_is_not_lost(run):
    interrupts, events, stamps = Interrupts(), [], [1]
    interrupts.begin(1)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(lambda: stamps and interrupts.request(stamps.pop()))
            events.append("went on")
    finally:
        interrupts.end()
    assert not events


def test_the_weights_are_put_back_after_the_tidying_too():
    """An abort may free a collective in it, and only then is there something to put back."""
    events = []

    class Guarded(Interrupts):
        def _prepare_to_stop(self):
            events.append("restored")

    class Tidy:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            signal.raise_signal(signal.SIGINT)
            events.append("tidied")

    interrupts = Guarded()
    interrupts.begin(1)
    try:
        with pytest.raises(KeyboardInterrupt):
            with Tidy():
                pass
            events.append("went on")
    finally:
        interrupts.end()
    assert events[-2:] == ["tidied", "restored"]
