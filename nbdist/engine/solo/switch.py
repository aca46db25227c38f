"""Runs a call in the world of one, and brings the rank back to the pool's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine import failures
from nbdist.engine.adapters.patching import environment
from nbdist.engine.groups import heap
from nbdist.engine.groups.membership import Groups
from nbdist.engine.solo import replicas, state
from nbdist.engine.solo.world import POOLS_GROUP, World
from nbdist.engine.training import wrappers
from nbdist.errors import NbdistError
from nbdist.spmd import context
from nbdist.wire.launch import RankSpec
from nbdist.wire.messages import Done, Run
from nbdist.wire.traffic import Traffic

# LOCAL_RANK stays, since it names the device. A program that an item starts gets a port of its own.
_VARIABLES = {
    **{f"{scope}RANK": "0" for scope in ("", "GROUP_", "ROLE_")},
    **{f"{scope}WORLD_SIZE": "1" for scope in ("", "LOCAL_", "GROUP_", "ROLE_")},
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


class Switch:
    def __init__(
        self, spec: RankSpec, device: torch.device, groups: Groups, note: Callable[[str], None]
    ) -> None:
        self._device = device
        self._groups = groups
        self._note = note
        self._world = World(spec)
        self._stay: contextlib.ExitStack | None = None  # Closing it leaves the world of one.
        self._arrived_with = Traffic()
        self._used_pools_group = False
        self._job_is_solo = False  # The one that is held between two steps.

    def run(self, request: Run, work: Callable[[], Done]) -> Done:
        """Outside the part that can be interrupted, so the rank is never left half way."""
        is_users_code = request.cell is not None or request.passes_local_rank
        if not (request.solo or (self._job_is_solo and is_users_code)):
            self._world.tidy()
            with replicas.watched(self._note):
                return work()
        self._used_pools_group = False
        self._enter()
        try:
            done = work()
            if done.failure and done.failure.in_a_pass:
                _clear_steps()
        finally:
            self._leave()
        if self._used_pools_group and not done.failure:
            failure = failures.describe(NbdistError(POOLS_GROUP), self._device)
            return replace(done, failure=failure)
        return done

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """While a job is held the rank is in the pool's world, where it may have to be repaired."""
        if self._stay is None:
            yield
            return
        self._leave()
        used, self._job_is_solo = self._used_pools_group, True
        try:
            yield
        finally:
            self._used_pools_group, self._job_is_solo = used, False
            self._enter()

    def _enter(self) -> None:
        self._arrived_with, self._stay = self._groups.traffic(), contextlib.ExitStack()
        self._stay.enter_context(self._alone())

    def _leave(self) -> None:
        """Compiled code, DTensor and DDP's backward pass call a group past every check."""
        assert self._stay is not None
        stay, self._stay = self._stay, None
        stay.close()
        before, after = self._arrived_with, self._groups.traffic()
        if before != after and not (before.has_helpers and after.background):
            self._used_pools_group = True

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with (
            context.alone(dist.get_rank(), dist.get_world_size()),
            self._world.entered(),
            environment(_VARIABLES),
            replicas.unwrapped(self._note),
        ):
            state.swap()
            try:
                yield
            finally:
                state.swap()


def _clear_steps() -> None:
    """The pool's repair does this for its own DDP models, and does not see these."""
    for model in heap.instances(DistributedDataParallel):
        with contextlib.suppress(Exception):  # Its next step then gets torch's own error.
            wrappers.reset(model)
