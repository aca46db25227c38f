"""What a new pool is asked to be, checked before anything starts."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta

from nbdist.cluster.members import Member
from nbdist.cluster.remote import Share
from nbdist.cluster.sites import LocalSite, Site
from nbdist.cluster.slurm import SlurmSite, current_job, sbatch_resources
from nbdist.cluster.ssh import SshSite, read_hosts, split_host
from nbdist.devices.discovery import discover
from nbdist.devices.id_lists import as_integer
from nbdist.devices.selection import GpuSpec, Selection, select, select_cpus
from nbdist.errors import SpecError
from nbdist.pool.named.registry import check_name
from nbdist.values.durations import to_seconds
from nbdist.wire.launch import HostSpec

BACKENDS = ("nccl", "gloo")
_IDLE = "12h"
_JOB_OPTIONS = ("partition", "time", "account")


@dataclass(frozen=True)
class PoolRequest:
    gpus: GpuSpec | None = None
    cpus: int | str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    backend: str | None = None
    hosts: str | Sequence[str] | None = None
    python: str | os.PathLike[str] | None = None
    interface: str | None = None
    slurm: bool = False
    nodes: int | str | None = None
    partition: str | None = None
    time: int | str | None = None
    account: str | None = None
    sbatch: str | Sequence[str] | None = None
    name: str | None = field(default=None, compare=False)
    idle: float | str | timedelta | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.gpus is not None and self.cpus is not None:
            raise SpecError("give either gpus or cpus, not both")
        if self.backend not in (None, *BACKENDS):
            raise SpecError(f"unknown backend {self.backend!r}; use {' or '.join(BACKENDS)}")
        if self.hosts is not None and self.slurm:
            raise SpecError("give either --hosts or --slurm, not both: Slurm chooses the hosts")
        if not self.slurm and (given := self._given("nodes", *_JOB_OPTIONS, "sbatch")):
            raise SpecError(f"--{given[0]} describes a Slurm job; add --slurm")
        if not self.is_remote and (given := self._given("python", "interface")):
            raise SpecError(f"--{given[0]} is for other machines; add --hosts or --slurm")
        if self.name is not None:
            check_name(self.name)
        if self.idle is not None and self.idle_seconds and self.name is None:
            raise SpecError("--idle is for a pool that outlives its kernel; add --name")
        # One spelling each, so that equal requests compare equal.
        object.__setattr__(self, "env", dict(self.env))
        if self.hosts is not None:
            object.__setattr__(self, "hosts", read_hosts(self.hosts))
        if self.nodes is not None:
            if (as_integer(self.nodes) or 0) < 1:
                raise SpecError(f"--nodes takes a count of 1 or more, not {self.nodes!r}")
            object.__setattr__(self, "nodes", as_integer(self.nodes))
        if self.sbatch is not None:
            object.__setattr__(self, "sbatch", _read_options(self.sbatch))

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @property
    def is_remote(self) -> bool:
        return self.slurm or self.hosts is not None

    @property
    def idle_seconds(self) -> float:
        if self.idle == math.inf or str(self.idle).lower() == "never":
            return math.inf
        try:
            return to_seconds(_IDLE if self.idle is None else self.idle)
        except SpecError as error:
            raise SpecError(f"--idle: {error}, or never") from None

    def selection(self) -> Selection:
        """The devices that it means on this machine."""
        if self.cpus is not None:
            return select_cpus(self.cpus)
        environ = {**os.environ, **self.env}
        required = environ.get("NBDIST_REQUIRE_GPU", "").lower() not in ("", "0", "false", "no")
        gpus = "all" if self.gpus is None else self.gpus
        return select(gpus, discover(environ), require_gpu=required)

    def size(self) -> int | None:
        """The number of ranks, where it can be known without starting them."""
        return None if self.is_remote else len(self.selection().devices)

    def with_devices(self, gpus: GpuSpec | None, cpus: int | str | None) -> PoolRequest:
        """The same place, with these devices on every host."""
        hosts = self.hosts and [split_host(entry)[0] for entry in self.hosts]
        return replace(self, gpus=gpus, cpus=cpus, hosts=hosts)

    def is_met_by(self, running: PoolRequest, members: Sequence[Member]) -> bool:
        """Whether the pool that was started from `running` is also what this asks for."""
        if self == running:
            return True
        if self.differences(running):
            return False
        on_hosts = {member.host: member.spec.devices for member in members}
        if not self.is_remote:
            return self.selection().devices == on_hosts[0]
        return all(
            self._share(host) in (running._share(host), Share.of(devices))
            for host, devices in on_hosts.items()
        )

    def differences(self, other: PoolRequest) -> list[str]:
        """The options that are not the same, apart from the devices."""
        ours, theirs = self.with_devices(None, None), other.with_devices(None, None)
        compared = (option.name for option in fields(self) if option.compare)
        return [name for name in compared if getattr(ours, name) != getattr(theirs, name)]

    def _share(self, host: int) -> Share:
        count = split_host(self.hosts[host])[1] if self.hosts else None
        if self.cpus is not None:
            return Share.of(select_cpus(count or self.cpus).devices)
        return Share.of_gpus(count or self.gpus)

    def resolve(self) -> tuple[Site, HostSpec, str]:
        """Where to start keepers, what to tell them, and a notice for the user."""
        env = {name: str(value) for name, value in self.env.items()}
        spec = HostSpec(0, {}, env=env, interface=self.interface)
        python = None if self.python is None else os.fspath(self.python)
        if self.slurm:
            return self._slurm_site(python), spec, ""
        if self.hosts:
            shares = {split_host(entry)[0]: self._share(i) for i, entry in enumerate(self.hosts)}
            return SshSite(shares, python, self.interface), spec, ""
        selection = self.selection()
        return LocalSite(), Share.of(selection.devices).put_in(spec), selection.notice

    def _slurm_site(self, python: str | None) -> SlurmSite:
        job, share, nodes = current_job(), self._share(0), as_integer(self.nodes)
        if job and (given := self._given(*_JOB_OPTIONS, "sbatch")):
            raise SpecError(
                f"--{given[0]} is for a new job, but the notebook runs in Slurm job {job}, which "
                "--slurm uses. Leave it out, or submit a job after del os.environ['SLURM_JOB_ID']"
            )
        options = [f"--{name}={getattr(self, name)}" for name in self._given(*_JOB_OPTIONS)]
        options += self.sbatch or ()
        if not job:
            options = [*sbatch_resources(share, nodes or 1, options), *options]
        return SlurmSite(share, python, self.interface, job=job, nodes=nodes, options=options)


def _read_options(options: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(options) if isinstance(options, str) else map(str, options))
    except ValueError as error:
        raise SpecError(f"cannot read the options for sbatch: {error}") from None
    if words and not words[0].startswith("-"):
        raise SpecError(f"--sbatch takes options, as in --sbatch='--mem=64G', not {words[0]!r}")
    return words
