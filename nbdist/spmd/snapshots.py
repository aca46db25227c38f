"""Snapshots from code on the ranks. The engine takes and restores them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbdist.errors import NbdistError
from nbdist.spmd import context


def snapshot(name: str | int | None = None, *, only: str | Iterable[str] | None = None) -> None:
    """Save the training state in the host's memory. Every rank must call it, between two steps.

    It takes the models, optimizers, schedulers, scalers and random generators that the global
    variables and those of the calling functions reach, or `only` the variables with these names.
    A snapshot replaces the one with the same name, and unnamed ones replace each other.
    """
    _engine("snapshot").take(name, only, in_code=True)


def rollback(name: str | int | None = None, *, only: str | Iterable[str] | None = None) -> None:
    """Restore a snapshot in place, by default the latest. Every rank must call it.

    If anything does not fit, it raises on every rank and changes nothing. `only` limits it to the
    variables with these names.
    """
    _engine("rollback").roll_back(name, only, in_code=True)


def _engine(call: str) -> Any:
    if context.current.snapshots is None:
        raise NbdistError(
            f"nbdist.{call}() is for code on a pool's ranks. In the notebook, use %nbdist {call}; "
            "under torchrun, use torch.distributed.checkpoint"
        )
    return context.current.snapshots
