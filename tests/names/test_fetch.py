"""`fetch` and `who`, in a real kernel."""

import re

import pytest

from tests.names.fetching import SETUP, WRAPS, check_a_model_comes_home, quietly


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def who(kernel):
    rows = (re.split(r"\s{2,}", line) for line in kernel.run("%nbdist who").stdout.splitlines())
    return {(row[0], row[-2]): row[1:] for row in rows}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_model_comes_whole_and_plain_and_stays_the_ranks(kernel, wrap):
    check_a_model_comes_home(kernel, wrap)


def test_equal_values_come_as_themselves_and_others_per_rank(kernel):
    kernel.run("losses = kept = []\nsame = also = {'n': 0}")
    kernel.run("%%prun\nlosses.append(rank); same['n'] = 1\nif rank: best = 5")
    told = kernel.run("%nbdist fetch losses, same best").text
    assert "`losses` differs" in told and "only on rank 1" in told and "`same`" not in told
    assert kernel.eval("(list(losses), kept, also, best)") == ([[0], [1]], [], {"n": 1}, 5)
    quietly(kernel, "%%prun\nlosses.append(7)\nassert losses == [rank, 7] and same == {'n': 1}")
    assert kernel.eval("pool.options(ranks=1).fetch('losses')") == [1, 7]
    assert kernel.ranks("losses") == [[0, 7], [1, 7]]


def test_a_model_that_a_pool_cell_defined_comes_with_what_its_code_uses(kernel):
    kernel.run("SHIFT = 0")
    kernel.run("""%%prun
import torch.nn.functional as functional
SCALE, SHIFT = 3, 1
def scaled(x): return functional.relu(x) * SCALE + SHIFT
class Theirs(nn.Identity):
    def forward(self, x): return scaled(x)
theirs = Theirs()""")
    told = kernel.run("%nbdist fetch --timeout 60 theirs").text
    assert "SCALE, Theirs, functional, scaled" in told and "%nbdist fetch SHIFT" in told
    kernel.run("%nbdist fetch SHIFT --ranks 0 theirs\ntorch.save(theirs, 'theirs.pt')")
    assert kernel.eval("theirs(torch.ones(1)).item()") == 4
    assert kernel.ranks("type(theirs) is Theirs") == [True, True]


def test_an_instance_with_slots_comes_back(kernel):
    kernel.run("class Slotted:\n    __slots__ = ('n',)")
    kernel.run("%%prun\nslotted = Slotted(); slotted.n = 1")
    assert kernel.eval("pool.fetch('slotted').n") == 1


def test_replicas_are_judged_by_their_parameters(kernel):
    kernel.run("%%prun\nnorm = nn.BatchNorm1d(1)\nnorm(torch.ones(2, 1) * (rank + 1));")
    quietly(kernel, "%nbdist fetch norm")
    assert kernel.eval("norm.running_mean.item()") == pytest.approx(0.1)
    kernel.run("mine = norm\nnorm.double();")
    assert kernel.ranks("norm.running_mean.item()") == pytest.approx([0.1, 0.2])
    kernel.run("%%prun\nnorm.bias.data += rank + 1")
    assert "`norm` differs" in kernel.run("%nbdist fetch norm").text
    assert kernel.eval("[one.bias.item() for one in (mine, *norm)]") == [0, 1, 2]


def test_a_dtensor_comes_whole_wherever_it_is(kernel):
    make = "distribute_tensor(torch.arange(5.0), mesh(), [Shard(0)])"
    kernel.run(f"%%prun\nspread = {make}\nmixed = dict(t=spread, rank=rank)")
    kernel.run("%nbdist fetch spread, mixed")
    assert kernel.eval("[t.tolist() for t in (spread, mixed[1]['t'])]") == [[0, 1, 2, 3, 4]] * 2
    kernel.run("%%prun --ranks 1\ndel spread")
    assert "part on rank 1" in kernel.run("%nbdist fetch spread", "TransferError").traceback


def test_an_equal_value_is_moved_once(kernel):
    kernel.run("%%prun\nequal = torch.ones(3)")
    kernel.run("answers = pool._fetcher()._ask([0, 1], ['equal'], '')")
    assert kernel.eval("[bool(answer.buffers) for answer in answers.values()]") == [True, False]


