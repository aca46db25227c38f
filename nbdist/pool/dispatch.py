"""The caller's side of a call: plan its names, pack it, hand it over, wait, and read the result.

Cells, `run` and `map` all go through here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.cluster.sites import LocalSite
from nbdist.errors import NbdistError, RankError, TransferError, interruption
from nbdist.names import surroundings
from nbdist.names.names import Names
from nbdist.names.reads import Usage
from nbdist.output.console import Console
from nbdist.pool import waiting
from nbdist.pool.job import Job
from nbdist.supervisor import report
from nbdist.supervisor.call import ANY_RANK, Call
from nbdist.supervisor.supervisor import Supervisor, transfer_status
from nbdist.values.per_rank import PerRank
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.parcel import Package, reporting

Runs = dict[int, tuple[m.Run, tuple[Package, ...]]]


class Dispatcher:
    def __init__(self, cluster: Cluster, setting: surroundings.Setting) -> None:
        local = isinstance(cluster.site, LocalSite)
        self.names = Names(len(cluster.members), setting, local=local)
        self.namespace = self.names.namespace
        self.supervisor = Supervisor(cluster, self.names.rank_lost)
        self.last_failed: list[int] = []  # Ranks that hold a failure's frames, the cause first.
        self._cluster = cluster

    def console(self, ranks: Sequence[int], show: Collection[int] | None = None) -> Console:
        return Console(
            ranks,
            show=show,
            folder=self._cluster.folder,
            to_rank=lambda rank, message: loop.soon(self._cluster.tell, rank, message),
            call_later=loop.later,
        )

    def function_call(
        self,
        ranks: Sequence[int],
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        given: dict[str, Any] | None = None,
        timeout: float | None = None,
        console: Console | None = None,
        passes_local_rank: bool = False,
        keeps_failure: bool = False,
    ) -> Call:
        """A call of `function(*args, **kwargs)`, where a PerRank gives each rank its own item.

        With `ranks=[ANY_RANK]`, names that code in the arguments reads are not sent.
        """
        arguments: dict[int | str, Any] = dict([*enumerate(args), *(kwargs or {}).items()])
        own = {place: v for place, v in arguments.items() if isinstance(v, PerRank)}
        plain = {place: None if place in own else v for place, v in arguments.items()}
        names = {_argument_name(place): value for place, value in plain.items()}
        positional = [plain.pop(index) for index in range(len(args))]
        named = {"the function": function, **names}
        encoder = codec.encode((function, positional, plain), named, self.namespace)
        console = console or self.console(ranks)
        with _showing_progress(console):
            common = Package(encoder.buffers())
        usage = usage_of(encoder)
        runs: Runs = {}
        for rank in ranks:
            packages = (common, self._own_arguments(rank, own, usage)) if own else (common,)
            runs[rank] = (
                m.Run(0, passes_local_rank=passes_local_rank, keeps_failure=keeps_failure),
                packages,
            )
        return self.plan(runs, usage, console, given=given, timeout=timeout)

    def _own_arguments(
        self, rank: int, own: dict[int | str, PerRank[Any]], usage: Usage
    ) -> Package:
        for place, values in own.items():
            if rank not in values.by_rank:
                raise TransferError(
                    f"{_argument_name(place)} is a PerRank with no item for rank {rank}; "
                    "choose ranks with pool.options, or send list(x)"
                )
        items = {place: values.by_rank[rank] for place, values in own.items()}
        names = {_argument_name(place): item for place, item in items.items()}
        encoder = codec.encode(items, names, self.namespace)
        usage_of(encoder, usage)
        return Package(encoder.buffers())

    def plan(
        self,
        runs: Runs,
        usage: Usage,
        console: Console,
        *,
        push: Sequence[str] = (),
        scatter: Sequence[str] = (),
        given: dict[str, Any] | None = None,
        timeout: float | None = None,
        unchanged: bool = False,
    ) -> Call:
        """Work out what the ranks need first. `unchanged` vouches that no notebook code has run."""
        if self._cluster.broken:
            raise NbdistError(self._cluster.broken)
        ranks = [rank for rank in runs if rank != ANY_RANK]
        with _showing_progress(console):
            plan = self.names.plan(
                ranks, usage, push=push, scatter=scatter, given=given, unchanged=unchanged
            )
        for note in plan.notes:
            console.note(note)
        runs = {
            r: (replace(run, stamp=plan.stamp, autoreload=plan.autoreload), p)
            for r, (run, p) in runs.items()
        }
        call = Call(runs, console, plan.deaths, plan.deliveries, names=plan.reachable)
        call.timeout, call.stamp = timeout, plan.stamp
        call.on_receipt, call.on_done = plan.delivered, plan.ran
        return call

    def start(self, call: Call) -> Call:
        if not call.is_shared_out and any(
            not c.is_shared_out for c in list(self.supervisor.active)
        ):
            call.console.note(
                "queued behind work that is still running; %nbdist interrupt stops it"
            )
        loop.soon(self.supervisor.submit, call)
        return call

    def start_and_wait(self, call: Call) -> None:
        try:
            self.wait(self.start(call))
        except KeyboardInterrupt:  # It came before `wait` took over the stop button.
            self.interrupt()
            raise interruption(f"the {call.noun} was interrupted") from None

    def run(self, call: Call) -> PerRank[Any]:
        try:
            self.start_and_wait(call)
            return self.result(call)
        finally:
            call.console.close()

    def submit(
        self, call: Call, finish: Callable[[PerRank[Any]], Any] = lambda values: values
    ) -> Job:
        def wait() -> Any:
            try:
                self.wait(call, prompts=False)
                return finish(self.result(call))
            except BaseException as error:
                if call.noun == "cell":  # Nobody may ever ask the job.
                    call.console.error(f"{type(error).__name__}: {error}")
                raise
            finally:
                call.console.close()

        def interrupt() -> None:
            loop.soon(self.supervisor.interrupt, call)

        job = Job()
        call.may_start = job.set_running_or_notify_cancel
        try:
            self.start(call)
            return job._follow(wait, interrupt)
        except KeyboardInterrupt:  # Nobody will get the job, so nobody else would stop it.
            interrupt()
            raise

    def wait(self, call: Call, *, prompts: bool = True) -> None:
        """Until the call is over. The stop button interrupts the ranks, and waits for them."""
        waiting.wait(
            call,
            lambda: loop.soon(self.supervisor.interrupt),
            lambda rank, text: loop.soon(self._cluster.tell, rank, m.Answer(text)),
            ask=prompts,
        )

    def interrupt(self) -> None:
        """Stop everything, and return once it has stopped or is known to be stuck."""
        loop.schedule(self.supervisor.interrupt_and_wait()).result()

    def result(self, call: Call) -> PerRank[Any]:
        self.names.call_ended()
        buffers, call.values = call.values, {}
        error = report.error_of(call)
        if call.results and not any(run.keeps_failure for run, _ in call.runs.values()):
            stopped = [rank for rank, done in call.results.items() if done.failure]
            self.last_failed = list(dict.fromkeys([*report.causes(call), *stopped]))
        if call.ended:  # Its error's traceback may keep the call alive for long.
            call.deliveries.clear()
            call.runs = {rank: (run, ()) for rank, (run, _) in call.runs.items()}
        if error is not None:
            raise error
        values = []
        for rank in call.ranks:
            try:
                values.append(codec.unpack(buffers.pop(rank)) if rank in buffers else None)
            except Exception as error:  # Unpickling runs users' code.
                kind = call.results[rank].value_type
                hint = "; return its .module" if kind == "DistributedDataParallel" else ""
                raise RankError(
                    f"the result of rank {rank} ({kind}) cannot be rebuilt here: "
                    f"{type(error).__name__}: {error}{hint}",
                    [rank],
                ) from error
        return PerRank(values, call.ranks)


def _showing_progress(console: Console) -> AbstractContextManager[None]:
    return reporting(lambda moved, total: console.status(transfer_status(moved, total)))


def _argument_name(place: int | str) -> str:
    return f"args[{place}]" if isinstance(place, int) else place


def usage_of(encoder: codec.Encoder, usage: Usage | None = None) -> Usage:
    """What the code in an encoded value uses."""
    usage = usage or Usage()
    usage.reads |= encoder.reads
    usage.may_read |= encoder.named_classes
    usage.later_reads |= encoder.reads
    usage.writes |= encoder.writes
    usage.words |= encoder.words
    return usage
