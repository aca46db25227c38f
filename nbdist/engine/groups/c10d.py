"""Every private API of torch.distributed that we use.

torch has no public way to list groups, count their collectives, free a blocked one, or make a
group again under its old name. Tried with torch 2.4 to 2.14 on gloo, and 2.11 on NCCL.
"""

from __future__ import annotations

import contextlib
import json
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from nbdist.engine import threads
from nbdist.engine.adapters.patching import around
from nbdist.engine.groups import descriptors
from nbdist.engine.groups.breaker import Breaker
from nbdist.wire.traffic import GroupSpec, Operation

Group = Any
TCPStore = torch._C._distributed_c10d.TCPStore
PrefixStore = torch._C._distributed_c10d.PrefixStore

# Taken before the adapters replace the public names.
init_process_group = internals.init_process_group
destroy_process_group = internals.destroy_process_group
_make_group: Any = internals._new_process_group_helper

_TABLES = (
    *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_default_device"),
    *("pg_to_tag", "tags_to_pg", "pg_coalesce_state"),
)
_RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_CPU_LANE = "/cpu"
_UNUSED_TAG = 0x6E6264
_SAME_SIZE = ("all_reduce", "broadcast", "reduce")


def groups() -> dict[str, Group]:
    return {name: group for group, name in list(internals._world.pg_names.items())}


def members(group: Group) -> tuple[int, ...]:
    return tuple(internals._world.pg_group_ranks.get(group, ()))


def group_count() -> int:
    return int(internals._world.group_count)


def lanes(group: Group) -> dict[str, Any]:
    """What counts the group's operations, by name.

    Where gloo stands beside NCCL, each pairs only its own operations, so gloo gets a name too.
    """
    name, config = group.group_name, internals._world.pg_backend_config.get(group, "nccl")
    own = backends(group) if "nccl" in config else {}  # This is asked after every call.
    if own.keys() == {"nccl", "gloo"}:
        return {name: own["nccl"], name + _CPU_LANE: own["gloo"]}
    return {name: group}


def lane(group: Group, *, on_gpu: bool) -> tuple[str, Any]:
    both = list(lanes(group).items())
    return both[0 if on_gpu else -1]


def is_cpu_lane(name: str) -> bool:
    return name.endswith(_CPU_LANE)


def sequence_number(counter: Any) -> int:
    """How many operations this rank has started in a lane. gloo counts messages too."""
    try:
        return int(counter._get_sequence_number_for_group())
    except RuntimeError:  # A backend that does not count.
        return 0


def watch_new_groups(notify: Callable[[GroupSpec], None], breaker: Breaker) -> None:
    """`notify` hears of each sub-group before torch waits for its members. A trip ends the wait."""
    connect_gloo = internals.ProcessGroupGloo.__init__

    def __init__(gloo: Any, store: Any, rank: int, size: int, *args: Any, **more: Any) -> None:
        connect = partial(connect_gloo, gloo, store, rank, size, *args, **more)
        if size == 1:
            return connect()
        descriptors.require(size)
        # For a peer that dies after it has given its address, gloo waits until its timeout.
        return breaker.wait_for(connect)

    def _new_process_group_helper(*args: Any, **options: Any) -> Any:
        size, _, ranks, backend, _, name = args[:6]
        breaker.check()
        if ranks:
            extras = (options.get(key) for key in ("timeout", "pg_tag", "group_desc"))
            notify(GroupSpec(name, tuple(ranks), str(backend), *extras))
        # An interrupt would leave a wait behind, which holds the store until the next abort.
        with _signal_held(signal.SIGINT):
            group, store = _make_with_gloo(*args, **options)
            if store is not None and size > 1 and "nccl" in backends(group):
                _connect_nccl(group, store, breaker)
        return group, store

    internals.ProcessGroupGloo.__init__ = __init__  # type: ignore[assignment,method-assign]
    internals._new_process_group_helper = _new_process_group_helper


def watch_background_use(notify: Callable[[Group], None]) -> None:
    """Every collective and message first asks whether this rank is in the group."""
    is_not_a_member = internals._rank_not_in_group

    def _rank_not_in_group(group: Group) -> bool:
        if threads.is_background(thread := threading.current_thread()):
            threads.communicating.add(thread)
            notify(group or internals._world.default_pg)
        return is_not_a_member(group)

    internals._rank_not_in_group = _rank_not_in_group


def _make_with_gloo(size: int, rank: int, ranks: Any, backend: str, *args: Any, **more: Any) -> Any:
    """A NCCL group also takes CPU tensors. It is still called "nccl", which libraries look for."""
    if backend != "nccl":
        return _make_group(size, rank, ranks, backend, *args, **more)
    group, store = _make_group(size, rank, ranks, dist.Backend("cpu:gloo,cuda:nccl"), *args, **more)
    if store is not None:
        internals._world.pg_map[group] = backend, store
    return group, store


def keep_barriers_on_nccl() -> None:
    """torch would take gloo's, but code counts on NCCL's to wait for the GPU too.

    Other threads keep gloo's, since theirs must not get among the main thread's collectives.
    """

    @around(dist.ProcessGroup, "barrier")
    def _(barrier: Any, group: Group, *args: Any, **options: Any) -> Any:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and "opts" in options and uses_nccl(group, on_gpu=True):
            options["opts"].device = torch.device("cuda")
        return barrier(group, *args, **options)


