"""A stop never leaves a `with` block's mode on, nor cuts short what follows a freed collective."""

import pytest

MODES = "torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')"
SIGNALLED = """%%prun
import signal, time
class Guard:
    def __init__(self, when): self.when = when
    def at(self, place):
        if place == self.when: signal.raise_signal(signal.SIGINT)
        seen.append(place)
    def __enter__(self): self.at("enter")
    def __exit__(self, *_): self.at("exit")
    def __del__(self): self.at("del")
"""


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.autocast('cpu')"])
def test_a_mode_ends_though_the_stop_came_inside_a_collective(kernel, mode):
    start = "work = dist.all_reduce(torch.ones(1), async_op=True)"
    cell = kernel.run(f"%%prun\nif rank: 1 / 0\n{start}\nwith {mode}: work.wait()", "RankError")
    assert "rank 0 was only waiting" in cell.traceback
    assert kernel.ranks(MODES) == [(True, False)] * 2


def test_a_finally_block_runs_whole_after_a_freed_collective(kernel):
    code = """%%prun
def put_back(): seen.append(1); seen.append(2)
seen = []
if rank: 1 / 0
work = dist.all_reduce(torch.ones(1), async_op=True)
try: work.wait()
except RuntimeError: pass
finally: put_back()
seen.append(3)"""
    kernel.run(code.replace("except RuntimeError: pass\n", ""), "RankError")
    assert kernel.ranks("seen") == [[1, 2], []]
    kernel.run(code.replace("finally: put_back()\n", ""), "RankError")
    assert kernel.ranks("seen") == [[], []]


@pytest.mark.parametrize(
    ("when", "seen"),
    [
        ("enter", ["enter", "exit"]),
        ("exit", ["enter", "body", "exit"]),
        ("del", ["enter", "body", "exit", "del"]),
    ],
)
def test_a_stop_comes_just_after_a_context_managers_own_code(kernel, when, seen):
    kernel.run(SIGNALLED)
    code = f"seen = []\nwith Guard({when!r}): seen.append('body')\nseen.append('after')"
    kernel.start(f"%%prun --ranks 0\n{code}")
    (found,) = kernel.ranks("seen", "--ranks 0")
    assert found in (seen, [*seen, "del"])


def test_a_context_manager_that_hangs_is_still_stopped(kernel):
    code = """%%prun --timeout 0.5
import contextlib, time
with contextlib.ExitStack() as stack: stack.callback(time.sleep, 600)"""
    kernel.run(code, "KeyboardInterrupt")
    assert kernel.ranks("__import__('sys').getprofile()") == [None] * 2


def test_a_message_that_a_stop_cuts_short_does_not_hold_up_the_next(kernel):
    """Both ranks have counted it, but it was never posted."""
    code = """%%prun
import sys
def cut(frame, event, function):
    if event == "c_call" and frame.f_code.co_name == "counted" and function.__name__ == "send":
        raise KeyboardInterrupt
x = torch.ones(1 << 20)
if rank: work = dist.irecv(x, 0); raise KeyboardInterrupt
sys.setprofile(cut)
dist.send(x, 1)"""
    kernel.run(code, "RankError")
    message = "y = torch.full((1 << 20,), 7.0 - rank)\ndist.recv(y, 0) if rank else dist.send(y, 1)"
    assert kernel.ranks(f"{message}\ndist.all_reduce(y)\ny[0].item()", "--timeout 20") == [14, 14]
