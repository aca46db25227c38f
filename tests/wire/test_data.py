"""Values on their way to real ranks and back."""

import errno
import gc
import os
import stat
import subprocess
import sys
import threading
import weakref

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.datasets import load_iris
from sklearn.preprocessing import StandardScaler

import nbdist
from nbdist import PerRank
from nbdist.engine import tasks
from nbdist.output.console import Console
from nbdist.wire import codec, remote_memory, ring
from nbdist.wire.parcel import Segment
from nbdist.wire.survey import fingerprint
from tests.same import assert_same

MIB = 1 << 20


def echo(pool, value):
    return pool.run(lambda _, value: value, value)[-1]


DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t[:, ::2],
    lambda t: t[:1].expand(3, -1),
    torch.sum,
]
tensors = st.builds(
    lambda rows, columns, dtype, view: view(
        torch.arange(rows * columns).view(rows, columns).to(dtype)
    ),
    st.integers(1, 4),
    st.integers(0, 4),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
)
atoms = st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
ndarrays = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    atoms
    | tensors
    | ndarrays
    | ndarrays.map(lambda a: a.T)
    | st.frozensets(atoms)
    | st.sets(atoms),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner),
    max_leaves=8,
)


@settings(max_examples=150)
@given(values)
def test_a_round_trip_changes_neither_the_value_nor_its_fingerprint(pool, value):
    there = pool.run(lambda _, value: (value, fingerprint(value, {})), value)[1]
    assert_same(there[0], value)
    assert there[1] == fingerprint(value, {}) is not None


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse().requires_grad_(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.ones(2, requires_grad=True) * 2,
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
        lambda: torch.tensor([1 + 2j]).conj(),
        lambda: torch.rand(3 * MIB),
        lambda: torch.rand(9 * MIB + 1),
        lambda: np.array([{"a": 1}, None]),
        lambda: np.zeros(3, dtype=[("a", "i4"), ("b", "U2")]),
        lambda: pd.DataFrame({"a": [1, 2], "b": ["x", None], "c": pd.Categorical(["u", "v"])}),
    ],
)
def test_special_values_arrive_as_they_left(pool, make):
    value = make()
    back, there = pool.run(lambda _, value: (value, fingerprint(value, {})), value)[0]
    assert_same(back, value)
    assert there == fingerprint(value, {})


def test_a_large_arrays_fingerprint_depends_on_each_block_and_on_their_order():
    array, found = np.zeros(48 * MIB + 1, np.uint8), set()
    for place in (0, 16 * MIB - 1, 16 * MIB, 32 * MIB, -1):
        array[place] = 1
        found.add(fingerprint(array, {}))
        array[place] = 0
    assert len(found - {None, fingerprint(array, {})}) == 5


