"""Kernels come and go, and one named pool stays."""

import pytest

import nbdist
from nbdist.errors import NbdistError, SpecError
from nbdist.pool.named import listing, registry
from tests.kernel import Kernel
from tests.named.helpers import TRAIN, command, status, steps_shown, until

NAME = "my/../llama 1"
QUOTED = f"'{NAME}'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    kernel = Kernel(folder)
    try:
        said = kernel.run(f"%nbdist start --cpus 2 --name {QUOTED}").stdout
        assert "outlives this kernel" in said and "after 12h" in said
        kernel.run(f"%%prun\n{TRAIN}")
    finally:
        kernel.close()
    yield folder
    command("stop", NAME)


@pytest.fixture
def attach(folder):
    kernels = []

    def make(line=f"%nbdist attach {QUOTED}", raises=None):
        kernels.append(kernel := Kernel(folder))
        kernel.said = kernel.run(line, raises).text
        kernel.run("import nbdist\npool = nbdist.current_pool()")
        return kernel

    yield make
    for kernel in kernels:
        kernel.close()


def summary():
    return listing.summaries([registry.require(NAME)])[0]


def test_a_job_goes_on_through_a_killed_kernel(attach, folder):
    first = attach()
    expected = first.ranks("train(30)")
    logged = first.eval("len(pool.metrics)")
    cell = first.run("%%prun --background --out weights\ntrain(30, {10: 'a', 20: 'b'})")
    first.until(lambda: "step 9" in cell.stdout)
    first.kill()
    (folder / "a").touch()
    until(lambda: command("logs", NAME).count("step 19") == 4)
    assert status(NAME)["state"] == "running"

    second = attach()
    assert "is running; its result will be in `weights`" in second.said
    watching = second.start("%nbdist watch")
    second.until(lambda: "step 19" in watching.stdout)
    second.interrupt()
    assert "the job goes on" in second.finish(watching, "KeyboardInterrupt").text
    watching = second.start("%nbdist watch")
    second.until(lambda: "step 19" in watching.stdout)
    (folder / "b").touch()
    second.finish(watching)
    assert steps_shown(watching.stdout) == [list(range(30))] * 2
    assert any("image/svg+xml" in part["data"] for part in watching.of("display_data"))
    assert second.eval("list(weights)") == second.eval("list(pool.jobs[-1].result())") == expected
    assert second.eval("len(pool.metrics)") == logged + 60
    assert steps_shown(command("logs", NAME)) == [list(range(30)) * 2] * 2


def test_jupyters_restart_does_not_stop_a_cell_in_the_foreground(attach, folder):
    first = attach()
    cell = first.start("%%prun --out total --reduce sum\nprint('waiting'); gate('c'); rank + 1")
    first.until(lambda: "waiting" in cell.stdout)
    first.manager.shutdown_kernel()  # It interrupts the kernel first.
    (folder / "c").touch()
    until(lambda: summary()["state"] == "idle")
    second = attach(f"%nbdist start --cpus 2 --name {QUOTED}")
    assert "Attached to" in second.said and "its result is in `total`" in second.said
    assert second.eval("total") == 3

    cell = second.start("%%prun\nprint('waiting'); gate('never')")
    second.until(lambda: "waiting" in cell.stdout)
    second.interrupt()
    second.finish(cell, "KeyboardInterrupt")

    second.run(f"total = 'newer'\n%nbdist detach\n%nbdist attach {QUOTED}")
    assert second.eval("total") == "newer"


def test_restart_and_run_all_does_not_cost_the_trained_model(attach, folder):
    start = f"%nbdist start --cpus 2 --name {QUOTED}"
    build = "%%prun\nnet = torch.nn.Linear(1, 1, bias=False); net.weight.data.zero_()"
    first = attach(start)
    first.run(build)
    first.run("%%prun --background\nnet.weight.data += 1; gate('e'); net.weight.data += 1")
    first.run("%nbdist detach")
    second = attach(start)
    assert "It holds `net`" in second.said and "%nbdist rollback attach-1" in second.said
    (folder / "e").touch()
    second.run(build)
    second.run("%nbdist detach")
    assert "%nbdist rollback attach-2 brings it back" in second.run(start).text
    second.run("%nbdist rollback attach-1")
    assert second.ranks("net.weight.item()") == [2, 2]
    second.run("%%prun\ndel net")
    second.run("%nbdist snapshots --drop-all")