def test_a_failed_fetch_changes_nothing(kernel):
    kernel.run("table = {'a': 0, 'b': 0}")
    kernel.run("""%%prun
table['a'] = 1
held = [threading.Lock()]
class Broken:
    def __reduce__(self): return int, ("no number",)
broken = Broken()""")
    assert "`held[0]`" in kernel.run("%nbdist fetch table, held", "TransferError").traceback
    assert "no number" in kernel.run("%nbdist fetch table, broken", "TransferError").traceback
    assert "Did you mean held?" in kernel.run("%nbdist fetch table, hold", "UsageError").stderr
    for words in ("", "table.a", "rank", "table --ranks 7", "table --rank 0"):
        kernel.run(f"%nbdist fetch {words}", "UsageError")
    assert "%nbdist fetch table" in kernel.run("assert table['a'] == 0\ntable['b'] = 2").stderr
    assert kernel.ranks("table") == [{"a": 1, "b": 2}] * 2


def test_fetching_a_model_keeps_an_edit_to_its_settings(kernel):
    kernel.run("cfg = {'lr': 1}\nset_up = nn.LSTM(1, 1)\nset_up.cfg = cfg\nfirst = set_up")
    kernel.run("%%prun\nset_up.bias_hh_l0.data.fill_(3);")
    kernel.run("cfg['lr'] = 2\n%nbdist fetch set_up")
    assert kernel.eval("(first.bias_hh_l0[0].item(), first.cfg is cfg, cfg)") == (
        3,
        True,
        {"lr": 2},
    )
    assert kernel.ranks("set_up.cfg") == [{"lr": 2}] * 2


def test_who_compares_each_name_with_the_notebooks(kernel):
    kernel.run("w_same, w_old, w_new, w_edited = torch.ones(2, 3), [], 1, {}")
    kernel.run("%%prun\nw_same, w_new, w_edited; w_old.append(1); w_net = DDP(Net()); w_own = rank")
    kernel.run("w_new = 2; w_edited[0] = 1")
    rows = who(kernel)
    assert rows["w_same", "0-1"] == ["Tensor", "(2, 3) float32", "cpu", "0-1", "same"]
    assert rows["w_net", "0-1"][:2] == ["DistributedDataParallel(Net)", "45 parameters"]
    assert rows["w_own", "1"] == ["int", "1", "1", "absent"]
    names = ("w_old", "w_new", "w_edited", "w_net", "Net")
    assert [rows[name, "0-1"][-1] for name in names] == [
        "older",
        "newer",
        "newer",
        "absent",
        "same",
    ]
    kernel.run("%nbdist fetch w_old, w_net")
    kernel.run("%%prun\nw_new, w_edited")
    rows = who(kernel)
    assert {rows[name, "0-1"][-1] for name in names} == {"same"}


def test_a_replaced_rank_is_not_given_the_fetched_copy(kernel):
    kernel.run("sent = nn.Linear(1, 1)")
    kernel.run("%%prun\nsent.bias.data.fill_(4); made = DDP(nn.Linear(1, 1))")
    kernel.run("%nbdist fetch sent, made")
    kernel.run("%%prun\nimport os\nif rank: os._exit(1)", "RankDiedError")
    kernel.run("%nbdist fetch sent, made\nsent.eval(); made.eval();")
    for name in ("sent", "made"):
        assert f"lost `{name}`" in kernel.run(f"%%prun\n{name}", "RankError").traceback


def test_freezing_a_fetched_models_layer_reaches_the_ranks(kernel):
    kernel.run("tuned = Net()")
    kernel.run("%%prun\ntrain(tuned, *trainers(tuned))")
    kernel.run(
        "%nbdist fetch tuned\ntuned.up.requires_grad_(False)\ntuned.down.bias.decays = False"
    )
    flags = "[p.requires_grad for p in tuned.parameters()], tuned.down.bias.decays"
    quietly(kernel, f"%%prun\nassert ({flags}) == ([False, False, True, True], False)")
    kernel.run("tuned = Net()")
    assert "--push tuned" in kernel.run("%%prun\ntuned;").text


