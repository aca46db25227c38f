"""A stop that has waited for some tidying."""

import signal

import pytest

from nbdist.engine.interrupts import Interrupts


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

    interrupts, handler = Guarded(), signal.getsignal(signal.SIGINT)
    interrupts.begin(1)
    try:
        with pytest.raises(KeyboardInterrupt):
            with Tidy():
                pass
            events.append("went on")
    finally:
        interrupts.end()
        signal.signal(signal.SIGINT, handler)
    assert events[-2:] == ["tidied", "restored"]
