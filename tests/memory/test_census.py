"""What is named, and at what size, for leaks that are planted in this process."""

import collections
import contextlib
import functools
import io
import types
import weakref

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nbdist.devices.readings import Reading
from nbdist.engine.memory import census
from nbdist.engine.memory.graphs import Trust
from nbdist.notebook.memory import render
from nbdist.pool.memory import rows
from nbdist.wire.memory import Census, Holder, Part

MIB = 1 << 20
WEIGHT = torch.ones(1, requires_grad=True)


def tensor(mib=4):
    return torch.ones(mib * MIB // 4)


def loss():
    return (tensor() * WEIGHT).sum()


def take(**variables):
    return census.take(
        lambda: variables, torch.device("cpu"), lambda: contextlib.nullcontext(Trust.ALL)
    )


def sizes(**variables):
    return {x.name: round(x.size / MIB) for x in take(**variables).holders if x.size > MIB / 2}


def advice(**variables):
    return "".join(row["advice"] for row in rows(0, take(**variables), Reading()))


def closure(value):
    return lambda: value


def suspended(value):
    yield


def caught(value):
    try:
        raise ValueError
    except ValueError as error:
        return error


class Slotted:
    __slots__ = "value"

    def __init__(self, value):
        self.value = value

    def __getattr__(self, name):
        raise AssertionError("a census runs none of the user's code")

    __sizeof__ = __getattr__


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, saved, attribute):
        context.save_for_backward(saved)
        context.attribute = attribute
        return weight.clone()


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: [x, x[1:], x.numpy(), torch.from_numpy(x.numpy()[9:])],
        lambda x: {"a": (collections.deque([{x}]),)},
        lambda x: types.SimpleNamespace(a=Slotted(x)),
        lambda x: type("Kind", (), {"__module__": "__main__", "value": x}),
        lambda x: functools.partial(print, end=x),
        lambda x: x[:1],
        lambda x: x.numpy().copy()[::1000],
        lambda x: numpy.array([None, closure(x)], object),
        lambda x: x.numpy().tobytes(),
        lambda x: x.untyped_storage(),
        lambda x: io.BytesIO(x.numpy()),
        lambda x: [float(n) for n in range(4 * MIB // 32)],
        lambda x: x[: MIB // 3].clone().to_sparse(),
        lambda x: [(x * WEIGHT).sum()],
        lambda x: Saves.apply(WEIGHT, x[: MIB // 2].clone(), x[MIB // 2 :].clone()),
        lambda x: [x, torch.empty(1 << 30, device="meta"), torch.nn.LazyLinear(1)],
        closure,
        suspended,
        caught,
    ],
)
def test_a_holder_is_named_within_a_tenth_of_its_size(hold):
    largest, *others = take(held=hold(tensor())).holders
    assert (largest.name, largest.size) == ("held", pytest.approx(4 * MIB, rel=0.1))
    assert sum(other.size for other in others) < MIB / 10


def test_shared_memory_counts_once_under_the_name_that_one_would_expect():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.BatchNorm1d(1024))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 1024)).sum().backward()
    optimizer.step()
    data, history = tensor(8), [loss() for _ in range(3)]
    variables = {
        "layer": model[0],
        "weight": model[0].weight,
        "batch": data[:9],
        "loss": history[-1],
        "dataset": torch.utils.data.TensorDataset(data),
        "trainer": types.SimpleNamespace(optimizer=optimizer, model=model),
        "history": history,
        "data": data,
        "alias": history,
    }
    expected = {"trainer.model": 8, "trainer.optimizer": 8, "history": 12, "data": 8}
    assert sizes(**variables) == expected
    parts = {holder.name: holder.parts for holder in take(**variables).holders}
    assert {Part.WEIGHTS, Part.GRADIENTS, Part.BUFFERS} <= parts["trainer.model"].keys()
    assert Part.STATE in parts["trainer.optimizer"]


@pytest.mark.parametrize(
    ("leak", "said"),
    [
        (lambda: [loss() for _ in range(6)], "keeps 6 autograd graphs, 24 MiB; append `loss.item()`"),
        (lambda: sum(loss() for _ in range(3)), "keeps 3 autograd graphs, 12 MiB; add up `loss.item()`"),
        (loss, "keeps an autograd graph, 4 MiB; `.detach()` it"),
        (lambda: tensor()[:2], "is a view of 8 B, and so keeps 4 MiB; `.clone()`"),
        (lambda: [caught(tensor())], "keeps a traceback, and with it 4 MiB"),
    ],
)  # fmt: skip
def test_a_classic_leak_gets_its_remedy(leak, said):
    assert advice(held=leak()).startswith(f"`held` {said}")


def test_what_is_no_leak_gets_none():
    finished = loss()
    finished.backward()
    assert not advice(chunks=tensor().chunk(9), finished=finished, numbers=[loss().item()])


def test_a_checkpoint_is_not_recomputed():
    calls = []

    def layer(x):
        calls.append(1)
        return (x * WEIGHT).sum()

    assert sizes(result=checkpoint(layer, tensor(), use_reentrant=False)) == {"result": 4}
    assert calls == [1]


def test_nothing_is_kept_alive():
    data = tensor()
    reference, held = weakref.ref(data), [data, (data * WEIGHT).sum(), closure(data)]
    assert sizes(held=held) == {"held": 4}
    del data, held
    assert reference() is None


GIB = 1 << 30


def on_a_gpu(rank, *holders, reading=None):
    found = Census(f"cuda:{rank}", holders, 10 * GIB, 12 * GIB, GIB, 64 * GIB, 60 * GIB)
    return rows(rank, found, reading or Reading(1, 20 * GIB, 80 * GIB, process_memory=13 * GIB))


def holder(rank, gib, name="model"):
    return Holder(name, "", "Net", f"cuda:{rank}", {Part.WEIGHTS: gib * GIB})


@pytest.mark.parametrize(
    ("reading", "outside"),
    [
        (None, {"free": 60, "other processes": 7, "context": 1}),
        (Reading(1, 20 * GIB, 80 * GIB), {"free": 60, "context": 8}),
        (Reading(), {}),
    ],
)
def test_a_gpus_rows_add_up_whatever_nvml_tells(reading, outside):
    found = on_a_gpu(0, holder(0, 6), reading=reading)
    by_kind = {row["kind"]: row["bytes"] / GIB for row in found if row["device"] == "cuda:0"}
    assert by_kind == {**outside, "cache": 2, "variable": 6, "unnamed": 4}


def test_equal_ranks_are_merged_and_names_stay_text():
    evil = "<img src=x>"
    found = [
        row for rank in range(4) for row in on_a_gpu(rank, holder(rank, 6 + (rank == 2), evil))
    ]
    shown = render(found, 5)
    headings = [part.split("  ")[0] for part in shown["text/plain"].split("\n\n")]
    assert headings[:2] == ["ranks 0-1,3", "rank 2"] and "No answer from rank 4" in headings[2]
    assert evil in shown["text/plain"] and "<img" not in shown["text/html"]