def test_the_rules_for_names_hold_with_a_new_notebook(attach):
    define = """
import torch
class Net(torch.nn.Linear): pass
own, rate = Net(1, 1), {}
own.weight.data.zero_()
"""
    first = attach()
    first.run(define.format(1))
    first.run("%%prun\nown.weight.data += rate")
    first.kill()
    second = attach()
    second.run(define.format(5))
    assert second.ranks("own.weight.item(), rate, isinstance(own, Net)") == [(1, 5, True)] * 2
    second.run("%nbdist fetch own")
    assert second.eval("own.weight.item()") == 1
    second.run("%%prun\ndel own")


def test_faults_with_nobody_attached_are_repaired_and_told(attach, folder):
    kernel = attach()
    kernel.run("%%prun\nimport torch.distributed as dist\nkept = rank + 5")
    for code in (
        "gate('d')\nif rank: raise ValueError('bad batch')\ndist.barrier()",
        "if rank: dist.barrier()",
        "input()",
        "if rank: os.kill(os.getpid(), 9)\ndist.barrier()",
    ):
        kernel.run(f"%%prun --background\n{code}")
    assert "It goes on" in kernel.run("%nbdist detach\npool.sync()", "NbdistError").text
    assert "attach" in kernel.run("%%prun\npass", "UsageError").text
    (folder / "d").touch()
    until(lambda: summary()["state"] == "idle")
    assert "rank 1 died" in command("status", NAME)
    said = kernel.run("%nbdist attach").text
    for error in ("ValueError: bad batch", "DeadlockError", "EOFError", "RankDiedError"):
        assert said.count(error) == 1 and error in command("logs", NAME)
    kernel.run("%nbdist watch", "RankDiedError")
    assert kernel.ranks("kept", "--ranks 0") == [5]
    assert "lost" in kernel.run("%%prun --ranks 1\nkept", "RankError").text
    kernel.run(f"%%prun\n{TRAIN}")
    assert kernel.ranks("nbdist.all_reduce(rank + 1)") == [3, 3]


def test_an_inherited_job_can_be_looked_at_paused_and_stopped(attach):
    first = attach()
    first.run("%%prun --background\nfor n in range(10**9): nbdist.pause_point(); time.sleep(0.001)")
    first.run("%nbdist pause")
    first.kill()
    until(lambda: not summary()["attached"])
    assert summary()["state"] == "paused" and summary()["ends_in_seconds"] is None
    second = attach()
    held = second.ranks("n")
    assert second.ranks("n") == held == held[::-1]
    second.run("%nbdist resume")
    until(lambda: second.ranks("n", "--now") > held)
    second.run("pool.jobs[-1].interrupt(); pool.jobs[-1].result()", "KeyboardInterrupt")


def test_one_kernel_at_a_time(attach):
    first = attach()
    second = attach(raises="UsageError")
    assert f"process {first.process.pid}" in second.said and "--force" in second.said
    assert str(first.process.pid) in second.run("%nbdist list").stdout
    second.run(f"%nbdist attach --force {QUOTED}")
    assert f"process {second.process.pid}" in first.run("%%prun\npass", "UsageError").text
    first.run("%nbdist stop")
    first.run("%nbdist restart", "UsageError")
    assert second.ranks("rank") == [0, 1]
    second.run("%unload_ext nbdist")
    assert "%nbdist attach" in attach("%nbdist watch", "UsageError").said


def test_a_killed_kernels_map_ends_though_its_fork_keeps_the_socket(attach):
    first = attach()
    first.run("import os, time\nif not (fork := os.fork()): os.setsid(); time.sleep(600)")
    fork = registry.psutil.Process(first.eval("fork"))
    try:
        first.run("results = pool.map(time.sleep, [600] * 9)")
        until(lambda: summary()["state"] == "running")
        first.kill()
        until(lambda: summary()["state"] == "idle" and not summary()["attached"])
    finally:
        fork.kill()


def test_from_python(folder):
    with pytest.raises(SpecError, match="2 CPU ranks, and is not what was asked for"):
        nbdist.DevicePool(cpus=3, name=NAME)
    pool = nbdist.DevicePool(cpus=2, name=NAME, idle="never")
    assert summary()["idle_seconds"] is None
    data = bytearray(range(256)) * 100_000
    job = pool.submit(lambda _, data: data[::-1], data)
    again = nbdist.attach(NAME)
    try:
        with pytest.raises(NbdistError, match="taken over"):
            pool.sync()
        results = again.jobs[-1].result() if job.exception() else job.result()
        assert list(results) == [data[::-1]] * 2
        assert list(again.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        assert again.client[:].apply_sync(abs, -1) == [1, 1]
        assert again.memory()
    finally:
        again.detach()
        pool.close()
    assert summary()["ranks"] and repr(again) == f"<DevicePool {NAME!r} of 2 CPU ranks, detached>"
