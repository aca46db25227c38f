"""The pool: a set of ranks that stay alive between calls."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbdist.devices.device import Device
from nbdist.devices.selection import GpuSpec
from nbdist.errors import NbdistError
from nbdist.pool import startup
from nbdist.pool.choosing import choose
from nbdist.pool.request import PoolRequest
from nbdist.pool.view import View


class DevicePool(View):
    """Starts one rank for each device, and returns when all are ready.

    `gpus` is a count, a list of ids or a spec such as "0,2"; the default is every visible GPU.
    `cpus` asks for CPU ranks instead. `env` adds to the ranks' environment, and `backend` is
    "nccl" or "gloo". `compute_devices` lists ids or device objects instead, and
    `compute_device_filter` keeps the devices for which it is true.

    With `hosts` (["a", "b"] or "a:8,b:4", reached by ssh) or `slurm`, the devices are each host's.
    `python` is the interpreter there, and `interface` the network to use. `slurm=True` uses the
    allocation that this process runs in, or else submits a job with `nodes`, `partition`, `time`,
    `account` and further `sbatch` options.
    """

    _chosen: Sequence[Device] = ()
    _sees_whole_group = True

    def __init__(
        self,
        *,
        gpus: GpuSpec | None = None,
        cpus: int | None = None,
        env: Mapping[str, str] | None = None,
        backend: str | None = None,
        hosts: str | Sequence[str] | None = None,
        python: str | os.PathLike[str] | None = None,
        interface: str | None = None,
        slurm: bool = False,
        nodes: int | None = None,
        partition: str | None = None,
        time: int | str | None = None,
        account: str | None = None,
        sbatch: str | Sequence[str] | None = None,
        compute_devices: Iterable[Any] | None = None,
        compute_device_filter: Callable[[Device], Any] | None = None,
    ) -> None:
        where = (hosts, python, interface, slurm, nodes, partition, time, account, sbatch)
        request = PoolRequest(gpus, cpus, env or {}, backend, *where)
        if compute_devices is not None or compute_device_filter is not None:
            request, self._chosen = choose(request, compute_devices, compute_device_filter)
        self._open(request)

    @classmethod
    def _from_request(cls, request: PoolRequest) -> DevicePool:
        pool = cls.__new__(cls)
        pool._open(request)
        return pool

    def _open(self, request: PoolRequest) -> None:
        cluster, dispatcher = startup.start(request, sees_whole_group=self._sees_whole_group)
        super().__init__(cluster, dispatcher, tuple(range(len(cluster.members))), None)
        self._request = request
        self._names = dispatcher.names
        self._owner = os.getpid()
        self._client: Any = None
        self.closed = False
        atexit.register(self.close)

    def _meets(self, request: PoolRequest) -> bool:
        return request.is_met_by(self._request, self._cluster.members)

    def _restart(self) -> None:
        """New ranks on the same devices, behind the same object."""
        self.close()
        self._open(self._request)

    @property
    def compute_devices(self) -> list[Device]:
        """Each rank's device."""
        return list(self._chosen) or [member.device for member in self._cluster.members]

    @property
    def number_of_devices(self) -> int:
        return len(self._cluster.members)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A row for each `nbdist.log` call: its rank, step, call, item of a map, and values."""
        return [dict(row) for row in self._control.metrics()]

    @property
    def client(self) -> Any:
        """An ipyparallel client of the pool's cluster. Engine ids are ranks."""
        from nbdist.cluster.client import connect

        if self._cluster.broken:
            raise NbdistError(self._cluster.broken)
        self._client = connect(self._cluster, self._client)
        return self._client

    def widget(self) -> Any:
        """The live view of the pool's devices."""
        from nbdist.notebook.widget import pool_widget

        return pool_widget(self)

    def close(self) -> None:
        """End the ranks, their children and the controller, and remove the pool's files."""
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = True
        atexit.unregister(self.close)
        if self._client is not None:
            self._client.close(linger=0)
        self._cluster.close()

    def __enter__(self) -> DevicePool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a DevicePool stays in the process that started it")

    def __repr__(self) -> str:
        members = self._cluster.members
        kind = "GPU" if members[0].device.is_gpu else "CPU"
        state = "stopped" if self._cluster.broken else members[0].spec.backend
        return f"<DevicePool of {len(members)} {kind} rank{'s' * (len(members) > 1)}, {state}>"
