"""Every wait in a real kernel ends, or says what it waits for and can be ended."""

import psutil
import pytest

SUM = "x = torch.tensor(rank + 1)\ndist.all_reduce(x)\nx.item()"


@pytest.fixture
def ranks(kernel):
    """Their processes. After the test, collectives must work."""
    yield [psutil.Process(pid) for pid in kernel.ranks("import os\nmine = rank\nos.getpid()")]
    assert kernel.ranks(SUM) == [3, 3]


def test_a_stop_before_the_wait_also_names_the_replaced_rank(kernel, ranks):
    ranks[1].suspend()
    kernel.run("%%prun --ranks 0\ndist.barrier()", "DeadlockError")
    early = """from unittest import mock
with mock.patch.object(pool._dispatcher, "wait", side_effect=KeyboardInterrupt): pool.sync()"""
    assert "rank 1 was stuck and is replaced" in kernel.run(early, "KeyboardInterrupt").traceback
    assert kernel.ranks("nbdist.all_reduce(1)") == [2, 2]


def test_a_silent_rank_is_named_and_only_a_later_stop_replaces_it(kernel, ranks):
    ranks[1].suspend()
    first = kernel.run("%%prun --ranks 0\ndist.barrier()", "DeadlockError")
    assert "repair waits for rank 1" in first.stderr
    assert kernel.ranks("mine", "--ranks 0") == [0]
    assert "not answering" in kernel.run("%nbdist status").stdout
    cell = kernel.start("%%prun\nprint('never')")
    kernel.until(lambda: "repair waits for rank 1" in cell.stderr)
    assert "still running" not in cell.text and ranks[1].is_running()
    kernel.interrupt()
    assert "rank 1 was stuck and is replaced" in kernel.finish(cell, "KeyboardInterrupt").traceback
    assert kernel.ranks("'mine' in globals()") == [True, False]


def test_a_call_says_which_rank_does_not_answer_and_goes_on_when_it_does(kernel, ranks):
    ranks[1].suspend()
    cell = kernel.start("%%prun\ndist.barrier()")
    kernel.until(lambda: "no answer from rank 1" in cell.text)
    ranks[1].resume()
    kernel.finish(cell)


def test_the_stop_button_ends_a_delivery(kernel, ranks):
    kernel.run("""
class Slow:
    def __setstate__(self, state):
        print("unpickling")
        __import__("time").sleep(600)
slow = Slow(); slow.x = 1""")
    cell = kernel.start("%%prun\nprint('never', slow)")
    kernel.until(lambda: "unpickling" in cell.stdout)
    kernel.interrupt()
    assert "stuck" not in kernel.finish(cell, "KeyboardInterrupt").text
    assert "never" not in cell.stdout and kernel.ranks("mine") == [0, 1]


@pytest.mark.parametrize(
    "ask", ["input('name? ')", "breakpoint()", "import pdb; pdb.set_trace()", "getpass.getpass()"]
)
def test_one_stop_ends_the_prompts_of_all_ranks(kernel, ranks, ask):
    cell = kernel.start(f"%%prun\nimport getpass\n{ask}\nprint('never' * 2)")
    kernel.client.get_stdin_msg(timeout=60)
    kernel.interrupt()
    kernel.finish(cell, "KeyboardInterrupt")
    assert "nevernever" not in cell.text and "BdbQuit" not in cell.text


def test_a_prompt_that_answers_the_stop_is_still_asked(kernel, ranks):
    code = "import time\ntry: print('go'); time.sleep(600)\nexcept KeyboardInterrupt: said = input('save? ')"
    cell = kernel.start(f"%%prun --ranks 1\n{code}")
    kernel.until(lambda: "go" in cell.stdout)
    kernel.interrupt()
    assert kernel.answer("yes") == "[1] save? "
    kernel.finish(cell, "KeyboardInterrupt")
    assert kernel.ranks("said", "--ranks 1") == ["yes"]


def test_the_stop_button_on_a_map_spares_the_job_ahead(kernel, ranks):
    kernel.run("import time\njob = pool.submit(lambda _: time.sleep(600))")
    cell = kernel.start("list(pool.map(abs, range(9)))")
    kernel.until(lambda: "queued" in cell.text)
    kernel.interrupt()
    kernel.finish(cell, "KeyboardInterrupt")
    assert kernel.eval("job.running()")
    kernel.run("%nbdist interrupt")
