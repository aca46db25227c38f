"""A rank's side of `map`. The notebook imports this, so it stays light."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbdist.engine import seeding, tasks
from nbdist.engine.earlier import Earlier
from nbdist.engine.items import marking
from nbdist.spmd.where import get_device, synchronize_device
from nbdist.wire.codec import encode, main_namespace
from nbdist.wire.messages import Failure
from nbdist.wire.snapshot import IMMUTABLE, snapshot

BATCH_BYTES = 4 << 20
# Items can turn slow in the middle of a batch. The rest then go back, to be shared out again.
_BATCH_SECONDS = 0.1


class Outcome(NamedTuple):
    results: list[Any]  # Of the batch's first items; there may be fewer than were sent.
    seconds: float
    failure: str  # What the item after those raised, if it did.
    errors: dict[int, Failure]  # By index, in a map that goes on. Their results are None.
    trained: tuple[str, ...] = ()  # The shared models that these items changed, in words.


@dataclass
class _Map:
    function: Callable[..., Any]
    seed: int | None
    goes_on: bool  # After an item has failed.
    failure: tuple[int, BaseException] | None = None
    earlier: Earlier = field(default_factory=Earlier)
    marks: Callable[[], dict[tuple[str, int], str]] = dict  # Of the weights that its items share.


def open_maps() -> list[Earlier]:
    return [state.earlier for state in tasks.stash.values() if isinstance(state, _Map)]


def install(
    key: str,
    function: Callable[..., Any],
    seed: int | None,
    goes_on: bool,
    names: frozenset[str],
    reads: set[str],
) -> None:
    """`names` are the notebook's that the code may reach, and `reads` all that it reads itself."""
    from nbdist.engine.solo.sharing import SharedWeights

    state: _Map = tasks.stash.setdefault(key, _Map(function, seed, goes_on))
    state.earlier.names |= names
    carrier = state.function.function if isinstance(state.function, Stages) else state.function
    with state.earlier.restored():
        state.marks = SharedWeights(carrier, state.earlier.names | reads, main_namespace()).marks


def run_batch(key: str, start: int, items: Sequence[tuple[Any, ...]]) -> Outcome:
    state: _Map = tasks.stash[key]
    if state.failure and state.failure[0] < start:
        return Outcome([], 0.0, "", {})
    results: list[Any] = []
    errors: dict[int, Failure] = {}
    size, failure = 0, ""
    with marking() as mark, state.earlier.restored(), seeding.by_item(state.seed) as reseed:
        before = state.marks()
        began = time.perf_counter()
        for index, item in enumerate(items, start):
            try:
                mark(index)
                reseed(index)
                result = state.function(*item)
                if type(result) not in IMMUTABLE:
                    result, its_size = _snapshot(result)
                    size += its_size
            except (Exception, SystemExit) as error:  # The results before it must still arrive.
                if not state.goes_on:
                    state.failure, failure = (index, error), type(error).__name__
                    break
                result, errors[index] = None, _describe(error)
            if index in errors and "OutOfMemory" in errors[index].kind:
                _free_memory()  # Only now has the error let go of the item's tensors.
            results.append(result)
            if size >= BATCH_BYTES or time.perf_counter() - began > _BATCH_SECONDS:
                break
        trained = tuple(key[0] for key, now in state.marks().items() if now != before.get(key, now))
    if not failure:
        synchronize_device()
    return Outcome(results, time.perf_counter() - began, failure, errors, trained)


def _describe(error: BaseException) -> Failure:
    from nbdist.engine import failures

    failure = failures.describe(error, get_device())
    if failure.ruined:  # No later item could run here, so the pool must hear of it.
        raise error
    return failure


def _free_memory() -> None:
    from nbdist.engine import holdings

    holdings.free_cache(get_device())


def _snapshot(result: Any) -> tuple[Any, int]:
    """The next item may write to the same array, unless this one is large and ends the batch."""
    named = {"the result": result}
    return snapshot(result, lambda: encode(result, named, main_namespace()), BATCH_BYTES)


def raise_failure(key: str) -> None:
    """Raise what `run_batch` held back, so that it is reported and debugged like any other."""
    if key in tasks.stash:
        raise tasks.stash[key].failure[1]


@dataclass(frozen=True)
class Stages:
    """One batch of `map_reduce`: to the device, the function, and back to the host."""

    function: Callable[..., Any]
    host_to_device_transfer_function: Callable[..., Any] | None
    device_to_host_transfer_function: Callable[[Any], Any] | None

    def __call__(self, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> Any:
        if self.host_to_device_transfer_function is not None:
            match self.host_to_device_transfer_function(*args, **kwargs):
                case ([*args], {**kwargs}):
                    synchronize_device()
                case other:
                    raise TypeError(
                        "host_to_device_transfer_function must return (args, kwargs), a tuple "
                        f"and a dict, but returned {other!r:.80}"
                    )
        result = self.function(*args, **kwargs)
        synchronize_device()
        if self.device_to_host_transfer_function is not None:
            result = self.device_to_host_transfer_function(result)
            synchronize_device()
        return result
