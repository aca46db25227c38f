"""The gradients that FSDP2 models hold between micro-batches. All ranks keep them, or none does."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nbdist.engine.groups import heap
from nbdist.engine.training import state, wrappers
from nbdist.wire.messages import Accumulation


class Accumulations:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.found: dict[str, tuple[Accumulation, ...]] = {}
        self._variables = variables

    def examine(self, model: Any) -> None:
        """Before its reset, which hides that it was in a pass."""
        if wrappers.is_fsdp2_root(model):
            held = Accumulation(wrappers.unreduced_passes(model), wrappers.is_in_a_pass(model))
            name = self._name(model)
            self.found[name] = (*self.found.get(name, ()), held)
            if held.cut_short:
                wrappers.drop_unreduced(model)

    def drop(self, names: Collection[str]) -> None:
        for model in filter(wrappers.is_fsdp2_root, heap.instances(*wrappers.classes())):
            if self._name(model) in names:
                wrappers.drop_unreduced(model)

    def _name(self, model: Any) -> str:
        """The same on every rank. Models that no variable names may have to share one."""
        models = state.named(self._variables).of(state.Kind.MODEL)
        names = (f"`{found.name}`" for found in models if state.unwrap(found.value) is model)
        size = sum(parameter.numel() for parameter in model.parameters())
        return next(names, f"a {type(model).__name__} of {size:,} weights")
