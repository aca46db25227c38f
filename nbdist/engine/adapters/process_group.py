"""A script's `init_process_group` adopts the pool's group, and its `destroy` leaves it alive.

Sub-groups outlive the script too. Its models then still work in the next cell, and no group's name
comes round again while the store, or DTensor's caches, remember the old one.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbdist.engine.adapters.patching import around
from nbdist.engine.solo.state import is_solo
from nbdist.errors import SpecError
from nbdist.wire.launch import RankSpec
from nbdist.wire.traffic import Traffic


class _Script:
    """Whether users' code believes that there is no process group, which explains a deadlock."""

    def __init__(self) -> None:
        self._destroyed = False
        self._traffic: Traffic | None = None  # As the last call since then ended.

    def record(self, *, destroyed: bool) -> None:
        if not is_solo():
            self._destroyed, self._traffic = destroyed, None

    def has_destroyed(self, traffic: Traffic, *, failed: bool) -> bool:
        """Ask as each call ends. A later one that uses the group with success knows better."""
        if not failed and self._traffic not in (None, traffic):
            self._destroyed = False
        self._traffic = None if failed else traffic  # A repair starts the counts again.
        return self._destroyed


script = _Script()


def install(spec: RankSpec) -> None:
    pid = os.getpid()  # A forked child is not the rank.

    @around(distributed_c10d, "init_process_group")
    def _(init: Any, *args: Any, **kwargs: Any) -> None:
        if os.getpid() != pid:
            init(*args, **kwargs)
            return
        asked = inspect.signature(init).bind(*args, **kwargs).arguments
        _check_backend(spec, asked.get("backend"))
        check_world_size(spec, asked.get("world_size"), "init_process_group")
        rank, world = (0, "a world of one") if is_solo() else (spec.rank, "the pool")
        if asked.get("rank") not in (None, -1, rank):
            raise SpecError(
                f"init_process_group asks for rank {asked['rank']} on rank {rank} of {world}. "
                "Leave rank out, or pass int(os.environ['RANK'])"
            )
        script.record(destroyed=False)

    @around(distributed_c10d, "destroy_process_group")
    def _(destroy: Any, group: Any = None) -> None:
        if os.getpid() != pid or group not in (None, dist.group.WORLD):
            destroy(group)
        else:
            script.record(destroyed=True)

    @around(dist, "_register_comm_hook")
    def _(register: Any, reducer: Any, state: Any, hook: Any) -> None:
        # The state is often a group. A repair can replace it in a list, but not in C++.
        register(reducer, [hook, state], lambda held, bucket: held[0](held[1], bucket))

    dist.init_process_group = distributed_c10d.init_process_group
    dist.destroy_process_group = distributed_c10d.destroy_process_group


def check_world_size(spec: RankSpec, size: int | None, asker: str) -> None:
    if is_solo() and size not in (None, -1, 1):
        raise SpecError(
            f"{asker} asks for a world size of {size}, but a map's item or a solo call is a world "
            "of one. Ask for 1, or pass int(os.environ['WORLD_SIZE'])"
        )
    if not is_solo() and size not in (None, -1, spec.world_size):
        flag = "--gpus" if spec.device.is_gpu else "--cpus"
        raise SpecError(
            f"{asker} asks for a world size of {size}, but the pool's is {spec.world_size}. "
            f"Ask for that, or replace the pool with %%prun --restart {flag} {size}"
        )


def _check_backend(spec: RankSpec, backend: str | None) -> None:
    """`backend` is a name, or one for each kind of device, as in "cpu:gloo,cuda:nccl"."""
    offered = {"": spec.backend, "cpu": "gloo"}
    offered |= {"cuda": spec.backend} if spec.device.is_gpu else {}
    parts = (backend or spec.backend).lower().split(",")
    choices = (part.strip().rpartition(":") for part in parts)
    asked = {kind: name for kind, _, name in choices if kind in offered}
    wanted = set(asked.values())
    if wanted == {"undefined"} or (asked and asked.items() <= offered.items()):
        return
    if not spec.device.is_gpu:
        way_out = "CPU ranks have no other. Leave the backend out, so that it suits any pool"
    elif wanted == {"gloo"}:
        way_out = "Leave the backend out, or start the pool with %nbdist start --backend gloo"
    else:
        way_out = "Leave the backend out; new_group(backend=...) makes a group with another"
    raise SpecError(
        f"init_process_group asks for {backend}, but the pool's group uses {spec.backend}. "
        + way_out
    )
