"""A copy of the training state, taken while the GPU stands still behind a stuck collective."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nbdist.engine.training import state, verdict
from nbdist.engine.training.counters import HostState
from nbdist.engine.training.gpu import Gpu, chunks
from nbdist.engine.training.steps import Step, Steps
from nbdist.engine.training.verdict import Extent

T = TypeVar("T")
_ATTEMPTS = 8
_CALL_SECONDS = 3.0
_DRAIN_SECONDS = 60.0
_TELL_BYTES = 1 << 30


class Lost(Exception):
    """The state cannot be kept. The message is a clause that says why."""


@dataclass(frozen=True)
class Backup:
    copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]]  # On the GPU, and on the host.
    extent: Extent
    hosts: list[HostState]  # Of each optimizer, before its first step that was not reached.
    steps: int

    def restore(self, gpu: Gpu) -> None:
        """After the abort. Doing it twice does no harm, so an interrupt may cut it short."""
        with _Errands(gpu) as errands:
            errands.run(gpu.drain, seconds=_DRAIN_SECONDS)
        for storage, copy in self.copies:
            if storage.nbytes() == copy.nbytes():  # FSDP frees what it has gathered.
                storage.copy_(copy)
        for host in self.hosts:
            host.restore()


def take(gpu: Gpu, steps: Steps, room: int, tell: Callable[[str], None]) -> Backup | None:
    """None if no update is queued. `room` is in bytes of the host's memory."""
    with _Errands(gpu) as errands:
        for _ in range(_ATTEMPTS):
            position, queued = errands.run(steps.look)
            if not position.at_risk:
                return None
            # The GPU may still be on healthy steps, which the other ranks take too.
            still_at = time.monotonic() + steps.quiet_seconds
            extent, wanted = _choose(gpu, _first_of_each(queued), room)
            time.sleep(max(0, still_at - time.monotonic()))
            if not errands.run(steps.look)[0].stands_as(position):
                continue
            if (size := _size(wanted)) > _TELL_BYTES:
                tell(f"copying {size / 2**30:.0f} GiB of training state to safety; please wait")
            read = errands.run(gpu.reader)
            copies = [(storage, _copy(storage, read, errands)) for storage in wanted]
            after, queued = errands.run(steps.look)
            if after.stands_as(position):
                counts = Counter(id(step.before.optimizer) for step in queued if not step.nested)
                return Backup(copies, extent, _first_of_each(queued), max([0, *counts.values()]))
            del copies
    raise Lost("the GPU did not stand still for a copy")


def _first_of_each(queued: list[Step]) -> list[HostState]:
    return list({id(step.before.optimizer): step.before for step in reversed(queued)}.values())


def _choose(
    gpu: Gpu, hosts: list[HostState], room: int
) -> tuple[Extent, list[torch.UntypedStorage]]:
    def distinct(storages: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
        return list({s.data_ptr(): s for s in storages if gpu.holds(s) and s.nbytes()}.values())

    found = state.find()
    earlier = [storage for host in hosts for storage in host.storages()]
    trained = distinct(earlier + state.storages(found.trained()))
    everything = distinct(trained + state.storages(found.parameters()))
    extent = verdict.extent(_size(trained), _size(everything), room)
    if extent is Extent.NOTHING:
        raise Lost(f"the host has no room for a copy of {_size(trained) >> 20:,} MiB")
    return extent, everything if extent is Extent.EVERYTHING else trained


def _size(storages: Iterable[torch.UntypedStorage]) -> int:
    return sum(storage.nbytes() for storage in storages)


def _copy(
    storage: torch.UntypedStorage, read: Callable[..., None], errands: _Errands
) -> torch.UntypedStorage:
    copy = torch.UntypedStorage(storage.nbytes(), device="cpu")
    for source, target in zip(errands.run(chunks, storage), chunks(copy), strict=True):
        errands.run(read, source, target)
    return copy


class _Errands(futures.ThreadPoolExecutor):
    """Any CUDA call can block behind one that the main thread is stuck in, so each has a limit."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(1, "nbdist-backup", initializer=gpu.bind_thread)

    def run(self, call: Callable[..., T], *args: Any, seconds: float = _CALL_SECONDS) -> T:
        try:
            return self.submit(call, *args).result(seconds)
        except futures.TimeoutError:
            raise Lost("the GPU did not answer") from None

    def __exit__(self, *_: object) -> None:
        self.shutdown(wait=False)
