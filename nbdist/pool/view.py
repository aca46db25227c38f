"""Calls on some or all of a pool's ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import keyword
import math
import numbers
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from nbdist.cluster.roster import Roster
from nbdist.devices.selection import parse_ranks
from nbdist.engine import tasks
from nbdist.engine.mapping import Stages
from nbdist.errors import SpecError
from nbdist.values.durations import to_seconds
from nbdist.values.per_rank import PerRank
from nbdist.values.split import split
from nbdist.wire.frozen import evolve

if TYPE_CHECKING:  # These are imported later, so that a pool's processes can start sooner.
    from nbdist.pool.dispatch import Dispatcher, Finish
    from nbdist.pool.fetching import Fetcher
    from nbdist.pool.job import Job
    from nbdist.pool.memory import Row
    from nbdist.supervisor.call import Call

_STACKED = (
    "feed_parallel took each list of arrays for samples, and stacked it. If it holds a batch's "
    "fields, as a DataLoader gives them, make it a tuple: the ranks are weighted by their samples"
)


class View:
    """What `pool.options(...)` returns. A pool is the view of all its ranks, with no time limit."""

    def __init__(
        self,
        cluster: Roster,
        dispatcher: Dispatcher,
        ranks: tuple[int, ...],
        timeout: float | None,
        solo: bool = False,
        now: bool = False,
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._control = dispatcher.control
        self._ranks = ranks
        self._timeout = timeout
        self._solo = solo
        self._now = now

    def options(
        self,
        *,
        ranks: str | int | Iterable[int] | None = None,
        timeout: float | str | timedelta | None = None,
        solo: bool | None = None,
        now: bool | None = None,
    ) -> View:
        """The same pool, limited to `ranks`, or with calls interrupted after `timeout`.

        With `solo`, each rank runs a call in a world of one, as it does the items of a map.
        With `now`, calls run between two training steps of a job, and do not queue behind it.
        """
        limit = self._timeout
        if timeout is not None:
            limit = None if timeout == math.inf else to_seconds(timeout)
        chosen = self._ranks if ranks is None else parse_ranks(ranks, len(self._cluster.members))
        return View(
            self._cluster,
            self._dispatcher,
            chosen,
            limit,
            self._solo if solo is None else solo,
            self._now if now is None else now,
        )

    def memory(self) -> list[Row]:
        """What holds each rank's memory, as rows that add up to each device's total."""
        return self._control.memory(self._ranks)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PerRank[Any]:
        """Call `fn(local_rank, *args, **kwargs)` on each rank, and return the results."""
        return self._dispatcher.run(self._with_local_rank(fn, args, kwargs))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job:
        """Like `run`, but return a `Job` at once."""
        return self._dispatcher.submit(self._with_local_rank(fn, args, kwargs, background=True))

    def _with_local_rank(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, background: bool = False
    ) -> Call:
        from nbdist.supervisor.call import Purpose

        _check_function(fn)
        call = self._dispatcher.function_call(
            self._ranks,
            fn,
            args,
            kwargs,
            timeout=self._timeout,
            passes_local_rank=True,
            solo=self._solo,
            now=self._now,
            background=background,
        )
        return evolve(call, purpose=Purpose(f"{getattr(fn, '__name__', type(fn).__name__)}()"))

    def map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        seed: int | None = None,
        retries: int = 0,
        errors: Literal["raise", "return"] = "raise",
    ) -> Iterator[Any]:
        """Like the built-in `map`, with each item on whichever rank is free.

        Each runs in a world of one. With `seed`, random draws depend only on it and the item's
        index. An item whose rank died is tried again up to `retries` times. With
        `errors="return"`, an item that fails gives its exception, and the others go on.
        """
        _check_function(fn)
        if not iterables:
            raise TypeError("map needs something to iterate over; pool.run calls fn on each rank")
        if errors not in ("raise", "return"):
            raise SpecError(f'errors is "raise" or "return", not {errors!r}')
        lengths = [len(items) for items in iterables if isinstance(items, Sized)]
        items = zip(*iterables, strict=False)
        total = min(lengths, default=None)
        return self._map(fn, items, total, seed, retries, goes_on=errors == "return")

    def _map(
        self,
        fn: Any,
        items: Iterator[Any],
        total: int | None,
        seed: int | None,
        retries: int = 0,
        *,
        goes_on: bool = False,
    ) -> Generator[Any]:
        from nbdist.pool.mapping import Map

        seed = None if seed is None else _count("seed", seed)
        if self._dispatcher.would_look(self._now):
            raise SpecError("a map cannot run in the middle of a job; use run, or wait for its end")
        return Map(
            self._cluster,
            self._dispatcher,
            self._ranks,
            items,
            total=total,
            retries=_count("retries", retries),
            goes_on=goes_on,
            timeout=self._timeout,
        ).start(fn, seed)

    def map_reduce(
        self,
        f: Callable[..., Any],
        reduction: Callable[[Any, Any], Any],
        initial_value: Any,
        host_to_device_transfer_function: Callable[..., Any] | None = None,
        device_to_host_transfer_function: Callable[[Any], Any] | None = None,
        args_list: Iterable[Sequence[Any]] | None = None,
        kwargs_list: Iterable[Mapping[str, Any]] | None = None,
        number_of_batches: int | None = None,
        *,
        seed: int | None = None,
    ) -> Any:
        """Call `f(*args_list[i], **kwargs_list[i])` on the ranks, and fold here in input order.

        With neither list, `f()` is called `number_of_batches` times. On the rank,
        `host_to_device_transfer_function(*args, **kwargs)` runs first and returns
        `(args, kwargs)`, and `device_to_host_transfer_function(result)` runs last.
        """
        _check_function(reduction, "reduction")
        stages = _stages(f, host_to_device_transfer_function, device_to_host_transfer_function)
        batches, total = _batches(args_list, kwargs_list, number_of_batches)
        # A failed reduction's traceback would otherwise keep the map alive.
        results = self._map(stages, batches, total, seed)
        with contextlib.closing(results):
            return functools.reduce(reduction, results, initial_value)

    def map_combine(
        self,
        f: Callable[..., Any],
        combination: Callable[[list[Any]], Any],
        host_to_device_transfer_function: Callable[..., Any] | None = None,
        device_to_host_transfer_function: Callable[[Any], Any] | None = None,
        args_list: Iterable[Sequence[Any]] | None = None,
        kwargs_list: Iterable[Mapping[str, Any]] | None = None,
        number_of_batches: int | None = None,
        *,
        seed: int | None = None,
    ) -> Any:
        """Like `map_reduce`, but `combination` gets the list of all results, in input order."""
        _check_function(combination, "combination")
        stages = _stages(f, host_to_device_transfer_function, device_to_host_transfer_function)
        batches, total = _batches(args_list, kwargs_list, number_of_batches)
        return combination(list(self._map(stages, batches, total, seed)))

    def push(self, /, **values: Any) -> None:
        """Bind these names on the ranks, replacing what they have."""
        for name in values:
            _check_name(name)
        self._call(tasks.nothing, given=values)

    def pull(self, name: str) -> PerRank[Any]:
        """The ranks' own values of a name. Ranks on a lost host are left out."""
        _check_name(name)
        return self.options(ranks=self._cluster.reachable(self._ranks))._call(tasks.read, name)

    def fetch(self, *names: str) -> Any:
        """Make the notebook's names what the ranks have, and return the value, or a tuple of them.

        A model comes whole and without its wrappers, into the notebook's own if it has that model.
        A value that differs between the ranks comes as a `PerRank`.
        """
        if not names or not all(isinstance(name, str) and "," not in name for name in names):
            raise SpecError(
                'fetch takes the names of variables, as in pool.fetch("model", "losses")'
            )
        for name in names:
            _check_name(name)
        self._fetcher().fetch(list(dict.fromkeys(names)))
        values = tuple(self._dispatcher.namespace[name] for name in names)
        return values if names[1:] else values[0]

    def _fetcher(self) -> Fetcher:
        from nbdist.pool.fetching import Fetcher

        return Fetcher(self._cluster, self._dispatcher, self._ranks, self._timeout)

    def scatter(self, data: Any) -> PerRank[Any]:
        """Contiguous, near-even slices of `data`. Sent to the ranks, each gets its own."""
        return PerRank(split(data, len(self._ranks)), self._ranks)

    def feed_parallel(self, batches: Iterable[Any]) -> PerRank[Any]:
        """One mini-batch for each rank, which arrives there as tensors on its device.

        A batch that is a list of samples is collated.
        """
        from nbdist.values.batches import as_tensors, for_device, gives_fields, may_be_fields
        from nbdist.wire.feeding import copied

        if isinstance(batches, Mapping):
            raise TypeError("feed_parallel takes a list of batches; pool.scatter splits a dict")
        is_list, most = isinstance(batches, Sequence), len(self._ranks) + 1
        stacks = not gives_fields(batches)
        given, fed = [], []
        for batch in batches if is_list else itertools.islice(batches, most):
            given.append(batch)
            tensors = as_tensors(batch, stacks=stacks)
            fed.append(tensors if is_list else copied(tensors))  # It may fill one buffer again.
        if len(fed) != len(self._ranks):
            count = len(fed) if is_list or len(fed) < most else "more"
            raise SpecError(
                f"feed_parallel takes one batch for each of the {len(self._ranks)} ranks, but got "
                f"{count}; pool.scatter splits one batch"
            )
        if may_be_fields(given, fed):
            warnings.warn(_STACKED, stacklevel=2)
        return PerRank(map(for_device, fed), self._ranks)

    def sync(self) -> None:
        """Wait for the calls made so far, and for every device."""
        self._call(tasks.nothing)

    def _submit(self, function: Callable[..., Any], *args: Any, finish: Finish) -> Job:
        call = self._dispatcher.function_call(self._ranks, function, args, background=True)
        return self._dispatcher.submit(call, finish)

    def _trained_a_copy(self, model: Any, why: str) -> None:
        self._dispatcher.names.trained_copies.add(model, why)

    def _watch(self) -> Any:
        if (job := self._dispatcher.watchlist.current()) is None:
            raise SpecError("there is no job to watch; %%prun --background starts one")
        record = job.transcript.record
        return job.watch(self._dispatcher.screen(record.ranks, record.show))

    def _pause(self, paused: bool) -> None:
        self._dispatcher.pause(None, paused)

    def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> PerRank[Any]:
        dispatcher = self._dispatcher
        call = dispatcher.function_call(
            self._ranks, function, args, timeout=self._timeout, now=self._now, **options
        )
        return dispatcher.run(call)


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise SpecError(f"{name!r} is not the name of a variable")


