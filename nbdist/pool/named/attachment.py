"""Starts a named pool's daemon or finds it, and takes over what earlier kernels left there."""

from __future__ import annotations

import asyncio
import functools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any

from nbdist.cluster import loop
from nbdist.cluster.processes import module_command
from nbdist.errors import NbdistError
from nbdist.names.names import Names
from nbdist.names.surroundings import Setting
from nbdist.output.record import Record
from nbdist.output.transcript import Transcript
from nbdist.pool import startup
from nbdist.pool.dispatch import Dispatcher
from nbdist.pool.job import Job
from nbdist.pool.named import registry
from nbdist.pool.named.channel import Channel, HungUp
from nbdist.pool.named.remote import RemoteCluster, RemoteSupervisor
from nbdist.pool.named.terms import Holder, Launch, Welcome
from nbdist.pool.request import PoolRequest
from nbdist.supervisor.call import Call, Purpose
from nbdist.supervisor.events import Order
from nbdist.values.fold import OPERATIONS
from nbdist.values.per_rank import PerRank


@dataclass(frozen=True)
class Inherited:
    """A call of an earlier kernel."""

    job: Job
    purpose: Purpose
    was_reported: bool  # An earlier kernel has had its outcome.
    binds: bool  # Its result goes to the name that `--out` gave.


class Attachment:
    """It is complete once `meet` has returned."""

    dispatcher: Dispatcher
    request: PoolRequest  # What the pool was started with.
    notes: tuple[str, ...]

    def __init__(self, name: str, channel: Channel, *, is_new: bool) -> None:
        self.is_new = is_new
        self.cluster = RemoteCluster(name, channel)
        self.inherited: list[Inherited] = []
        self._channel = channel
        self._calls: list[Call] = []
        self._progress: Callable[[str], None] = lambda text: None
        channel.handlers = {
            "hello": functools.partial(setattr, self.cluster, "pid"),
            "progress": lambda text: self._progress(text),
            "welcome": self._welcome,
            "inherit": self._inherit,
            "goodbye": self.cluster.goodbye,
        }

    def meet(self, wanted: PoolRequest, *, force: bool = False, notice: str = "") -> Attachment:
        async def ask() -> None:
            await self._channel.ask("attach", holder, wanted, force)

        holder, undo = Holder.here(), self.cluster.close if self.is_new else self.leave
        with startup.showing_start(undo, undoes_all=self.is_new) as console:
            self._progress = console.status
            try:
                startup.wait(ask())
            except HungUp:
                raise HungUp(self.cluster.broken) from None
            if self._has_history:
                self.dispatcher.adopt()
            for note in filter(None, (notice, *self.notes) if self.is_new else ()):
                console.note(note)
        for call, left in zip(self._calls, self.inherited, strict=True):
            finish = functools.partial(self._finish, call, left)
            self.dispatcher.take_over(left.job, call, finish, tells=not left.was_reported)
            if call.outcome.done():
                futures.wait([left.job])
        self._calls.clear()
        return self

    def leave(self) -> None:
        loop.schedule(self.cluster.leave()).result()

    def why_cold(self, now: Setting) -> str:
        async def ask() -> str:
            return str(await self._channel.ask("why_cold", now))

        try:
            return startup.wait(ask())
        except HungUp:
            return "the pool had ended"

    def start_again(self) -> Attachment:
        """The daemon lets this kernel go, and it comes back to the new ranks."""
        self.cluster.broken = "the pool is stopped"
        loop.schedule(self.cluster.last_word("start_again")).result()
        return attach(self.cluster.name)

    def _welcome(self, welcome: Welcome) -> None:
        cluster, self.request, self.notes = self.cluster, welcome.request, welcome.notes
        cluster.folder, cluster.is_local = welcome.folder, welcome.is_local
        cluster.client_info = welcome.client_info
        names = Names(welcome.size, welcome.setting, local=welcome.is_local)
        names.deaths, self._has_history = welcome.deaths, bool(welcome.last_call)
        self._supervisor = RemoteSupervisor(cluster, self._channel, names.rank_lost)
        self.dispatcher = Dispatcher(cluster, self._supervisor, names, last_call=welcome.last_call)
        self._channel.handlers = {**self._channel.handlers, **self._supervisor.handlers}

    def _inherit(
        self, order: Order, purpose: Purpose, key: str, was_reported: bool, record: Record
    ) -> None:
        job, purpose = Job(), replace(purpose, background=True)
        names = self.dispatcher.names
        call = Call(
            order,
            runs={},
            deliveries={},
            console=Transcript(record, key=key),
            names=frozenset(),
            on_receipt=lambda rank, receipt: None,
            on_done=lambda rank, done: None,
            may_start=job.set_running_or_notify_cancel,
            purpose=purpose,
        )
        # A kernel that comes back may have moved on from a result that it had.
        binds = bool(purpose.out) and not (was_reported and purpose.out in names.namespace)
        self._supervisor.hold(call)
        self._calls.append(call)
        self.inherited.append(Inherited(job, purpose, was_reported, binds))

    def _finish(self, call: Call, left: Inherited, values: PerRank[Any]) -> Any:
        names, out, op = self.dispatcher.names, left.purpose.out, left.purpose.reduce
        if call.order.noun == "cell" and not (out or op):
            return None
        try:
            if op and op not in OPERATIONS and op not in names.namespace:
                raise NameError("this kernel has not defined it")
            fold = op if op is None or op in OPERATIONS else names.namespace[op]
            result = values if fold is None else values.reduce(fold)
        except Exception as error:
            names.namespace["_values"] = values
            raise NbdistError(
                f"--reduce {op} failed: {error}. The ranks' values are in `_values`"
            ) from error
        if out and left.binds:
            names.namespace[out] = result
            names.bound_by_out(out)
        return result


def attach(name: str, *, force: bool = False, wanted: PoolRequest | None = None) -> Attachment:
    async def connect() -> Attachment:
        return Attachment(name, await Channel.connect(entry), is_new=False)

    entry = registry.require(name)
    return startup.wait(connect()).meet(wanted or PoolRequest(), force=force)


def start(name: str, request: PoolRequest, *, sees_whole_group: bool) -> Attachment:
    """It attaches if the pool is there already."""
    if registry.find(name):
        return attach(name, wanted=request)
    notice = request.resolve()[2]
    ours, theirs = socket.socketpair()

    async def connect() -> Attachment:
        return Attachment(name, Channel(*await asyncio.open_connection(sock=ours)), is_new=True)

    with theirs:
        attachment = startup.wait(connect())
        path = [entry for entry in sys.path if isinstance(entry, str)]
        launch = Launch(request, Holder.here(), path, sees_whole_group, theirs.fileno())
        try:
            complaint = _launch(launch)
        except BaseException:
            theirs.close()
            attachment.cluster.close()
            raise
    try:
        return attachment.meet(request, notice=notice)
    except HungUp:
        if attachment.cluster.pid:
            raise
        if not registry.find(name):
            raise NbdistError(f"cannot start pool {name!r}: {complaint}") from None
    return attach(name, wanted=request)  # Another kernel started it at the same moment.


def _launch(launch: Launch) -> str:
    """Returns once the daemon has claimed its name, or with why it has not."""
    done = subprocess.run(
        module_command("nbdist.pool.named.daemon"),
        input=pickle.dumps(launch),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=[launch.fd],
        start_new_session=True,
    )
    return os.fsdecode(done.stderr).strip()
