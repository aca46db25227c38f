"""Says when the hosts talk over Ethernet although they all have InfiniBand."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

_INFINIBAND = 32  # Linux's ARPHRD_INFINIBAND.


def unused_infiniband(used: str, folder: Path = Path("/sys/class/net")) -> tuple[str, ...]:
    """This host's working interfaces of that kind, unless NCCL_SOCKET_IFNAME `used` names one."""
    found = []
    for name, entries in psutil.net_if_addrs().items():
        with contextlib.suppress(OSError):
            kind, flags = ((folder / name / file).read_text() for file in ("type", "flags"))
            works = int(flags, 16) & 1 and any(e.family == socket.AF_INET for e in entries)
            if int(kind) == _INFINIBAND and works:
                found.append(name)
    prefixes = tuple(used.removeprefix("=").split(","))
    chosen = used.startswith("^") or any(name.startswith(prefixes) for name in found)
    return () if chosen else tuple(found)


def advice(unused: Sequence[Sequence[str]]) -> str:
    """From what each host has. `--interface` takes one name for all of them."""
    common = sorted(set(unused[0]).intersection(*unused)) if len(unused) > 1 else []
    if not common:
        return ""
    return (
        "the hosts have InfiniBand, but the ranks' sockets use the network that reaches the "
        f"notebook, which may be much slower. To change that, start with --interface {common[0]}"
    )
