"""Joins the ranks of pools that were started separately, one on each node, into one group."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from nbdist.engine import tasks
from nbdist.errors import SpecError
from nbdist.wire.codec import main_namespace

_JOIN_MINUTES = 15  # People start the nodes by hand, one after another.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Node:
    count: int
    rank: int
    size: int  # Ranks on each node.
    address: str
    port: int

    @property
    def ranks(self) -> range:
        return range(self.rank * self.size, (self.rank + 1) * self.size)


def join(local_rank: int, node: Node, backend: str) -> None:
    """Swap this pool's process group for that of all the nodes."""
    from nbdist.engine.groups import c10d

    rank, world_size = node.ranks[local_rank], node.count * node.size
    if rank == 0:
        tasks.stash["nodes"] = c10d.TCPStore(
            node.address,
            node.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=_listen(node).detach(),
            use_libuv=False,
        )
    _wait(lambda: _answers(node), f"node 0 did not answer at {node.address}:{node.port}")
    store = c10d.TCPStore(node.address, node.port, timeout=timedelta(days=1), use_libuv=False)
    _roll_call(store, node, rank, backend)

    c10d.destroy_process_group()
    excepthook = sys.excepthook
    own_keys = c10d.PrefixStore("group", store)
    c10d.init_process_group(backend, store=own_keys, rank=rank, world_size=world_size)
    sys.excepthook = excepthook
    main_namespace().update(rank=rank, world_size=world_size)
    variables = {"RANK": rank, "ROLE_RANK": rank, "GROUP_RANK": node.rank}
    variables |= {"WORLD_SIZE": world_size, "ROLE_WORLD_SIZE": world_size}
    variables |= {"GROUP_WORLD_SIZE": node.count, "MASTER_PORT": node.port}
    os.environ.update({k: str(value) for k, value in variables.items()}, MASTER_ADDR=node.address)


def _listen(node: Node) -> socket.socket:
    try:
        return socket.create_server((node.address, node.port), backlog=1024)  # Not every interface.
    except OSError as error:
        raise SpecError(
            f"node 0 cannot listen at {node.address}:{node.port} ({error.strerror}). master_addr "
            "must be its own address, and master_port a free port"
        ) from None


def _answers(node: Node) -> bool:
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((node.address, node.port)) == 0


def _roll_call(store: Any, node: Node, rank: int, backend: str) -> None:
    """Return once every rank is there. If nodes disagree, all of them raise."""
    own = f"nnodes={node.count}, nproc_per_node={node.size}, backend={backend!r}"
    if (first := store.compare_set("shape", "", own).decode()) != own:
        store.set("problem", f"node {node.rank} has {own}, but another has {first}")
    elif store.add(f"rank {rank}", 1) > 1:
        store.set("problem", f"two nodes have node_rank={node.rank}; give each its own")
    else:
        store.add("present", 1)

    def all_present() -> bool:
        if store.check(["problem"]):
            problem = store.get("problem").decode()
            if rank == 0:  # It hosts the store, from which the others have yet to read why.
                time.sleep(20 * _POLL_SECONDS)
            raise SpecError(problem)
        return bool(store.add("present", 0) == node.count * node.size)

    _wait(all_present, f"not all of the {node.count} nodes joined")


def _wait(condition: Callable[[], bool], complaint: str) -> None:
    """In Python, because torch's own waits cannot be interrupted."""
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{complaint} within {_JOIN_MINUTES} minutes")
        time.sleep(_POLL_SECONDS)
