import gc
import types

import pytest

from nbdist.engine.groups import heap


def closure(value):
    return lambda: value


@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (lambda x: [x], lambda held: held[0]),
        (lambda x: {"k": x}, lambda held: held["k"]),
        (lambda x: {"k": (1, (x,))}, lambda held: held["k"][1][0]),
        (lambda x: [(x, (x,))], lambda held: held[0][1][0]),
        (lambda x: types.SimpleNamespace(a=x), lambda held: held.a),
        (closure, lambda held: held()),
    ],
)
def test_every_holder_gets_the_successor_even_one_that_gc_ignores(hold, find):
    old, new = [object()], object()
    box = [hold(old[0])]
    for _ in range(3):  # Each collection stops tracking one more level of tuples.
        gc.collect()
    heap.repoint(old, [new])
    assert find(box[0]) is new


def test_the_slow_search_is_spared_when_every_holder_is_known(monkeypatch):
    monkeypatch.delattr(heap, "_untracked_containers")
    old, new = [object()], object()
    held = [old[0], old[0]]
    heap.repoint(old, [new])
    assert held == [new, new]