@pytest.mark.parametrize("start", ["log = {'losses': [], 'lr': 0}", "%nbdist fetch log"])
def test_a_part_that_only_the_ranks_replaced_is_no_conflict(kernel, start):
    kernel.run("%%prun\nlog = {'losses': [], 'lr': 0}")
    kernel.run(start)
    for lr in (1, 2):
        kernel.run(f"%%prun\nlog['losses'] = [{lr}]")
        kernel.run(f"log['lr'] = {lr}")
        quietly(kernel, f"%%prun\nassert log == dict(losses=[{lr}], lr={lr})")
    kernel.run("log['lr'] = 3; log['losses'].append(9)")
    assert "--push log" in kernel.run("%%prun\nlog;").text


@pytest.mark.parametrize(
    ("make", "work", "edit", "check"),
    [
        (
            "pandas.DataFrame({'a': [1]})",
            "table['b'] = 2",
            "{}['c'] = 3",
            "list(table) == ['a', 'b']",
        ),
        ("numpy.zeros(2)", "table.shape = 1, 2; table += 2", "{}[0] = 3", "table.sum() == 4"),
        ("{'a': 0}", "table['a'] = rank + 1", "{}['c'] = 3", "table == {'a': rank + 1}"),
    ],
)
def test_an_object_that_a_fetch_left_behind_never_replaces_the_ranks(
    kernel, make, work, edit, check
):
    kernel.run(f"import numpy, pandas\ntable = {make}; spare = [table]")
    kernel.run(f"%%prun --push table\n{work}")
    kernel.run(edit.format("table"))
    assert "the fetch undid that" in kernel.run("%nbdist fetch table").text
    quietly(kernel, f"%%prun\nassert {check}")
    kernel.run(edit.format("spare[0]").replace("3", "4"))
    kernel.run(f"%%prun\nassert {check}")


def test_a_setting_still_arrives_after_its_holders_came_per_rank(kernel):
    kernel.run("rates = {'lr': 1}")
    kernel.run("%%prun --push rates\nrun = {'rates': rates, 'seed': rank}")
    kernel.run("rates['lr'] = 2")
    assert "undid" not in kernel.run("%nbdist fetch run").text
    assert kernel.ranks("run['rates']") == [{"lr": 2}] * 2


def test_an_edit_to_one_ranks_value_leaves_the_others_theirs(kernel):
    kernel.run("%%prun\ncurve = {'loss': [rank]}")
    kernel.run("%nbdist fetch curve --ranks 0")
    kernel.run("curve['name'] = 'a'")
    assert "reached only the ranks that it was fetched from" in kernel.run("%%prun\ncurve;").text
    assert kernel.ranks("curve") == [{"loss": [0], "name": "a"}, {"loss": [1]}]
    quietly(kernel, "%%prun --push curve\nassert curve == {'loss': [0], 'name': 'a'}")


@pytest.mark.parametrize(
    ("make", "work"),
    [("pandas.DataFrame({'a': [1]})", "sheet['a'] = 2"), ("[]", "sheet.append(rank)")],
)
def test_a_holder_of_what_a_fetch_could_not_fill_is_told(kernel, make, work):
    kernel.run(f"import pandas\nsheet = {make}; folder = [sheet]")
    kernel.run(f"%%prun --push sheet\n{work}")
    kernel.run("%nbdist fetch sheet")
    assert "Take it from `sheet`" in kernel.run("folder;").text
    kernel.run("folder[0] = sheet")
    quietly(kernel, "folder;")


def test_a_fetch_that_ousts_an_edited_object_says_so(kernel):
    kernel.run("plan = {'a': 1}")
    kernel.run("%%prun --push plan\nplan = {**plan, 'b': 2}")
    kernel.run("plan['c'] = 3")
    assert "the fetch undid that" in kernel.run("%nbdist fetch plan").text
    quietly(kernel, "%nbdist fetch plan")


def test_a_frame_that_is_sorted_in_place_arrives_without_a_note(kernel):
    kernel.run("import pandas\nscores = pandas.DataFrame({'a': [2, 1]})")
    kernel.run("%%prun\nscores['b'] = scores.a * 2")
    kernel.run("%nbdist fetch scores")
    kernel.run("scores.sort_values('a', inplace=True)")
    quietly(kernel, "%%prun\nassert list(scores.b) == [2, 4]")
