"""The daemon's calls. Each is whole here, so it runs on whatever becomes of its kernel."""

from __future__ import annotations

import asyncio
import functools
import queue
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.errors import TransferError
from nbdist.names.surroundings import setting_now
from nbdist.output.record import Record
from nbdist.output.transcript import Transcript
from nbdist.pool.named.channel import Channel, HungUp
from nbdist.pool.named.log import Log
from nbdist.supervisor import report
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.call import Call, Purpose
from nbdist.supervisor.events import Cause, Order
from nbdist.supervisor.supervisor import Supervisor
from nbdist.wire import messages as m

_BACKLOG_BYTES = 256 << 20
_MISSED = "this kernel fell behind, and missed some output; nbdist logs has all of it"


@dataclass(eq=False)
class _Kept:
    call: Call
    kernel: Channel  # Who hears of it.
    began: bool = False
    released: bool = False
    ended: bool = False
    reported: bool = False  # A kernel has had its outcome.
    is_job: bool = False  # Someone may want to see it again.
    prompting: set[int] = field(default_factory=set)

    @property
    def passes_on(self) -> bool:
        """Whether it is the user's own, and of use to another kernel."""
        return self.call.purpose is not None and not self.call.order.now

    def send(self, name: str, *args: Any) -> None:
        """In line with the output, which comes from another thread."""
        loop.soon(self.kernel.tell, name, self.call.order.id, *args)


class Custody:
    """It belongs to the IO loop."""

    def __init__(self, cluster: Cluster, log: Log, *, sees_whole_group: bool) -> None:
        self.supervisor = Supervisor(cluster, self._on_death, sees_whole_group=sees_whole_group)
        self.last_call = self._stamp = 0
        self._folders: dict[int, str | None] = dict.fromkeys(
            range(len(cluster.members)), setting_now().cwd
        )
        self._cluster = cluster
        self._log = log
        self._kernel: Channel | None = None
        self._mirrored: object = None
        self._kept: dict[int, _Kept] = {}
        self._transcripts: WeakValueDictionary[str, Transcript] = WeakValueDictionary()
        self._assigned: defaultdict[int, set[str]] = defaultdict(set)

    @property
    def cwd(self) -> str | None:
        """The ranks' working folder, if they agree."""
        folders = set(self._folders.values())
        return folders.pop() if len(folders) == 1 else None

    @property
    def open(self) -> list[Call]:
        return [kept.call for kept in self._kept.values() if not kept.ended]

    @property
    def last_job(self) -> Call | None:
        jobs = [kept.call for kept in self._kept.values() if kept.released and kept.is_job]
        return jobs[-1] if jobs else None

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        cluster, supervisor = self._cluster, self.supervisor
        return {
            "submit": self._submit,
            "stop": lambda ids, cause: supervisor.stop(self._calls(ids), cause),
            "stop_and_wait": self._stop_and_wait,
            "pause": self._pause,
            "metrics": lambda known: supervisor.switchboard.metrics[known:],
            "ask": cluster.ask,
            "ask_keeper": cluster.ask_keeper,
            "tell": self._tell,
        }

    def mirror(self) -> None:
        """Bring the kernel's copy of the pool's state up to date."""
        cluster = self._cluster
        members, hosts = map(replace, cluster.members), map(replace, cluster.hosts)
        now = (list(members), list(hosts), cluster.broken, self.supervisor.standing)
        if self._kernel and now != self._mirrored:
            self._mirrored = now
            self._kernel.tell("mirror", *now)

    # Kernels come and go

    def hand_over(self, kernel: Channel) -> None:
        """Give it the users' calls: those that are open, unreported, or the last job."""
        self._kernel, self._mirrored = kernel, None
        self.mirror()
        for kept in self._kept.values():
            if kept.passes_on:
                call, key, kept.kernel = kept.call, kept.call.console.key, kernel
                about = (call.order, call.purpose, key, kept.reported)
                inherit = functools.partial(loop.soon, kernel.tell, "inherit", *about)
                call.console.follow(_Relay(kernel, key, inherit))
                for name, happened in (("began", kept.began), ("ended", kept.ended)):
                    if happened:
                        kept.send(name)
                if kept.released:
                    loop.soon(self._report, kept, kernel, call.outcome.result())

    def kernel_left(self) -> None:
        """Maps and looks end, since only their kernel could use them."""
        self._kernel = None
        for kept in self._kept.values():
            kept.is_job |= kept.passes_on and not kept.reported
            while kept.prompting:
                self._cluster.tell(kept.prompting.pop(), m.Answer(None))
        if calls := [call for call in self.open if call.order.any_rank or call.order.now]:
            self.supervisor.stop(calls, Cause.UNWANTED)
        self._cluster.tell_living(m.Forget(None))

    # What the kernel asks

    def _submit(self, order: Order, key: str, record: Record, parts: dict[str, Any]) -> None:
        def began() -> bool:
            kept.began = True
            kept.send("began")
            loop.soon(self.mirror)
            return True

        def delivered(rank: int, receipt: m.Receipt) -> None:
            if (move := moves[rank]) and move.cwd:
                self._folders[rank] = move.cwd
            kept.send("delivered", rank, receipt)

        def ran(rank: int, done: m.Done) -> None:
            self._assigned[rank] |= done.names.assigned
            kept.send("ran", rank, done)

        assert self._kernel is not None
        self.last_call, self._stamp = max(self.last_call, order.id), max(self._stamp, order.stamp)
        moves = {rank: d.surroundings for rank, (d, _) in parts["deliveries"].items()}
        call = Call(
            order,
            console=self._transcript(key, record, parts["purpose"]),
            names=frozenset(),
            on_receipt=delivered,
            on_done=ran,
            may_start=began,
            on_end=lambda: self._ended(kept),
            inbox=_Inbox(lambda rank, prompt: loop.soon(self._prompted, kept, rank, prompt)),
            **parts,
        )
        kept = self._kept[order.id] = _Kept(call, self._kernel)
        call.outcome.add_done_callback(lambda _: loop.soon(self._released, kept))
        self.supervisor.submit(call)

    def _transcript(self, key: str, record: Record, purpose: Purpose | None) -> Transcript:
        assert self._kernel is not None
        if (transcript := self._transcripts.get(key)) is None:
            log = functools.partial(self._log.add, key, purpose.title if purpose else "a call")
            transcript = Transcript(record, _Relay(self._kernel, key), key=key, log=log)
            self._transcripts[key] = transcript
        return transcript

    def _calls(self, ids: list[int] | None) -> list[Call] | None:
        return None if ids is None else [call for call in self.open if call.order.id in ids]

    async def _stop_and_wait(self, ids: list[int] | None, cause: Cause) -> None:
        await self.supervisor.stop_and_wait(self._calls(ids), cause)
        self.mirror()

    async def _pause(self, ids: list[int] | None, paused: bool) -> None:
        for call in [None] if ids is None else self._calls(ids) or []:
            await self.supervisor.pause(call, paused)
        self.mirror()

    def _tell(self, rank: int, request: m.Request[Any]) -> None:
        for kept in self._kept.values() if isinstance(request, m.Answer) else ():
            kept.prompting.discard(rank)
        self._cluster.tell(rank, request)

    # What the supervisor says

    def _on_death(self, rank: int) -> m.MarkLost:
        if self._kernel:
            loop.soon(self._kernel.tell, "rank_lost", rank)
        self._folders[rank] = setting_now().cwd
        return m.MarkLost(frozenset(self._assigned.pop(rank, ())), self._stamp)

    def _prompted(self, kept: _Kept, rank: int, prompt: m.Prompt) -> None:
        if kept.kernel is self._kernel:
            kept.prompting.add(rank)
            kept.send("prompted", rank, prompt)
        else:
            self._cluster.tell(rank, m.Answer(None))

    def _released(self, kept: _Kept) -> None:
        call, outcome = kept.call, kept.call.outcome.result()
        kept.released = True
        if call.purpose:
            kept.is_job |= kept.passes_on and call.purpose.is_job(time.time())
            loop.draw(self._log_ending, kept, call.purpose.title, outcome)
        self._report(kept, kept.kernel, outcome)
        self._tidy()

    def _report(self, kept: _Kept, kernel: Channel, outcome: Outcome) -> None:
        def answered(answer: asyncio.Future[None]) -> None:
            error = answer.exception()
            if error and not isinstance(error, HungUp):
                failed = TransferError(f"the result could not be taken from the pool: {error}")
                kernel.tell("released", replace(outcome, error=failed), {})
            kept.reported |= not error
            self._tidy()

        self.mirror()
        kernel.ask("released", outcome, dict(kept.call.values)).add_done_callback(answered)

    def _ended(self, kept: _Kept) -> None:
        kept.ended = True
        kept.prompting.clear()
        kept.send("ended")
        self._tidy()

    def _tidy(self) -> None:
        """Of the calls that are over, keep those that nobody has heard of, and the last job."""
        over = [kept for kept in self._kept.values() if kept.ended and kept.released]
        last_job = [kept for kept in over if kept.is_job and kept.call.outcome.result().ranks][-1:]
        for kept in over:
            if kept not in last_job and (kept.reported or not kept.passes_on):
                del self._kept[kept.call.order.id]

    def _log_ending(self, kept: _Kept, title: str, outcome: Outcome) -> None:
        kept.call.console.close()
        if error := report.text_of(outcome):
            self._log.heading(f"{title} failed\n{error}")
        elif kept.is_job:
            self._log.heading(f"{title} finished")


