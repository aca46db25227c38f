"""The pool: a set of ranks that stay alive between calls."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from nbdist.cluster.cluster import Cluster
from nbdist.devices.device import Device
from nbdist.devices.selection import GpuSpec
from nbdist.errors import NbdistError, SpecError
from nbdist.names.surroundings import setting_now
from nbdist.pool import restart, startup
from nbdist.pool.choosing import choose
from nbdist.pool.estate import Estate
from nbdist.pool.request import PoolRequest
from nbdist.pool.view import View

if TYPE_CHECKING:
    from nbdist.cluster.roster import Roster
    from nbdist.pool.dispatch import Dispatcher
    from nbdist.pool.job import Job
    from nbdist.pool.named.attachment import Attachment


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

    A pool with a `name` outlives this process, until it has not been used for `idle` (12 hours, or
    "never"). If it is running already on these devices, this attaches to it.
    """

    _chosen: Sequence[Device] = ()
    _sees_whole_group = True
    _attachment: Attachment | None = None
    _estate: Estate | None = None  # It outlasts a start that fails, for the next try.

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
        name: str | None = None,
        idle: float | str | timedelta | None = None,
    ) -> None:
        where = (hosts, python, interface, slurm, nodes, partition, time, account, sbatch)
        request = PoolRequest(gpus, cpus, env or {}, backend, *where, name, idle)
        if compute_devices is not None or compute_device_filter is not None:
            request, self._chosen = choose(request, compute_devices, compute_device_filter)
        self._open(request)

    @classmethod
    def _from_request(cls, request: PoolRequest) -> DevicePool:
        pool = cls.__new__(cls)
        pool._open(request)
        return pool

    def _open(self, request: PoolRequest) -> None:
        startup.require_folder()
        whole = self._sees_whole_group
        if request.name is None:
            self._use(*startup.start(request, sees_whole_group=whole), request)
            return
        from nbdist.pool.named import attachment

        self._attach(attachment.start(request.name, request, sees_whole_group=whole))

    def _attach(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._use(attachment.cluster, attachment.dispatcher, attachment.request)

    def _use(self, cluster: Roster, dispatcher: Dispatcher, request: PoolRequest) -> None:
        super().__init__(cluster, dispatcher, tuple(range(len(cluster.members))), None)
        self._request = request
        self._names = dispatcher.names
        self._names.leave_alone(request.env)
        self._names.follow_cells(True)
        self._owner = os.getpid()
        self._client: Any = None
        self.closed = False
        atexit.register(self._let_go)

    def _meets(self, request: PoolRequest) -> bool:
        if request.name is not None and request == PoolRequest():
            return True
        return request.is_met_by(self._request, self._cluster.members)

    def _restart(self) -> str:
        """New ranks on the same devices, behind the same object. Returns why it was not warm."""
        why = "the pool had ended" if self.closed else self._why_cold()
        old = self._cluster
        if not why:
            try:
                self._leave(lambda: None)
                self._start_again()
                return ""
            except NbdistError as error:
                why = f"new ranks did not start ({error})"
                old.close()
        startup.require_folder()
        self._leave(lambda: self._close_to_restart(old))
        self._open(self._request)
        estate, self._estate = self._estate, None
        if estate is not None:
            estate.pass_to(self._cluster)
        return why

    def _close_to_restart(self, cluster: Roster) -> None:
        try:
            self._estate = Estate.of(cluster)
        finally:
            cluster.close()

    def _why_cold(self) -> str:
        if self._attachment is not None:
            return self._attachment.why_cold(setting_now())
        assert isinstance(self._cluster, Cluster)
        return startup.wait(restart.why_cold(self._cluster, self._names.first, setting_now()))

    def _start_again(self) -> None:
        if self._attachment is not None:
            return self._attach(self._attachment.start_again())
        assert isinstance(self._cluster, Cluster)
        started = startup.start_again(
            self._cluster,
            self._names.first,
            self._close_to_restart,
            sees_whole_group=self._sees_whole_group,
        )
        return self._use(*started, self._request)

    @property
    def _has_left(self) -> bool:
        """The pool goes on, without this process."""
        return self._attachment is not None and self._attachment.cluster.has_left

    @property
    def _ending(self) -> str:
        return "detached" if self._has_left else "stopped" if self.closed else ""

    @property
    def name(self) -> str | None:
        return self._request.name

    @property
    def jobs(self) -> list[Job]:
        """What earlier kernels left in a named pool: the last job, and those not yet ended."""
        return [left.job for left in self._attachment.inherited] if self._attachment else []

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
        self._estate = None
        self._leave(self._cluster.close)

    def detach(self) -> None:
        """Leave a named pool running. `nbdist.attach` comes back to it."""
        if (attachment := self._attachment) is None:
            raise SpecError(
                "a pool with no name ends with its kernel, so it cannot be detached. Start one "
                "with %nbdist start --name NAME or DevicePool(name=...)"
            )
        self._leave(attachment.leave)

    def _let_go(self) -> None:
        """This process is done with the pool."""
        self.detach() if self._attachment else self.close()

    def _leave(self, way: Callable[[], None]) -> None:
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = True
        atexit.unregister(self._let_go)
        self._names.follow_cells(False)
        if self._client is not None:
            self._client.close(linger=0)
        way()

    def __enter__(self) -> DevicePool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a DevicePool stays in the process that started it")

    def __repr__(self) -> str:
        members = self._cluster.members
        kind = "GPU" if members[0].device.is_gpu else "CPU"
        state = self._ending or ("stopped" if self._cluster.broken else members[0].spec.backend)
        named = f" {self.name!r}" if self.name else ""
        ranks = f"{len(members)} {kind} rank{'s' * (len(members) > 1)}"
        return f"<DevicePool{named} of {ranks}, {state}>"


def attach(name: str, *, force: bool = False) -> DevicePool:
    """The running pool of that name. With `force`, a kernel that is attached to it loses it."""
    from nbdist.pool.named import attachment

    pool = DevicePool.__new__(DevicePool)
    pool._attach(attachment.attach(name, force=force))
    return pool
