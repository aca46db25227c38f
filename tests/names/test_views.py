"""Arrays that share memory in the notebook, and that the ranks write to."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.names.views import layout_of
from tests.names.fetching import SETUP, quietly

TOLD = "`part` shares memory with `whole`"


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP + "import numpy")
    return kernel


@settings(derandomize=True, deadline=None)
@given(*[st.tuples(st.slices(6), st.slices(5))] * 2)
def test_layouts_overlap_when_they_have_an_element_in_common(first, second):
    table = numpy.arange(30).reshape(6, 5)
    one, other = layout_of(table[first]), layout_of(table[second].T)
    common = numpy.intersect1d(table[first], table[second]).size > 0
    assert bool(one and other and one.overlaps(other)) == common
    assert not common or max(one.start, other.start) < min(one.end, other.end)


def test_a_tensor_without_memory_of_its_own_has_no_layout():
    for tensor in (torch.eye(2).to_sparse(), torch.eye(2, device="meta"), torch.empty(0)):
        assert layout_of(tensor) is None


@pytest.mark.parametrize(
    ("whole", "part"),
    [
        ("torch.zeros(4, 4)", "whole[:2]"),
        ("torch.zeros(4, 4)", "whole.numpy()"),
        ("numpy.zeros((4, 4))", "whole[::-1, 1]"),
        ("numpy.zeros((4, 4))", "torch.utils.data.TensorDataset(torch.from_numpy(whole))"),
    ],
)
def test_a_view_that_missed_the_ranks_write_is_told_on_both_sides(kernel, whole, part):
    kernel.run(f"whole = {whole}; part = {part}")
    quietly(kernel, "%%prun\nwhole, part;")
    assert TOLD in kernel.run("%%prun\nwhole[:] = 1; part;").text
    assert TOLD in kernel.run("%%prun\npart;").text
    assert "%nbdist fetch whole" in kernel.run("part;").stderr
    quietly(kernel, f"%%prun\npart = {part}")
    quietly(kernel, "%%prun\nwhole[:] = 2; part;")


def test_a_write_to_the_view_is_told_to_a_reader_of_the_whole(kernel):
    kernel.run("whole = torch.zeros(4); part = whole[:2]")
    quietly(kernel, "%%prun\npart.add_(1);")
    assert "`whole` shares memory with `part`" in kernel.run("%%prun\nwhole;").text


@pytest.mark.parametrize("next_search", ["float('inf')", "0.0"])
def test_a_view_inside_the_ranks_own_value_is_told(kernel, next_search):
    kernel.run(
        f"%%prun\n__import__('nbdist').engine.names.namespace.RankNames.current._next_search = {next_search}"
    )
    kernel.run("whole = torch.zeros(4); part = whole[:2]")
    quietly(kernel, "%%prun\nloader = torch.utils.data.DataLoader(part)")
    quietly(kernel, "%%prun\nwhole.add_(1);")
    assert "`loader` shares memory with `whole`" in kernel.run("%%prun\nlist(loader);").text
    quietly(kernel, "%%prun\nunrelated = [[]]")
    quietly(kernel, "%%prun\nunrelated;")


@pytest.mark.parametrize("parting", ["base = torch.ones(3)", "del base"])
def test_the_ranks_view_gets_an_edit_before_they_let_go_of_its_array(kernel, parting):
    kernel.run("base = torch.zeros(3)")
    kernel.run("%%prun\nview = base.detach()[:2]")
    kernel.run("base[0] = 3")
    kernel.run(f"%%prun\n{parting}")
    quietly(kernel, "%%prun\nassert view.tolist() == [3, 0]")


def test_columns_and_copies_get_no_note(kernel):
    kernel.run("whole = torch.zeros(4, 3); x, y = whole[:, :2], whole[:, 2]; part = x.clone()")
    quietly(kernel, "%%prun\nx.add_(1); y, part;")
    quietly(kernel, "y, part;")


def test_a_state_dict_follows_its_model_or_is_told(kernel):
    kernel.run("model = Net(); early = model.state_dict(); late = model.state_dict()")
    quietly(kernel, "%%prun\nearly; train(model, *trainers(model))")
    assert kernel.ranks("torch.equal(early['up.weight'], model.up.weight)") == [True, True]
    assert "`late` shares memory with `" in kernel.run("%%prun\nlate;").text
    assert "%nbdist fetch" in kernel.run("late;").stderr
    kernel.run("%nbdist fetch model")
    assert kernel.ranks("torch.equal(late['up.weight'], model.up.weight)") == [True, True]


def test_what_one_rank_has_yet_to_look_through_is_not_put_down_to_another(kernel):
    search_at = "__import__('nbdist').engine.names.namespace.RankNames.current._next_search = {}"
    kernel.run(f"%%prun\n{search_at.format('1e99')}")
    kernel.run("whole = torch.zeros(4); part = whole[:2]")
    kernel.run("%%prun\nloader = torch.utils.data.DataLoader(part); whole.add_(1);")
    kernel.run(f"%%prun --ranks 0\n{search_at.format('0.0')}")
    kernel.run(f"%%prun --ranks 0\n{search_at.format('1e99')}")
    quietly(kernel, "%%prun\nunrelated = [[]]")
    quietly(kernel, "%%prun\nunrelated;")
    kernel.run(f"%%prun\n{search_at.format('0.0')}")


def test_a_name_that_the_notebook_takes_back_holds_nothing_from_before(kernel):
    search_at = "__import__('nbdist').engine.names.namespace.RankNames.current._next_search = {}"
    kernel.run(f"%%prun\n{search_at.format('1e99')}")
    kernel.run("whole = torch.zeros(4); part = whole[:2]")
    kernel.run("%%prun\nloader = torch.utils.data.DataLoader(part); whole.add_(1);")
    kernel.run("%%prun\nlater = torch.ones(3)")
    kernel.run("later = torch.zeros(3)")
    quietly(kernel, "%%prun\npiece = later[:2]")
    quietly(kernel, "%%prun\npiece;")
    kernel.run(f"%%prun\n{search_at.format('0.0')}")
