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
    (tmp_path / "mine.py").write_text("answer = 0")
    kernel.run("import sys\nsys.path.append('/elsewhere')")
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


def test_a_logger_that_the_notebook_set_up_shows_its_lines_in_its_format(kernel):
    (kernel.folder / "sets_up.py").write_text(
        "import logging\nlog = logging.getLogger(__name__)\nlog.addHandler(logging.StreamHandler())"
    )
    kernel.run("""import logging, sys, sets_up
class Loud(logging.Formatter):
    def format(self, record): return super().format(record).upper()
log = logging.getLogger("train"); log.setLevel("INFO")
log.addHandler(shown := logging.StreamHandler(sys.stdout)); shown.setFormatter(Loud("<%(message)s>"))
log.addHandler(logging.FileHandler("train.log", mode="w"))""")
    cell = kernel.run("%%prun\nlog.info(f'a{rank}'); log.debug('b'); sets_up.log.error(f'c{rank}')")
    assert sorted(cell.stdout.splitlines()) == ["[0] <A0>", "[1] <A1>"]
    assert cell.stderr.count("c1") == 1
    kernel.run("log.info('end')")
    assert sorted((kernel.folder / "train.log").read_text().split()) == ["a0", "a1", "end"]
    kernel.run("log.handlers.clear(); logging.basicConfig(format='root: %(message)s')")
    cell = kernel.run("%%prun --ranks 0\nlogging.getLogger('train.part').info('d')")
    assert (cell.stdout, cell.stderr) == ("", "[0] root: d\n")
    own = "%%prun --ranks 0\nlogging.basicConfig(format='own: %(message)s'); log.info('e')"
    assert kernel.run(own).stderr == "[0] own: e\n"


def test_a_held_stream_is_the_ranks(kernel):
    kernel.run("""import functools, sys
class Reporter:
    def __init__(self): self.out, self.write = sys.stdout, sys.stderr.write
reporter, say = Reporter(), functools.partial(print, file=sys.stderr)
def show(_, stream, default=sys.stdout): print("c", file=stream); print("d", file=default)""")
    for _ in range(2):
        cell = kernel.run(
            "%%prun --ranks 1\nreporter.out.write('a\\n'); reporter.write('b'); say()"
        )
        assert (cell.stdout, cell.stderr) == ("[1] a\n", "[1] b\n")
    cell = kernel.run("pool.options(ranks=1).run(show, sys.stderr);")
    assert (cell.stdout, cell.stderr) == ("[1] d\n", "[1] c\n")


def test_a_librarys_object_that_cannot_be_sent_is_the_ranks_own(kernel):
    (packages := kernel.folder / "site-packages").mkdir()
    (packages / "library.py").write_text("""import os, threading
class Client:
    def __init__(self): self.lock, self.pid = threading.Lock(), os.getpid()
client, other, options, session = Client(), Client(), {"pid": os.getpid()}, None
def start(): global session; session = Client(); return session""")
    kernel.run("""import os, sys; sys.path.append("site-packages")
from library import client, options, other, start
holder, session = {"client": client}, start()""")
    code = "%%prun --out own\nholder['client'] is client, client.pid == os.getpid(), options['pid']"
    assert kernel.run(code).stderr.count("`library.client` cannot be sent") == 1
    assert kernel.eval("list(own)") == [(True, True, kernel.process.pid)] * 2
    assert not kernel.run(code).stderr
    cell = kernel.run("assert all(pool.run(lambda _, c: c.pid == os.getpid(), other))")
    assert "`library.other`" in cell.stderr
    assert "Make it on the ranks" in kernel.run("%%prun\nsession.pid", "TransferError").traceback
