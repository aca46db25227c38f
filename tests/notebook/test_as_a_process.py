"""A rank starts, works in the background and ends as a script's process does."""

import gzip
import signal
import zipfile

import psutil
import pytest

WRITERS = """%%prun
import atexit, gzip, logging, os, pathlib, threading, zipfile, nbdist, torch.distributed as dist
plain = open(f"plain{rank}", "w"); plain.write("x")
os.packed = gzip.open(f"packed{rank}", "wt"); os.packed.write("y")
archive = zipfile.ZipFile(f"archive{rank}", "w"); archive.writestr("z", "")
def last_words():
    print("." * 3_000_000); nbdist.log(loss=1)
    plain.write(f" handler of {rank}")
atexit.register(last_words)"""
BUSY = """%%prun --background
try:
    print("busy", rank, flush=True)
    dist.barrier() if rank else threading.Event().wait()
finally:
    plain.write(" finally")"""
LATE_ON_RANK_1 = """%%prun
import threading, torch.distributed.checkpoint as dcp
go = threading.Event()
class Late(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        if rank == 1: go.wait()
        return super().create_local_plan()
state = {f"x{rank}": torch.full((4,), rank + 1.0)}
saving = dcp.async_save(state, checkpoint_id="saved", planner=Late())
while rank == 0 and dist.group.WORLD._get_sequence_number_for_group() == before: pass"""


@pytest.mark.parametrize("ending", ["restart", "stop while busy", "shut down", "kill the kernel"])
def test_handlers_run_and_files_are_whole(new_kernel, tmp_path, ending):
    kernel = new_kernel()
    kernel.run("%nbdist start --cpus 2")
    kernel.run(WRITERS)
    ranks = list(map(psutil.Process, kernel.ranks("os.getpid()")))
    if ending == "restart":
        kernel.run("%nbdist restart")
    elif ending == "stop while busy":
        cell = kernel.run(BUSY)
        kernel.until(lambda: cell.stdout.count("busy") == 2)
        kernel.run("%nbdist stop")
    elif ending == "shut down":
        kernel.manager.restart_kernel()
    else:
        kernel.process.send_signal(signal.SIGKILL)
    assert not psutil.wait_procs(ranks, timeout=60)[1]
    for rank in (0, 1):
        start = "x finally" if "busy" in ending else "x"
        assert (tmp_path / f"plain{rank}").read_text() == f"{start} handler of {rank}"
        assert gzip.decompress((tmp_path / f"packed{rank}").read_bytes()) == b"y"
        assert zipfile.ZipFile(tmp_path / f"archive{rank}").namelist() == ["z"]


def test_start_up_variables_count_and_a_thread_that_never_ends_costs_no_file(new_kernel, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "mine.py").write_text("answer = 42")
    kernel = new_kernel()
    kernel.run("%nbdist start --cpus 1 --env PYTHONPATH=lib --env PYTHONHASHSEED=0")
    kernel.run("import os, sys\nsys.path.append('/elsewhere'); os.chdir('lib'); os.chdir('..')")
    assert kernel.ranks("import mine, sys\nmine.answer, sys.flags.hash_randomization") == [(42, 0)]
    kernel.run(f"{WRITERS}\nthreading.Thread(target=threading.Event().wait).start()")
    kernel.run("%nbdist stop")
    assert (tmp_path / "plain0").read_text() == "x handler of 0"


def test_a_checkpoint_that_one_cell_starts_is_whole_in_a_later_one(kernel):
    kernel.run("%%prun\nbefore = dist.group.WORLD._get_sequence_number_for_group()")
    assert "cancelled" not in kernel.run(LATE_ON_RANK_1).text
    assert kernel.eval("list(pool.map(abs, [-1, -2]))") == [1, 2]
    # Rank 1 is idle, and its thread goes on only after the watch has seen rank 0 wait.
    kernel.run("%%prun --ranks 0 --timeout 1.5\nsaving.result()", "KeyboardInterrupt")
    code = """
go.set(); saving.result()
state = {"x0": torch.zeros(4), "x1": torch.zeros(4)}
dcp.load(state, checkpoint_id="saved")
[x.mean().item() for x in state.values()]"""
    assert kernel.ranks(code) == [[1, 2]] * 2


def test_leftovers_are_still_found_beside_threads(kernel):
    start = "%%prun\nimport threading, torch.distributed.checkpoint as dcp\n"
    alone = (
        "if rank == 0: saving = dcp.async_save({'x': 1}, checkpoint_id='alone'); saving.result()"
    )
    kernel.run(start + alone, "DeadlockError")
    kernel.run(f"{start}go = threading.Event(); threading.Thread(target=go.wait).start()")
    cell = kernel.run("%%prun\nif rank == 0: dist.all_reduce(torch.ones(1), async_op=True)")
    assert "never matched" in cell.text
    assert kernel.ranks("go.set(); nbdist.all_reduce(1)") == [2, 2]