def test_a_graph_of_sets_has_a_fingerprint_that_travels_and_sees_its_far_end(pool):
    class Node:
        def __init__(self, number):
            self.number, self.near, self.far = number, set(), frozenset()

    nodes = [Node(number) for number in range(40)]
    for node in nodes:
        node.near.update(nodes[max(0, node.number - 2) : node.number + 3])
        node.far = frozenset({(nodes[node.number // 2], frozenset("abc"))})
    here = fingerprint(nodes[0], {})
    assert here and pool.run(lambda _, node: fingerprint(node, {}), nodes[0]) == [here] * 2
    nodes[-1].near.remove(nodes[-2])
    assert fingerprint(nodes[0], {}) not in (here, None)


def test_an_untouched_copy_of_a_data_set_or_estimator_does_not_look_changed(pool):
    iris = load_iris()
    for value in (iris, StandardScaler().fit(iris.data), [np.ones(2), np.float64(1)]):
        there = pool.run(lambda _, value: fingerprint(value, {}), value)[0]
        assert there == fingerprint(value, {}) is not None


def test_memory_format_is_kept(pool):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert echo(pool, image).stride() == image.stride()


def test_shared_references_and_tied_weights_stay_shared(pool):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    items = [1]
    model, state, first, second = echo(pool, (model, model.state_dict(), items, items))
    assert model[0].weight is model[1].weight and first is second
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


@pytest.mark.parametrize("parent", [torch.zeros(1000, 1000), np.zeros((1000, 1000))])
def test_a_view_moves_only_its_own_bytes(parent):
    assert codec.pack([parent[:2], parent[:, :2]], "views").parcel.size < 40_000


@pytest.mark.parametrize("size", [8, 4 * MIB])
def test_what_arrives_is_writable_and_private(pool, size):
    array = np.zeros(size)
    array.flags.writeable = False

    def write(rank, array):
        array += rank + 1
        torch.distributed.barrier()
        return array

    results = pool.run(write, array)
    results[0][:] += 10
    assert [set(np.unique(a)) for a in (array, *results)] == [{0}, {11}, {2}]


def test_large_buffers_are_written_once_where_no_other_user_can_read():
    package = codec.pack(torch.ones(8 * MIB), "x")
    paths = [label.path for label in package.parcel.labels if label.path]
    assert sum(label.size for label in package.parcel.labels if label.path) == 32 * MIB
    assert all(os.readlink(path).startswith("/memfd:") for path in paths)
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in paths} == {0o600}


def test_a_result_stays_as_it_was_and_the_rank_keeps_nothing_of_it(pool):
    def make(_):
        tasks.stash["lent"] = torch.ones(MIB)
        return {"small": torch.ones(3), "large": tasks.stash["lent"], "more": np.arange(MIB)}

    def change_and_drop(_):
        watch = weakref.ref(tasks.stash.pop("lent").zero_().untyped_storage())
        return watch() is None

    results = pool.run(make)
    assert pool.run(change_and_drop) == [True, True]
    expected = {"small": torch.ones(3), "large": torch.ones(MIB), "more": np.arange(MIB)}
    assert_same(list(results), [expected] * 2)


def test_results_arrive_where_a_ranks_memory_may_not_be_read(pool, monkeypatch):
    refusals = []

    def refuse(*_):
        refusals.append(1)
        raise PermissionError

    monkeypatch.setattr(remote_memory, "read", refuse)
    monkeypatch.setattr(pool._cluster.hosts[0], "lends", True)
    value = torch.rand(MIB)
    for _ in range(3):
        assert_same(pool.options(ranks=[0]).run(lambda _: value)[0], value)
    assert len(refusals) == 1


def test_without_room_in_shared_memory_values_travel_in_pieces(pool, monkeypatch):
    monkeypatch.setattr(pool._cluster.hosts[0], "lends", False)

    def no_room(cls, size):
        raise OSError(errno.ENOSPC, "no space left")

    def double(_, value):
        Segment.real, Segment.shared = Segment.shared, classmethod(no_room)
        return value * 2

    monkeypatch.setattr(Segment, "shared", classmethod(no_room))
    monkeypatch.setattr(ring, "take", lambda size: None)
    value = torch.rand(11 * MIB)
    try:
        assert_same(list(pool.run(double, value)), [value * 2] * 2)
    finally:
        pool.run(lambda _: setattr(Segment, "shared", Segment.real))


@pytest.mark.slow
def test_a_3_gib_tensor_goes_and_returns_with_progress(pool, monkeypatch):
    statuses = []
    monkeypatch.setattr(Console, "status", lambda _, text: statuses.append(text))
    value = torch.zeros(3 << 30, dtype=torch.uint8)
    value[-1] = 7
    (back,) = pool.options(ranks=[1]).run(lambda _, value: value, value)
    assert (len(back), back[-1].item(), back[2**31].item()) == (3 << 30, 7, 0)
    assert any(text.endswith("of 3,072 MiB") for text in filter(None, statuses))


def test_round_trips_retain_nothing(pool):
    pids = [os.getpid(), pool._cluster.controller.pid, *pool.run(lambda _: os.getpid())]
    value = torch.ones(50_000_000, dtype=torch.uint8)

    def after(trips):
        for _ in range(trips):
            assert echo(pool, value)[-1] == 1
        pool.sync()
        return [(p.memory_info().rss, p.num_fds()) for p in map(psutil.Process, pids)]

    gc.collect()
    gc.disable()  # Reference counts alone must free them.
    try:
        before, later = after(3), after(100)
    finally:
        gc.enable()
    for (memory, descriptors), (later_memory, later_descriptors) in zip(before, later, strict=True):
        assert later_memory - memory < 60e6
        assert later_descriptors - descriptors < 20  # The last trip's may still be closing.


@pytest.mark.parametrize("make", [threading.Lock, lambda: open(__file__), lambda: (x for x in "a")])  # noqa: SIM115
def test_an_argument_that_cannot_be_sent_is_named_by_its_path(pool, make):
    culprit = make()
    with pytest.raises(nbdist.NbdistError, match=r"`config\['deep'\]\[1\]`.*cannot be sent"):
        pool.run(print, config={"fine": 1, "deep": [0, culprit]})
    getattr(culprit, "close", int)()


def test_a_result_that_cannot_be_returned_names_its_rank_and_type(pool):
    with pytest.raises(nbdist.RankError, match=r"rank 1 .*lock"):
        pool.run(lambda rank: threading.Lock() if rank else 0)
    assert pool.run(int) == [0, 1]


def test_a_result_that_cannot_be_rebuilt_names_its_rank_and_type(pool):
    class Odd:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(nbdist.RankError, match=r"rank 0 \(Odd\) cannot be rebuilt.*not a number"):
        pool.run(lambda _: Odd())


def test_an_exception_that_cannot_be_pickled_keeps_its_type_text_and_traceback(pool):
    def fail(_):
        error = KeyError("the text")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(nbdist.RankError, match=r"(?s)KeyError: 'the text'.*raise error") as caught:
        pool.run(fail)
    assert caught.value.__cause__ is None


def test_per_rank_gives_each_rank_its_own_item(pool):
    both = pool.run(lambda _, a, b: (a, b), PerRank("xy"), b=list(PerRank("uv")))
    assert both == [("x", ["u", "v"]), ("y", ["u", "v"])]
    with pytest.raises(nbdist.NbdistError, match="no item for rank 1"):
        pool.run(print, PerRank("x"))
    with pytest.raises(nbdist.NbdistError, match="whole name or argument"):
        pool.run(print, [PerRank("xy")])


def test_push_pull_and_scatter(pool):
    pool.push(part=pool.scatter([1, 2, 3]), whole="w")
    assert (pool.pull("part"), pool.pull("whole")) == ([[1, 2], [3]], ["w", "w"])
    with pytest.raises(nbdist.RankError, match="'absent' is not defined"):
        pool.pull("absent")


def test_shared_memory_is_reused_only_when_nothing_maps_it_and_is_given_back(monkeypatch):
    def send(number):
        package = codec.pack(np.full(5 * MIB + 1, number, "u1"), "x")
        (path,) = (label.path for label in package.parcel.labels)
        return os.stat(path).st_ino, codec.unpack(package.parcel.open())

    monkeypatch.setattr(ring, "_idle", type(ring._idle)())
    first, kept = send(1)
    kept = kept[100:200]
    second, other = send(2)
    assert second != first and set(kept) == {1}
    reader, writer = os.pipe()
    if not (fork := os.fork()):  # As a loader's worker, it now has the only mapping.
        os._exit(os.read(reader, 1) != b"." or set(other) != {2})
    del other
    assert send(3)[0] not in (first, second)
    os.write(writer, b".")
    assert os.waitpid(fork, 0)[1] == 0
    del kept
    files = [send(4) for _ in range(3)]
    assert {first, second} < {number for number, _ in files}
    assert all(set(np.unique(value)) == {4} for _, value in files)
    del files
    monkeypatch.setattr(ring, "IDLE_SECONDS", 0.01)
    while ring._idle:
        os.sched_yield()


def test_a_tensors_way_out_is_reused_only_when_nothing_views_it(monkeypatch):
    def pack(number):
        gaps = torch.full((2 * MIB, 2), number, dtype=torch.uint8)[:, 0]  # It goes as a GPU's does.
        package = codec.pack(gaps, "x", lend=True)
        (place,) = (label.place for label in package.parcel.labels if label.place)
        return place.address, codec.unpack(package.open())

    monkeypatch.setattr(ring, "_idle", type(ring._idle)())
    first, kept = pack(1)
    kept = kept[100:200]
    second, other = pack(2)
    assert second != first and not ring._idle
    del other
    assert len(ring._idle) == 1
    third, other = pack(3)
    assert third == second and not ring._idle
    assert (kept.unique().tolist(), other.unique().tolist()) == ([1], [3])


def test_encoded_buffers_may_be_collected_in_a_cycle():
    program = """
import gc, numpy, torch
from nbdist.wire import codec, snapshot
for value in (numpy.arange(10**5), torch.ones(300,300).t()[::2], b"x"*10**6):
    encoder = codec.encode(value, {}, {})
    cycle = [encoder, encoder.buffers(), snapshot.snapshot(value, lambda: encoder, 0)]
    cycle.append(cycle)
    del cycle, encoder
    gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
