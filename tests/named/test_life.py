"""How a named pool starts and ends."""

import os
import random
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist.errors import NbdistError
from nbdist.pool.named import listing, registry
from tests.kernel import LIMIT
from tests.named.helpers import TRAIN, command, status, steps_shown, until

START = "%nbdist start --cpus 2 --name llama"
# NBDIST_KILLS=20 makes a campaign of it.
ROUNDS = int(os.environ.get("NBDIST_KILLS", 1))


def family(name):
    daemon = psutil.Process(status(name)["pid"])
    return [daemon, *daemon.children(recursive=True)]


def are_gone(processes):
    return not any(p.is_running() and registry.birth(p.pid) for p in processes)


@pytest.mark.timeout(180 * ROUNDS)
@pytest.mark.slow
def test_a_kernel_is_killed_at_random_moments(new_kernel):
    chance = random.Random(0)

    def kill_during(kernel, code, began, seconds):
        kernel.start(code)
        until(began)
        psutil.wait_procs([kernel.process], chance.uniform(0, seconds))  # The random moment.
        kernel.kill()
        successor = new_kernel()
        successor.run(START)
        return successor

    def has_call():
        return listing.summaries([registry.require("llama")])[0]["calls"]

    for _ in range(ROUNDS):
        kernel = kill_during(new_kernel(), START, lambda: registry.find("llama"), 2)
        kernel.run(f"%%prun\n{TRAIN}")
        expected = kernel.ranks("train(100)")

        kernel.run("import numpy\ndata = numpy.arange(2**24)")
        code = "%%prun --out back\ngate('sent'); data + rank"
        kernel = kill_during(kernel, code, has_call, 0.02)
        (kernel.folder / "sent").touch()
        kernel.run("%nbdist watch")
        assert kernel.eval("[int(x.sum()) - 2**23 * (2**24 - 1) for x in back]") == [0, 2**24]

        code = "%%prun --background --out weights\ntrain(100, {99: 'trained'})"
        kernel = kill_during(kernel, code, has_call, 0.3)
        (kernel.folder / "trained").touch()
        assert steps_shown(kernel.run("%nbdist watch").stdout) == [list(range(100))] * 2
        assert kernel.eval("list(weights)") == expected

        code = "%%prun --background\nopen('dying', 'w'); rank and os.abort(); nbdist.barrier()"
        kernel = kill_during(kernel, code, (kernel.folder / "dying").exists, 0.5)
        kernel.run("%nbdist watch", "RankDiedError")
        kernel.run(f"%%prun --ranks 1\n{TRAIN}")
        assert kernel.ranks("train(100)") == expected

        processes, own = family("llama"), registry.folder_of("llama")
        temporary = kernel.eval("__import__('nbdist').current_pool()._cluster.folder")
        assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}
        assert stat.S_IMODE(own.parent.stat().st_mode) == 0o700
        assert command("stop", "llama") == ""
        until(lambda: are_gone(processes))  # noqa: B023
        assert not own.exists() and not os.path.exists(temporary)
        assert "stopped" in kernel.run("%%prun\npass", "NbdistError").text
        for name in ("sent", "trained", "dying"):
            (kernel.folder / name).unlink()
        kernel.kill()


def test_of_two_programs_that_start_one_name_one_wins_and_the_pool_ends_when_idle(tmp_path):
    program = """
import nbdist, sys, time
try:
    pool = nbdist.DevicePool(cpus=1, name="race", idle="0.5s")
except nbdist.NbdistError as error:
    print(error)
else:
    sys.stdin.read()
    pool.submit(lambda _: (time.sleep(1), print("after the program")))
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([sys.executable, "-c", program], **options) for _ in range(2)]
    (loser,) = until(lambda: [one for one in both if one.poll() is not None])
    (winner,) = set(both) - {loser}
    assert f"(process {winner.pid})" in loser.communicate()[0]
    until(lambda: status("race")["ranks"])
    processes = family("race")
    follower = subprocess.Popen([sys.executable, "-m", "nbdist", "logs", "-f", "race"], **options)
    assert winner.communicate(timeout=LIMIT)[0] == ""
    log = follower.communicate(timeout=LIMIT)[0]
    assert "[0] after the program" in log and "ended after 0.5s without use" in log
    until(lambda: are_gone(processes))
    assert "without use" in command("status", "race", code=1)
    assert command("logs", "race") == log
    command("stop", "race")
    assert not registry.folder_of("race").exists()


def test_a_restart_keeps_the_name_and_a_killed_daemon_takes_its_ranks_along():
    with nbdist.DevicePool(cpus=1, name="short") as pool:
        pool.push(x=1)
        keeper = pool.run(lambda _: os.getppid())
        assert pool._restart() == "" and pool.run(lambda _: os.getppid()) == keeper
        assert list(pool.run(lambda _: "x" in vars(sys.modules["__main__"]))) == [False]
        processes, temporary = family("short"), Path(pool._cluster.folder)
        job = pool.submit(lambda _: __import__("time").sleep(600))
        processes[0].kill()
        with pytest.raises(NbdistError, match="'short' lost its process"):
            job.result()
        until(lambda: are_gone(processes) and not temporary.exists())
    assert not registry.folder_of("short").exists()


def test_a_start_that_fails_leaves_nothing():
    with pytest.raises(NbdistError, match="nccl backend needs a GPU"):
        nbdist.DevicePool(cpus=1, backend="nccl", name="bad")
    assert not registry.folder_of("bad").exists()
