"""Recovery from what only NCCL does, with gloo made to do the same. tests/gpu has the real thing."""

import pytest

# A collective returns at once, and when it is aborted the wait for the GPU ends with no error.
A_STREAM = """%%prun
import contextlib, types
from torch.optim.optimizer import register_optimizer_step_pre_hook
from nbdist.engine.adapters import optim
queued = []
def synchronize():
    while queued:
        with contextlib.suppress(RuntimeError): queued.pop().wait()
torch.cuda.current_stream = lambda: types.SimpleNamespace(synchronize=synchronize)
torch.cuda.is_current_stream_capturing = lambda: False
register_optimizer_step_pre_hook(optim.wait_for_gradients)
"""


@pytest.fixture(scope="module")
def stream(kernel):
    kernel.run(A_STREAM)


@pytest.fixture
def training(kernel, stream):
    kernel.run("""%%prun
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1)
def step():
    weight.grad = torch.ones(1)
    queued.append(dist.all_reduce(weight.grad, async_op=True))
    optimizer.step()""")
    return kernel


def test_no_step_is_taken_on_gradients_that_never_arrived(training):
    training.run("%%prun\nif rank: 1 / 0\nstep()", "RankError")
    assert training.ranks("weight.item()") == [0, 0]
    assert training.ranks("step()\nweight.item()") == [-2, -2]


def test_the_guard_can_be_turned_off(training):
    training.run("%env NBDIST_GUARD_STEPS=0")
    training.run("%%prun\nif rank: 1 / 0\nstep()", "RankError")
    training.run("import os\ndel os.environ['NBDIST_GUARD_STEPS']")
    assert training.ranks("queued.clear()\nweight.item()") == [-1, 0]


def test_a_compiled_step_is_left_alone(training):
    code = """
from torch._dynamo import explain
weight.grad = torch.ones(1)
queued.append(None)  # Waiting for it would fail.
explain(lambda: optimizer.step())()
queued.pop(), weight.item()"""
    assert training.ranks(code) == [(None, -1)] * 2


@pytest.mark.parametrize("receiver", [0, 1])
def test_a_first_message_waits_where_it_can_be_freed(kernel, receiver):
    kernel.run(
        "%%prun\nfrom nbdist.engine.groups import c10d\nc10d.uses_nccl = lambda *_, **__: True"
    )
    kernel.run("%%prun\ngroup = dist.new_group()\nx = torch.tensor(rank + 5)")
    receive = f"if rank == {receiver}: dist.recv(x, 1 - rank, group)"
    cell = kernel.run(f"%%prun\n{receive}", "DeadlockError")
    assert f"rank {receiver} waits in recv" in cell.traceback
    code = f"{receive}\nelse: dist.send(x, 1 - rank, group)\nx.item()"
    assert kernel.ranks(code) == [6 - receiver] * 2


def nccl_log(cause):
    return (
        "[rank0]:[E0101 11:55:33.2 ProcessGroupNCCL.cpp:612] [Rank 0] Collective WorkNCCL(SeqNum=6)"
        f" raised the following async exception: NCCL error\nLast error:\n{cause}\n\n"
        "Exception raised from checkForNCCLErrorsInternal (most recent call first):\n"
        "frame #0: c10::Error::Error\n\n"
        "[rank0]:[E0101 11:55:33.3 ProcessGroupNCCL.cpp:2241] failure detected by watchdog\n"
    )


def test_nccl_logs_are_shown_only_where_no_death_explains_them(kernel):
    kernel.run(f"import os\npeer, cable = {nccl_log('peer gone')!r}, {nccl_log('bad cable')!r}")
    logged = kernel.run("%%prun --ranks 0\nos.write(2, f'before\\n{peer}after\\n'.encode());")
    died = kernel.run("%%prun\nif rank: os._exit(1)", "RankDiedError")
    alone = kernel.run("%%prun --ranks 0\nos.write(2, cable.encode());")
    kernel.until(lambda: "watchdog" in alone.text)  # Held for as long as the first, but later.
    assert "bad cable" in alone.text and "frame #0" in alone.text
    assert logged.stderr == "[0] before\n[0] after\n"
    assert "NCCL" not in logged.text + died.text
