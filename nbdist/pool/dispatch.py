"""The caller's side of a call: plan its names, pack it, hand it over, wait, and read the result.

Cells, `run` and `map` all go through here.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from nbdist.cluster import loop
from nbdist.cluster.roster import Roster
from nbdist.engine import tasks
from nbdist.errors import NbdistError, RankError, TransferError, interruption
from nbdist.names.names import Names
from nbdist.names.reads import Usage
from nbdist.output.console import Console
from nbdist.output.record import Record
from nbdist.output.transcript import Transcript
from nbdist.pool import waiting
from nbdist.pool.control import Control
from nbdist.pool.job import Job
from nbdist.pool.watching import Watchlist
from nbdist.supervisor import report
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.call import ANY_RANK, Call, Runs
from nbdist.supervisor.events import Cause, Order
from nbdist.supervisor.interface import Supervising
from nbdist.supervisor.supervisor import transfer_status
from nbdist.values.per_rank import PerRank
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.frozen import evolve
from nbdist.wire.parcel import Package, reporting

Finish = Callable[[PerRank[Any]], Any]
_OUTCOME_SECONDS = 0.5  # It comes after the call's output has been drawn.


class Dispatcher:
    def __init__(
        self, cluster: Roster, supervisor: Supervising, names: Names, *, last_call: int = 0
    ) -> None:
        self.names = names
        self.namespace = names.namespace
        self.supervisor = supervisor
        self.control = Control(cluster, supervisor, self._run_now, lambda: bool(names.jobs))
        self.watchlist = Watchlist()
        self._cluster = cluster
        self._ids = itertools.count(last_call + 1)

    def console(self, ranks: Sequence[int], show: Collection[int] | None = None) -> Transcript:
        """For a call whose output goes under the running cell."""
        return Transcript(Record(ranks, show), self.screen(ranks, show))

    def screen(self, ranks: Sequence[int], show: Collection[int] | None = None) -> Console:
        return Console(
            ranks,
            show=show,
            folder=self._cluster.folder,
            to_rank=lambda rank, message: loop.soon(self._cluster.tell, rank, message),
            call_later=loop.draw_later,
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
        console: Transcript | None = None,
        passes_local_rank: bool = False,
        keeps_failure: bool = False,
        solo: bool = False,
        now: bool = False,
        background: bool = False,
        reads: Iterable[str] = (),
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
        with _packing(console):
            common = Package(encoder.buffers())
        usage = usage_of(encoder, Usage(may_read=set(reads)))
        models = list(map(weakref.ref, encoder.models)) if passes_local_rank else []
        run = m.Run(
            0,
            passes_local_rank=passes_local_rank,
            has_models=bool(models),
            keeps_failure=keeps_failure,
            solo=solo,
        )
        runs: Runs = {
            rank: (run, (common, self._own_arguments(rank, own, usage)) if own else (common,))
            for rank in ranks
        }
        call = self.plan(
            runs, usage, console, given=given, timeout=timeout, now=now, background=background
        )

        def late_notes() -> list[str]:
            shapes = {shape for done in call.results.values() for shape in done.trained}
            self.names.trained_copies.add_arguments((model() for model in models), shapes)
            return call.late_notes()

        return evolve(call, late_notes=late_notes) if models else call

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
        console: Transcript,
        *,
        push: Sequence[str] = (),
        scatter: Sequence[str] = (),
        given: dict[str, Any] | None = None,
        timeout: float | None = None,
        unchanged: bool = False,
        now: bool = False,
        background: bool = False,
    ) -> Call:
        """Work out what the ranks need first. `unchanged` vouches that no notebook code has run."""
        if self._cluster.broken:
            raise NbdistError(self._cluster.broken)
        ranks = [rank for rank in runs if rank != ANY_RANK]
        now = self.would_look(now, background=background)
        with _packing(console):
            plan = self.names.plan(
                ranks,
                usage,
                push=push,
                scatter=scatter,
                given=given,
                unchanged=unchanged,
                is_look=now,
            )
        for note in plan.notes:
            console.note(note)
        runs = {
            r: (evolve(run, stamp=plan.stamp, reloading=plan.reloading, watch=plan.watch), p)
            for r, (run, p) in runs.items()
        }
        order = Order(
            next(self._ids),
            tuple(ranks),
            plan.stamp,
            plan.deaths,
            frozenset(plan.deliveries),
            any_rank=ANY_RANK in runs,
            timeout=timeout,
            noun="cell" if any(run.cell for run, _ in runs.values()) else "call",
            now=now,
            solo=any(run.solo for run, _ in runs.values()),
        )
        debugs = any(run.keeps_failure for run, _ in runs.values())
        return Call(
            order,
            runs,
            plan.deliveries,
            console,
            plan.reachable,
            plan.delivered,
            plan.ran,
            debugs,
            plan.late_notes,
        )

    def adopt(self) -> None:
        """Take over ranks that hold another notebook's names. It does not wait for a job."""
        self.names.adopt(self.control.introductions())

    def would_look(self, now: bool, *, background: bool = False) -> bool:
        """With no job, `now` means nothing. While one is paused, all but another job are looks."""
        return bool(self.names.jobs) and (now or (self.control.is_paused and not background))

    def pause(self, call: Call | None, paused: bool) -> None:
        """Returns when the job stands at a step boundary, or is free to leave it."""
        self.control.pause(paused, call)
        if not paused or not self.control.is_paused:
            return
        try:
            self.run(self.function_call(self._cluster.living(), tasks.nothing))
        except KeyboardInterrupt:
            self.control.pause(False, call)
            raise interruption("the job was not paused, and goes on") from None

    def start(self, call: Call) -> None:
        self._count_as_job(call)
        loop.soon(self.supervisor.submit, call)

    def _count_as_job(self, call: Call) -> None:
        if not (call.order.now or call.order.any_rank):
            self.names.jobs.add(stamp := call.order.stamp)
            call.outcome.add_done_callback(lambda _: self.names.jobs.discard(stamp))

    def stop(self, calls: Sequence[Call], cause: Cause) -> None:
        loop.soon(self.supervisor.stop, calls, cause)

    def start_and_wait(self, call: Call) -> Outcome:
        try:
            self.start(call)
            self.watchlist.add(call)
            return self.wait(call)
        except KeyboardInterrupt:  # It came before `wait` took over the stop button.
            loop.schedule(self.supervisor.stop_and_wait([call], Cause.BUTTON)).result()
            # The outcome tells of a rank that the stop replaced. A call never started has none.
            has_ended = futures.wait([call.outcome], _OUTCOME_SECONDS).done
            if has_ended and call.outcome.result().interrupted:
                return call.outcome.result()
            raise interruption(f"the {call.order.noun} was interrupted") from None

    def run(self, call: Call) -> PerRank[Any]:
        with self._listed(call):
            return self.result(call, self.start_and_wait(call))

    @contextlib.contextmanager
    def _listed(self, call: Call) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.names.call_raised()
            call.console.close()
            self.watchlist.end(call, error)
            raise
        call.console.close()
        self.watchlist.end(call, None)

    def _run_now(self, function: Callable[..., Any], *args: Any, **options: Any) -> PerRank[Any]:
        ranks = range(len(self._cluster.members))
        return self.run(self.function_call(ranks, function, args, now=True, **options))

    def submit(
        self,
        call: Call,
        finish: Finish = lambda values: values,
        after: Callable[[], None] = lambda: None,
    ) -> Job:
        """`after` runs however the call ends, before the job does."""

        job = Job()
        purpose = call.purpose and replace(call.purpose, background=True)
        call = replace(call, may_start=job.set_running_or_notify_cancel, purpose=purpose)
        try:
            self.start(call)
            return self._follow(job, call, finish, after, tells=call.order.noun == "cell")
        except KeyboardInterrupt:  # Nobody will get the job, so nobody else would stop it.
            self.stop([call], Cause.UNWANTED)
            raise

    def take_over(self, job: Job, call: Call, finish: Finish, *, tells: bool) -> Job:
        """For a call that an earlier kernel started."""
        self._count_as_job(call)
        return self._follow(job, call, finish, lambda: None, tells=tells)

    def _follow(
        self, job: Job, call: Call, finish: Finish, after: Callable[[], None], *, tells: bool
    ) -> Job:
        """With `tells`, an error is shown under this cell, since nobody may ever ask the job."""
        screen = self.screen(())

        def wait() -> Any:
            try:
                with self._listed(call):
                    return finish(self.result(call, self.wait(call, prompts=False)))
            except BaseException as error:
                if tells:
                    screen.error(f"{type(error).__name__}: {error}")
                raise
            finally:
                after()

        def drop_if_cancelled(_: object) -> None:
            if job.cancelled():
                self.stop([call], Cause.UNWANTED)

        job.add_done_callback(drop_if_cancelled)
        self.watchlist.add(call, job)
        stop = functools.partial(self.stop, [call], Cause.COMMAND)
        return job._follow(wait, stop, functools.partial(self.pause, call))

    def wait(self, call: Call, *, prompts: bool = True) -> Outcome:
        """The stop button interrupts the call, and waits for its ranks."""
        return waiting.wait(
            call,
            lambda: self.stop([call], Cause.BUTTON),
            lambda rank, text: loop.soon(self._cluster.tell, rank, m.Answer(text)),
            ask=prompts,
        )

    def result(self, call: Call, outcome: Outcome) -> PerRank[Any]:
        self.names.call_ended()
        for note in call.late_notes():
            call.console.note(note)
        sent = dict(call.values)
        call.values.clear()
        if outcome.results and not call.keeps_failure:
            stopped = [rank for rank, done in outcome.results.items() if done.failure]
            self.control.last_failed = list(dict.fromkeys([*report.causes(outcome), *stopped]))
        if text := report.unseen_failures(outcome):
            call.console.error(text)
        if error := report.error_of(outcome):
            if note := report.left_running(outcome):
                call.console.note(note)
            sent.clear()  # The error's traceback keeps this frame.
            raise error
        values = []
        for rank in outcome.ranks:
            try:
                values.append(codec.unpack(sent.pop(rank).open()) if rank in sent else None)
            except Exception as error:  # Unpickling runs users' code.
                kind = outcome.results[rank].value_type
                hint = (
                    "; %nbdist fetch brings the model in it"
                    if kind == "DistributedDataParallel"
                    else ""
                )
                raise RankError(
                    f"the result of rank {rank} ({kind}) cannot be rebuilt here: "
                    f"{type(error).__name__}: {error}{hint}",
                    [rank],
                ) from error
        return PerRank(values, outcome.ranks)


@contextlib.contextmanager
def _packing(console: Transcript) -> Iterator[None]:
    try:
        with reporting(lambda moved, total: console.status(transfer_status(moved, total))):
            yield
    except KeyboardInterrupt:  # To show our frames, IPython would hold on to the data in them.
        raise interruption("it was interrupted before anything was sent") from None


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
    usage.homes |= encoder.homes
    return usage
