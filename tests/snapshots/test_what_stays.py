"""A plain variable goes back where it came from, and what a rollback leaves is told."""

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
    training.on_ranks("step = 7")
    training.on_ranks(f"def fit(step): nbdist.snapshot(only={ONLY!r})\nfit(100)")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("step") == [100, 100]


@pytest.mark.parametrize("form", ["{}", "def fit():\n    {}\nfit()"])
def test_a_for_loop_that_does_not_go_back_is_told(training, form):
    training.build()
    loop = f"""for step, _ in enumerate('abc'):
        if step == 0: nbdist.snapshot(only={ONLY!r})
        try: 1 / (step - 2)
        except ZeroDivisionError: nbdist.rollback()"""
    assert "`for` loop over `step` does not go back" in training.on_ranks(form.format(loop)).stderr
    for ended in ("pass\nnbdist.rollback()", "\n    if step: nbdist.rollback(); break"):
        assert not training.on_ranks(f"for step in range(3): {ended}").stderr


def test_the_advice_on_a_moving_average_keeps_its_counter(kernel, training):
    training.build()
    training.on_ranks("""
class Average:
    def __init__(self):
        self.shadow, self.updates = [p.detach().clone() for p in model.parameters()], 5
average = Average()""")
    only = re.search(r"(--only \S+)\.", kernel.run("%nbdist snapshot").stdout)[1]
    kernel.run(f"%nbdist snapshot {only}")
    training.on_ranks("average.updates = 50")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("average.updates") == [5, 5]
    training.on_ranks("del average")


def test_a_changed_buffer_that_is_not_persistent_is_named(kernel, training):
    training.on_ranks("""
model = network()
for name in ("centre", "mask"): model[0].register_buffer(name, torch.ones(2), persistent=False)""")
    kernel.run("%nbdist snapshot")
    training.on_ranks("model[0].mask.fill_(1)")
    assert "has changed" not in kernel.run("%nbdist rollback").stdout
    training.on_ranks("model[0].centre.fill_(torch.nan)")
    assert "in `model`, `0.centre` has changed" in kernel.run("%nbdist rollback").stdout


@pytest.mark.parametrize(
    "start, change, words",
    [
        ("self._calls = 3", "self._calls += 1", "`0._calls` (it was 3) has changed"),
        ("self.centre = torch.ones(2)", "self.centre = self.centre * 0.9", "`0.centre` has"),
        ("self.centre = None", "self.centre = torch.ones(2)", "`0.centre` has"),
        ("self.seen = numpy.zeros(2)", "self.seen += 1", "`0.seen` has"),
        ("self.bank = [torch.ones(2)]", "self.bank.append(torch.zeros(2))", "`0.bank` has"),
        ("self.shown = self.weight * 2", "self.shown = self.weight * 3", ""),
        ("self.view = self.weight.data", "self.view += 1", ""),
        ("self.best = float('nan')", "self.eval()", ""),
    ],
)
def test_a_changed_attribute_of_a_layer_is_named(kernel, training, start, change, words):
    training.on_ranks(f"""
class Layer(nn.Linear):
    def start(self): {start}
    def change(self): {change}
model = nn.Sequential(Layer(2, 2))
model[0].start()""")
    kernel.run("%nbdist snapshot")
    training.on_ranks("model[0].change()")
    said = kernel.run("%nbdist rollback").stdout
    assert words in said and ("Note" in said) == bool(words)


def test_an_attribute_that_is_restored_by_name_gets_no_note(kernel, training):
    training.on_ranks("model = network(); model.calls = 3")
    kernel.run("%nbdist snapshot --only model,model.calls")
    training.on_ranks("model.calls = 9")
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("model.calls") == [3, 3]


def test_what_a_wrappers_state_dict_leaves_out_is_named(kernel, training):
    training.build()
    training.on_ranks("""
class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.state = {p: {"slow": p.detach().clone()} for p in model.parameters()}
    def state_dict(self): return self.inner.state_dict()
    def load_state_dict(self, state): self.inner.load_state_dict(state)
ahead = Lookahead(optimizer)""")
    kernel.run("%nbdist snapshot")
    training.train(2)
    assert "stays as it is" not in kernel.run("%nbdist rollback").stdout
    training.on_ranks("for own in ahead.state.values(): own['slow'] += 1")
    assert "in `ahead`, `state` has changed" in kernel.run("%nbdist rollback").stdout


def test_gradients_in_the_middle_of_an_accumulation_are_told(kernel, training):
    training.build()
    training.on_ranks("model(torch.randn(8, 8)).sum().backward()")
    assert "no step has used" in kernel.run("%nbdist snapshot").stdout
    training.on_ranks("optimizer.step()")
    assert "Note" not in kernel.run("%nbdist snapshot").stdout
    training.on_ranks("model(torch.randn(8, 8)).sum().backward(); optimizer.zero_grad(False)")
    assert "Note" not in kernel.run("%nbdist snapshot").stdout


def test_a_variable_that_became_the_snapshots_name_is_told(kernel, training):
    training.build()
    assert "--only model,optimizer" in kernel.run("%nbdist snapshot model optimizer").stdout


def test_a_death_with_nan_weights_leads_to_the_earlier_snapshot(kernel, training):
    training.build()
    training.train(2)
    good = training.mark(buffers=False)
    kernel.run("%nbdist snapshot good")
    training.on_ranks("model(torch.full((8, 8), torch.nan)).sum().backward(); optimizer.step()")
    error = training.kill(1)
    assert "hold NaN" in error
    training.build()
    kernel.run(re.search(r"%nbdist rollback \S+", error)[0])
    assert training.mark(buffers=False) == good
