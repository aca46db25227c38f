"""Whose state is kept after a death, and how a GPU's replicas are compared."""

import pytest
import torch

from nbdist.engine.snapshots import packing
from nbdist.engine.snapshots.rescue import Holding, choose
from nbdist.errors import SpecError


def holding(steps=5, ddp=True, **digests):
    replicated = frozenset({"model"} & digests.keys() if ddp else ())
    return Holding(tuple(digests), frozenset(digests), replicated, (), (steps,), digests)


@pytest.mark.parametrize(
    ("holdings", "kept"),
    [
        ([holding(model=b"a", probe=b"x"), holding(model=b"a", probe=b"y")], [0, 1]),
        ([holding(model=b"a"), holding(model=b"a", extra=b"x")], [0, 1]),
        ([holding(model=b"a"), holding(6, model=b"b"), holding(6, model=b"b")], [1, 2]),
        ([holding(net=b"new"), holding(model=b"a")], [1]),  # An earlier death's new rank.
        ([holding(ddp=False, model=b"a"), holding(ddp=False, model=b"a")], [0, 1]),
    ],
)
def test_the_survivors_that_agree_are_kept(holdings, kept):
    assert choose(dict(enumerate(holdings))) == (kept, ["model"])


@pytest.mark.parametrize(
    "holdings",
    [
        [holding(model=b"a", frozen=b"x"), holding(model=b"b", frozen=b"x")],
        [holding(model=b"a"), holding(7, model=b"b")],
        [holding(ddp=False, model=b"a"), holding(6, ddp=False, model=b"b")],
    ],
)
def test_survivors_that_differ_are_not_saved(holdings):
    with pytest.raises(SpecError, match="`model` differs"):
        choose(dict(enumerate(holdings)))


@pytest.mark.parametrize("count", [5, 4096, 10_001])
def test_a_gpus_sums_show_one_changed_or_two_swapped_elements(count):
    def sums(tensor):
        return torch.cat(packing._sums(tensor.view(torch.uint8))).tolist()

    weights = torch.arange(count + 1.0)[1:]  # Not aligned to a word.
    assert sums(weights) == sums(weights.clone())
    for first, second in ((0, 2), (1, count - 1), (0, min(2048, count - 2))):
        changed, swapped = weights.clone(), weights.clone()
        changed[second] += 1
        swapped[[first, second]] = weights[[second, first]]
        assert sums(weights) not in (sums(changed), sums(swapped))
