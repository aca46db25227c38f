"""What a keeper and a rank are told when they start."""

from __future__ import annotations

import json
import os
import struct
from dataclasses import asdict, field
from typing import Any

from nbdist.devices.device import Device
from nbdist.wire.frozen import frozen

SPEC_VARIABLE = "NBDIST_SPEC"  # In the environment, since a command line is public.
OWNER = b"nbdist-owner"  # The notebook's address on the controller's queues.
SILENCE_SECONDS = 10  # After this long without a sign of life, a link counts as cut.
KNOCK_SECONDS = 0.5  # How long one host waits for another to accept a connection.
END_SECONDS = 5  # For a rank to end as a script does, before it is killed.
KEEPER_END_SECONDS = END_SECONDS + 3
RUNNING_ITEM = struct.Struct("q")  # Starts a rank's crash file. -1 is no item.

Address = tuple[str, int]


def keeper_address(host: int) -> bytes:
    return f"nbdist-keeper-{host}".encode()


@frozen
class HostSpec:
    host: int
    connection: dict[str, Any]  # ipyparallel's connection information for engines.
    gpus: str | None = None
    cpus: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    interface: str | None = None
    # Set when the keeper is the notebook's own child, and so shares its files and memory.
    owner_pid: int | None = None
    folder: str | None = None
    sys_path: list[str] | None = None

    def crash_file(self, rank: int) -> str:
        """Where a rank writes its Python stack if native code crashes."""
        return os.path.join(self.folder or "", f"crash-{rank}")

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> HostSpec:
        return cls(**json.loads(text))


@frozen
class RankSpec:
    rank: int
    local_rank: int
    world_size: int
    host: int
    host_count: int
    devices: tuple[Device, ...]  # Of all the ranks on this host.
    backend: str
    pool_id: str
    address: (
        str  # New for each process, so that nothing meant for a dead one reaches its successor.
    )

    @property
    def device(self) -> Device:
        return self.devices[self.local_rank]


def is_launcher_variable(name: str) -> bool:
    """Whether a launcher sets this variable, so that the notebook's value would be stale."""
    return name in _TORCHRUN_VARIABLES or name.startswith(
        ("TORCHELASTIC_", "IPP_", *_TASK_PREFIXES)
    )


# Libraries would take a rank's place from these, which describe its keeper's or notebook's task.
_TASK_PREFIXES = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NPROCS"),
    *("SLURM_NTASKS", "SLURM_TASK", "SLURM_STEP", "SLURM_NNODES", "PMI_", "PMIX_"),
)
_TORCHRUN_VARIABLES = {
    *(f"{scope}RANK" for scope in ("", "LOCAL_", "GROUP_", "ROLE_", "NODE_")),
    *(f"{scope}WORLD_SIZE" for scope in ("", "LOCAL_", "GROUP_", "ROLE_")),
    *("ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
}