class _Inbox(queue.SimpleQueue[tuple[int, m.Prompt] | None]):
    def __init__(self, on_prompt: Callable[[int, m.Prompt], None]) -> None:
        self._on_prompt = on_prompt

    def put(self, item: tuple[int, m.Prompt] | None, *_: Any, **__: Any) -> None:
        if item is not None:
            self._on_prompt(*item)


class _Relay:
    """Follows a transcript for the kernel, which flushes and closes its own."""

    def __init__(
        self, kernel: Channel, key: str, catch_up: Callable[[Record], None] = lambda record: None
    ) -> None:
        self._kernel = kernel
        self._key = key
        self._catch_up = catch_up
        self._is_behind = False

    def catch_up(self, record: Record) -> None:
        self._catch_up(record)

    def receive(self, rank: int, event: m.Shown) -> None:
        if self._kernel.is_open:
            was_behind, self._is_behind = self._is_behind, self._kernel.backlog > _BACKLOG_BYTES
            if not self._is_behind:
                self._send("receive", rank, event)
            elif not was_behind:
                self.note(_MISSED)

    def note(self, text: str) -> None:
        self._send("note", text)

    def error(self, text: str) -> None:
        self._send("error", text)

    def status(self, text: str | None) -> None:
        self._send("status", text)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _send(self, method: str, *args: Any) -> None:
        loop.soon(self._kernel.tell, "show", self._key, method, args)
