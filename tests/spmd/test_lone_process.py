import inspect
import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import nbdist
from nbdist import NbdistError
from nbdist.spmd import context

WAITING = ["local_rank_zero_only", "global_rank_zero_only", "barrier_on_entry", "log_runtime"]
NOT_WAITING = ["assert_only_local_rank_zero", "assert_only_global_rank_zero", "log_on_entry"]


@pytest.fixture(autouse=True)
def lone(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(context, "current", type(context.current)())


def add(a: int, b: int = 1) -> int:
    """Adds."""
    return a + b


def test_is_rank_0_of_1():
    assert (nbdist.get_rank(), nbdist.get_local_rank(), nbdist.get_world_size()) == (0, 0, 1)
    assert str(nbdist.get_device()) == ("cuda:0" if torch.cuda.is_available() else "cpu")
    assert nbdist.all_gather("a") == nbdist.string_list_all_gather(["a"]) == ["a"]
    assert nbdist.all_reduce(2, "mean") == nbdist.broadcast(2) == 2


@pytest.mark.parametrize("collective", ["all_gather", "all_reduce", "broadcast"])
@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_a_result_is_never_the_input(collective, ones):
    x = ones(2)
    result = getattr(nbdist, collective)(x)
    result += 1
    assert (x.tolist(), result.tolist(), type(result)) == ([1, 1], [2, 2], type(x))


def test_get_device_converts():
    assert nbdist.get_device("cpu") == nbdist.get_device(torch.device("cpu")) == torch.device("cpu")
    assert nbdist.get_device(1) == torch.device("cuda:1")


@pytest.mark.parametrize("device", ["gpu", 1.5, True, -1, [0]])
def test_get_device_refuses(device):
    with pytest.raises(TypeError, match="is not a device"):
        nbdist.get_device(device)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nbdist.all_reduce(1, "avg"), ValueError, "'mean'"),
        (lambda: nbdist.all_reduce([1]), TypeError, "not a list"),
        (lambda: nbdist.all_reduce(torch.tensor(1j), "max"), TypeError, "max of torch.complex64"),
        (lambda: nbdist.resync(), TypeError, "something to copy"),
        (lambda: nbdist.resync(3), TypeError, "nbdist.broadcast"),
        (lambda: nbdist.resync(torch.nn.ReLU(), src=1), ValueError, "src=1 is not a rank"),
        (lambda: nbdist.log(loss=torch.ones(2)), TypeError, r"loss has shape \(2,\)"),
        (lambda: nbdist.log({"loss": 1}), TypeError, r"log\(\*\*values\)"),
        (lambda: nbdist.log(loss="1"), TypeError, "loss is '1'"),
        (lambda: nbdist.log_on_entry("text"), TypeError, "takes a function"),
        (lambda: nbdist.log_runtime(lambda: (yield)), TypeError, "plain function"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_log_prints_until_bound(capsys):
    nbdist.log(step=1_234_567, loss=np.float32(0.5))
    assert capsys.readouterr().out == "step=1234567 loss=0.5\n"
    records = []
    context.bind(torch.device("meta"), [], lambda *record: records.append(record))
    nbdist.log(loss=torch.ones(1, requires_grad=True))
    nbdist.log(2, n=3)
    assert repr(records) == "[(None, {'loss': 1.0}), (2.0, {'n': 3.0})]"
    assert capsys.readouterr().out == ""
    assert nbdist.get_device() == torch.device("meta")


def test_a_loss_without_a_name_is_told():
    with pytest.warns(UserWarning, match=r"log\(loss=loss\)"):
        nbdist.log(torch.tensor(0.5))


def test_nothing_waits_in_a_map_item():
    waits = [getattr(nbdist, name)(pytest.fail) for name in WAITING]
    waits += [nbdist.all_gather, nbdist.all_reduce, nbdist.broadcast, nbdist.resync]
    waits += [nbdist.string_list_all_gather, lambda _: nbdist.barrier()]
    for wait in waits:
        with pytest.raises(NbdistError, match=r"pool\.run"), context.alone(0, 1):
            wait("reached")
    with context.alone(0, 1):
        assert [getattr(nbdist, name)(add)(1) for name in NOT_WAITING] == [2, 2, 2]
    assert nbdist.all_reduce(1) == 1


@pytest.mark.parametrize("name", WAITING + NOT_WAITING)
def test_decorators_keep_the_function(name):
    decorated = getattr(nbdist, name)(add)
    assert decorated(1, b=2) == 3
    assert (inspect.signature(decorated), decorated.__doc__) == (inspect.signature(add), "Adds.")


def test_decorators_log_without_set_up(capsys):
    nbdist.log_runtime(nbdist.log_on_entry(add))(1)
    assert re.fullmatch(r"Entering add\nadd took \d\.\d{3} s\n", capsys.readouterr().err)


def test_new_thread_returns_the_started_thread():
    seen = []
    thread = nbdist.new_thread(lambda x: seen.append((x, threading.current_thread())))(x=1)
    thread.join()
    assert seen == [(1, thread)]


def test_a_notebook_function_needs_no_torch_and_reads_the_rank_where_it_runs(monkeypatch):
    notebook = f"""
import sys, cloudpickle, nbdist, nbdist.spmd.context
def double(x): return 2 * x
for name in {[*NOT_WAITING, *WAITING]}:
    double = getattr(nbdist, name)(double)
nbdist.new_thread(double)(1).join()
assert "torch" not in sys.modules
sys.stdout.buffer.write(cloudpickle.dumps(double))
"""
    double = pickle.loads(subprocess.check_output([sys.executable, "-c", notebook]))
    assert double(2) == 4
    monkeypatch.setenv("RANK", "1")
    assert double(2) is None
