"""Keepers on hosts that `ssh` reaches.

ipyparallel's SSHLauncher makes several connections for each host, leaves a profile folder there,
and detaches what it starts, so that nothing would end with the notebook.
"""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import Callable, Sequence

from nbdist.cluster.remote import RemoteSite, Share, output_of
from nbdist.devices.id_lists import as_integer
from nbdist.devices.selection import MAX_RANKS
from nbdist.errors import SpecError

_NAME = re.compile(r"\w[\w.+-]*(@\w[\w.-]*)*")
_SSH_FAILED = 255
_CONNECT_SECONDS = 8
# Nobody can answer a prompt, and what suits a login must not apply to a keeper.
_OPTIONS = (
    *("-T", "-oBatchMode=yes", "-oRemoteCommand=none"),
    *("-oClearAllForwardings=yes", "-oControlMaster=no"),
)


def read_hosts(hosts: str | Sequence[str]) -> tuple[str, ...]:
    """The entries of "a,b", "a:8,b:4" or a list of such, checked."""
    if not isinstance(hosts, Sequence) or not all(isinstance(entry, str) for entry in hosts):
        raise SpecError(f"hosts takes names, such as ['a', 'b'] or 'a:8,b:4', not {hosts!r}")
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    entries = tuple(entry.strip() for entry in text.strip().removesuffix(",").split(","))
    names = [split_host(entry)[0] for entry in entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SpecError(f"host {twice[0]} is named twice; for two ranks on it, write {twice[0]}:2")
    return entries


def split_host(entry: str) -> tuple[str, int | None]:
    """A host's name, and its own count of ranks if it has one."""
    name, colon, text = entry.partition(":")
    if not _NAME.fullmatch(name):
        raise SpecError(
            f"{entry!r} is not a host. Write name, user@name or name:COUNT, with commas between "
            "hosts; ports and other options belong in ~/.ssh/config"
        )
    count = as_integer(text)
    if colon and (count is None or not 1 <= count <= MAX_RANKS):
        raise SpecError(
            f"in {entry!r}, what follows the colon counts that host's ranks, from 1 to "
            f"{MAX_RANKS}; a port belongs in ~/.ssh/config"
        )
    return name, count


class SshSite(RemoteSite):
    def __init__(self, shares: dict[str, Share], python: str | None, interface: str | None) -> None:
        # A session starts in the remote home, and no shell is going to expand the tilde.
        super().__init__(python and re.sub("^~/", "./", python), interface)
        self.shares = shares
        self._settings: dict[str, dict[str, str]] = {}

    async def address(self, folder: str, status: Callable[[str], None]) -> str:
        status(f"starting the pool: connecting to {', '.join(self.names)}")
        found = await asyncio.gather(*(asyncio.to_thread(_settings, name) for name in self.names))
        self._settings = dict(zip(self.names, found, strict=True))
        return await self._own_address({n: s["hostname"] for n, s in self._settings.items()})

    def _carrier(self, name: str, command: list[str]) -> list[str]:
        options = list(_OPTIONS)
        if self._settings[name].get("connecttimeout", "none") == "none":
            options.append(f"-oConnectTimeout={_CONNECT_SECONDS}")
        if self._settings[name].get("serveraliveinterval", "0") == "0":
            options.append("-oServerAliveInterval=10")  # Or ssh would outlive a cut link.
        return ["ssh", *options, "--", name, f"exec {shlex.join(command)}"]

    def _explain(self, code: int | None, output: str) -> str:
        if code != _SSH_FAILED:
            return super()._explain(code, output)
        if re.search("Permission denied|Host key", output):
            return f"{output}\nssh must log in there without a prompt; try it in a terminal"
        return output or "its ssh session ended"


def _settings(name: str) -> dict[str, str]:
    """What the user's SSH configuration says about a host."""
    lines = output_of(["ssh", "-G", "--", name]).splitlines()
    return {key: value for key, _, value in (line.partition(" ") for line in lines)}
