"""One node's share of a group that spans several, each started by its own `Parallel`."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any

import psutil

from nbdist.engine import nodes
from nbdist.engine.nodes import Node
from nbdist.errors import SpecError
from nbdist.pool.device_pool import DevicePool
from nbdist.spmd.group import barrier
from nbdist.values.per_rank import PerRank


def read_node(
    nnodes: Any, node_rank: Any, size: int | None, address: Any, port: Any
) -> Node | None:
    """Check `Parallel`'s arguments. None means that there is only this node."""
    count = 1 if nnodes is None else nnodes
    check_range("nnodes", count, 1)
    if node_rank is not None:
        check_range("node_rank", node_rank, 0, count - 1)
    if port is not None:
        check_range("master_port", port, 1, 65535)
    if address is not None and not (isinstance(address, str) and address):
        raise SpecError(f"master_addr is the name or address of node 0, not {address!r}")
    if count == 1:
        return None
    needed = {"nproc_per_node": size, "node_rank": node_rank}
    needed |= {"master_addr": address, "master_port": port}
    if size is None or address is None or None in needed.values():
        missing = ", ".join(name for name, value in needed.items() if value is None)
        raise SpecError(f"nnodes={count} also needs {missing}")
    return Node(count, node_rank, size, address, port)


def check_range(name: str, value: Any, low: int, high: int | None = None) -> None:
    if type(value) is not int or value < low or (high is not None and value > high):
        limit = "up" if high is None else f"to {high}"
        raise SpecError(f"{name} is a whole number from {low} {limit}, not {value!r}")


class NodePool(DevicePool):
    """It sees only its own ranks, so it cannot find deadlocks or mend the group after a failure."""

    _sees_whole_group = False

    def __init__(self, node: Node, gpus: list[int], backend: str | None) -> None:
        interface = _interface_towards(node)
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        env = {name: os.environ.get(name, interface) for name in names}
        # Only NCCL's own watchdog can notice that another node is gone.
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        super().__init__(gpus=gpus, backend=backend, env=env)
        self._node = node
        self.run(nodes.join, node, self._control.status().backend)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PerRank[Any]:
        """PerRanks, in and out, go by global rank. A failure closes the pool, as in torchrun."""
        args = tuple(map(self._localize, args))
        kwargs = {name: self._localize(value) for name, value in kwargs.items()}
        try:
            return PerRank(super().run(fn, *args, **kwargs), self._node.ranks)
        except BaseException:
            self.close()
            raise

    def _localize(self, value: Any) -> Any:
        if not isinstance(value, PerRank):
            return value
        return PerRank(own_item(value, rank) for rank in self._node.ranks)

    def wait_for_other_nodes(self) -> None:
        """They need node 0's store, and every rank's connections, until they are done."""
        self.run(_barrier)


def _barrier(local_rank: int) -> None:
    barrier()


def own_item(value: Any, rank: int) -> Any:
    """What `rank` gets of an argument."""
    if not isinstance(value, PerRank):
        return value
    if rank not in value.by_rank:
        raise SpecError(f"an argument is a PerRank with no item for rank {rank}; or pass list(x)")
    return value.by_rank[rank]


def _interface_towards(node: Node) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:  # Connecting sends nothing.
        try:
            route.connect((node.address, node.port))
        except OSError as error:
            raise SpecError(f"master_addr {node.address!r} cannot be reached: {error}") from None
        own = route.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(x.address == own for x in found)), "lo")
