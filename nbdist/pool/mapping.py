"""`map`: items go out in batches to whichever rank is free, and come back in input order.

All of it runs in the reader's thread, so a map that nobody reads starts nothing new.
"""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.cluster import loop
from nbdist.cluster.roster import Roster
from nbdist.engine import mapping
from nbdist.errors import (
    NbdistError,
    RankDiedError,
    RankError,
    TimeLimitError,
    clear_our_frames,
    interruption,
)
from nbdist.names.reads import Usage
from nbdist.pool.batching import BATCH_SECONDS, Pace
from nbdist.pool.dispatch import Dispatcher, usage_of
from nbdist.pool.progress import REDRAW_SECONDS, Progress
from nbdist.supervisor import report
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.call import ANY_RANK, Call, Runs
from nbdist.supervisor.events import Cause
from nbdist.supervisor.machine import Dropped
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.frozen import evolve
from nbdist.wire.parcel import Package
from nbdist.wire.snapshot import IMMUTABLE, snapshot

Item = tuple[Any, ...]
_PLAIN = IMMUTABLE | {str, bytes}
_SHARED_MODEL = (
    "an item changed the weights of {name}, and the next item on that rank starts from them. "
    "For independent trials, make the model in the function, or train a copy.deepcopy of it"
)
_SAME_NUMBERS = (
    "the function holds a random generator, and every rank gets a copy that draws the same "
    "numbers. If they should differ, make it in the function and seed it with the item"
)
_SOLO = m.Run(0, solo=True)


@dataclass(eq=False)
class _Batch:
    """Consecutive items. It waits, then has a `call`, then has `results` or an `error`."""

    start: int
    items: list[Item]
    deaths: int = 0
    suspect: bool = False  # One of its items ended a whole call, so each goes alone.
    package: Package | None = None  # Of one large item, which is packed as it is read.
    call: Call | None = None
    sent_bytes: int = 0
    results: list[Any] | None = None
    error: BaseException | None = None
    held_by: int | None = None  # The rank that holds the real exception behind `error`.

    @property
    def name(self) -> str:
        last = self.start + len(self.items) - 1
        return f"item {last}" if last == self.start else f"one of items {self.start}-{last}"


