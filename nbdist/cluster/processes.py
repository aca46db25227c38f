"""Local processes, ended by their ids.

Importing ipyparallel's launchers would put off each start by a fifth of a second.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nbdist.errors import PACKAGE_FOLDER


def module_command(module: str) -> list[str]:
    """Runs a module of this very installation, with no file of the user's in the way."""
    root = os.path.dirname(os.path.dirname(PACKAGE_FOLDER))
    finder = f"import sys; sys.path.pop(0); sys.path.append({root!r})"
    return [sys.executable, "-u", "-c", f"{finder}; from {module} import main; main()"]


class Process:
    """Make it on the IO loop. `on_exit` gets the exit code and the output there."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: str,
        on_exit: Callable[[int | None, str], None],
    ) -> None:
        self._log = Path(folder, "log", f"{name}.log")
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as output:
            self._process = self._start(command, env, output.fileno())
        self.pid = self._process.pid
        self._ended = threading.Event()
        arguments = asyncio.get_running_loop(), on_exit
        threading.Thread(target=self._wait, args=arguments, name="nbdist-wait", daemon=True).start()

    def _start(
        self, command: Sequence[str], env: Mapping[str, str], output: int
    ) -> subprocess.Popen[bytes]:
        return start_apart(command, {**os.environ, **env}, subprocess.DEVNULL, output)

    def _wait(
        self, loop: asyncio.AbstractEventLoop, on_exit: Callable[[int | None, str], None]
    ) -> None:
        code, output = self._process.wait(), ""
        with contextlib.suppress(OSError):  # The system may have cleaned its folder.
            output = self._log.read_text(errors="replace").strip()
        self._ended.set()
        loop.call_soon_threadsafe(on_exit, code, output)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    def stop(self, grace: float = 0) -> None:
        """From any thread. With `grace`, the process first gets that long to end by itself."""
        if grace:
            self._process.terminate()
            self._ended.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.alive:
                os.killpg(self.pid, signal.SIGKILL)
                self._ended.wait(2)


def start_apart(
    command: Sequence[str], env: Mapping[str, str], stdin: int, output: int
) -> subprocess.Popen[bytes]:
    """In a session of its own, so that the stop button does not reach it."""
    return subprocess.Popen(
        command,
        bufsize=0,
        stdin=stdin,
        stdout=output,
        stderr=output,
        env=env,
        start_new_session=True,
    )
