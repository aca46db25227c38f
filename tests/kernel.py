"""A real Jupyter kernel, driven as a front end would."""

import ast
import os
import re
import signal
import sys
import time
from dataclasses import dataclass, field

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

LIMIT = 120
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Cell:
    """What one execution has produced so far."""

    id: str
    messages: list = field(default_factory=list)
    idle: bool = False

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(part["text"] for part in self.of("stream") if part["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return _COLOUR.sub("", self.stream("stderr"))

    @property
    def error(self):
        """The name of the exception that ended the cell, or None."""
        errors = self.of("error")
        if errors:
            return errors[0]["ename"]
        return "UsageError" if "UsageError: " in self.stderr else None

    @property
    def traceback(self):
        return _COLOUR.sub("", "\n".join(line for e in self.of("error") for line in e["traceback"]))

    @property
    def value(self):
        (result,) = self.of("execute_result")
        return result["data"]["text/plain"]

    @property
    def displayed(self):
        shown = self.of("display_data", "update_display_data", "execute_result")
        return "\n".join(part["data"].get("text/plain", "") for part in shown)

    @property
    def text(self):
        return "\n".join([self.stdout, self.stderr, self.displayed, self.traceback])


class Kernel:
    def __init__(self, cwd, env=None, prefix=()):
        """`prefix` is a command to run it under, which may put it on another network."""
        self.folder = cwd
        self.manager = KernelManager()
        if prefix:
            self.manager.connection_file = str(cwd / "kernel.json")
            self.manager.transport, self.manager.ip = "ipc", str(cwd / "kernel")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=[*prefix, *command], language="python")
        environment = {**os.environ, "IPYTHONDIR": str(cwd / ".ipython"), **(env or {})}
        self.manager.start_kernel(cwd=str(cwd), env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(LIMIT)
        self._cells = {}
        self._replied = set()
        self.run("%load_ext nbdist")

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def start(self, code):
        cell = Cell(self.client.execute(code, allow_stdin=True, stop_on_error=False))
        self._cells[cell.id] = cell
        return cell

    def until(self, condition):
        """Read messages, for whichever cell they are, until `condition()` holds."""
        deadline = time.monotonic() + LIMIT
        while not condition():
            message = self.client.get_iopub_msg(timeout=max(0.001, deadline - time.monotonic()))
            cell = self._cells.get(message["parent_header"].get("msg_id"))
            if cell is not None:
                cell.messages.append(message)
                cell.idle |= message["content"].get("execution_state") == "idle"

    def finish(self, cell, raises=None):
        self.until(lambda: cell.idle)
        # ipykernel 7.0 to 7.3 can overlook a request that arrives while it sends a reply.
        while cell.id not in self._replied:
            self._replied.add(self.client.get_shell_msg(timeout=LIMIT)["parent_header"]["msg_id"])
        assert cell.error == raises, cell.text
        return cell

    def run(self, code, raises=None):
        """Run a cell, which must end with the error named `raises`, or else with none."""
        return self.finish(self.start(code), raises)

    def eval(self, expression):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)

    def ranks(self, code, flags=""):
        """The values of a `%%prun` cell, by way of `--out`."""
        self.run(f"%%prun --out _out {flags}\n{code}")
        return self.eval("list(_out)")

    def answer(self, text):
        """Reply to the next `input()`, and return its prompt."""
        prompt = self.client.get_stdin_msg(timeout=LIMIT)["content"]["prompt"]
        self.client.input(text)
        return prompt

    def interrupt(self):
        self.manager.interrupt_kernel()

    def kill(self):
        """As the system would, with its whole process group."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.manager.provisioner.process.wait(LIMIT)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
