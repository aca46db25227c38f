"""A controller, a keeper on each host and an engine for each rank.

Everything here belongs to the IO loop, but for `close`.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
import os
import shutil
import signal
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from nbdist.cluster import loop
from nbdist.cluster.link import Gone, Link
from nbdist.cluster.members import Host, Member
from nbdist.cluster.processes import Process, module_command
from nbdist.cluster.roster import Roster
from nbdist.cluster.sites import Launch, LocalSite, Site
from nbdist.cluster.wiring import Wiring
from nbdist.devices.selection import default_backend
from nbdist.errors import NbdistError, SpecError
from nbdist.wire import messages as m
from nbdist.wire.launch import SILENCE_SECONDS, SPEC_VARIABLE, HostSpec, RankSpec, keeper_address

T = TypeVar("T")
_TAIL_CHARACTERS = 4000


class Cluster(Roster):
    def __init__(self, site: Site) -> None:
        super().__init__(tempfile.mkdtemp(prefix="nbdist-"), is_local=isinstance(site, LocalSite))
        self.site = site
        self.on_event: Callable[[int, m.Event], None] = lambda rank, event: None
        self.on_broken: Callable[[], None] = lambda: None
        self.controller: Process | None = None
        self._link: Link | None = None
        self._wiring: Wiring | None = None
        self._hosts_changed = asyncio.Event()
        self._owner = [self]  # Of the processes. Its heirs share this list.

    async def launch(self, template: HostSpec, status: Callable[[str], None]) -> None:
        """Return when the controller and the keepers are on their way."""
        self._wiring = wiring = Wiring(await self.site.address(self.folder, status))
        self.client_info = wiring.client
        self.hosts = [Host(name) for name in self.site.names]
        self._link = Link(wiring.client, self._on_event)
        spec = {"owner": os.getpid(), "folder": self.folder, "secret": wiring.secret}
        spec |= {"engine": wiring.engine, "client": wiring.client, "monitor": wiring.monitor}
        owner = self._owner
        self.controller = Process(
            "controller",
            module_command("nbdist.cluster.controller"),
            {SPEC_VARIABLE: json.dumps(spec)},
            self.folder,
            lambda code, output: owner[0].fail(f"the controller died (exit code {code})", output),
        )
        template = replace(template, connection=wiring.engine)
        await self.site.start(
            Launch(template, self.folder, status, lambda *end: owner[0]._lose_host(*end))
        )

    async def start(self, backend: str | None) -> None:
        """Return when every engine answers. The process group comes after."""
        assert self._wiring is not None
        hellos = await self._greetings()
        self._wiring.release()
        self._watch_hosts()
        self.members = self._assign_ranks(hellos, backend)
        await asyncio.gather(*(self._spawn(member) for member in self.members))

    def hand_over(self) -> Cluster:
        """An heir that has the controller and the keepers. To its holders, this one is stopped."""
        assert self._link is not None
        heir = self._owner[0] = copy.copy(self)
        heir.on_event, heir.on_broken = lambda rank, event: None, lambda: None
        heir.hosts, heir.members = copy.deepcopy((self.hosts, self.members))
        link, self._link = self._link, None
        self._shut("the pool is stopped by a restart; make its views, maps and executors again")
        link.give_up(self.broken)
        link.on_event = heir._on_event
        heir._watch_hosts()
        return heir

    async def start_again(self) -> None:
        """For an heir: end the ranks, and return when their successors answer."""
        endings = (self.ask_keeper(host, m.EndRanks()) for host in range(len(self.hosts)))
        await asyncio.gather(*endings)
        self.members = [Member(member.spec, member.hostname) for member in self.members]
        await asyncio.gather(*(self._spawn(member) for member in self.members))

    async def _greetings(self) -> list[m.Hello]:
        while True:
            if self.broken:
                raise NbdistError(self.broken)
            for host in self.hosts:
                if problem := host.lost or (host.hello and host.hello.error):
                    raise NbdistError(f"cannot start ranks on {host.name}: {problem}")
            hellos = [host.hello for host in self.hosts if host.hello]
            if len(hellos) == len(self.hosts):
                return hellos
            self._hosts_changed.clear()
            await self._hosts_changed.wait()

    def _assign_ranks(self, hellos: list[m.Hello], backend: str | None) -> list[Member]:
        natural = {default_backend(hello.devices) for hello in hellos}
        if backend == "nccl" and not all(d.is_gpu for hello in hellos for d in hello.devices):
            raise SpecError("the nccl backend needs a GPU for every rank; use gloo")
        backend = backend or ("nccl" if natural == {"nccl"} else "gloo")
        places = [(host, i) for host, hello in enumerate(hellos) for i in range(len(hello.devices))]
        pool_id = os.path.basename(self.folder)
        return [
            Member(
                RankSpec(
                    rank,
                    local,
                    len(places),
                    host,
                    len(hellos),
                    hellos[host].devices,
                    backend,
                    pool_id,
                    "",
                ),
                hellos[host].hostname if self.is_local else self.hosts[host].name,
            )
            for rank, (host, local) in enumerate(places)
        ]

    async def _spawn(self, member: Member, greeting: m.Request[None] | None = None) -> None:
        member.spec = replace(member.spec, address=str(uuid.uuid4()))
        member.pid, member.death = 0, None
        try:
            member.pid = await self.ask_keeper(member.host, m.Spawn(member.spec))
            member.uuid = (await self._first_answer(member.rank, m.Ping())).uuid
            await self._first_answer(member.rank, m.Pulse())
            if greeting is not None:
                await self.ask(member.rank, greeting)
        except Gone as gone:
            death = self.members[member.rank].death
            cause = death and (death.last_output.strip() or f"exit code {death.exit_code}")
            raise NbdistError(f"rank {member.rank} failed to start:\n{cause or gone}") from None
        member.ready = member.death is None

    async def respawn(self, rank: int, greeting: m.Request[None]) -> None:
        """Start a dead rank's successor. If that fails, no process is left."""
        member = self.members[rank]
        death = member.death
        try:
            await self._spawn(member, greeting)
        except NbdistError:
            if member.pid and not member.death:
                self.kill(rank)
                with contextlib.suppress(Gone):
                    while True:
                        await self.ask(rank, m.Pulse())
            member.death = member.death or death
            raise
        member.replacements += 1

    def kill(self, rank: int) -> None:
        self.ask_keeper(self.members[rank].host, m.Kill(rank))

    async def _first_answer(self, rank: int, request: m.Request[T]) -> T:
        """The controller drops what it cannot route yet, and is silent when an engine connects."""
        asked: list[asyncio.Future[T]] = []
        try:
            while True:
                asked.append(self.ask(rank, request))
                done, _ = await asyncio.wait(asked, timeout=0.02, return_when="FIRST_COMPLETED")
                if done:
                    return done.pop().result()
        finally:
            for future in asked:
                future.cancel()

    def ask(self, rank: int, request: m.Request[T]) -> asyncio.Future[T]:
        member = self.members[rank]
        gone = f"rank {rank} is dead" if member.death else ""
        return self._ask(member.spec.address.encode(), request, gone)

    def ask_keeper(self, host: int, request: m.Request[T]) -> asyncio.Future[T]:
        return self._ask(keeper_address(host), request, self.hosts[host].lost)

    def _ask(self, address: bytes, request: m.Request[T], gone: str) -> asyncio.Future[T]:
        if self._link is None or self.broken:
            future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            future.set_exception(Gone(self.broken))
            future.exception()  # Nobody need be listening.
            return future
        future = self._link.ask(address, request)
        if gone:
            self._link.give_up(gone, address)
        return future

    def tell(self, rank: int, request: m.Request[Any]) -> None:
        if self._link is not None:
            self._link.tell(self.members[rank].spec.address.encode(), request)

    def _on_event(self, keeper: bytes, rank: int | None, event: m.Event) -> None:
        index = int(keeper.rpartition(b"-")[2])
        host = self.hosts[index]
        if host.lost:
            return
        if isinstance(event, m.Hello):
            if host.hello is None:
                self.ask_keeper(index, m.Release(()))  # Any word ends its hurried greetings.
            host.hello = event
            self._hosts_changed.set()
        elif rank is not None:
            self._on_rank_event(self.members[rank], event)

    def _on_rank_event(self, member: Member, event: m.Event) -> None:
        assert self._link is not None
        if isinstance(event, m.Printed):
            member.last_output = (member.last_output + event.text)[-_TAIL_CHARACTERS:]
        elif isinstance(event, m.Died):
            member.ready, member.death = False, event
            self._link.give_up(f"rank {member.rank} died", member.spec.address.encode())
        self.on_event(member.rank, event)

    def _watch_hosts(self) -> None:
        """Counts checks, not seconds, so that a notebook that was paused blames nobody."""
        if self._link is None:
            return
        heard, self._link.heard = self._link.heard, set()
        for index, host in enumerate(self.hosts):
            host.silent_checks = 0 if keeper_address(index) in heard else host.silent_checks + 1
            if host.silent_checks >= SILENCE_SECONDS and not self.is_local:
                self._lose_host(index, f"it has been silent for {SILENCE_SECONDS} s")
        if not self.broken:
            asyncio.get_running_loop().call_later(1, self._watch_hosts)

    def _lose_host(self, index: int, why: str) -> None:
        host = self.hosts[index]
        if host.lost or self.broken or self._link is None:
            return
        host.lost = why.strip()
        self._hosts_changed.set()
        self._link.give_up(f"{host.name} is lost: {host.lost}", keeper_address(index))
        living = [member for member in self.members if member.host == index and not member.death]
        if self.is_local:
            for pid in filter(None, (member.pid for member in living)):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            # A keeper ends when the controller does, and may be the first to be noticed.
            cause = (
                "the controller died" if not self.controller or not self.controller.alive else ""
            )
            what = "the ranks on {} are gone" if self.members else "cannot start ranks on {}"
            self.fail(cause or f"{what.format(host.name)}: {host.lost}")
            return
        for member in living:
            self._on_rank_event(member, m.Died(None, f"{host.name} is lost, as {host.lost}"))

    def fail(self, why: str, details: str = "") -> None:
        """The pool cannot go on. Everything that waits for it is told, and its processes end."""
        if self.broken:
            return
        advice = (
            ". The ranks' variables are gone, and any snapshots; start again with %nbdist restart "
            "or a new DevicePool"
        )
        self._shut(f"{why}{advice * bool(self.members)}\n{details}".strip())
        asyncio.get_running_loop().run_in_executor(None, self._end_processes)

    def _shut(self, why: str) -> None:
        self.broken = self.broken or why
        for member in self.members:
            member.ready = False
        if self._link is not None:
            self._link.close()
        if self._wiring is not None:
            self._wiring.release()
        self._hosts_changed.set()
        self.on_broken()

    def close(self) -> None:
        async def shut() -> None:
            self._shut("the pool is stopped")

        loop.schedule(shut()).result()
        self._end_processes()

    def _end_processes(self) -> None:
        if self._owner[0] is not self:
            return
        try:
            self.site.stop()
        finally:  # The stop button may end the wait. Keepers end when the controller does.
            if self.controller is not None:
                self.controller.stop()
            shutil.rmtree(self.folder, ignore_errors=True)
