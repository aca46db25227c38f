"""The process that is a named pool. One kernel at a time is attached to it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import os
import pickle
import queue
import shlex
import signal
import socket
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.errors import SpecError
from nbdist.names.surroundings import setting_now
from nbdist.pool import restart, startup
from nbdist.pool.control import status_of
from nbdist.pool.named import registry
from nbdist.pool.named.channel import Channel
from nbdist.pool.named.custody import Custody
from nbdist.pool.named.log import Log
from nbdist.pool.named.terms import Holder, Launch, Welcome
from nbdist.pool.request import PoolRequest
from nbdist.supervisor import report
from nbdist.values.durations import in_words

_TICK_SECONDS = 0.2
_FAREWELL_SECONDS = 2


@dataclass(frozen=True)
class _Kernel:
    channel: Channel
    holder: Holder
    is_visible: bool  # In another container, its id means nothing here.

    @property
    def is_alive(self) -> bool:
        """A killed kernel's forks, such as a loader's workers, keep its socket open."""
        is_gone = self.is_visible and registry.birth(self.holder.pid) != self.holder.created
        return self.channel.is_open and not is_gone


class Daemon:
    """It belongs to the IO loop, but for `endings` and `end`."""

    def __init__(self, launch: Launch, entry: registry.Entry) -> None:
        self.endings: queue.SimpleQueue[str] = queue.SimpleQueue()  # A signal handler may put.
        self._launch = launch
        self._entry = entry
        self._request = launch.request
        self._log = Log(entry.folder)
        self._first = setting_now()
        self._cluster: Cluster | None = None
        self._custody: Custody | None = None
        self._kernel: _Kernel | None = None
        self._progress = "starting the pool"
        self._notes: list[str] = []
        self._used_at = time.monotonic()
        logging.getLogger().addHandler(self._log)

    async def serve(self, listener: socket.socket, starter: Channel) -> None:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if channel := await Channel.accept(self._entry, reader, writer):
                self._open(channel)

        self._starting = asyncio.create_task(self._start())
        self._ticking = asyncio.create_task(self._tick())
        self._open(starter)
        self._seat(starter, self._launch.holder)  # Before any other kernel can come.
        self._server = await asyncio.start_server(accept, sock=listener)

    def _open(self, channel: Channel) -> None:
        channel.handlers = {
            "attach": functools.partial(self._attach, channel),
            "summary": self._summary,
            "detach": functools.partial(self._detach, channel),
            "end": lambda: self.endings.put("was stopped"),
        }

    async def _start(self) -> Custody:
        def show(text: str) -> None:
            self._progress = text
            if self._kernel:
                self._kernel.channel.tell("progress", text)

        request = self._request
        try:
            site, template, _ = request.resolve()
            if not request.is_remote:
                template = replace(template, sys_path=self._launch.sys_path)
            self._cluster = cluster = Cluster(site)
            custody = functools.partial(
                Custody, cluster, self._log, sees_whole_group=self._launch.sees_whole_group
            )
            self._custody = await startup.connect(cluster, template, request.backend, show, custody)
        except Exception as error:
            self.endings.put(f"could not start: {error}")
            raise
        for host in cluster.hosts:  # Only shared memory can be passed on to a kernel.
            host.lends = False
        self._notes = startup.advice(cluster, template)
        self._log.heading(f"pool {self._entry.name!r} started with {len(cluster.members)} ranks")
        return self._custody

    def _start_again(self, old: Cluster) -> None:
        async def start(cluster: Cluster) -> Custody:
            whole = self._launch.sees_whole_group
            try:
                await cluster.start_again()
                self._custody = await startup.join(
                    cluster, lambda: Custody(cluster, self._log, sees_whole_group=whole)
                )
            except Exception as error:
                self.endings.put(f"could not restart: {error}")
                raise
            self._log.heading(f"pool {self._entry.name!r} restarted")
            return self._custody

        self._cluster, self._custody, self._progress = old.hand_over(), None, "restarting the pool"
        self._starting = asyncio.create_task(start(self._cluster))

    # Kernels

    async def _attach(
        self, channel: Channel, holder: Holder, wanted: PoolRequest, force: bool
    ) -> None:
        name, other = self._entry.name, self._kernel
        if other and other.is_alive and not force and other.holder.process != holder.process:
            raise SpecError(
                f"pool {name!r} is attached to {other.holder}. Detach it there, or take it over "
                f"with: %nbdist attach {shlex.quote(name)} --force"
            )
        self._check(wanted)
        if not (other and other.channel is channel):
            self._unseat(f"was taken over by {holder}")
            self._seat(channel, holder)
        channel.tell("progress", self._progress)
        custody, cluster = await asyncio.shield(self._starting), self._cluster
        self._check(wanted)
        if wanted.idle is not None:
            self._request = replace(self._request, idle=wanted.idle)
        if channel.is_open and cluster:
            welcome = Welcome(
                self._request,
                len(cluster.members),
                cluster.folder,
                cluster.is_local,
                cluster.client_info,
                self._first._replace(cwd=custody.cwd, path=()),
                custody.last_call,
                custody.supervisor.machine.state.deaths,
                tuple(self._notes),
            )
            channel.handlers = {
                **channel.handlers,
                **custody.handlers,
                "why_cold": functools.partial(restart.why_cold, cluster, self._first),
                "start_again": functools.partial(self._start_again, cluster),
            }
            channel.tell("welcome", welcome)
            custody.hand_over(channel)
            await asyncio.sleep(0)  # The answer follows all of that.

    def _check(self, wanted: PoolRequest) -> None:
        """A request for nothing in particular is met by any pool."""
        if not (self._custody and self._cluster) or wanted == PoolRequest():
            return
        if not wanted.is_met_by(self._request, members := self._cluster.members):
            name, kind = shlex.quote(self._entry.name), "GPU" if members[0].device.is_gpu else "CPU"
            other = "".join(f", and another --{flag}" for flag in wanted.differences(self._request))
            raise SpecError(
                f"pool {self._entry.name!r} is running with {len(members)} {kind} ranks{other}, "
                f"and is not what was asked for. Use it as it is with %nbdist attach {name}, or "
                f"choose another name, or end it and lose its variables with %nbdist stop {name}"
            )

    def _seat(self, channel: Channel, holder: Holder) -> None:
        self._kernel = _Kernel(channel, holder, registry.birth(holder.pid) == holder.created)
        channel.tell("hello", os.getpid())
        channel.closed.add_done_callback(lambda _: self._detach(channel))

    def _detach(self, channel: Channel) -> None:
        if self._kernel and self._kernel.channel is channel:
            self._unseat("is detached")

    def _unseat(self, why: str, *, lives_on: bool = True) -> None:
        if kernel := self._kernel:
            self._kernel, self._used_at = None, time.monotonic()
            kernel.channel.tell("goodbye", why, lives_on)
            kernel.channel.close()
            if self._custody and lives_on:
                self._custody.kernel_left()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._kernel and not self._kernel.is_alive:
                self._unseat("is detached")
            if not (self._custody and self._cluster):
                self._used_at = time.monotonic()
                continue
            self._custody.mirror()
            if self._kernel or self._custody.open:
                self._used_at = time.monotonic()
            if self._cluster.broken:
                return self.endings.put(f"broke: {self._cluster.broken}")
            if time.monotonic() - self._used_at > (idle := self._request.idle_seconds):
                return self.endings.put(f"ended after {in_words(idle)} without use")

    def _summary(self) -> dict[str, Any]:
        """Plain values only: the command line prints them as JSON."""
        holder = self._kernel and self._kernel.holder
        summary: dict[str, Any] = {"state": "starting", "attached": holder and str(holder)}
        idle = self._request.idle_seconds
        summary |= {"idle_seconds": None if idle == math.inf else idle}
        if not (self._custody and self._cluster):
            return summary | {"trouble": self._progress}
        status = status_of(self._cluster, self._custody.supervisor.standing)
        calls, last = self._custody.open, self._custody.last_job
        is_paused = self._custody.supervisor.standing.is_paused
        summary["state"] = "paused" if is_paused else "running" if calls else "idle"
        summary["ranks"] = [rank.as_row() for rank in status.ranks]
        summary["calls"] = [call.purpose.title for call in calls if call.purpose]
        summary["trouble"] = status.trouble
        if last and last.purpose:
            error = report.text_of(last.outcome.result())
            summary["last_job"] = {"title": last.purpose.title, "error": error or None}
        if summary["idle_seconds"] and not (holder or calls):
            summary["ends_in_seconds"] = max(0, self._used_at + idle - time.monotonic())
        return summary

    def end(self, why: str) -> None:
        async def cancel() -> None:
            self._server.close()
            self._starting.cancel()
            await asyncio.wait([self._starting])

        async def farewell() -> None:
            await asyncio.wrap_future(loop.drawn())
            self._log.heading(f"the pool {' '.join(why.split())}")
            await asyncio.sleep(0)  # The last outcomes are on their way.
            kernel = self._kernel
            self._unseat(why, lives_on=False)
            while kernel and kernel.channel.backlog:
                await asyncio.sleep(0.01)

        loop.schedule(cancel()).result()
        if self._cluster:
            self._cluster.close()
        with contextlib.suppress(Exception):  # A kernel that does not read holds nothing up.
            loop.schedule(farewell()).result(_FAREWELL_SECONDS)


async def _begin(launch: Launch, entry: registry.Entry, listener: socket.socket) -> Daemon:
    daemon = Daemon(launch, entry)
    starter = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=launch.fd)))
    await daemon.serve(listener, starter)
    return daemon


def main() -> None:
    launch: Launch = pickle.load(sys.stdin.buffer)
    if os.fork():  # Some editors end all that descends from a kernel.
        os._exit(0)
    os.setsid()
    os.set_inheritable(launch.fd, False)
    listener = socket.create_server(("127.0.0.1", 0))
    if (entry := registry.claim(str(launch.request.name), listener.getsockname()[1])) is None:
        sys.exit("another process was starting it too")
    with open(os.devnull, "r+") as nothing:
        for fd in (0, 1, 2):
            os.dup2(nothing.fileno(), fd)
    daemon = loop.schedule(_begin(launch, entry, listener)).result()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: daemon.endings.put("was stopped"))
    daemon.end(daemon.endings.get())
    os._exit(0)
