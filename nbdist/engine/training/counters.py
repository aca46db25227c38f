"""What an optimizer and its schedulers keep on the CPU, which runs ahead of the GPU."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from nbdist.engine.training.state import parameters_of, storages, unwrap

_schedulers: weakref.WeakValueDictionary[int, LRScheduler] = weakref.WeakValueDictionary()
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def count_steps() -> None:
    """Not all optimizers count their own. Compiled steps are left out."""

    def count(optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            set_steps(optimizer, steps(optimizer) + 1)

    register_optimizer_step_post_hook(count)


def steps(optimizer: Optimizer) -> int:
    return _steps.get(optimizer, 0)


def set_steps(optimizer: Optimizer, count: int) -> None:
    _steps[optimizer] = count


def is_due(scheduler: Any) -> bool:
    """Whether it has followed each step of its optimizer but the last."""
    with contextlib.suppress(Exception):  # Either may be of the user's own making.
        optimizer = unwrap(scheduler.optimizer)
        done = (
            scheduler if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0]
        ).last_epoch
        own = next((entry.get("step", 0) for entry in optimizer.state.values()), 0)
        is_behind = done > 0 and done + 1 == (int(own) or steps(optimizer))
        return is_behind and not isinstance(scheduler, ReduceLROnPlateau)
    return False


def watch_schedulers() -> None:
    """An optimizer does not know its schedulers, and not all of them pass through `__init__`."""

    def __new__(cls: type[LRScheduler], *_: Any, **__: Any) -> LRScheduler:
        scheduler = object.__new__(cls)
        _schedulers[id(scheduler)] = scheduler
        return scheduler

    LRScheduler.__new__ = staticmethod(__new__)  # type: ignore[assignment]


class HostState:
    """What an optimizer and its schedulers keep on the CPU: counters, rates, which tensor is which.

    One is taken in every step, so it copies no tensor and costs about a microsecond a parameter.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._steps = steps(optimizer)
        groups = optimizer.param_groups
        self._state = dict.copy(optimizer.state)
        self._dicts = [*groups, *(entry for entry in self._state.values() if type(entry) is dict)]
        for reference in _schedulers.valuerefs():
            scheduler = reference()  # Its optimizer may be a library's wrapper of this one.
            if getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is groups:
                self._dicts.append(vars(scheduler))
        self._copies = list(map(dict.copy, self._dicts))
        self._scalars = [
            (value, value.item())
            for copy in self._copies
            for value in copy.values()
            if type(value) is torch.Tensor and value.is_cpu and not value.ndim
        ]
        self._parameters = parameters_of(optimizer)
        self._storages = storages(self._parameters)

    def storages(self) -> list[torch.UntypedStorage]:
        """Of its tensors then, which the optimizer may have let go of since."""
        return self._storages + storages(t for t in tree_leaves(self._copies) if torch.is_tensor(t))

    def parameters_moved(self) -> bool:
        """Whether one has other memory now, as after `model.half()` or `p.data = ...`."""
        now = {storage.data_ptr() for storage in storages(self._parameters)}
        return not now >= {storage.data_ptr() for storage in self._storages if storage.nbytes()}

    def restore(self) -> None:
        set_steps(self.optimizer, self._steps)
        held = (self.optimizer.state, *self._dicts)
        for live, copy in zip(held, (self._state, *self._copies), strict=True):
            live.clear()
            live.update(copy)
        for scalar, number in self._scalars:
            scalar.detach().fill_(number)
