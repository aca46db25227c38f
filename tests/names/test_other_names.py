"""An object with two names, of which one is assigned anew while the other goes on."""

import pytest

from tests.names.fetching import SETUP, quietly


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


@pytest.mark.parametrize("parting", [("log = []", "%%prun\nlog;"), ("%%prun\ndel log",)])
def test_a_change_that_went_with_the_ranks_copy_is_told(kernel, parting):
    kernel.run("log = []; runs = {'first': log}")
    kernel.run("%%prun\nlog.append(1)")
    for cell in parting:
        quietly(kernel, cell)
    for _ in range(2):
        assert "`runs` lacks a change" in kernel.run("%%prun\nruns;").stderr
    quietly(kernel, "%%prun --push runs\nassert runs == {'first': []}")


def test_a_change_that_the_notebook_has_cleared_since_is_not_missed(kernel):
    kernel.run("log = []; runs = [log]")
    kernel.run("%%prun\nlog.append(1)")
    kernel.run("log = []")
    kernel.run("%%prun\nlog;")
    kernel.run("runs[0].clear()")
    quietly(kernel, "%%prun\nassert runs == [[]]")


@pytest.mark.parametrize("first", ["", "cfg;"])
def test_an_edit_that_was_for_the_ranks_own_value_is_told_in_the_old_one(kernel, first):
    kernel.run("cfg = {'opt': {'lr': 1}}; defaults = [cfg]")
    kernel.run(f"%%prun\n{first}cfg = {{'opt': {{'lr': 2}}}}")
    kernel.run("cfg['opt']['lr'] = 3")
    assert "`defaults` holds the notebook's `cfg`" in kernel.run("%%prun\ndefaults;").stderr
    quietly(kernel, "%%prun --push defaults\nassert defaults[0]['opt']['lr'] == 3")


def test_the_old_value_needs_no_note_while_nobody_edits_it(kernel):
    kernel.run("data = torch.ones(2); raw = data; data[0] = 3")
    kernel.run("%%prun\ndata = data * 2")
    quietly(kernel, "%%prun\nassert raw.tolist() == [3, 1] and data.tolist() == [6, 2]")


def test_whatever_holds_a_kept_model_is_told(kernel):
    kernel.run("net = torch.nn.Linear(1, 1); earlier = [net]")
    kernel.run("%%prun\nnet.bias.data.fill_(1); wrapper = torch.nn.Sequential(net)")
    kernel.run("net = torch.nn.Linear(1, 1)")
    kernel.run("%%prun\nnet.bias.data.fill_(2)")  # In one kernel, neither holder would see this.
    for holder in ("earlier", "wrapper"):
        assert f"(`{holder}` holds it)" in kernel.run(f"%%prun\n{holder};").stderr


def test_an_edit_in_a_module_reaches_what_the_ranks_took_from_it(kernel):
    (kernel.folder / "knobs.py").write_text("OPTIONS = {'lr': 0, 'opt': {'decay': 0}}")
    kernel.run("import knobs")
    kernel.run("%%prun\noptions = knobs.OPTIONS; inner = options['opt']")
    for lr in (1, 2):
        kernel.run(f"knobs.OPTIONS['lr'] = knobs.OPTIONS['opt']['decay'] = {lr}")
        quietly(kernel, f"%%prun\nassert options['lr'] == options['opt']['decay'] == {lr}")
    assert "`inner` holds an older copy of `knobs.OPTIONS`" in kernel.run("%%prun\ninner;").stderr
    kernel.run("%%prun\ninner = options['opt']")
    kernel.run("knobs.OPTIONS['opt']['decay'] = 3")
    quietly(kernel, "%%prun\nassert inner['decay'] == 3")


def test_replacing_what_the_ranks_put_in_a_modules_list_is_told(kernel):
    (kernel.folder / "tally.py").write_text("LOG = []\ndef add(x): LOG.append(x)")
    kernel.run("import tally")
    kernel.run("%%prun\ntally.add(1); mine = tally.LOG")
    kernel.run("tally.add(2)")
    assert "both sides changed `tally.LOG`" in kernel.run("%%prun\nmine;").stderr


