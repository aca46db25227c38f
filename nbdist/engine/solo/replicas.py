"""In a solo call, a DDP model of the whole pool is just this rank's replica.

The other way round, one that a solo call made stays alone in an ordinary call, and that is told.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_map_only

from nbdist.engine.adapters.patching import replaced
from nbdist.engine.groups import c10d

CHANGED = (
    "a DDP model of the whole pool was trained on one rank alone, so its replicas now differ. "
    "Train a copy.deepcopy of it in each trial; nbdist.resync makes the replicas equal again"
)
STILL_ALONE = (
    "a DDP model that was made in a solo call averages its gradients with no other rank. To train "
    "it on all ranks together, wrap its .module in a new DistributedDataParallel"
)
_made_alone: WeakSet[DDP] = WeakSet()


def watched(note: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Around an ordinary call."""
    return _watched(note) if _made_alone else contextlib.nullcontext()


@contextlib.contextmanager
def _watched(note: Callable[[str], None]) -> Iterator[None]:
    """A training pass sets this flag to True, so a 1 shows if one ran."""
    for model in _made_alone:
        model.require_forward_param_sync = cast(bool, int(model.require_forward_param_sync))
    yield
    if any(model.require_forward_param_sync is True for model in _made_alone):
        note(STILL_ALONE)


@contextlib.contextmanager
def unwrapped(note: Callable[[str], None]) -> Iterator[None]:
    """Its forward pass waits for nobody, and a copy of it belongs to the world of one."""
    forward: Any = DDP.forward
    set_up: Any = DDP._ddp_init_helper  # Both a new model and a copy come through it.
    versions: WeakKeyDictionary[DDP, int] = WeakKeyDictionary()

    def forward_alone(model: DDP, *args: Any, **kwargs: Any) -> Any:
        if c10d.members(model.process_group):  # In this thread's world.
            return forward(model, *args, **kwargs)
        if model not in versions:
            versions[model] = _version(model)
        if model.device_ids:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(model.device), (args, kwargs))
        return model.module(*args, **kwargs)

    def set_up_alone(model: DDP, *args: Any, **kwargs: Any) -> None:
        set_up(model, *args, **kwargs)
        _made_alone.add(model)

    with (
        replaced(DDP, "_ddp_init_helper", set_up_alone),
        replaced(DDP, "forward", forward_alone),
        replaced(DDP, "_check_default_group", lambda model: None),
    ):
        yield
    if any(_version(model) != version for model, version in versions.items()):
        note(CHANGED)


def _version(model: DDP) -> int:
    return sum(parameter._version for parameter in model.parameters())
