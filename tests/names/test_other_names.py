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
