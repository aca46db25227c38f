"""A plain variable goes back where it came from, and what shared it still does."""

import re

import pytest

from tests.snapshots.cells import STATE

ONLY = f"{STATE}, step"
LOOP = f"""
step, is_undone = 0, False
while step < 20:
    if step % 10 == 0: nbdist.snapshot(only={ONLY!r})
    train({STATE}, 1)
    step += 1
    if step == 15 and not is_undone:
        is_undone = True
        {{}}"""


@pytest.mark.parametrize(
    "helper, call, words",
    [
        ("def recover(step): nbdist.rollback()", "recover(step)", ""),
        ("def recover(step): nbdist.rollback(); return step", "step = recover(step)", ""),
        ("def recover():\n    for step in range(1): nbdist.rollback()", "recover()", ""),
        ("def recover(step=0.5): nbdist.rollback(); assert step == 0.5", "recover()", "recover()"),
    ],
)
def test_a_helper_with_its_own_step_does_not_take_the_saved_one(
    kernel, training, helper, call, words
):
    training.build()
    said = training.on_ranks(helper + LOOP.format(call)).stderr
    assert kernel.ranks("step, scheduler.last_epoch") == [(20, 20)] * 2
    assert words in said and bool(said) == bool(words)


def test_a_job_keeps_its_step_apart_from_an_inner_loops(kernel, training):
    training.build()
    job = f"""%%prun --background
def inner():
    for step in range(1):
        train({STATE}, 1)
        nbdist.pause_point()
step, goes_on = 0, True
while goes_on:
    step += 1
    inner()
    print("stepped", step)"""
    cell = kernel.run(job)
    kernel.until(lambda: "stepped 3" in cell.stdout)
    kernel.run(f"%nbdist snapshot --only {ONLY.replace(' ', '')}")
    (later,) = set(kernel.ranks("scheduler.last_epoch + 3", "--now"))
    kernel.until(lambda: f"stepped {later}" in cell.stdout)
    assert "Note: the `for`" not in kernel.run("%nbdist rollback").stdout
    kernel.run("%%prun --now\nglobal goes_on; goes_on = False")
    assert kernel.ranks("step - scheduler.last_epoch") == [0, 0]


@pytest.mark.parametrize("back", ["%nbdist rollback", "%%prun --now\nnbdist.rollback(); step"])
@pytest.mark.parametrize("call", ["def fit(step):\n    {}\nfit(0)", "step = 0\nif 1:\n    {}"])
def test_a_held_jobs_counter_goes_back_with_its_weights(kernel, training, call, back):
    training.build()
    training.on_ranks("step, goes_on = -1, True")
    loop = f"""while goes_on:
        train({STATE}, 1)
        step += 1
        print("stepped", step)
    gap = step - scheduler.last_epoch; print("gap", gap)"""
    cell = kernel.run(f"%%prun --background\n{call.format(loop)}")
    kernel.until(lambda: "stepped 3" in cell.stdout)
    kernel.run(f"%nbdist snapshot --only {ONLY.replace(' ', '')}")
    (later,) = set(kernel.ranks("step + 3", "--now"))
    kernel.until(lambda: f"stepped {later}" in cell.stdout)
    assert "keeps its own" not in kernel.run(back).text
    kernel.run("%%prun --now\nglobal goes_on; goes_on = False")
    kernel.until(lambda: re.search(r"gap \S+\n", cell.stdout))
    assert "gap 0\n" in cell.stdout


def test_the_step_of_a_function_that_has_returned_goes_to_its_caller(kernel, training):
    training.build()
    training.on_ranks(f"""
def fit(step):
    step += 5
    nbdist.snapshot(only={ONLY!r})
    return step + 3
step = 0
step = fit(step)""")
    assert "fit() had 5 and its caller 0" in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("step") == [5, 5]


def test_a_callers_own_counter_of_the_same_name_stays(kernel, training):
    training.build()
    code = """
def trial(is_first):
    step = 0
    nbdist.snapshot(only="model, step") if is_first else nbdist.rollback()
step, seen = 0, []
while step < 3 and len(seen) < 9:
    trial(not seen)
    seen.append(step)
    step += 1
seen"""
    assert kernel.ranks(code) == [[0, 1, 2]] * 2


def test_callers_that_passed_it_get_it_too(kernel, training):
    training.build()
    code = """
def back(step, record): nbdist.rollback(); record["at"] += 1
def first(step, record): nbdist.snapshot(only="step, record")
def second(step, progress):
    back(step, progress)
    return step, progress
first(3, {"at": 3})
second(6, {"at": 6})"""
    assert kernel.ranks(code) == [(3, {"at": 4})] * 2


def test_a_functions_step_outlasts_it_as_a_global(kernel, training):
    training.build()
    training.on_ranks("globals().pop('step', None)")
    training.on_ranks(f"def fit(step): nbdist.snapshot(only={ONLY!r})\nfit(100)")
    assert "the global `step` now has it" in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("step") == [100, 100]


