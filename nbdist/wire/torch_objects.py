"""Objects of which torch's own pickle drops a part, or that it refuses."""

from __future__ import annotations

import weakref
from typing import Any

from nbdist.values import kinds

Reduction = tuple[Any, ...]


def reduce_torch_object(value: Any) -> Reduction | None:
    if kinds.is_optimizer(value):
        return _reduce_optimizer(value)
    kind = type(value)
    if kind.__module__ == "torch.nn.utils.parametrize" and kind.__name__.startswith("Parametrized"):
        return _make, (kind.__base__,), vars(value), None, None, _fill_parametrized
    return None


def _fill_parametrized(module: Any, state: dict[str, Any]) -> None:
    """As after `weight_norm`, whose class torch makes up for that one module."""
    from torch.nn.utils import parametrize

    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def _reduce_optimizer(value: Any) -> Reduction | None:
    """With its hooks and a subclass's attributes."""
    from torch.optim import Optimizer

    kind = type(value)
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    if any(getattr(kind, hook) is not getattr(Optimizer, hook) for hook in hooks):
        return None  # It has a way of its own.
    state = dict(sorted(vars(value).items()))
    scheduled = hasattr(state.get("step"), "_wrapped_by_lr_sched")
    if scheduled or getattr(state.get("step"), "__module__", "") != "__main__":
        state.pop("step", None)  # A library's wrapper belongs to the process that made it.
    return _make, (kind,), (state, scheduled), None, None, _fill_optimizer


def _make(kind: type) -> Any:
    return object.__new__(kind)


def _fill_optimizer(optimizer: Any, contents: tuple[dict[str, Any], bool]) -> None:
    from torch.optim import Optimizer

    state, scheduled = contents
    # This makes the class call hooks. Given the real defaults, it would add to them.
    Optimizer.__setstate__(optimizer, {"defaults": {}})
    vars(optimizer).update(state)
    if scheduled:
        optimizer.step = _ScheduledStep(optimizer)


def connect_scheduler(scheduler: Any) -> None:
    """It may have come for an optimizer that was here before."""
    optimizer = vars(scheduler).get("optimizer")
    if kinds.is_optimizer(optimizer) and "step" not in vars(optimizer):
        vars(optimizer)["step"] = _ScheduledStep(optimizer)


class _ScheduledStep:
    """Takes the place of a scheduler's wrapper of `step`, without which the scheduler warns."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self._optimizer()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)
