"""What a step that was cut short leaves in scalers, optimizers and loaders, to spoil the next one.

The user may finish that step or start it again from `zero_grad()`, and both must be right. Uses
private attributes of torch's GradScaler and DataLoader. Tried with torch 2.13.
"""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, dataloader

from nbdist.engine.groups import heap
from nbdist.engine.training import passes, state
from nbdist.engine.training.state import Kind


def clear_after(error: BaseException, variables: dict[str, Any]) -> None:
    _renew_loaders(error)
    named = state.named(variables)
    for found in named.of(Kind.OPTIMIZER):
        optimizer = state.unwrap(found.value)
        if "found_inf" in vars(optimizer):  # A fused step would multiply by this scale once more.
            del optimizer.found_inf
            vars(optimizer).pop("grad_scale", None)
        for scaler in (scaler.value for scaler in named.of(Kind.SCALER)):
            if id(optimizer) in _records(scaler):
                passes.listeners.append(_Unscaled(scaler, optimizer))


def _records(scaler: Any) -> dict[int, Any]:
    return getattr(scaler, "_per_optimizer_states", {})


@contextlib.contextmanager
def own_records(scaler: Any) -> Iterator[None]:
    """What is unscaled meanwhile does not count as done for the step that comes after."""
    saved = {key: dict(record) for key, record in _records(scaler).items()}
    yield
    _records(scaler).clear()
    _records(scaler).update(saved)


class _Unscaled:
    """A scaler's record that it has unscaled an optimizer's gradients. It goes when they do."""

    def __init__(self, scaler: Any, optimizer: Any) -> None:
        self._scaler, self._optimizer = weakref.ref(scaler), weakref.ref(optimizer)
        self._record = _records(scaler)[id(optimizer)]

    def __call__(self) -> None:
        records, optimizer = _records(self._scaler()), self._optimizer()
        if records.get(id(optimizer)) is self._record:
            if any(p.grad is not None and p.grad.any() for p in state.parameters_of(optimizer)):
                return
            del records[id(optimizer)]
        passes.listeners.remove(self)


def _renew_loaders(error: BaseException) -> None:
    """Persistent workers' queues may hold half an exchange, so the next epoch gets new workers."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    owners = [frame.f_locals.get("self") for frame in frames if frame.f_globals is vars(dataloader)]
    if cut := {id(owner) for owner in owners if getattr(owner, "_persistent_workers", False)}:
        for loader in heap.instances(DataLoader):
            if id(vars(loader).get("_iterator")) in cut:
                loader._iterator = None
