"""What the notebook knows of each host's and each rank's process."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.devices.device import Device
from nbdist.wire.launch import RankSpec
from nbdist.wire.messages import Died, Hello


@dataclass
class Host:
    name: str
    hello: Hello | None = None
    silent_checks: int = 0
    lost: str = ""
    lends: bool = True  # Until it turns out that we may not read its ranks' memory.

    @property
    def shares_memory(self) -> bool:
        return self.hello is not None and self.hello.shares_memory


@dataclass
class Member:
    spec: RankSpec
    hostname: str
    ready: bool = False  # Its process has started, and answers.
    pid: int = 0
    uuid: str | None = None
    last_output: str = ""
    death: Died | None = None
    replacements: int = 0

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def host(self) -> int:
        return self.spec.host

    @property
    def device(self) -> Device:
        return self.spec.device
