"""Local processes whose stdin is a pipe of ours, which closes however this process ends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO

from nbdist.cluster.processes import Process, start_apart


class Tethered(Process):
    """Its `env` is the whole environment."""

    _stdin: IO[bytes]

    def _start(
        self, command: Sequence[str], env: Mapping[str, str], output: int
    ) -> subprocess.Popen[bytes]:
        process = start_apart(command, env, subprocess.PIPE, output)
        assert process.stdin is not None
        self._stdin = process.stdin
        os.set_blocking(self._stdin.fileno(), False)
        return process

    async def send(self, line: str) -> None:
        data = f"{line}\n".encode()
        with contextlib.suppress(BrokenPipeError):  # Its exit tells why.
            while data := data[self._stdin.write(data) or 0 :]:
                await asyncio.sleep(0.02)

    def hang_up(self) -> None:
        """With a last line, since a fork of the notebook may hold the pipe open."""
        with contextlib.suppress(OSError, ValueError), self._stdin:
            self._stdin.write(b"\n")


def end_all(processes: Sequence[Tethered], patience: float) -> None:
    """From any thread. Each gets that many seconds to end by itself."""
    for process in processes:
        process.hang_up()
    deadline = time.monotonic() + patience
    while any(process.alive for process in processes) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in processes:
        process.stop(grace=1)
