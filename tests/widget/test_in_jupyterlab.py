"""Real JupyterLab in Chromium. The tests share one pool, which the picker starts."""

import pytest
from nbconvert import HTMLExporter

from tests.widget import made_up

pytestmark = pytest.mark.browser

HOLD = "import time\nwhile rank == 1:\n    time.sleep(0.05)\ndist.barrier()"


@pytest.fixture(scope="module")
def panel(notebook):
    cell = notebook.run("%load_ext nbdist\n%nbdist")
    see(cell, "No pool is running")
    press(cell, "Start")
    see(cell, "2 idle")
    notebook.run("import nbdist, torch, torch.distributed as dist\npool = nbdist.current_pool()")
    return cell


def see(place, text):
    place.get_by_text(text).filter(visible=True).first.wait_for()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def row(panel, rank):
    return panel.locator(".nb-rank").nth(rank)


def test_the_picker_starts_the_magics_pool(notebook, panel):
    see(notebook.run("%%prun\nworld_size"), "[0-1] 2")
    see(row(panel, 0), "MiB")
    assert panel.locator("table").filter(visible=True).count() == 0


def test_rows_change_and_open_and_buttons_work_during_a_blocking_cell(notebook, panel):
    cell = notebook.start(f"%%prun\nbig = torch.zeros(512, 512); print('<b>hi</b>')\n{HOLD}")
    see(row(panel, 0), "waiting in barrier")
    see(row(panel, 1), "straggler")
    see(row(panel, 0), "line 6 for")
    press(panel, "Details of rank 1")
    for text in ("time.sleep(0.05)", "<b>hi</b>", "(512, 512)"):
        see(row(panel, 1).locator(".nb-details"), text)
    press(panel, "Details of rank 1")
    press(panel, "Interrupt")
    see(cell, "KeyboardInterrupt")


def test_the_button_interrupts_a_background_job(notebook, panel):
    see(row(panel, 1), "idle")
    cell = notebook.run(f"%%prun --background\n{HOLD}")
    see(row(panel, 1), "running")
    press(panel, "Interrupt")
    see(cell.locator(".jp-OutputArea"), "interrupted")
    see(notebook.run("%%prun\nnbdist.all_reduce(1)"), "[0-1] 2")


def test_free_cache_collects_on_the_ranks(notebook, panel):
    cell = notebook.run(
        "%%prun --ranks 0\nimport gc\ngc.disable()\n"
        "class Cycle:\n    def __del__(self): print('was', 'freed')\n"
        "c = Cycle(); c.c = c; del c"
    )
    press(panel, "Free cache")
    see(cell, "[0] was freed")


def test_a_killed_rank_is_marked_and_replaced(notebook, panel):
    notebook.run("import os\nos.kill(pool.run(lambda _: os.getpid())[1], 9)")
    see(row(panel, 1), "replaced")
    see(row(panel, 1), "idle")
    assert "replaced" not in row(panel, 0).inner_text()
    see(notebook.run("%%prun\npass"), "RankDiedError")
    see(notebook.run("%%prun\nnbdist.all_reduce(1)"), "[0-1] 2")


def test_a_widget_made_on_a_rank_answers_there(notebook, panel):
    cell = notebook.run(
        "%%prun --ranks 1\nimport ipywidgets\nb = ipywidgets.Button(description='Who?')\n"
        "b.on_click(lambda _: setattr(b, 'description', f'I am {rank}'))\nb"
    )
    press(cell, "Who?")
    see(cell, "I am 1")


def test_32_gpu_ranks_fit_one_screen_with_their_marks_whole(notebook, panel):
    notebook.run(f"import runpy\ngpu_panel = runpy.run_path({made_up.__file__!r})['gpu_panel']")
    cell = notebook.run("large = gpu_panel(pool, 32)\nlarge")
    see(cell, "32 ranks")
    see(row(cell, made_up.STRAGGLER), "straggler")
    see(row(cell, made_up.FULL), "% full")
    see(row(cell, 31), "waiting in all_reduce")
    assert cell.locator(".nb-rows").evaluate("e => e.scrollHeight") <= 800
    cut_off = """e => e.getBoundingClientRect().right
        > e.closest(".nb-stack").getBoundingClientRect().right"""
    marks = cell.locator(".nb-state, .nb-tag").all()
    assert len(marks) == 34 and not any(mark.evaluate(cut_off) for mark in marks)
    notebook.run("large.close()")


def test_it_fits_a_narrow_window_in_the_dark(notebook, panel):
    notebook.use_theme("JupyterLab Dark")
    notebook.page.set_viewport_size({"width": 520, "height": 1000})
    box = panel.locator(".nbdist")
    assert box.evaluate("e => getComputedStyle(e).color").startswith("rgba(255, 255, 255")
    assert row(panel, 0).locator(".nb-row").evaluate("e => e.scrollWidth <= e.clientWidth")
    notebook.page.set_viewport_size({"width": 1200, "height": 1000})


def test_restart_and_stop_ask_first_and_a_saved_notebook_has_a_table(notebook, panel):
    notebook.run("%%prun\nkept = 1")
    press(panel, "Stop")
    press(panel, "Cancel")
    see(notebook.run("%%prun\nkept"), "[0-1] 1")
    press(panel, "Restart")
    # Polling could miss a word that shows for a quarter of a second.
    panel.evaluate(
        """e => new MutationObserver(() => window.told ||= e.innerText.includes("restarting"))
            .observe(e, {subtree: true, childList: true})"""
    )
    press(panel, "Yes, restart")
    notebook.page.wait_for_function("window.told")
    see(notebook.run("%%prun\n'kept' in globals()"), "[0-1] False")
    see(panel, "2 idle")
    second = notebook.run("%nbdist")
    press(second, "Stop")
    press(second, "Yes, stop")
    see(panel, "2 stopped")
    saved = notebook.saved()
    assert "<td>idle</td>" in HTMLExporter().from_notebook_node(saved)[0]
    notebook.open(saved)
    see(notebook.page.locator(".jp-OutputArea table").last, "idle")
