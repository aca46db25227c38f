"""Names what holds the rank's memory. Any thread may ask, also while users' code runs."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from gc import get_referents
from types import FrameType
from typing import Any

import psutil
import torch

from nbdist.engine import holdings, stack, tasks
from nbdist.engine.frames import local_variables
from nbdist.engine.memory.graphs import Trust
from nbdist.engine.memory.walk import Account, Sort, Walk, is_a
from nbdist.engine.training import state
from nbdist.errors import is_plumbing
from nbdist.wire.memory import HOST, Census, Holder, Part, in_units

_SECONDS = 10.0  # Then it tells what it has found so far.
_FEW_OBJECTS = 1 << 16  # A variable with fewer bytes of them, and no array, is left out.
_MANY_ITEMS = 5000
_COMPILERS = ("__compiled_fn", "__resume_at")  # Globals that torch.compile adds.
_OUT_OF_HOST_MEMORY = "DefaultCPUAllocator"  # torch gives this error no type of its own.


@dataclass(frozen=True)
class _Root:
    name: str
    scope: str
    value: Any
    kind: state.Kind | None = None

    @property
    def turn(self) -> tuple[int, ...]:
        """Memory that two roots reach goes to the earlier: to `history` rather than `loss`."""
        return (
            self.kind is not state.Kind.MODEL,
            self.kind is not state.Kind.OPTIMIZER,
            bool(self.scope),
            self.name.startswith("_"),
            not issubclass(type(self.value), (list, dict, tuple, set, deque)),
            not is_a(Sort.ARRAY, self.value),
        )


def take(
    variables: Callable[[], Mapping[str, Any]],
    device: torch.device,
    standstill: Callable[[], AbstractContextManager[Trust]],
) -> Census:
    started = time.thread_time()
    with standstill() as trust:
        frames = stack.main_thread_frames()
        running = bool(frames)
        roots = _roots(variables(), frames)
        roots.append(_Root("%nbdist debug", "", tasks.last_failure))
        roots += (_Root("a map or executor", "", _inside(x)) for x in list(tasks.stash.values()))
        del frames
        holders, complete = _holders(roots, trust)
        allocated, reserved = holdings.allocated_and_reserved(device)
        resident = psutil.Process().memory_info().rss
    host = psutil.virtual_memory()
    return Census(
        str(device),
        tuple(holders),
        allocated,
        reserved,
        resident,
        host_total=host.total,
        host_available=host.available,
        running=running,
        complete=complete,
        in_backward=trust is not Trust.ALL,
        cpu_seconds=time.thread_time() - started,
    )


def explain(error: BaseException, variables: Mapping[str, Any], device: torch.device) -> str:
    """For an out-of-memory error, a line with the largest holders. Its frames are still whole."""
    if "OutOfMemory" in type(error).__name__:
        where = str(device)
    elif isinstance(error, MemoryError) or (
        type(error) is RuntimeError and _OUT_OF_HOST_MEMORY in str(error)
    ):
        where = HOST
    else:
        return ""
    with contextlib.suppress(Exception):  # There may be no room to look.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        found, _ = _holders(_roots(variables, frames), Trust.ALL)
        holders = [holder for holder in found if holder.device == where][:3]
        listed = "; ".join(f"{x.label}, {in_units(x.size)} ({x.contents})" for x in holders)
        return listed and f"The largest holders then: {listed}."
    return ""


def _inside(kept: object) -> list[Any]:
    """The walk does not enter nbdist's own objects."""
    return [kept, *getattr(kept, "__dict__", {}).values()]


def _roots(variables: Mapping[str, Any], frames: Sequence[FrameType]) -> list[_Root]:
    roots = [_Root(name, "", value) for name, value in variables.items() if type(name) is str]
    roots = [root for root in roots if not root.name.startswith(_COMPILERS)]
    frames = [f for f in frames if not is_plumbing(f.f_code.co_filename)]
    for frame in sorted(frames, key=lambda frame: not stack.is_users(frame.f_code.co_filename)):
        found = local_variables(frame).items()
        roots += (_Root(name, frame.f_code.co_name, value) for name, value in found)
    by_key = {f"{root.name} {number}": root for number, root in enumerate(roots)}
    named = state.named({key: root.value for key, root in by_key.items() if not _is_data(root)})
    trained = [
        _Root(root.name + found.name.removeprefix(found.variable), root.scope, found.value, kind)
        for kind in (state.Kind.MODEL, state.Kind.OPTIMIZER)
        for found in named.of(kind)
        for root in [by_key[found.variable]]
    ]
    return trained + roots


def _is_data(root: _Root) -> bool:
    """Searching so many containers for a model would take seconds."""
    level = [root.value]
    for _ in range(6):
        level = get_referents(*(value for value in level if type(value) in (list, dict, tuple)))
        if len(level) > _MANY_ITEMS:
            return True
    return False


def _holders(roots: list[_Root], trust: Trust) -> tuple[list[Holder], bool]:
    """Empties `roots`, so that a job that goes on can free what has been counted."""
    roots.sort(key=lambda root: root.turn)
    fenced = {id(root.value) for root in roots if _stands_alone(root)}
    walk = Walk((root.value for root in roots if id(root.value) in fenced), _SECONDS, trust)
    accounts = []
    with torch._C.DisableTorchFunction():
        roots.reverse()
        while roots:
            root = roots.pop()
            account = Account(Part.STATE if root.kind is state.Kind.OPTIMIZER else None)
            walk.add(account, root.value, fenced=id(root.value) in fenced)
            fenced.discard(id(root.value))
            is_array = is_a(Sort.ARRAY, root.value)
            accounts.append((root.name, root.scope, _kind(root.value), is_array, account))
        walk.finish()
    holders = [holder for entry in accounts for holder in _by_device(*entry)]
    return sorted(holders, key=lambda holder: -holder.size), walk.complete


def _stands_alone(root: _Root) -> bool:
    """A layer or a weight that is also a variable still counts as its model's."""
    return root.kind is not None or (not root.scope and is_a(Sort.PLAIN, root.value))


def _kind(value: Any) -> str:
    with contextlib.suppress(RuntimeError, AttributeError):  # Not every one has a shape.
        if is_a(Sort.ARRAY, value):
            dtype = str(value.dtype).removeprefix("torch.")
            return f"{type(value).__name__} {dtype} {tuple(value.shape)}"
    return type(value).__name__


def _by_device(
    name: str, scope: str, kind: str, is_array: bool, account: Account
) -> Iterator[Holder]:
    for device in {device for device, _ in account.sizes}:
        parts = {part: n for (where, part), n in account.sizes.items() if where == device and n}
        if parts.keys() - {Part.OBJECTS, Part.TRACEBACK} or sum(parts.values()) >= _FEW_OBJECTS:
            graphs, viewed = account.graphs[device], account.viewed[device]
            yield Holder(name, scope, kind, device, parts, graphs, is_array, viewed)
