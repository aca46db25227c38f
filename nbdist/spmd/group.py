"""Whether the other ranks can be waited for, and waiting for them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from nbdist.errors import NbdistError
from nbdist.spmd import context
from nbdist.spmd.where import get_device, get_rank, get_world_size, ready_distributed

if TYPE_CHECKING:
    import torch

# Set while a `*_rank_zero_only` function runs, and the other ranks already wait in its barrier.
others_are_waiting = ContextVar("others_are_waiting", default=False)


def has_peers(caller: str) -> bool:
    """Whether there are other ranks. Raises if `caller` could only hang or mislead."""
    if context.current.alone:
        raise NbdistError(
            f"{caller} waits for every rank, but a map's item or a solo call runs on one rank "
            "alone. Use %%prun without --solo, or pool.run, which calls a function on every rank."
        )
    world_size = get_world_size()
    if world_size == 1:
        return False
    if not ready_distributed():
        raise NbdistError(
            f"{caller} needs a process group: this is rank {get_rank()} of {world_size}, and has "
            "none. Call torch.distributed.init_process_group() first."
        )
    if others_are_waiting.get():
        raise NbdistError(
            f"{caller} waits for every rank, but was called from a function that only rank 0 "
            "runs. Call it outside that function."
        )
    return True


def transport_device() -> torch.device:
    """Where a tensor must be to travel: on the GPU for NCCL, on the host for gloo."""
    import torch

    dist = ready_distributed()
    if dist and get_world_size() > 1 and "nccl" in dist.get_backend_config():
        return get_device()
    return torch.device("cpu")


def barrier() -> None:
    """Wait until every rank has called this."""
    if has_peers("barrier"):
        import torch.distributed as dist

        device = transport_device()
        dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
