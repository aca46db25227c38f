"""A run outlives its page and its kernel, in real JupyterLab."""

import pytest

from tests.widget.test_in_jupyterlab import press, see

pytestmark = pytest.mark.browser

JOB = """%%prun --background
import os, time, torch, nbdist
from tqdm import tqdm
model = torch.nn.Linear(1, 1, bias=False)
for step in tqdm(range(8), disable=bool(rank), mininterval=0):
    while step == 4 and not os.path.exists("go"): time.sleep(0.01)
    model.weight.data.fill_(step)
    nbdist.log(loss=1 / (step + 1))
    print("step", step)
"""


def test_reload_watch_restart_attach_and_fetch(notebook):
    panel = notebook.run("%load_ext nbdist\n%nbdist")
    notebook.run("%nbdist start --cpus 2 --name llama")
    see(panel, "llama: 2 ranks")
    job = notebook.run(JOB)
    see(job, "step 3")
    see(job, "%nbdist watch")

    notebook.reload()
    watch = notebook.start("%nbdist watch")
    for text in ("[0-1] step 0", "4/8"):
        see(watch, text)
    watch.locator("img").wait_for()
    (notebook.folder / "go").touch()
    notebook.wait()
    see(watch, "step 7")
    assert watch.inner_text().count("step 3") == 1

    notebook.restart_kernel()
    panel = notebook.run("%load_ext nbdist\n%nbdist")
    see(panel, "llama")
    press(panel, "Attach")
    see(panel, "2 idle")
    see(notebook.run("%nbdist fetch model\nprint('weight', model.weight.item())"), "weight 7.0")

    notebook.run("%nbdist stop")
    see(panel, "2 stopped")
    notebook.run("%nbdist start --cpus 1")
    see(panel, "1 idle")
