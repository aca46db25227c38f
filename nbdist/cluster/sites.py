"""Where keepers run. A site starts one on each of its hosts."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from nbdist.cluster.processes import Process, module_command
from nbdist.devices.visibility import BUS_ORDER
from nbdist.wire.launch import KEEPER_END_SECONDS, SPEC_VARIABLE, HostSpec


@dataclass(frozen=True)
class Launch:
    """What a site needs from the cluster. Callbacks belong to the IO loop."""

    template: HostSpec  # With the connection, and the devices and environment that were asked for.
    folder: str
    status: Callable[[str], None]
    on_exit: Callable[[int, str], None]  # A host's keeper ended, or never started, and why.

    def spec(self, **changes: Any) -> HostSpec:
        """For one host. Its ranks are told their GPUs by number, so CUDA's order is fixed."""
        env = {"CUDA_DEVICE_ORDER": BUS_ORDER, **self.template.env}
        return replace(self.template, env=env, **changes)


class Site(Protocol):
    @property
    def names(self) -> list[str]:
        """What to call each host. Known once `address` has returned."""

    async def address(self, folder: str, status: Callable[[str], None]) -> str:
        """Find the hosts, which may mean a wait, and return the notebook's address for them."""

    async def start(self, launch: Launch) -> None:
        """Return once the keepers are on their way. This may be cancelled."""

    def stop(self) -> None:
        """From any thread, at any stage, any number of times."""


class LocalSite:
    def __init__(self) -> None:
        self.names = ["this machine"]
        self._keeper: Process | None = None

    async def address(self, folder: str, status: Callable[[str], None]) -> str:
        return "127.0.0.1"

    async def start(self, launch: Launch) -> None:
        path = launch.template.sys_path or [entry for entry in sys.path if isinstance(entry, str)]
        env = dict(launch.template.env)  # Set before Python starts, since some are read only then.
        if given := env.get("PYTHONPATH"):
            path[:0] = first = list(map(os.path.abspath, given.split(os.pathsep)))
            # The keeper's own packages may be found only through the notebook's.
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*first, os.getenv("PYTHONPATH")]))
        spec = launch.spec(owner_pid=os.getpid(), folder=launch.folder, sys_path=path)
        spec.env.update(env)
        self._keeper = Process(
            "keeper",
            module_command("nbdist.host.keeper"),
            {**env, SPEC_VARIABLE: spec.dumps()},
            launch.folder,
            lambda code, output: launch.on_exit(0, f"its keeper ended with code {code}\n{output}"),
        )

    def stop(self) -> None:
        if self._keeper is not None:
            self._keeper.stop(grace=KEEPER_END_SECONDS)
