"""`%nbdist trace`, and how traces and looks at a job bear with each other."""

import json
import re

import pytest

TRAIN = """
model = DDP(network())
optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for _ in range(2)]
slow = torch.utils.data.DataLoader(range(10**6), collate_fn=lambda _: time.sleep(0.1 * rank))
for number, _ in zip(steps(), slow):
    model(torch.ones(2, 4)).sum().backward()
    for optimizer in optimizers: optimizer.step()
"""
IS_CLEAN = "not torch.autograd._profiler_enabled()"


def step_milliseconds(shown):
    return int(re.search(r"(?m)^0 .* (\d+) ms$", shown)[1])


def test_a_running_job_is_traced_and_goes_on(kernel, jobs):
    jobs.start(TRAIN)
    for words in ("500ms job.json", "job.json 0.3"):
        cell = kernel.run(f"%nbdist trace {words}")
        assert re.match(
            r"rank 1 spends \d+% of each step loading data \(cell line 6", cell.displayed
        )
        assert re.search(r"of the job, in \d+ steps", cell.displayed) and not cell.stderr
        assert step_milliseconds(cell.displayed) >= 90  # Two optimizers make one step.
    events = json.loads((kernel.folder / "job.json").read_text())["traceEvents"]
    assert len({e["pid"] for e in events if e["name"] == "gloo:all_reduce"}) == 2
    assert jobs.look(IS_CLEAN) == [True, True]
    jobs.finish()


def test_a_job_on_some_ranks_with_pause_points_and_the_stop_button(kernel, jobs):
    code = """
for number in range(10**9):
    if number == 2: print("under way")
    if not IS_CLEAN and number % 10 == 0: print("traced")
    time.sleep(0.02); nbdist.pause_point()"""
    job = jobs.start(code.replace("IS_CLEAN", IS_CLEAN), "--ranks 1")
    cell = kernel.start("%nbdist trace 1h")
    kernel.until(lambda: job.stdout.count("traced") >= 2)
    kernel.interrupt()
    shown = kernel.finish(cell).displayed
    assert shown.startswith("rank 1 spends") and "rank 0" not in shown and "steps" in shown
    assert not kernel.eval("job.done()")


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ("break", "None"),
        ("1 / rank", "RankError"),
        ("with torch.profiler.profile() as own: torch.ones(1)\n        assert own.events(); break", "None"),
    ],
)  # fmt: skip
def test_a_job_that_ends_fails_or_profiles_itself_meanwhile(kernel, jobs, then, error):
    ending = f"    seen += not {IS_CLEAN}\n    if seen > 3:\n        {then}"
    jobs.start(f"seen = 0{TRAIN}{ending}")
    assert "of the job, in " in kernel.run("%nbdist trace 1h").displayed
    assert error in kernel.eval("repr(job.exception())")
    assert kernel.ranks(IS_CLEAN) == [True, True]


def test_a_job_that_has_only_just_been_submitted(kernel, jobs):
    train = "def train(_):\n    while True: time.sleep(0.01); nbdist.pause_point()"
    code = f"{train}\njob = pool.submit(train)\n%nbdist trace 50ms"
    assert "of the job" in kernel.run(code).displayed


def test_a_pause_is_no_part_of_a_traced_job(kernel, jobs):
    job = jobs.start(TRAIN, "--trace")
    assert "traced already" in kernel.run("%nbdist trace").stderr
    kernel.run("%nbdist pause")
    assert "is paused" in kernel.run("%nbdist trace", "UsageError").stderr
    assert "traced already" in kernel.run("%%prun --trace\n1", "RankError").traceback
    kernel.run("%%prun\ntime.sleep(2)")
    kernel.run("%nbdist resume")
    jobs.look("None")
    jobs.finish()
    kernel.until(lambda: "across" in job.displayed)
    assert "outside torch" not in job.displayed and "loading data (" in job.displayed


def test_a_cell_is_traced_while_a_job_is_paused(kernel, jobs):
    jobs.start(TRAIN)
    kernel.run("%nbdist pause")
    assert "outside torch" in kernel.run("%%prun --trace\ntime.sleep(0.3)").displayed
    kernel.run("%nbdist resume")
    jobs.finish()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "no job is running"),
        ("0", "positive length of time"),
        ("5 s", "a time and a file"),
        ("--seconds 5", "a time and a file"),
        ("5 /no/such/folder/t.json", "writable folder"),
    ],
)
def test_mistakes(kernel, words, said):
    assert said in kernel.run(f"%nbdist trace {words}", "UsageError").stderr


def test_it_does_not_wait_for_the_items_of_a_map(kernel):
    kernel.run("import time; unread = pool.map(time.sleep, [600, 600])")
    assert "--solo" in kernel.run("%nbdist trace", "UsageError").stderr
    kernel.run("del unread; pool.sync()")
