"""Which of the notebook's writes ran, when an error cut its code short or loops are nested."""

import pytest

SETUP = """
import contextlib
def trial(_, size):
    log.append(size)
    if size == 2: raise MemoryError
    return list(log)
def attempt(size):
    pool.run(trial, size); log.clear()
def carefully(size):
    try: pool.run(trial, size)
    finally: log.clear()
"""


@pytest.fixture(autouse=True)
def empty_log(kernel):
    kernel.run(f"{SETUP}\nlog = []")
    kernel.run("%%prun --push log\nlog;")


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("try:\n    pool.run(trial, size); log.clear()\n  except Exception: pass", [2]),
        ("try: attempt(size)\n  except Exception: pass", [2]),
        ("with contextlib.suppress(Exception): attempt(size)", [2]),
        ("try: carefully(size)\n  except Exception: pass", []),
        ("try: pool.run(trial, size)\n  except Exception: pass\n  log.clear()", []),
        ("try: pool.run(trial, size)\n  except Exception: continue\n  finally: log.clear()", []),
    ],
)
def test_a_reset_that_a_failed_call_skipped_does_not_arrive(kernel, body, left):
    kernel.run(f"for size in [1, 2]:\n  {body}")
    assert not kernel.run(f"%%prun\nassert log == {left}, log").text.strip()


def test_the_next_trial_sees_what_the_failed_one_left(kernel):
    kernel.run("""
for size in [1, 2, 3]:
    try: seen = pool.run(trial, size)[0]; log.clear()
    except Exception: pass""")
    assert kernel.eval("seen") == [2, 3]


def test_the_earlier_rounds_of_a_loop_that_raised_are_told(kernel):
    kernel.run("%%prun\nlog.append(1)")
    kernel.run("logs = {'a': log}\nfor key in ['a', 'b']: logs[key].clear()", "KeyError")
    assert "may have reset it since. If it did, use --push log" in kernel.run("%%prun\nlog;").text


@pytest.mark.parametrize("rates", ["[0.1, 0.2]", "rates", "range(2)"])
@pytest.mark.parametrize("epochs", ["range(2)", "[3, 4]"])
def test_a_sweep_that_resets_before_its_epochs_gets_no_note(kernel, rates, epochs):
    said = kernel.run(f"""
rates, seen = (0.1, 0.2), []
for rate in {rates}:
    log.clear()
    for epoch in {epochs}: seen.append(len(pool.run(trial, 1)[0]))""")
    assert kernel.eval("seen") == [1, 2, 1, 2] and not said.text.strip()


def test_a_context_manager_that_resets_itself_arrives(kernel):
    kernel.run("""
class Timer:
    laps = 0
    def __enter__(self): self.laps = 0
    def __exit__(self, *_): pass
timer = Timer(); timer.laps = 0""")
    kernel.run("%%prun\ntimer.laps = 5")
    kernel.run("with timer: pass")
    assert kernel.ranks("timer.laps") == [0, 0]
