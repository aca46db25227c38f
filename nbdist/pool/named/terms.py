"""What a kernel and a daemon tell each other as they meet."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

from nbdist.names.surroundings import Setting
from nbdist.output.jupyter import current_shell
from nbdist.pool.named import registry
from nbdist.pool.request import PoolRequest


@dataclass(frozen=True)
class Holder:
    """A process that is attached, or wants to be."""

    pid: int
    created: float | None
    role: str

    @classmethod
    def here(cls) -> Holder:
        notebook = os.environ.get("JPY_SESSION_NAME")
        kernel = f"the kernel of {notebook}" if notebook else "a kernel"
        role = kernel if current_shell() else f"the program {sys.argv[0] or 'python'}"
        return cls(os.getpid(), registry.birth(os.getpid()), role)

    @property
    def process(self) -> tuple[int, float | None]:
        return self.pid, self.created

    def __str__(self) -> str:
        return f"{self.role} (process {self.pid})"


@dataclass(frozen=True)
class Launch:
    request: PoolRequest
    holder: Holder
    sys_path: list[str]
    sees_whole_group: bool
    fd: int  # A socket to the kernel that starts it.


@dataclass(frozen=True)
class Welcome:
    request: PoolRequest
    size: int
    folder: str
    is_local: bool
    client_info: dict[str, Any]
    setting: Setting  # What the ranks started with, but for their folder and path.
    last_call: int
    deaths: int
    notes: tuple[str, ...]
