"""Notices a sweep that a rollback defeats: its result is overwritten, or its trials are all one."""

from __future__ import annotations

import random
import time
import weakref
from typing import Any, NamedTuple

import numpy
import torch

from nbdist.engine.adapters.patching import around
from nbdist.engine.snapshots.generators import generator_digests
from nbdist.engine.snapshots.scope import GENERATOR, Item, Scope
from nbdist.engine.training import state

_RESEEDED = "the rollback undid torch's new seed, as the random state goes back too. Seed after it"
_REPEATED = (
    "the last two trials drew the same random numbers, as generators go back too. If those choose "
    "the settings, draw them all before the loop"
)
_loaded: dict[int, float] = {}  # When, by the model's id. A model need not be hashable.


def watch_loads() -> None:
    @around(torch.nn.Module, "load_state_dict")
    def _(load: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(model) not in _loaded:
            weakref.finalize(model, _loaded.pop, id(model))
        _loaded[id(model)] = time.time()
        return load(model, *args, **kwargs)


def was_loaded(model: Any, since: float) -> bool:
    return _loaded.get(id(state.unwrap(model)), 0.0) > since


class Standing(NamedTuple):
    seed: int
    generators: dict[str, bytes]  # Not torch's own, which any dropout moves, nor a loader's.
    settings: list[dict[str, Any]]

    @classmethod
    def of(cls, scope: Scope) -> Standing:
        items = [Item(own.__name__, GENERATOR, own) for own in (random, numpy.random)]
        shuffles = {id(item.value) for item in scope.shuffles}
        items += [item for item in scope.items(None) if id(item.value) not in shuffles]
        optimizers = (state.unwrap(found.value) for found in scope.named.of(state.Kind.OPTIMIZER))
        groups = (group for own in optimizers for group in getattr(own, "param_groups", ()))
        return cls(
            torch.initial_seed(),
            generator_digests(items),
            [{key: v for key, v in group.items() if isinstance(v, float)} for group in groups],
        )


class Trials:
    """Hears of each rollback in code."""

    def __init__(self) -> None:
        self._last: tuple[float, Standing] | None = None
        self.note_seed()

    def note_seed(self, *_: object) -> None:
        """One that the process started with, or that a step has used, is no trial's new seed."""
        self._used_seed = torch.initial_seed()

    def notes(self, snapshot_time: float, before: Standing, after: Standing) -> list[str]:
        last, self._last = self._last, (snapshot_time, before)
        used, self._used_seed = self._used_seed, after.seed
        if before.seed not in (after.seed, used):
            return [_RESEEDED]
        return [_REPEATED] * (last == self._last and before.generators != after.generators)
