"""Every private API of torch.distributed that we use.

torch has no public way to list groups, count their collectives, free a blocked one, or make a
group again under its old name. Tried with torch 2.4 to 2.14 on gloo, and 2.11 on NCCL.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from nbdist.wire.traffic import GroupSpec, Operation

Group = Any
TCPStore = torch._C._distributed_c10d.TCPStore
PrefixStore = torch._C._distributed_c10d.PrefixStore

# Taken before the adapters replace the public names.
init_process_group = internals.init_process_group
destroy_process_group = internals.destroy_process_group
_make_group: Any = internals._new_process_group_helper

_UNUSED_TAG = 0x6E6264
_SAME_SIZE = ("all_reduce", "broadcast", "reduce")


def groups() -> dict[str, Group]:
    return {name: group for group, name in list(internals._world.pg_names.items())}


def members(group: Group) -> tuple[int, ...]:
    return tuple(internals._world.pg_group_ranks.get(group, ()))


def group_count() -> int:
    return int(internals._world.group_count)


def sequence_number(group: Group) -> int:
    """How many operations this rank has started in the group. gloo counts messages too."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # A backend that does not count.
        return 0


def on_new_group(notify: Callable[[GroupSpec], None]) -> None:
    """`notify` hears of each sub-group before torch waits for its members."""

    def _new_process_group_helper(*args: Any, **options: Any) -> Any:
        _, _, ranks, backend, _, name = args[:6]
        if ranks:
            extras = (options.get(key) for key in ("timeout", "pg_tag", "group_desc"))
            notify(GroupSpec(name, tuple(ranks), str(backend), *extras))
        group, store = _make_group(*args, **options)
        if store is not None and len(ranks) > 1:
            _connect(group, store)
        return group, store

    internals._new_process_group_helper = _new_process_group_helper


def _connect(group: Group, store: Any) -> None:
    """NCCL would connect on first use, where a missing member is a wait that nothing can end.

    So the members meet in the store first, which `Groups.abort` can close, as they do on gloo.
    """
    nccl = backends(group).get("nccl")
    if nccl is not None and hasattr(nccl, "eager_connect_single_device"):
        store.set(f"arrived/{group.rank()}", "")
        store.wait([f"arrived/{rank}" for rank in range(group.size())])
        nccl.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))


def uses_nccl(group: Group) -> bool:
    return "nccl" in backends(group)


def meet(group: Group, peer: int) -> None:
    """NCCL connects two ranks on their first message, so they too meet in the store before."""
    _, store = internals._world.pg_map[group]
    store.set(f"met/{group.rank()}/{peer}", "")
    # In a batch, the peer may come only after other messages. A batch can be aborted anyway.
    if group not in internals._world.pg_coalesce_state:
        store.wait([f"met/{peer}/{group.rank()}"])


def remake_groups(specs: tuple[GroupSpec, ...], count: int) -> None:
    _, store = internals._world.pg_map[internals._get_default_group()]
    for spec in specs:
        if dist.get_rank() in spec.ranks:
            group, own_store = _make_group(
                len(spec.ranks),
                spec.ranks.index(dist.get_rank()),
                list(spec.ranks),
                dist.Backend(spec.backend),
                store,
                spec.name,
                timeout=spec.timeout,
                pg_tag=spec.tag,
                group_desc=spec.description,
            )
            _connect(group, own_store)
            internals._world.pg_group_ranks[group] = {r: i for i, r in enumerate(spec.ranks)}
    internals._world.group_count = count


def abort(all_groups: list[Group]) -> None:
    """Make every operation in these groups fail, now and from now on."""
    named = [b for group in all_groups for b in backends(group).items()]
    nccl = [backend for name, backend in named if name == "nccl"]
    if nccl and hasattr(nccl[0], "_group_start"):  # One abort may otherwise wait for another.
        nccl[0]._group_start()
    for backend in nccl:
        (getattr(backend, "abort", None) or backend._shutdown)()
    if nccl and hasattr(nccl[0], "_group_end"):
        nccl[0]._group_end()
    for backend in (backend for name, backend in named if name == "gloo"):
        # gloo's own abort does nothing, but a receive that times out closes its connections.
        for peer in set(range(backend.size())) - {backend.rank()}:
            with contextlib.suppress(RuntimeError):
                buffer = torch.empty(1, device="cpu")
                backend.recv([buffer], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def backends(group: Group) -> dict[str, Any]:
    found = map(group._get_backend, group._device_types)
    return {backend._get_backend_name(): backend for backend in found}


def recorded_operations(backend: str) -> list[tuple[int, Operation]]:
    """Recent collectives with their creation times. gloo has recorded them since torch 2.8."""
    name = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
    dump = getattr(torch._C._distributed_c10d, name, None)
    entries = json.loads(dump()).get("entries", []) if dump else []
    return [(e["time_created_ns"], _operation(e)) for e in entries if not e.get("is_p2p")]


def _operation(entry: dict[str, Any]) -> Operation:
    name = entry["profiling_name"].partition(":")[2]
    elements = sum(map(math.prod, entry["input_sizes"])) if name in _SAME_SIZE else None
    # NCCL also retires a collective whose peer has died, though its kernel still waits.
    on_nccl = entry["profiling_name"].startswith("nccl")
    finished = entry["state"] == "completed" if on_nccl else entry["retired"]
    return Operation(
        entry["process_group"][0], entry["collective_seq_id"], name, elements, finished
    )


@contextlib.contextmanager
def group_of_one() -> Iterator[Group]:
    """This rank alone. Unlike `new_group`, it involves no other rank and takes no group's name."""
    rank, store = dist.get_rank(), torch._C._distributed_c10d.HashStore()
    backend, timeout = dist.Backend("gloo"), timedelta(minutes=1)
    alone, _ = _make_group(1, 0, [rank], backend, store, "nbdist", timeout=timeout)
    internals._world.pg_group_ranks[alone] = {rank: 0}
    try:
        yield alone
    finally:
        destroy_process_group(alone)