def _check_function(value: object, name: str = "") -> None:
    if not callable(value):
        role = f"as {name}" if name else "to run"
        raise TypeError(f"expected a function {role}, but got a {type(value).__name__}")


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise SpecError(f"{name} is a whole number from 0 up, not {value!r}")
    return int(value)


def _stages(f: Any, to_device: Any, to_host: Any) -> Stages:
    _check_function(f)
    for name, transfer in (("host_to_device", to_device), ("device_to_host", to_host)):
        if transfer is not None:
            _check_function(transfer, f"{name}_transfer_function")
    return Stages(f, to_device, to_host)


def _batches(args_list: Any, kwargs_list: Any, number: Any) -> tuple[Iterator[Any], int | None]:
    """Each batch's (args, kwargs), and how many there are, if that is known."""
    counter = None if number is None else range(_count("number_of_batches", number))
    named = {"args_list": args_list, "kwargs_list": kwargs_list, "number_of_batches": counter}
    given = {name: values for name, values in named.items() if values is not None}
    if not given:
        raise SpecError("give args_list, kwargs_list or number_of_batches, to say what to call")
    lengths = {name: len(values) for name, values in given.items() if isinstance(values, Sized)}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} gives {length}" for name, length in lengths.items())
        raise SpecError(f"the numbers of batches disagree: {found}")
    rows = (dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True))
    batches = ((row.get("args_list", ()), row.get("kwargs_list", {})) for row in rows)
    return batches, next(iter(lengths.values()), None)
