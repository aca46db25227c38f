"""Reading frames differs between versions of Python, so run this file on each."""

import gc
import os
import subprocess
import sys
import weakref

from nbdist.engine.frames import local_variables
from nbdist.wire.collector import without_collections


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


CHURN = """
import gc, threading, time, torch
from nbdist.engine import holdings, stack, threads
def brief(depth): return brief(depth - 1) if depth else time.sleep(0.0005)
threads.note_engines()
gc.freeze()
gc.callbacks.append(lambda *_: time.sleep(0.001))  # As when a collection frees a process group.
for round in range(150):
    started = [threading.Thread(target=brief, args=[5], daemon=True) for _ in range(4)]
    for thread in started: thread.start()
    gc.set_threshold(round % 30 + 1)
    threads.any_at_work(), stack.main_thread_frames(), holdings._allocator_is_locked()
    gc.set_threshold(700)
    for thread in started: thread.join()
"""


def test_threads_that_end_while_their_frames_are_read_do_no_harm():
    done = subprocess.run([sys.executable, "-c", CHURN], capture_output=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_collector_runs_again_only_after_the_last_of_overlapping_pauses():
    first, second = without_collections(), without_collections()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    was_on = gc.isenabled()
    second.__exit__(None, None, None)
    assert not was_on and gc.isenabled()


def test_a_worker_that_is_forked_during_a_pause_collects():
    with without_collections():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
