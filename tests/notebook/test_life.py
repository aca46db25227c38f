"""A pool's start and end, and that nothing outlives it."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pexpect
import psutil
import pytest

import nbdist
from nbdist.devices.cgroups import usable_cores

pytestmark = pytest.mark.slow  # Each starts a kernel or a program, and a pool.

BUSY = """%%prun
import ctypes, subprocess
subprocess.Popen("sleep 600 &", shell=True, start_new_session=True).wait()
print("busy", rank)
ctypes.PyDLL(None).system(b"sleep 600")"""


@pytest.fixture
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("t")


def assert_all_end(processes, temporary):
    """Waits by polling, since they are not our children. An orphan's zombie has ended."""

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(600):
        processes = list(filter(running, psutil.wait_procs(processes, timeout=0.1)[1]))
        if not processes:
            break
    assert not processes
    assert not [path for path in temporary.iterdir() if path.name.startswith(("nbdist", "pymp"))]


def test_loading_is_light_and_a_bare_prun_changes_meaning_with_the_pool(new_kernel):
    kernel = new_kernel(RANK="7", MASTER_PORT="1", TORCHELASTIC_USE_AGENT_STORE="True", MINE="x")
    assert (
        kernel.eval("[m for m in ('torch', 'ipyparallel') if m in __import__('sys').modules]") == []
    )
    assert kernel.process.children() == []
    assert "profiler" in kernel.run("%%prun\nwhere = 'notebook'").stderr

    first = kernel.run("%%prun --cpus 2\nimport os\nmarker = 1")
    assert "starting the pool" in first.displayed
    env = "[os.environ.get(k) for k in ('RANK', 'TORCHELASTIC_USE_AGENT_STORE', 'MINE', 'NBDIST_SPEC')]"
    assert kernel.ranks(env) == [["0", None, "x", None], ["1", None, "x", None]]
    assert "1" not in kernel.ranks("os.environ['MASTER_PORT']")
    assert kernel.run("%nbdist status").stdout.count("idle") == 2

    assert kernel.ranks("'marker' in globals()", "--cpus 1 --restart") == [False]
    kernel.run("%nbdist stop")
    assert kernel.eval("__import__('nbdist').current_pool()") is None
    assert "has stopped" in kernel.run("%%prun\npass", "UsageError").stderr
    kernel.run("%nbdist restart")
    kernel.run("%unload_ext nbdist")
    assert kernel.process.children() == []
    kernel.run("%%prun\nwhere = 'profiled'")
    assert kernel.eval("where") == "profiled"


def test_without_a_gpu_cpu_ranks_stand_in_unless_one_is_required(new_kernel):
    kernel = new_kernel(CUDA_VISIBLE_DEVICES="", NBDIST_REQUIRE_GPU="1")
    assert "NBDIST_REQUIRE_GPU" in kernel.run("%%prun --gpus 2\npass", "UsageError").stderr
    report = kernel.run("%nbdist doctor").stdout
    assert "GPUs: none, because" in report and "gloo: usable" in report
    kernel.run("%env NBDIST_REQUIRE_GPU=0")
    assert "Using 2 CPU ranks, because" in kernel.run("%%prun --gpus all\npass").text


