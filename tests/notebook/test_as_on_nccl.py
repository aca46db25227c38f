"""Recovery from what only NCCL does, with gloo made to do the same. tests/gpu has the real thing."""

import pytest


@pytest.fixture
def messages_as_on_nccl(kernel):
    """It is undone, since a rank that replaces a dead one would not pretend."""
    kernel.run("%%prun\nfrom nbdist.engine.groups import c10d\nreal = c10d.uses_nccl")
    kernel.run("%%prun\nc10d.uses_nccl = lambda *_, **__: True")
    yield
    kernel.run("%%prun\nc10d.uses_nccl = real")


@pytest.mark.parametrize("receiver", [0, 1])
def test_a_first_message_waits_where_it_can_be_freed(kernel, messages_as_on_nccl, receiver):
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
