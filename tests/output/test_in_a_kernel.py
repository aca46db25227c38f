"""Four real ranks behind a real kernel."""

import json
import re
import subprocess
import sys
from pathlib import Path

from nbdist.devices.selection import parse_ranks

RANKS = 4


def outputs(cell):
    """The cell as a front end would save it: each output's mime bundle."""
    shown = []
    for message in cell.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "clear_output":
            shown = []
        elif kind == "update_display_data":
            shown = [content if c.get("transient") == content["transient"] else c for c in shown]
        elif kind in ("stream", "display_data"):
            shown.append(content)
    return [c["data"] if "data" in c else {"text/plain": c["text"]} for c in shown]


def screen(cell):
    return "\n".join(bundle.get("text/plain", "") for bundle in outputs(cell))


def by_rank(text):
    """Undoes the merging, which depends on how closely the ranks kept in step."""
    lines = {rank: [] for rank in range(RANKS)}
    for label, line in re.findall(r"^\[([\d,-]+)\] (.*)$", text, re.MULTILINE):
        for rank in parse_ranks(label, RANKS):
            lines[rank].append(line)
    return list(lines.values())


def gate(kernel, name):
    """A line of code that holds a rank, and a function that lets every rank go on."""
    path = kernel.folder / name
    return f"while not __import__('os').path.exists({str(path)!r}): time.sleep(0.02)", path.touch


def test_every_kind_of_print_arrives_labelled_on_its_own_stream(kernel):
    cell = kernel.run(
        """%%prun
import ctypes, logging, subprocess, sys, warnings
print("python", rank)
ctypes.CDLL(None).write(1, b"C\\n", 2)
subprocess.run(["echo", "child"])
!echo shell
print("err", file=sys.stderr)
logging.getLogger("x").error("logged")
warnings.warn("warned")
print("partial", end="")"""
    )
    assert by_rank(cell.stdout) == [
        [f"python {rank}", "C", "child", "shell", "partial"] for rank in range(RANKS)
    ]
    for lines in by_rank(cell.stderr):
        assert lines[:2] == ["err", "logged"]
        assert "warned" in lines[2]


def test_a_shared_line_and_equal_values_are_shown_once(kernel):
    # Partial lines are all released together, however far apart they were printed.
    cell = kernel.run("%%prun\nprint('same', end='')\nmin(rank, 1)")
    assert screen(cell).split() == ["[0-3]", "same", "[0]", "0", "[1-3]", "1"]


def test_show_filters_prints_but_not_errors(kernel):
    cell = kernel.run("%%prun --show 1\nprint('hi')\nassert rank != 2, 'bad'", raises="RankError")
    assert cell.stdout == "[1] hi\n"
    assert "bad" in cell.traceback


def test_the_notebooks_own_prints_keep_their_place(kernel):
    cell = kernel.run("print('before'); pool.options(ranks=[2]).run(print); print('after')")
    assert cell.stdout == "before\n[2] 2\nafter\n"


def test_capture_takes_text_and_displays(kernel):
    cell = kernel.run("%%capture taken\n%%prun --ranks 1\nprint('text')\ndisplay(5)")
    assert outputs(cell) == []
    assert kernel.eval("(taken.stdout, taken.outputs[0].data)") == (
        "[1] text\n",
        {"text/plain": "[1] 5"},
    )


def test_each_rank_has_one_live_bar_that_ends_as_one_line(kernel):
    hold, release = gate(kernel, "bars")
    cell = kernel.start(
        f"""%%prun
import time
from tqdm.auto import tqdm
for step in tqdm(range(100), mininterval=0, miniters=1):
    if step == 50:
        {hold}"""
    )
    kernel.until(lambda: screen(cell).count(" 50/100") == RANKS)
    assert [len(lines) for lines in by_rank(screen(cell))] == [1] * RANKS
    release()
    kernel.finish(cell)
    assert [[line[:4] for line in lines] for lines in by_rank(screen(cell))] == [["100%"]] * RANKS


