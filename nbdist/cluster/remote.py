"""What SSH hosts and Slurm nodes share: one local command for each, which carries a keeper there.

Keys and `--env` travel on that command's stdin, never in arguments or files. The pipe then stays
open as a tether: the keeper ends when it closes, even before it has reached the controller.
"""

from __future__ import annotations

import abc
import asyncio
import functools
import inspect
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import psutil

from nbdist.cluster.sites import Launch
from nbdist.cluster.tether import Tethered, end_all
from nbdist.devices.device import Device
from nbdist.devices.selection import GpuSpec, named_ids
from nbdist.errors import NbdistError
from nbdist.host import bootstrap
from nbdist.wire.launch import KEEPER_END_SECONDS, SPEC_VARIABLE, HostSpec

_TAIL_LINES = 12
_FIND_PYTHON = 'python=$1; command -v "$1" >/dev/null || python=$2; exec "$python" -c "$3"'
# Python starts a second time, so that variables such as PYTHONPATH and LD_LIBRARY_PATH count.
_RECEIVE = (
    "import json, os, sys; os.environ.update(json.loads(sys.stdin.readline())); "
    'code = "import os; exec(os.environ.pop(%r))" % "NBDIST_BOOTSTRAP"; '
    'os.execv(sys.executable, [sys.executable, "-u", "-c", code])'
)


@dataclass(frozen=True)
class Share:
    """The devices that one host is asked for. With neither field, that is all its GPUs."""

    gpus: tuple[int, ...] | None = None
    cpus: int | None = None

    @classmethod
    def of(cls, devices: Sequence[Device]) -> Share:
        return cls(tuple(d.id for d in devices)) if devices[0].is_gpu else cls(cpus=len(devices))

    @classmethod
    def of_gpus(cls, gpus: GpuSpec | None) -> Share:
        return cls(None if gpus is None else named_ids(gpus))

    def put_in(self, spec: HostSpec) -> HostSpec:
        ids = "".join(f"{index}," for index in self.gpus or ())
        return replace(spec, gpus=ids or None, cpus=self.cpus)


class RemoteSite(abc.ABC):
    def __init__(self, python: str | None, interface: str | None) -> None:
        self.shares: dict[str, Share] = {}
        self._python = python
        self._interface = interface
        self._carriers: list[Tethered] = []

    @property
    def names(self) -> list[str]:
        return list(self.shares)

    @abc.abstractmethod
    def _carrier(self, name: str, command: list[str]) -> list[str]:
        """The local command that runs `command` on that host, with its stdin."""

    def _environment(self) -> Mapping[str, str]:
        return os.environ

    def _explain(self, code: int | None, output: str) -> str:
        if code in (126, 127):
            return f"{output}\nName an interpreter that exists there with --python"
        return output or f"its keeper ended with code {code}"

    async def start(self, launch: Launch) -> None:
        pythons = [self._python or sys.executable, self._python or "python3"]
        command = ["/bin/sh", "-c", _FIND_PYTHON, "nbdist", *pythons, _RECEIVE]
        common = {
            **launch.template.env,
            "NBDIST_BOOTSTRAP": inspect.getsource(bootstrap),
            "NBDIST_EXPECTS": json.dumps([bootstrap.versions(), os.getcwd()]),
        }

        def ended(index: int, code: int | None, output: str) -> None:
            launch.on_exit(
                index, self._explain(code, "\n".join(output.splitlines()[-_TAIL_LINES:]))
            )

        for index, (name, share) in enumerate(self.shares.items()):
            spec = share.put_in(launch.spec(host=index))
            carrier = Tethered(
                f"host-{index}",
                self._carrier(name, command),
                self._environment(),
                launch.folder,
                functools.partial(ended, index),
            )
            self._carriers.append(carrier)
            await carrier.send(json.dumps({**common, SPEC_VARIABLE: spec.dumps()}))

    def stop(self) -> None:
        end_all(self._carriers, KEEPER_END_SECONDS)

    async def _own_address(self, hosts: Mapping[str, str]) -> str:
        """This machine's address on the way to `hosts`, which maps names to network names."""
        for entry in psutil.net_if_addrs().get(self._interface or "", ()):
            if entry.family == socket.AF_INET:
                return entry.address
        sources = await asyncio.gather(*map(_source_address, hosts, hosts.values()))
        # This machine may be one of the hosts, and the others cannot use its loopback.
        return min(sources, key=lambda address: address.startswith("127."))


async def _source_address(name: str, network_name: str) -> str:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:  # Connecting sends nothing.
            await asyncio.to_thread(route.connect, (network_name, 22))
            return str(route.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise NbdistError(
            f"cannot start ranks on {name}: this machine finds no way to {network_name} ({error}). "
            "Check the name. If only a jump host knows it, say with --interface where it can "
            "reach the notebook"
        ) from None


def output_of(command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """What a local tool prints. Its complaint becomes our error."""
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
        )
    except OSError as error:
        raise NbdistError(
            f"cannot run {command[0]}: {error.strerror}. Install it, or put it on the PATH"
        ) from None
    if done.returncode:
        raise NbdistError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace").strip()
