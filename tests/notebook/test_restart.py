"""A restart forks new ranks from the running keeper, unless a fresh one would differ."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys

import psutil
import pytest

from nbdist.host.installation import Installation, noting_misses
from tests.kernel import Kernel
from tests.named.helpers import until

START = "import os, nbdist, torch\n%nbdist start --cpus 2\npool = nbdist.current_pool()"
STUCK = """%%prun --background
import subprocess
left = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("pid", left.pid, flush=True)
torch.distributed.barrier() if rank else left.wait()"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Its keeper loads `sitecustomize`, which stands for an installed package."""
    folder = tmp_path_factory.mktemp("restart")
    (folder / "lib").mkdir()
    (folder / "lib" / "sitecustomize.py").write_text("version = 1")
    path = os.pathsep.join([str(folder / "lib"), os.environ.get("PYTHONPATH", "")])
    kernel = Kernel(folder, {"PYTHONPATH": path})
    try:
        kernel.run(START)
        yield kernel
    finally:
        kernel.close()


def restart(kernel):
    """Whether it was warm, and what it said."""
    before = kernel.ranks("os.getppid()")
    said = kernel.run("%nbdist restart").stderr
    assert kernel.ranks("nbdist.all_reduce(1)") == [2, 2]
    return kernel.ranks("os.getppid()") == before, said


def test_new_ranks_follow_the_notebook_and_find_the_snapshots(kernel):
    make = "model = torch.nn.Linear(1, 1); torch.nn.init.constant_(model.weight, {})"
    kernel.run(f"%%prun\n{make.format('rank + 1')}\nmarker = 1")
    kernel.run("%nbdist snapshot kept\nold = pool.options(ranks=0)\nlr = 3")
    kernel.run("os.environ['MINE'] = 'x'; os.chdir('lib')")
    assert restart(kernel) == (True, "")
    found = "'marker' in globals(), lr, os.environ['MINE'], os.path.basename(os.getcwd())"
    assert kernel.ranks(found) == [(False, 3, "x", "lib")] * 2
    assert (
        "stopped by a restart; make its views"
        in kernel.run("old.run(print)", "NbdistError").traceback
    )
    kernel.run(f"%%prun\n{make.format(0)}")
    assert not kernel.run("%%prun\nnbdist.rollback('kept')").stderr
    assert kernel.ranks("model.weight.item()") == [1, 2]
    assert kernel.eval("pool.client[:].apply_sync(os.getpid)") == kernel.ranks("os.getpid()")


def test_it_ends_a_stuck_job_and_its_children_and_the_next_death_is_repaired(kernel):
    cell = kernel.run(STUCK)
    kernel.run("job = _")
    kernel.until(lambda: cell.stdout.count("pid") == 2)
    kernel.run("%nbdist restart")
    assert "stopped" in kernel.run("job.result()", "NbdistError").traceback
    assert not any(psutil.pid_exists(int(line.split()[-1])) for line in cell.stdout.splitlines())
    kernel.run("%%prun --ranks 1\nos._exit(1)", "RankDiedError")
    assert kernel.ranks("nbdist.all_reduce(1)") == [2, 2]


def test_a_changed_package_or_start_up_variable_makes_it_cold(kernel):
    (kernel.folder / "lib" / "sitecustomize.py").write_text("version = 22")
    warm, said = restart(kernel)
    assert not warm and "sitecustomize.py has changed" in said
    assert kernel.ranks("__import__('sitecustomize').version") == [22, 22]
    kernel.run("%env PYTHONHASHSEED=0")
    warm, said = restart(kernel)
    assert not warm and "PYTHONHASHSEED" in said
    assert kernel.ranks("__import__('sys').flags.hash_randomization") == [0, 0]


