"""This file needs only Python, so it can be run on each version."""

import sys
import weakref

from nbdist.engine.memory.frames import local_variables


class Thing:
    pass


def test_arguments_cells_and_free_variables_are_read_by_name():
    free = "free"

    def function(plain, captured):
        cell, gone = "cell", 1
        del gone
        closure = lambda: (captured, cell, free)  # noqa: E731
        return local_variables(sys._getframe()), closure

    found, closure = function("plain", "captured")
    assert found.pop("closure") is closure
    assert found == {name: name for name in ("plain", "captured", "cell", "free")}


def test_reading_keeps_nothing_alive_and_leaves_a_debuggers_copy_alone():
    copy = sys._getframe().f_locals
    copy["edited"] = 1
    before = sorted(copy)
    thing = Thing()
    reference = weakref.ref(thing)
    assert local_variables(sys._getframe())["thing"] is thing
    assert sys.version_info >= (3, 13) or sorted(copy) == before
    del thing
    assert reference() is None


def test_a_frame_that_has_returned_or_been_cleared():
    def function(argument):
        return sys._getframe()

    frame = function("kept")
    assert local_variables(frame) == {"argument": "kept"}
    frame.clear()
    assert local_variables(frame) == {}
