import _asyncio
import collections
import dataclasses
import functools
import gc
import threading
import types

import pytest

from nbdist.engine.groups import heap


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """As on a rank, what the imports made is not searched."""
    gc.freeze()
    yield
    gc.unfreeze()


def closure(value):
    return lambda: value


def default(value):
    return lambda positional=value, *, keyword=value: positional if positional is keyword else None


def generator(value):
    while True:
        yield value


def started(value):
    running = generator(value)
    next(running)
    return running


def local(value):
    held = threading.local()
    held.value = value
    return held


def class_attribute(value):
    kind = type("Kind", (), {"value": value})

    def read():
        return kind.value

    for _ in range(100):  # Python now remembers the answer, in this very bytecode.
        read()
    return read


class Private:
    __slots__ = "__value"

    def __init__(self, value):
        self.__value = value

    def read(self):
        return self.__value


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Named = collections.namedtuple("Named", "value")


@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (lambda x: [x], lambda held: held[0]),
        (lambda x: {"k": x}, lambda held: held["k"]),
        (lambda x: {"k": (1, (x,))}, lambda held: held["k"][1][0]),
        (lambda x: [(x, (x,))], lambda held: held[0][1][0]),
        (lambda x: types.SimpleNamespace(a=x), lambda held: held.a),
        (closure, lambda held: held()),
        (default, lambda held: held()),
        (class_attribute, lambda held: held()),
        (started, next),
        (local, lambda held: held.value),
        (Private, Private.read),
        (Frozen, lambda held: held.value),
        (Named, lambda held: held.value),
        (lambda x: {x}, set.pop),
        (lambda x: frozenset([x]), min),
        (lambda x: {x: 1, "later": 2}, lambda held: next(iter(held))),
        (
            lambda x: collections.OrderedDict({(x,): 1, "later": 2}),
            lambda held: next(iter(held))[0],
        ),
        (lambda x: collections.deque([x]), lambda held: held[0]),
        (lambda x: functools.partial(closure, x), lambda held: held()()),
        (lambda x: functools.partial(closure, value=x), lambda held: held()()),
        (lambda x: types.MethodType(closure, x), lambda held: held()()),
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
    monkeypatch.delattr(heap, "_all_hidden")
    old, new = [object()], object()
    held, near = [old[0], old[0]], [{"mesh": {"0": old[0]}}]
    gc.collect()
    heap.repoint(old, [new], near)
    assert held == [new, new] and near == [{"mesh": {"0": new}}]


def test_the_collector_is_never_asked_what_a_module_holds(monkeypatch):
    """Early releases of Python 3.12 hang or crash soon after that."""
    asked = set()

    def get_referents(*values):
        asked.update(map(type, values))
        return gc.get_referents(*values)

    monkeypatch.setattr(heap, "get_referents", get_referents)
    old, new = [object()], object()
    box = [{"far": old[0]}, types.ModuleType("fresh")]
    gc.collect()
    heap.repoint(old, [new], [_asyncio])
    assert box[0] == {"far": new} and dict in asked and types.ModuleType not in asked