@contextlib.contextmanager
def _signal_held(number: int) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _connect_nccl(group: Group, store: Any, breaker: Breaker) -> None:
    """NCCL would connect on first use, where a missing member is a wait that nothing can end.

    So the members meet in the store first, which an abort can hang up on, as they do on gloo.
    """
    device = torch.device("cuda", torch.cuda.current_device())

    def connect() -> None:
        torch.cuda.set_device(device)
        # Not `eager_connect_single_device`, which would put all its messages in one queue.
        group.allreduce([torch.zeros(1, device=device)]).wait()
        torch.cuda.current_stream().synchronize()

    descriptors.require(group.size())
    store.set(f"arrived/{group.rank()}", "")
    store.wait([f"arrived/{rank}" for rank in range(group.size())])
    breaker.wait_for(connect)


def uses_nccl(group: Group, *, on_gpu: bool) -> bool:
    return on_gpu and "nccl" in backends(group)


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
            group, _ = internals._new_process_group_helper(
                len(spec.ranks),
                spec.ranks.index(dist.get_rank()),
                list(spec.ranks),
                dist.Backend(spec.backend),
                store,
                cast(Any, spec.name),
                timeout=spec.timeout,
                pg_tag=spec.tag,
                group_desc=spec.description,
            )
            internals._world.pg_group_ranks[group] = {r: i for i, r in enumerate(spec.ranks)}
    internals._world.group_count = count


@dataclass(frozen=True)
class Registry:
    """What torch knows of this process's groups."""

    default: Group = None
    count: int = 0
    tables: dict[str, dict[Any, Any]] = field(default_factory=dict)


def swap_registry(new: Registry) -> Registry:
    """Unlike `destroy_process_group`, this waits for nothing and can be undone."""
    world = internals._world
    tables = {name: getattr(world, name) for name in _TABLES if hasattr(world, name)}
    old = Registry(world.default_pg, world.group_count, {n: dict(t) for n, t in tables.items()})
    for name, table in tables.items():
        table.clear()
        table.update(new.tables.get(name, {}))
    world.group_count = new.count
    internals._update_default_pg(new.default)
    torch._C._distributed_c10d._unregister_all_process_groups()
    for name, group in groups().items():
        torch._C._distributed_c10d._register_process_group(cast(Any, name), group)
    return old


def unconnected(backend: str, rank: int, size: int) -> Registry:
    """A default group that knows its rank and size, and can do nothing."""
    store = torch._C._distributed_c10d.HashStore()
    make: Any = dist.ProcessGroup
    try:
        group = make(store, rank, size)
    except TypeError:  # Before torch 2.6.
        group = make(store, rank, size, make.Options(backend=backend))
    group._set_group_name("0")
    entries = {
        "pg_map": (dist.Backend(backend), store),
        "pg_names": "0",
        "pg_group_ranks": {r: r for r in range(size)},
        "pg_backend_config": str(internals.BackendConfig(dist.Backend(backend))),
        "pg_to_tag": "ptd:0",
    }
    tables: dict[str, Any] = {name: {group: entry} for name, entry in entries.items()}
    return Registry(group, 1, {**tables, "tags_to_pg": {"": [group], "ptd:0": [group]}})


def aborts(group: Group) -> list[Callable[[], None]]:
    """Calls that make every operation in the group fail, now and from now on. Any may hang."""
    own = backends(group)
    found: list[Callable[[], None]] = []
    if nccl := own.get("nccl"):
        found.append(getattr(nccl, "abort", None) or nccl._shutdown)
    if gloo := own.get("gloo"):
        found.append(partial(_abort_gloo, gloo))
    return found


def _abort_gloo(gloo: Any) -> None:
    """gloo's own abort does nothing, but a receive that times out closes its connections."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            buffer = torch.empty(1, device="cpu")
            gloo.recv([buffer], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def backends(group: Group) -> dict[str, Any]:
    found = map(group._get_backend, group._device_types)
    return {backend._get_backend_name(): backend for backend in found}


def recorded_operations(*kinds: str) -> list[tuple[int, Operation]]:
    """These backends' recent collectives, with their creation times. gloo's need torch 2.8."""
    entries = [entry for kind in set(kinds) for entry in _recorded(_RECORDERS[kind])]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return [(e["time_created_ns"], _operation(e)) for e in entries if not e.get("is_p2p")]


def _recorded(name: str) -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, name, None)
    return json.loads(dump()).get("entries", []) if dump else []


def _operation(entry: dict[str, Any]) -> Operation:
    name = entry["profiling_name"].partition(":")[2]
    elements = sum(map(math.prod, entry["input_sizes"])) if name in _SAME_SIZE else None
    # NCCL also retires a collective whose peer has died, though its kernel still waits.
    on_nccl = entry["profiling_name"].startswith("nccl")
    finished = entry["state"] == "completed" if on_nccl else entry["retired"]
    where = entry["process_group"][0]
    if not on_nccl and (group := groups().get(where)) is not None:
        where, _ = lane(group, on_gpu=False)
    return Operation(where, entry["collective_seq_id"], name, elements, finished)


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