def test_figures_frames_and_updates(kernel):
    cell = kernel.run(
        """%%prun --ranks 1,2
from IPython.display import HTML
display("old", display_id="same").update(f"new {rank}")
display(HTML("<table></table>"))
if rank == 1:
    import matplotlib.pyplot as plt
    plt.plot([1, 2])"""
    )
    assert [lines[0] for lines in by_rank(screen(cell))[1:3]] == ["'new 1'", "'new 2'"]
    assert sum("text/html" in bundle for bundle in outputs(cell)) == 2
    assert sum("image/png" in bundle for bundle in outputs(cell)) == 1


def test_one_rank_cannot_clear_anothers_output(kernel):
    hold, release = gate(kernel, "clear")
    cell = kernel.start(
        f"""%%prun
import time
from IPython.display import clear_output
print("old")
{hold}
if rank == 0:
    clear_output()
    print("new")"""
    )
    kernel.until(lambda: by_rank(cell.stdout) == [["old"]] * RANKS)
    release()
    assert by_rank(screen(kernel.finish(cell))) == [["new"], ["old"], ["old"], ["old"]]


def test_a_background_job_keeps_to_its_own_cell(kernel):
    hold, release = gate(kernel, "job")
    job = kernel.run(f"%%prun --background --out late\nimport time\n{hold}\nprint('job')\nrank")
    kernel.run("started = _")
    other = kernel.start("%%prun\nprint('other')")
    kernel.until(lambda: "queued" in other.stderr)
    release()
    kernel.finish(other)
    kernel.until(lambda: by_rank(job.stdout) == [["job"]] * RANKS)
    assert by_rank(other.stdout) == [["other"]] * RANKS
    assert kernel.eval("started.result() and list(late)") == [0, 1, 2, 3]


def test_a_flood_stays_within_jupyters_limits_and_is_saved_whole(kernel):
    cell = kernel.run("%%prun\nfor i in range(200_000): print(f'{rank} {i}\\n', end='')")
    # All of it together is less than Jupyter allows in its window of three seconds.
    assert len(json.dumps(cell.of("stream"))) < 3_000_000
    assert len(cell.messages) < 3000
    assert [lines[-1] for lines in by_rank(cell.stdout)] == [f"{r} 199999" for r in range(RANKS)]
    saved = Path(re.search(r"All of it is in (\S+)", cell.stdout)[1]).read_text()
    for rank in range(RANKS):
        numbers = re.findall(rf"^\[{rank}\] {rank} (\d+)$", saved, re.MULTILINE)
        assert numbers == list(map(str, range(200_000)))


def test_log_draws_a_live_chart_that_stays(kernel):
    hold, release = gate(kernel, "chart")
    cell = kernel.start(
        f"%%prun\nimport time\nnbdist.log(step=0, loss=9)\n{hold}\nnbdist.log(step=1, loss=rank)"
    )
    kernel.until(lambda: screen(cell).count("] 9") == RANKS)
    release()
    (chart,) = [bundle for bundle in outputs(kernel.finish(cell)) if bundle["text/plain"]]
    assert chart["text/plain"] == "loss: [0] 0  [1] 1  [2] 2  [3] 3"
    assert chart["image/svg+xml"].count('class="rank-') == RANKS
    assert {"rank": 3, "step": 1, "call": 0, "item": None, "loss": 3} in kernel.eval("pool.metrics")


def test_the_chart_of_a_map_has_a_line_for_each_item(kernel):
    cell = kernel.run("_ = list(pool.map(lambda x: nbdist.log(loss=x), range(9)))")
    (chart,) = [bundle for bundle in outputs(cell) if "image/svg+xml" in bundle]
    assert chart["image/svg+xml"].count('class="item-') == 9


def test_terminal_ipython_gets_labelled_text_and_a_plain_table(tmp_path):
    script = tmp_path / "session.ipy"
    script.write_text(
        "%load_ext nbdist\n"
        "get_ipython().run_cell_magic('prun', '--cpus 1', 'print(\"hi\"); display(7)')\n"
        "%nbdist\n"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "[0] hi\n[0] 7\n" in done.stdout
    assert re.search(r"^rank +host +device +state.*\n0 .* CPU +idle", done.stdout, re.MULTILINE)