@pytest.mark.parametrize("form", ["{}", "def fit():\n    {}\nfit()"])
def test_a_for_loop_that_does_not_go_back_is_told(training, form):
    training.build()
    loop = f"""for step, _ in enumerate('abc'):
        if step == 0: nbdist.snapshot(only={ONLY!r})
        try: 1 / (step - 2)
        except ZeroDivisionError: nbdist.rollback()"""
    assert "`for` loop over `step` does not go back" in training.on_ranks(form.format(loop)).stderr
    training.on_ranks(f"step = 0; nbdist.snapshot(only={ONLY!r})")
    for ended in ("pass\nnbdist.rollback()", "\n    if step: nbdist.rollback(); break"):
        assert not training.on_ranks(f"for step in range(3): {ended}").stderr


@pytest.mark.parametrize(
    "helper, call",
    [
        ("def recover(step): nbdist.rollback(); return step", "step = recover(step + 1)"),
        ("def go(step):\n    step += 2; nbdist.rollback()\n    return step", "step = go(step)"),
    ],
)
def test_a_counter_that_was_passed_down_goes_back(kernel, training, helper, call):
    training.build()
    assert not training.on_ranks(helper + LOOP.format(call)).stderr
    assert kernel.ranks("step, scheduler.last_epoch") == [(20, 20)] * 2


@pytest.mark.parametrize("call", ["save(0, done)", "save(epoch=0, step=done)"])
def test_a_caller_may_have_another_name_for_it(kernel, training, call):
    code = f"""
def save(epoch, step): nbdist.snapshot(only="step")
def fit():
    done = other = 0
    {call}
    done = other = 8
    nbdist.rollback()
    return done, other
fit()"""
    assert kernel.ranks(code) == [(0, 8)] * 2


def test_a_function_that_builds_its_model_gets_the_step_with_it(kernel, training):
    training.build()
    training.on_ranks(f"step = 5; nbdist.snapshot(only={ONLY!r}); step = 8")
    code = f"def resume():\n    {STATE} = build(); step = 0\n    nbdist.rollback(); return step"
    assert kernel.ranks(f"{code}\nresume(), step") == [(5, 8)] * 2


def test_an_unrelated_global_is_overwritten_only_if_it_is_named(kernel, training):
    training.on_ranks("losses = ['baseline']")
    training.on_ranks("def fit(): losses = [1.0]; nbdist.snapshot(only='losses')\nfit(); losses")
    assert "stays as it is unless" in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("losses") == [["baseline"]] * 2
    kernel.run("%nbdist rollback --only losses")
    assert kernel.ranks("losses") == [[1.0]] * 2


def test_a_sum_that_has_read_the_counter_is_told(training):
    code = "def epoch(): nbdist.rollback(); return 1\nstep = 0\nnbdist.snapshot(only='step')\n"
    assert "has read it already" in training.on_ranks(f"{code}step = 4\nstep += epoch()").stderr


TRAINER = """
class Helper:
    step = 777
    def recover(self): nbdist.rollback()
class Loop:
    def __init__(self): self.step, self.helper = 5, Helper()
    def fit(self, only, recovers):
        nbdist.snapshot(only=only)
        self.step = 8
        if recovers: self.helper.recover()
loop = Loop()
"""


@pytest.mark.parametrize("only, recovers", [("self.step", 1), ("self.step", 0), ("self", 0)])
def test_self_is_the_object_that_took_the_snapshot(kernel, training, only, recovers):
    training.on_ranks(f"{TRAINER}loop.fit({only!r}, {recovers})")
    if not recovers:
        kernel.run("%nbdist rollback")
    assert kernel.ranks("loop.step, loop.helper.step, 'self' in globals()") == [(5, 777, False)] * 2


HOLDERS = """
class Log:
    def __init__(self, own): self.own = own
    def add(self, value): self.own.append(value)
    def redo(self): self.add(2); nbdist.rollback(); self.add(3)
class Data:
    def __init__(self, own): self.own = own
    def __getitem__(self, index): return self.own[index]
def nested(depth): return nn.Sequential(nested(depth - 1)) if depth else nn.Identity()
def inmost(model): return list(model.modules())[-1]
def hook(own): return lambda module, given, result: own.append(result)
"""


@pytest.mark.parametrize(
    "holder, only, add",
    [
        ("holder = Log(history)", "history", "holder.add"),
        ("holder = Data(history)", "history", "holder.own.append"),
        ("holder = [Log(history)]", "history", "holder[0].add"),
        ("holder = Log(history)", "holder,history", "holder.add"),
        (
            "holder = nested(8); inmost(holder).own = history",
            "history",
            "inmost(holder).own.append",
        ),
        ("holder = nested(1); holder.register_forward_hook(hook(history))", "history", "holder"),
        ("holder = {'own': history}", "holder,history", "holder['own'].append"),
        ("holder = {'own': history}", "history,holder", "holder['own'].append"),
        ("holder = history.append", "history", "holder"),
        ("holder = (lambda own: lambda x: own.append(x))(history)", "history", "holder"),
    ],
)
def test_what_shared_a_value_still_does(kernel, training, holder, only, add):
    training.on_ranks(f"{HOLDERS}history = [1]\n{holder}")
    kernel.run(f"%nbdist snapshot --only {only}")
    for _ in range(2):
        training.on_ranks(f"{add}(2)")
        assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks(f"{add}(3); history") == [[1, 3]] * 2


