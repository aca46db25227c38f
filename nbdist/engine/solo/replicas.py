"""In a solo call, a DDP model of the whole pool is just this rank's replica."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_map_only

from nbdist.engine.adapters.patching import replaced
from nbdist.engine.groups import c10d

CHANGED = (
    "a DDP model of the whole pool was trained on one rank alone, so its replicas now differ. "
    "Train a copy.deepcopy of it in each trial; nbdist.resync makes the replicas equal again"
)


@contextlib.contextmanager
def unwrapped(note: Callable[[str], None]) -> Iterator[None]:
    """Its forward pass waits for nobody, and a copy of it belongs to the world of one."""
    forward: Any = DDP.forward
    versions: WeakKeyDictionary[DDP, int] = WeakKeyDictionary()

    def forward_alone(model: DDP, *args: Any, **kwargs: Any) -> Any:
        if c10d.members(model.process_group):  # In this thread's world.
            return forward(model, *args, **kwargs)
        if model not in versions:
            versions[model] = _version(model)
        if model.device_ids:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(model.device), (args, kwargs))
        return model.module(*args, **kwargs)

    with (
        replaced(DDP, "forward", forward_alone),
        replaced(DDP, "_check_default_group", lambda model: None),
    ):
        yield
    if any(_version(model) != version for model, version in versions.items()):
        note(CHANGED)


def _version(model: DDP) -> int:
    return sum(parameter._version for parameter in model.parameters())
