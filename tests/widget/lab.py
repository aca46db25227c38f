"""JupyterLab on a loopback port, and a notebook of it in Chromium."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import threading
import uuid

import nbformat

PATIENCE_MS = 90_000
_KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def serve(folder):
    """Yields the address of a notebook in `folder`, with {} for its name."""
    for name, settings in _SETTINGS.items():
        path = folder / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    token = secrets.token_hex()
    homes = {
        f"JUPYTER_{name.upper()}_DIR": str(folder / name) for name in ("config", "data", "runtime")
    }
    # Under pytest's variable, ipykernel behaves differently.
    inherited = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    env = inherited | homes | {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(folder / "ipython")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    options += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=folder,
        env=env | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        log = []
        for line in server.stdout:
            log.append(line)
            if address := re.search(r"http://127\.0\.0\.1:[1-9]\d*", line):
                break
        else:
            raise RuntimeError(f"JupyterLab did not start:\n{''.join(log)}")
        reader = threading.Thread(target=server.stdout.read, daemon=True)
        reader.start()
        try:
            yield f"{address[0]}/doc/tree/{{}}?reset&token={token}"
        finally:
            server.terminate()
            reader.join(60)


class Notebook:
    def __init__(self, page, address, folder):
        self.page = page
        self._address, self.folder = address, folder
        page.set_default_timeout(PATIENCE_MS)
        self.open(nbformat.v4.new_notebook())

    def open(self, notebook):
        """Show `notebook` with a fresh kernel."""
        name = f"{uuid.uuid4().hex[:8]}.ipynb"
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)
        self.page.goto(self._address.format(name))
        self.page.wait_for_function(f"{_KERNEL}?.status == 'idle'")

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()
        self.page.wait_for_function(f"{_KERNEL}?.status == 'idle'")

    def restart_kernel(self):
        self.page.evaluate(f"async () => {{ await {_KERNEL}.restart() }}")
        self.page.wait_for_function(f"{_KERNEL}?.status == 'idle'")

    def start(self, source):
        """Add a cell and run it, without waiting. Returns the cell."""
        index = self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length;
                notebook.model.sharedModel.insertCell(index, {cell_type: "code", source});
                notebook.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
                return index;
            }""",
            source,
        )
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def wait(self):
        self.page.evaluate("async () => { await running }")

    def run(self, source):
        cell = self.start(source)
        self.wait()
        return cell

    def saved(self):
        """The notebook as it would be written to its file."""
        text = self.page.evaluate("jupyterapp.shell.currentWidget.content.model.toString()")
        return nbformat.reads(text, 4)

    def command(self, name, **args):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, args],
        )

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        self.page.wait_for_selector(f'body[data-jp-theme-name="{name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
