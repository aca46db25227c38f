import copy
import math
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbdist import PerRank
from nbdist.values.split import split
from tests.same import assert_same

Pair = namedtuple("Pair", "a b")


def test_per_rank_is_an_immutable_sequence_in_rank_order():
    values = PerRank(["c", "a"], ranks=[2, 0])
    assert values == ["a", "c"] == list(pickle.loads(pickle.dumps(values)))
    assert (values.ranks, values.by_rank[2], values[-1], values[1:].ranks) == (
        [0, 2],
        "c",
        "c",
        [2],
    )
    with pytest.raises(TypeError):
        values[0] = 1
    with pytest.raises(TypeError):
        values.by_rank[0] = 1


@pytest.mark.parametrize("ranks", [[0], [1, 1], [0, -1]])
def test_per_rank_refuses_bad_ranks(ranks):
    with pytest.raises(ValueError, match="ranks"):
        PerRank("ab", ranks)


def test_per_rank_table_keeps_text_as_text():
    assert "<script>" not in PerRank(["<script>"])._repr_html_()


@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        ("sum", [{"n": 1, "v": [1, 2]}, {"v": [3, 4], "n": 2}], {"n": 3, "v": [4, 6]}),
        ("sum", [Pair(1, torch.ones(2))] * 2, Pair(2, torch.full((2,), 2.0))),
        ("mean", [torch.tensor([1]), torch.tensor([2])], torch.tensor([1.5])),
        ("min", [np.array([1, 5]), np.array([3, 2])], np.array([1, 2])),
        ("max", [torch.tensor([1, 5]), torch.tensor([3, 2])], torch.tensor([3, 5])),
        ("max", [1, 3, 2], 3),
        ("cat", [OrderedDict(a=[1], b="x"), {"a": [2], "b": "y"}], OrderedDict(a=[1, 2], b="xy")),
        ("stack", [torch.tensor(1), torch.tensor(2)], torch.tensor([1, 2])),
        ("stack", [1.0, 2.0], np.array([1.0, 2.0])),
        ("first", ["a", "b"], "a"),
        (lambda a, b: f"({a}{b})", "abc", "((ab)c)"),
    ],
)
def test_reductions(op, values, expected):
    before = copy.deepcopy(values)
    assert_same(PerRank(values).reduce(op), expected)
    assert_same(values, before)


def test_nan_wins_whichever_rank_has_it():
    assert math.isnan(PerRank([1.0, math.nan]).reduce("min"))


@pytest.mark.parametrize(
    ("op", "values", "message"),
    [
        ("sum", [{"a": 1}, {"b": 1}], "keys or length differ"),
        ("sum", [{"a": None}, {"a": 1}], r"value\['a'\].*None"),
        ("cat", [1, 2], "use stack"),
        ("men", [1], "did you mean 'mean'"),
    ],
)
def test_reductions_say_what_is_wrong(op, values, message):
    with pytest.raises(ValueError, match=message):
        PerRank(values).reduce(op)


@st.composite
def batches(draw):
    n = draw(st.integers(0, 9))
    leaves = [
        list(range(n)),
        np.arange(2 * n).reshape(n, 2),
        torch.arange(n).bfloat16(),
        pd.DataFrame({"a": range(n)}, index=[f"r{i}" for i in range(n)]),
    ]
    nested = st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner, min_size=1)
        ),
        max_leaves=5,
    )
    return draw(nested)


@given(batches(), st.integers(1, 5))
def test_cat_restores_what_was_scattered(data, parts):
    assert_same(PerRank(split(data, parts)).reduce("cat"), data)


def test_slices_are_contiguous_and_near_even():
    assert split(list(range(5)), 3) == [[0, 1], [2, 3], [4]]
    assert split([0], 3) == [[0], [], []]


def test_scatter_names_the_part_that_does_not_fit():
    with pytest.raises(ValueError, match=r"\['x'\] has 2.*\['y'\] has 1"):
        split({"x": [1, 2], "y": [1]}, 2)
    with pytest.raises(ValueError, match=r"\['x'\], a int"):
        split({"x": 3}, 2)


@pytest.mark.parametrize("make", [torch.tensor, np.array, lambda x: np.array(x)[()]])
def test_booleans_count_and_narrow_types_do_not_overflow(make):
    for value in (np.True_, np.uint8(200), np.int32(2**31 - 1)):
        assert PerRank([make(value)] * 2).reduce("sum").item() == 2 * int(value)
    for value in (np.True_, np.uint8(200), np.float16(40000)):
        assert PerRank([make(value)] * 2).reduce("mean").item() == float(value)
    half = make(np.float16(1))
    assert PerRank([half] * 2).reduce("mean").dtype == half.dtype


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return (index**2,)


@pytest.mark.parametrize("data", [Squares(), torch.utils.data.TensorDataset(torch.arange(5) ** 2)])
def test_a_torch_dataset_is_split_in_order(data):
    loaders = (torch.utils.data.DataLoader(part, 9) for part in split(data, 2))
    assert [x.tolist() for loader in loaders for (x,) in loader] == [[0, 1, 4], [9, 16]]
    assert [len(part) for part in split(data, 7)] == [1] * 5 + [0] * 2


def test_a_stream_cannot_be_split():
    with pytest.raises(ValueError, match="a length and an index"):
        split(torch.utils.data.ChainDataset([]), 2)
