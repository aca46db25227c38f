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

    def run(self, request: Run, work: Callable[[], Done]) -> Done:
        """Outside the part that can be interrupted, so the rank is never left half way."""
        if not request.solo:
            self._world.tidy()
            return work()
        before = self._groups.traffic()
        with self._alone():
            done = work()
            if done.failure and done.failure.in_a_pass:
                _clear_steps()
        # Compiled code, DTensor and DDP's backward pass call a group past every check.
        after = self._groups.traffic()
        if not done.failure and before != after and not (before.has_helpers and after.background):
            failure = failures.describe(NbdistError(POOLS_GROUP), self._device)
            return replace(done, failure=failure)
        return done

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