class Map:
    def __init__(
        self,
        cluster: Roster,
        dispatcher: Dispatcher,
        ranks: Sequence[int],
        items: Iterator[Item],
        *,
        total: int | None,
        retries: int,
        goes_on: bool,
        timeout: float | None,
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._ranks = tuple(ranks)
        self._source: Iterator[Item] | None = items
        self._retries = retries
        self._goes_on = goes_on  # An item's error is its result.
        self._timeout = timeout
        self._key = uuid.uuid4().hex
        self._console = dispatcher.console(ranks)
        self._pace = Pace(len(ranks))
        self._batches: list[_Batch] = []  # All that is not yet read, in input order.
        self._cancelled: list[Call] = []
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._usage = Usage(on_any_rank=True)
        self._deaths = 0  # The ranks had the function and its names after this many.
        self._taken = 0
        self._progress = Progress(self._console, total)

    def start(self, function: Callable[..., Any], seed: int | None) -> Generator[Any]:
        """Send the function and the first items now, and return the results' iterator."""
        results = self._results(function, seed)
        next(results)
        return results

    def _results(self, function: Callable[..., Any], seed: int | None) -> Generator[Any]:
        try:
            install: Any = (mapping.install, [self._key, function, seed, self._goes_on], {})
            encoder = self._encode(install, {"the function": function})
            self._installer = Package(encoder.buffers())
            if len(self._ranks) > 1 and encoder.has_random_generator():
                self._console.note(_SAME_NUMBERS)
            del encoder  # It holds all that the function does.
            self._dispatcher.result(*self._install())
            self._top_up()
            yield None
            while self._batches:
                yield from self._next_results()
        except GeneratorExit:  # The collector may close it in any thread, so this cannot wait.
            self._cancel(self._batches)
            raise
        except BaseException as error:
            if isinstance(error, NbdistError):  # IPython shows our frames in any other.
                clear_our_frames(error)
            self._dispatcher.names.call_raised()
            self._stop(Cause.TIME_LIMIT if isinstance(error, TimeLimitError) else Cause.UNWANTED)
            if isinstance(error, KeyboardInterrupt):
                raise interruption("the map was interrupted") from None
            raise
        finally:
            self._batches.clear()
            self._source, self._installer = None, Package(())
            loop.soon(self._cluster.tell_living, m.Forget(self._key))
            self._console.close()

    def _next_results(self) -> list[Any]:
        while True:
            self._collect()
            first = self._batches[0]
            if first.error is not None:
                raise self._failure(first)
            if first.results is not None:
                del self._batches[0]
                self._top_up()
                self._show_progress()
                return first.results
            self._top_up()
            self._show_progress()
            self._check_time()
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=REDRAW_SECONDS)

    def _check_time(self) -> None:
        if self._timeout and self._progress.seconds > self._timeout:
            text = f"the map was interrupted at its time limit of {self._timeout:g} s"
            raise TimeLimitError(text) from None

    # Sending

    def _encode(self, value: Any, named: dict[str, Any]) -> codec.Encoder:
        encoder = codec.encode(value, named, self._dispatcher.namespace)
        usage_of(encoder, self._usage)
        return encoder

    def _install(self) -> tuple[Call, Outcome]:
        """Give every rank the function, and the names that it and the items read."""
        self._installed = self._usage.reads | self._usage.may_read
        runs: Runs = dict.fromkeys(self._ranks, (_SOLO, (self._installer,)))
        call = self._dispatcher.plan(runs, self._usage, self._console, timeout=self._timeout)
        # These are known only now that it is planned.
        names = codec.pack({"names": call.names, "reads": self._installed}, "the names")
        call = replace(
            call, runs={r: (run, (*sent, names)) for r, (run, sent) in call.runs.items()}
        )
        self._deaths = call.order.deaths
        return call, self._dispatcher.start_and_wait(call)

    def _install_again(self) -> None:
        while True:
            call, outcome = self._install()
            left = tuple(rank for rank in self._ranks if rank not in outcome.vacant)
            if outcome.deaths and not outcome.ranks and left:
                # A rank that died while idle costs no item anything.
                self._ranks = left
                self._console.note(report.describe_deaths(outcome.deaths))
            elif not isinstance(outcome.error, Dropped):
                self._dispatcher.result(call, outcome)
                return

    def _top_up(self) -> None:
        unfinished = sum(batch.call is not None for batch in self._batches)
        unread = sum(batch.results is not None for batch in self._batches)
        for position in range(len(self._batches) + 2 * len(self._ranks)):
            if position and not self._pace.has_room(unfinished, unread):
                return
            if position == len(self._batches) and not self._take():
                return
            batch = self._batches[position]
            if batch.error is not None:
                return
            if batch.call is None and batch.results is None:
                self._split(batch, 1 if batch.suspect else self._pace.batch_size)
                self._send(batch)
                unfinished += 1

    def _take(self) -> bool:
        """Add a batch from the input, without waiting long for a slow one to fill it."""
        if self._source is None:
            return False
        items: list[Item] = []
        room, deadline = mapping.BATCH_BYTES, time.monotonic() + BATCH_SECONDS
        last = []
        try:
            for _ in range(self._pace.batch_size):
                item = next(self._source)
                if not IMMUTABLE.issuperset(map(type, item)):
                    index = self._taken + len(items)
                    item, size = self._as_it_is_now(item, index)
                    if size >= mapping.BATCH_BYTES:
                        last = [_Batch(index, [()], package=self._pack(index, [item]))]
                        break
                    room -= size
                items.append(item)
                if room <= 0 or time.monotonic() > deadline:
                    break
        except StopIteration:
            self._source = None
        except Exception as error:  # As from the built-in map, it comes after the earlier results.
            self._source, last = None, [_Batch(self._taken + len(items), [], error=error)]
        # The last items are dealt out, since the first may have been far quicker than they are.
        share = max(1, math.ceil(len(items) / (len(self._ranks) if self._source is None else 1)))
        starts = range(0, len(items), share)
        taken = [*(_Batch(self._taken + at, items[at : at + share]) for at in starts), *last]
        self._batches += taken
        self._taken += (count := sum(len(batch.items) for batch in taken))
        return bool(count)

    def _as_it_is_now(self, item: Item, index: int) -> tuple[Item, int]:
        """The input may change one object for each item, and the items of a batch may share one."""
        if _PLAIN.issuperset(map(type, item)):
            return item, sum(map(sys.getsizeof, item))
        named = {f"item {index}": item[0] if len(item) == 1 else item}
        return snapshot(item, lambda: self._encode(item, named), mapping.BATCH_BYTES)

    def _split(self, batch: _Batch, size: int) -> _Batch | None:
        """Cut it to `size` items. The rest, if any, follow as a batch of their own."""
        if len(batch.items) <= size:
            return None
        rest = _Batch(batch.start + size, batch.items[size:], batch.deaths, batch.suspect)
        del batch.items[size:]
        self._batches.insert(self._batches.index(batch) + 1, rest)
        return rest

    def _pack(self, start: int, items: list[Item]) -> Package:
        run: Any = (mapping.run_batch, [self._key, start, items], {})
        return Package(codec.encode(run, {}, self._dispatcher.namespace).buffers())

    def _send(self, batch: _Batch) -> None:
        self._check_time()
        package = batch.package or self._pack(batch.start, batch.items)
        has_new_names = self._installed != self._usage.reads | self._usage.may_read
        if has_new_names or self._deaths != self._dispatcher.names.deaths:
            self._install_again()
        runs: Runs = {ANY_RANK: (_SOLO, (package,))}
        # The time limit here is for when nobody is reading.
        call = self._dispatcher.plan(
            runs, Usage(), self._console, timeout=self._timeout, unchanged=True
        )
        order = evolve(call.order, ranks=self._ranks, deaths=self._deaths)
        batch.call = evolve(call, order=order, inbox=self._inbox)
        batch.sent_bytes = package.parcel.size
        self._dispatcher.start(batch.call)

    # Receiving

    def _collect(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()
        for batch in list(self._batches):
            if batch.call is not None and batch.call.outcome.done():
                call, batch.call = batch.call, None
                self._receive(batch, call)
        for position, batch in enumerate(self._batches):
            if batch.error is not None:
                self._source = None
                self._cancel(self._batches[position + 1 :])
                del self._batches[position + 1 :]
                break

    def _receive(self, batch: _Batch, call: Call) -> None:
        ended = call.outcome.result()
        try:
            outcome: mapping.Outcome = self._dispatcher.result(call, ended)[0]
        except Dropped:
            return
        except (TimeLimitError, KeyboardInterrupt):  # One call's time limit stops the others too.
            self._check_time()
            raise
        except NbdistError as error:
            if isinstance(error, RankDiedError) and not ended.ranks:  # It never started.
                self._deaths = -1
            else:
                self._lose(batch, error, next((d.item for d in ended.deaths.values()), None))
            return
        (rank,) = ended.ranks
        for name in outcome.trained:
            self._console.note(_SHARED_MODEL.format(name=name))
        for index, failure in outcome.errors.items():
            outcome.results[index - batch.start] = report.item_error(index, rank, failure)
            self._progress.count_failure(f"item {index}", f"{failure.kind}: {failure.message}")
        failed: _Batch | None = batch
        if count := len(outcome.results):
            value = ended.results[rank].value
            size = batch.sent_bytes * count // len(batch.items) + (value.size if value else 0)
            self._pace.learn(count, outcome.seconds, size)
            self._progress.finished += count
            failed = self._split(batch, count)
            batch.results, batch.items, batch.package = outcome.results, [], None
        if outcome.failure and failed is not None:
            self._split(failed, 1)
            failed.held_by = rank
            failed.error = _naming(
                failed, RankError(f"rank {rank} raised {outcome.failure}", [rank])
            )

    def _lose(self, batch: _Batch, error: NbdistError, culprit: int | None) -> None:
        """The batch's whole call has failed. `culprit` is the item that its rank died in."""
        retries = isinstance(error, RankDiedError) and batch.deaths < self._retries
        if culprit is not None and 0 <= culprit - batch.start < len(batch.items):
            if culprit > batch.start:  # The items before it are run again.
                batch = self._split(batch, culprit - batch.start) or batch
            self._split(batch, 1)
        if retries:
            batch.deaths, batch.suspect = batch.deaths + 1, True
            self._console.note(f"{batch.name} is tried again, as {error}")
        elif not (self._goes_on and isinstance(error, RankError)):
            batch.error = _naming(batch, error)
        elif len(batch.items) > 1:
            batch.suspect = True
        else:
            self._progress.count_failure(batch.name, str(error))
            self._progress.finished += 1
            batch.results, batch.items = [_naming(batch, error).with_traceback(None)], []

    def _failure(self, batch: _Batch) -> BaseException:
        assert batch.error is not None
        if batch.held_by is not None:
            self._stop()
            call = self._dispatcher.function_call(
                [ANY_RANK], mapping.raise_failure, [self._key], console=self._console
            )
            call = replace(call, order=replace(call.order, ranks=(batch.held_by,)))
            try:
                self._dispatcher.result(call, self._dispatcher.start_and_wait(call))
            except RankError as error:
                return _naming(batch, error)
            except Dropped:
                pass
        return batch.error

    def _show_progress(self) -> None:
        if self._progress.is_due:
            remarks = []
            if self._batches and (failed := self._batches[-1]).error is not None and failed.items:
                remarks.append(f"{failed.name} failed; waiting for the items before it")
            if silent := self._dispatcher.supervisor.standing.silent:
                remarks.append(report.describe_silence(silent))
            self._progress.draw(remarks)

    # Ending

    def _cancel(self, batches: list[_Batch], cause: Cause = Cause.UNWANTED) -> None:
        self._cancelled += [batch.call for batch in batches if batch.call is not None]
        for batch in batches:
            batch.call = None
        self._dispatcher.stop(list(self._cancelled), cause)

    def _stop(self, cause: Cause = Cause.UNWANTED) -> None:
        """Cancel what is under way, and wait until it has stopped."""
        self._cancel(self._batches, cause)
        while self._cancelled:
            self._dispatcher.wait(self._cancelled.pop())


def _naming(batch: _Batch, error: NbdistError) -> NbdistError:
    if isinstance(error, RankError):
        advice = "\nretries=1 would try it again." if isinstance(error, RankDiedError) else ""
        error.args = (f"{batch.name} failed: {error}{'' if batch.deaths else advice}",)
    return error
