from dataclasses import replace

from nbdist.devices.device import Device
from nbdist.notebook.widget.monitor import HISTORY_SECONDS, History, RankView, stragglers
from nbdist.supervisor.deadlock import Wait
from nbdist.wire.traffic import Frame

RUNNING = RankView(0, "node", Device(0, "CPU", None), "running")


def at(line, library_line=1):
    library = Frame("/venv/site-packages/torch/x.py", library_line, "f", "")
    return Frame("<cell>", line, "<module>", "work()"), library


def test_a_line_is_timed_for_as_long_as_the_users_code_is_on_it():
    history = History()
    samples = [(100, at(3)), (101, at(3, 9)), (102, None), (103, at(4))]
    views = [history.extend(RUNNING, now, stack, awaited=False) for now, stack in samples]
    assert [(v.line.line, v.line_seconds) for v in views] == [(3, 0), (3, 1), (3, 2), (4, 0)]
    assert history.extend(replace(RUNNING, state="idle"), 104, None, awaited=False).line is None


def test_a_rank_that_stays_silent_is_not_shown_on_an_old_line():
    history = History()
    history.extend(RUNNING, 100, at(3), awaited=False)
    view = history.extend(RUNNING, 105, None, awaited=False)
    assert (view.silent, view.line, view.line_seconds) == (True, None, 5)


def test_a_straggler_is_awaited_twice_running_and_by_at_least_as_many():
    assert stragglers({rank: Wait("barrier", frozenset({2})) for rank in (0, 1)}) == {2}
    assert stragglers({0: Wait("barrier", frozenset({1, 2}))}) == set()
    history = History()
    marks = [history.extend(RUNNING, 1, at(1), awaited=a).straggler for a in (True, True, False)]
    assert marks == [False, True, False]


def test_history_is_the_last_minute():
    history = History()
    for now in range(1, 200):
        view = history.extend(RUNNING, now, None, awaited=False)
    assert [age for age, _ in view.use] == list(range(HISTORY_SECONDS, -1, -1))