@pytest.mark.parametrize(
    "call",
    [
        "list(pool.run(rates.rate))",
        "list(pool.map(rates.rate, range(2)))",
        "list(pool.run(functools.partial(rates.rate)))",
        "list(pool.run(rates.Schedule().rate))",
        "pool.map_combine(rates.rate, list, number_of_batches=2)",
    ],
)
def test_a_modules_function_that_is_given_directly_gets_the_modules_settings(kernel, call):
    (kernel.folder / "rates.py").write_text(
        "LR = 0\ndef rate(*_): return LR\nclass Schedule:\n    def rate(self, _): return LR"
    )
    kernel.run("import functools, rates")
    for lr in (len(call), 0):
        kernel.run(f"rates.LR = {lr}")
        assert kernel.eval(call) == [lr, lr]


TRAINER = """
import torch
BEST, SCALE, HISTORY, TOTAL = 0, 1, {'loss': []}, torch.zeros(2)
class Count: steps = 0
def report(): return BEST
def main(_):
    global BEST
    BEST += SCALE; HISTORY['loss'].append(1); TOTAL.add_(1); Count.steps += 1
"""


@pytest.mark.parametrize("how", ["run", "cell"])
def test_reading_what_the_ranks_changed_in_a_module_is_told(kernel, how):
    (kernel.folder / f"by_{how}.py").write_text(TRAINER)
    call = {"run": "pool.run(trainer.main);", "cell": "%%prun\ntrainer.main(0)"}[how]
    kernel.run(f"import by_{how} as trainer")
    quietly(kernel, call)
    quietly(kernel, "trainer.SCALE, trainer.main")
    reads = {f"trainer.{name}": name for name in ("BEST", "HISTORY", "TOTAL", "Count.steps")}
    reads |= {"trainer.report()": "BEST", f"from by_{how} import HISTORY\nHISTORY": "HISTORY"}
    for read, name in reads.items():
        assert f"ends with `by_{how}.{name}`" in kernel.run(read).stderr
    quietly(kernel, "trainer.BEST = 5\ntrainer.BEST")
    quietly(kernel, call)
    assert f"`by_{how}.BEST`" in kernel.run("trainer.BEST").stderr
    assert kernel.ranks("trainer.BEST") == [6, 6]


@pytest.mark.parametrize(
    "cells",
    [
        ["own.append(3); own = []"],
        ["own.append(3)", "own = []", "%%prun\nown;"],
        ["own.append(3)", "del own"],
        ["own.append(3)", "%%prun\nown = [4]"],
    ],
)
def test_an_edit_that_a_holder_missed_is_told_after_the_name_has_moved_on(kernel, cells):
    kernel.run("own = [1]")
    kernel.run("%%prun\nown = [2]; holder = [own]")
    for cell in cells:
        kernel.run(cell)
    for _ in range(2):
        assert "`holder` holds" in kernel.run("%%prun\nholder;").stderr


def test_a_holder_needs_no_note_when_the_name_only_moves_on(kernel):
    kernel.run("plain = [1]")
    kernel.run("%%prun\nplain = [2]; keeper = [plain]")
    kernel.run("plain = [3]")
    quietly(kernel, "%%prun\nassert keeper == [[2]]")
    quietly(kernel, "%%prun\nassert (keeper, plain) == ([[2]], [3])")


def test_a_setting_that_a_function_changed_deep_in_a_model_is_told(kernel):
    kernel.run("deep = torch.nn.Sequential(*(torch.nn.Dropout(0) for _ in range(20)))")
    kernel.run("pool.run(lambda _: setattr(deep[-1], 'p', 0.5))")
    assert "%nbdist fetch deep" in kernel.run("deep[-1].p").stderr