def test_a_cold_restart_keeps_whole_snapshots_of_a_job_also_through_a_failed_start(kernel):
    build = "%%prun\nmodel = torch.nn.Linear(1000, 1000).requires_grad_(False)"
    count = """%%prun --background
for step in range(10**9):
    for weight in model.parameters():
        weight.fill_(step)
    nbdist.snapshot(only="model, step")
    if step == 3:
        print("counting", flush=True)"""
    kernel.run(build)
    cell = kernel.run(count)
    kernel.until(lambda: "counting" in cell.stdout)
    kernel.run("%env PYTHONHOME=/nowhere")
    said = kernel.run("%nbdist restart", "NbdistError")
    assert "are kept" in said.stderr and "gone" not in said.text
    assert "%nbdist restart" in kernel.run("%nbdist rollback", "UsageError").stderr
    kernel.run("del os.environ['PYTHONHOME']")
    assert not kernel.run("%nbdist start --cpus 2").stderr
    kernel.run(build.replace("%%prun", "%%prun --cpus 2 --restart"))
    kernel.run("%nbdist rollback")
    whole = "step >= 3 and all(bool((w == step).all()) for w in model.parameters())"
    assert kernel.ranks(whole) == [True, True]
    assert kernel.eval("pool._estate") is None


def test_the_stop_button_in_a_warm_restart_costs_no_snapshot_and_leaves_no_process(kernel):
    slow = """%%prun
import atexit, pathlib, signal
atexit.register(lambda: (pathlib.Path(ending).touch(), signal.pause()))
model = torch.nn.Linear(1, 1)"""
    kernel.run(f"ending = {str(ending := kernel.folder / 'ending')!r}")
    kernel.run(slow)
    kernel.run("%nbdist snapshot kept")
    cell = kernel.start("%nbdist restart")
    until(ending.exists)
    kernel.interrupt()
    assert "are kept" in kernel.finish(cell, "KeyboardInterrupt").stderr
    assert not kernel.process.children()
    kernel.run("%nbdist restart")
    assert "kept" in kernel.run("%nbdist snapshots").text


def test_a_package_that_now_comes_first_on_the_path_is_a_change(tmp_path):
    installation = Installation()
    assert installation.find_change(sys.path) == ""
    (tmp_path / "psutil.py").touch()
    assert installation.find_change([str(tmp_path), *sys.path]) == str(tmp_path / "psutil.py")


@pytest.mark.parametrize("look", [importlib.util.find_spec, importlib.metadata.version])
def test_a_package_that_was_looked_for_in_vain_is_a_change_once_it_is_there(tmp_path, look):
    with noting_misses() as missed, contextlib.suppress(ImportError):
        look("optional_one")
    installation, path = Installation(missed), [*sys.path, str(tmp_path)]
    (tmp_path / "unrelated.py").touch()
    assert installation.find_change(path) == ""
    (tmp_path / "optional_one.py").touch()
    assert installation.find_change(path) == str(tmp_path / "optional_one.py")


def test_a_package_that_torch_can_use_makes_it_cold(kernel):
    (package := kernel.folder / "lib" / "opt_einsum.py").touch()
    warm, said = restart(kernel)
    package.unlink()
    assert not warm and "opt_einsum.py has changed" in said


def test_the_flags_that_started_the_pool_hold_after_any_restart(new_kernel):
    kernel = new_kernel()
    kernel.run(START.replace("--cpus 2", "--cpus 2 --env SEED=1"))
    kernel.run("%env SEED=2")
    assert kernel.ranks("os.environ['SEED']") == ["2", "2"]
    assert restart(kernel) == (True, "")
    assert kernel.ranks("os.environ['SEED']") == ["1", "1"]
    kernel.run("%env TMP=.")
    assert "TMP has changed" in restart(kernel)[1]
    assert kernel.ranks("os.environ['SEED']") == ["1", "1"]


def test_restart_as_a_flag_is_warm_on_the_same_devices(kernel):
    restart(kernel)
    (keeper,) = set(kernel.ranks("marker = 1; os.getppid()"))
    found = kernel.ranks("os.getppid(), 'marker' in globals()", "--cpus 2 --restart")
    assert found == [(keeper, False)] * 2 and kernel.eval("list(pool.run(int))") == [0, 1]


def test_a_cold_restart_in_a_deleted_folder_is_refused_and_costs_nothing(kernel):
    kernel.run("%%prun\nkept = rank")
    kernel.run("home = os.getcwd(); os.mkdir('gone'); os.chdir('gone'); os.rmdir(os.getcwd())")
    kernel.run("os.environ['OMP_DYNAMIC'] = 'false'")
    said = kernel.run("%nbdist restart", "UsageError").stderr
    kernel.run("os.chdir(home); del os.environ['OMP_DYNAMIC']")
    assert "working folder has been deleted" in said and kernel.ranks("kept") == [0, 1]