def test_gpus_that_torch_cannot_use_are_an_error_not_cpu_ranks(new_kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pytest, tests.devices.fake_nvml as fake\nfake.install(pytest.MonkeyPatch())"
    )
    path = [str(tmp_path), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    kernel = new_kernel(PYTHONPATH=os.pathsep.join(path), CUDA_VISIBLE_DEVICES="3,1")
    assert "only GPUs 0-1" in kernel.run("%%prun --gpus 3\npass", "UsageError").stderr
    traceback = kernel.run("%%prun --gpus 2\npass", "NbdistError").traceback
    assert "CPU-only build" in traceback or "cannot use" in traceback
    assert kernel.process.children() == []


@pytest.mark.parametrize("ending", ["stop", "restart the kernel", "kill the kernel"])
def test_nothing_outlives_its_owner(new_kernel, temporary, ending):
    kernel = new_kernel(TMPDIR=str(temporary))
    kernel.run("%nbdist start --cpus 2")
    cell = kernel.run(BUSY.replace("%%prun", "%%prun --background"))
    kernel.until(lambda: cell.stdout.count("busy") == 2)
    processes = kernel.process.children(recursive=True)
    assert len(processes) >= 6  # The controller, the keeper, two ranks and their escaped children.
    if ending == "stop":
        kernel.run("%nbdist stop")
    elif ending == "restart the kernel":
        kernel.manager.restart_kernel()
    else:
        kernel.process.send_signal(signal.SIGKILL)
    assert_all_end(processes, temporary)


def test_an_interrupt_during_the_start_leaves_nothing(new_kernel, temporary):
    kernel = new_kernel(TMPDIR=str(temporary))
    (kernel.folder / "torch.py").write_text("import signal; signal.pause()")
    cell = kernel.start("%%prun --cpus 2\npass")
    kernel.until(lambda: "starting the pool" in cell.displayed)
    kernel.interrupt()
    kernel.finish(cell, "KeyboardInterrupt")
    assert_all_end(kernel.process.children(recursive=True), temporary)


@pytest.mark.parametrize(
    ("module", "code", "message"),
    [
        ("torch", "raise ImportError('a broken torch')", "a broken torch"),
        ("torch", "import os; os.write(2, b'native trouble'); os._exit(3)", "native trouble"),
        ("sitecustomize", "import os; os.register_at_fork(after_in_child=lambda: os._exit(4))", "rank 0 failed to start"),
    ],
)  # fmt: skip
def test_a_failure_to_start_shows_its_own_error(tmp_path, monkeypatch, module, code, message):
    (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before = set(psutil.Process().children())
    with pytest.raises(nbdist.NbdistError, match=message):
        nbdist.DevicePool(cpus=1)
    assert set(psutil.Process().children()) <= before


def test_a_pool_is_private(pool, pool3):
    """With two pools running, which also shows that they do not disturb each other."""
    import torch

    assert pool3.run(lambda _: nbdist.all_reduce(1)) == [3] * 3
    assert pool.run(lambda _: torch.distributed.new_group() and nbdist.all_reduce(1)) == [2] * 2
    ranks = [psutil.Process(pid) for pid in pool.run(lambda _: os.getpid())]
    processes = [*ranks, ranks[0].parent(), psutil.Process(pool._cluster.controller.pid)]
    listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) > 10 and {c.laddr.ip for c in listening} == {"127.0.0.1"}
    assert stat.S_IMODE(os.stat(pool._cluster.folder).st_mode) == 0o700
    key = pool._cluster.client_info["curve_serverkey"]
    assert not any(key in " ".join(process.cmdline()) for process in processes)


def test_the_controller_speaks_only_curve(pool):
    import zmq
    from zmq.utils.monitor import recv_monitor_message

    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        handshakes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with plain.get_monitor_socket(handshakes) as monitor:
            plain.connect(f"tcp://127.0.0.1:{pool._cluster.client_info['mux']}")
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            plain.disable_monitor()


def test_ranks_share_the_threads_and_draw_their_own_numbers(pool):
    def draws(_):
        import random

        import numpy
        import torch

        return torch.get_num_threads(), torch.rand(1).item(), numpy.random.rand(), random.random()

    (threads, *first), (_, *second) = pool.run(draws)
    assert threads == int(os.environ.get("OMP_NUM_THREADS", max(1, usable_cores() // 2)))
    assert not set(first) & set(second)


@pytest.mark.parametrize("platform", ["linux", "without forking and memfd"])
def test_a_plain_script_needs_no_main_guard_and_no_close(tmp_path, temporary, platform):
    if platform != "linux":
        (tmp_path / "sitecustomize.py").write_text(
            "import nbdist.host.child as child, nbdist.wire.parcel as parcel\n"
            "child.FORKS, parcel._libc = False, None"
        )
    script = tmp_path / "script.py"
    script.write_text("""
import nbdist, psutil
data = b"x" * 20_000_000
def work(local_rank, n): return data[:n] * (local_rank + 1)
pool = nbdist.DevicePool(cpus=2)
print(*map(len, pool.run(work, 10_000_000)), *(p.pid for p in psutil.Process().children(True)))
""")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": path}
    run = subprocess.run(
        [sys.executable, script], env=env, capture_output=True, text=True, check=True
    )
    one, two, *pids = map(int, run.stdout.split())
    assert (one, two, run.stderr) == (10_000_000, 20_000_000, "")
    assert len(pids) == 4 and not any(map(psutil.pid_exists, pids))
    assert not list(Path(temporary).glob("nbdist*"))


def test_terminal_ipython(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", f"--ipython-dir={tmp_path}"]
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120) as terminal:
        terminal.sendline("%load_ext nbdist")
        terminal.sendline("%nbdist start --cpus 2")
        terminal.expect("2 CPU ranks")
        terminal.sendline("%%prun --reduce sum\nprint('from', rank); rank + 20\n\n")
        terminal.expect(r"\[1\] from 1[\s\S]*41")
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)
