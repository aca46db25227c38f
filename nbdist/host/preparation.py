"""What a keeper does before it can start ranks: find devices, set the environment, import."""

from __future__ import annotations

import gc
import importlib
import os
import platform
import socket
import sys
import traceback
from collections.abc import MutableMapping
from dataclasses import replace
from urllib.parse import urlsplit

import psutil

from nbdist.devices.cgroups import usable_cores
from nbdist.devices.device import Device
from nbdist.devices.discovery import discover
from nbdist.devices.selection import Selection, select, select_cpus
from nbdist.errors import NbdistError
from nbdist.host.networks import unused_infiniband
from nbdist.wire.launch import SILENCE_SECONDS, Address, HostSpec
from nbdist.wire.messages import Hello

_DEFAULTS = {
    # NCCL's watchdog would kill a rank whose peer failed; the pool frees it instead.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After a peer's death it would sleep a minute for a debug dump, and hold up the repair.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "NCCL_NVLS_ENABLE": "0",
    # Otherwise a collective that needs a new connection waits for its peers inside the call.
    "NCCL_RUNTIME_CONNECT": "0",
    "PYTHONUNBUFFERED": "1",
}
_RECORDED = "32"  # Deadlocks are read from the flight recorder, which is slow to dump when long.


def prepare(spec: HostSpec) -> Hello:
    hello = Hello(socket.gethostname(), platform.python_version(), "")
    try:
        os.environ.update(spec.env)
        if spec.sys_path is not None:
            sys.path[:] = spec.sys_path
        selection = _select(spec)
        _set_environment(spec, len(selection.devices))
        version = _import_torch(selection.devices)
        size_recorder(version, os.environ)
    except NbdistError as error:
        return replace(hello, error=str(error))
    except Exception:  # A broken installation can raise anything.
        return replace(hello, error=traceback.format_exc())
    shares = spec.owner_pid is not None and os.access(f"/proc/{spec.owner_pid}/fd", os.R_OK)
    hello = replace(hello, infiniband=unused_infiniband(os.environ.get("NCCL_SOCKET_IFNAME", "")))
    return replace(hello, torch=version, devices=selection.devices, shares_memory=shares)


def own_address(spec: HostSpec) -> str:
    """The address at which the pool's other hosts reach this one."""
    if spec.interface is not None:
        for entry in psutil.net_if_addrs().get(spec.interface, ()):
            if entry.family == socket.AF_INET:
                return entry.address
        known = ", ".join(psutil.net_if_addrs())
        raise NbdistError(f"there is no interface {spec.interface!r} with an address; try {known}")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:  # Connecting sends nothing.
        route.connect(_controller(spec))
        return str(route.getsockname()[0])


def check_way_back(spec: HostSpec) -> None:
    """Exit if the notebook is out of reach. zmq would keep trying, and never say why."""
    try:
        socket.create_connection(_controller(spec), SILENCE_SECONDS).close()
    except ConnectionRefusedError:
        pass  # The controller may not be listening yet.
    except OSError as error:
        sys.exit(no_way_back(spec, error.strerror or str(error)))


def no_way_back(spec: HostSpec, cause: str) -> str:
    return (
        f"it cannot reach the notebook at {_controller(spec)[0]} ({cause}). "
        "Open that machine's firewall to it, or choose a network with --interface"
    )


def _controller(spec: HostSpec) -> Address:
    return str(urlsplit(spec.connection["interface"]).hostname), spec.connection["control"]


def _select(spec: HostSpec) -> Selection:
    if spec.cpus is not None:
        return select_cpus(spec.cpus)
    inventory = discover()
    if not inventory.gpus:
        raise NbdistError(
            f"GPUs were asked for, but {inventory.why_none}; use --cpus for CPU ranks"
        )
    return select(spec.gpus or "all", inventory, require_gpu=True)


def _set_environment(spec: HostSpec, ranks: int) -> None:
    defaults = {**_DEFAULTS, "OMP_NUM_THREADS": str(max(1, usable_cores() // ranks))}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    address = own_address(spec)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                # A remote host's own setting is its administrator's choice.
                if name not in os.environ or spec.owner_pid is not None or spec.interface:
                    os.environ[name] = spec.env.get(name, interface)


def size_recorder(torch: str, environment: MutableMapping[str, str]) -> None:
    """torch 2.8 renamed the variable, and warns of the old name."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    knows_new = tuple(map(int, torch.split(".")[:2])) >= (2, 8)
    if old not in environment:
        environment.setdefault(new if knows_new else old, environment.get(new, _RECORDED))


def _import_torch(devices: tuple[Device, ...]) -> str:
    gc.disable()  # Imports make no garbage, and collecting slows them by a fifth.
    import torch

    if devices[0].is_gpu and torch.version.cuda is None:
        raise NbdistError(
            f"{devices[0].name} is there, but torch {torch.__version__} is a CPU-only build. "
            "Install a CUDA build of torch, or use --cpus"
        )
    importlib.import_module("nbdist.engine.main")
    gc.freeze()  # Forked ranks then share these pages, and their collections skip them.
    gc.enable()
    return str(torch.__version__)