def test_an_argument_that_it_was_passed_as_goes_back(kernel, training):
    training.on_ranks("history = [1]; nbdist.snapshot(only='history')")
    code = "def fit(own): own.append(2); nbdist.rollback(); own.append(3)\nfit(history); history"
    assert kernel.ranks(code) == [[1, 3]] * 2
    assert kernel.ranks(f"{HOLDERS}Log(history).redo(); history") == [[1, 3]] * 2


@pytest.mark.parametrize(
    "keep, kept",
    [
        ("kept = {'base': history}", "kept['base']"),
        ("kept = history", "kept"),
        ("import types; kept = types.SimpleNamespace(own=history)", "kept.own"),
        ("kept = lambda own=history: own", "kept.__defaults__[0]"),
        ("kept = (lambda own: (yield own))(history)", "kept.gi_frame.f_locals['own']"),
    ],
)
def test_data_that_shared_a_value_keeps_it_and_is_named(kernel, training, keep, kept):
    training.on_ranks(f"history = [1]; {keep}")
    kernel.run("%nbdist snapshot --only history")
    assert f"`{kept}` did not go back" in kernel.run("%nbdist rollback").stdout
    training.on_ranks("history.append(2)")
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks(f"history.append(3); {kept}") == [[1]] * 2


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize("named, other", [("row", "table"), ("table", "row")])
def test_an_array_that_shared_its_memory_is_named(kernel, training, library, named, other):
    training.on_ranks(f"table = {library}.zeros((2, 2)); row = table[0]")
    kernel.run(f"%nbdist snapshot --only {named}")
    assert f"`{other}` did not go back" in kernel.run("%nbdist rollback").stdout


def test_a_named_dataset_that_is_not_copied_is_told(kernel, training):
    training.on_ranks("model, rows = network(), torch.utils.data.TensorDataset(torch.zeros(2))")
    assert "of `rows`, only random" in kernel.run("%nbdist snapshot --only model,rows").stdout


def test_an_item_that_was_added_beside_a_model_is_named(kernel, training):
    training.on_ranks("run = {'model': network(), 'step': 0}")
    kernel.run("%nbdist snapshot --only run")
    training.on_ranks("run['best'] = 0.1")
    assert "`run['best']` came after the snapshot" in kernel.run("%nbdist rollback").stdout


def test_a_result_that_was_put_away_is_kept_and_a_holder_left_behind_is_told(kernel, training):
    training.on_ranks("history, results = [1], {}; pair = (0, history)")
    kernel.run("%nbdist snapshot --only history")
    training.on_ranks("history.append(2); results['a'] = first = history")
    assert "Note: `pair[1]`, `first` did not go back" in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("history, results['a'], first") == [([1], [1, 2], [1, 2])] * 2


def test_one_rank_alone_may_have_a_plain_value(kernel, training):
    training.build()
    training.on_ranks("if rank == 0: lone = [1]")
    said = kernel.run("%nbdist snapshot --only model,lone").stdout
    assert "on rank 1, there is no `lone`" in said
    training.on_ranks("if rank == 0: lone.append(2)")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("globals().pop('lone', None)") == [[1], None]


def test_a_death_saves_the_plain_values_that_a_snapshot_named(kernel, training):
    kernel.run(f"""
def one_epoch({STATE}, step, dies):
    for _ in range(4):
        if step == 6 and dies: die(0)
        train({STATE}, 1)
        step += 1
    return step
def whole_run(resumes):
    {STATE} = build()
    step = 0
    if resumes: nbdist.rollback()
    first = step
    while step < 10:
        nbdist.snapshot(only={ONLY!r})
        step = one_epoch({STATE}, step, not resumes)
    return first, step, scheduler.last_epoch""")
    training.on_ranks("whole_run(False)", "RankDiedError")
    assert kernel.ranks("whole_run(True)") == [(6, 10, 10)] * 2


@pytest.mark.parametrize("ahead, words", [(0, ""), (1, "set it to 3"), (9, "in the middle of")])
def test_a_new_rank_keeps_its_own_values_and_hears_of_a_wrong_count(kernel, training, ahead, words):
    training.build()
    training.on_ranks(f"count, part = 0, [rank]; nbdist.snapshot(only='{STATE}, count, part')")
    training.on_ranks(f"train({STATE}, 3); count += 3 + {ahead}")
    assert "its own `part`" in training.kill(1)
    training.build()
    training.on_ranks("count, part = 0, [rank]")
    said = kernel.run("%nbdist rollback").stdout
    assert words in said and ("counts" in said) == bool(words)
    assert kernel.ranks("count, part") == [(3 + ahead, [0]), (3 + ahead, [1])]


def test_a_snapshot_on_one_rank_is_not_sent_to_solo(training, kernel):
    error = kernel.run("%%prun --ranks 0\nnbdist.snapshot()", "DeadlockError").traceback
    assert "without --ranks" in error and "--solo" not in error
