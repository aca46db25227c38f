"""Notices what a look has done to the job's models, since it may have on some ranks only."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbdist.engine.training import state, wrappers
from nbdist.engine.training.state import Kind, Named


class Changes:
    """Since it was made."""

    def __init__(self, named: Named) -> None:
        self._owners = [state.unwrap(f.value) for f in named.of(Kind.MODEL, Kind.OPTIMIZER)]
        self._schedulers = [state.unwrap(found.value) for found in named.of(Kind.SCHEDULER)]
        replicated = (m for m in named.modules if issubclass(type(m), DistributedDataParallel))
        self._hooked = {ddp: wrappers.accumulators(ddp) for ddp in replicated}
        self._marks = self._mark()

    def _mark(self) -> list[Any]:
        weights = (p for owner in self._owners for p in state.parameters_of(owner))
        groups = (g for owner in self._owners for g in getattr(owner, "param_groups", ()))
        return [
            *(weight._version for weight in weights if not weight.is_inference()),
            *(float(group.get("lr") or 0) for group in groups),
            *(getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers),
        ]

    def of_state(self) -> bool:
        return self._mark() != self._marks

    def of_hooks(self) -> bool:
        """The next reset of the models mends this."""
        for ddp, before in self._hooked.items():
            now = wrappers.accumulators(ddp)
            if any(now.get(key, node) is not node for key, node in before.items()):
                wrappers.unhooked.add(ddp)
        return any(ddp in wrappers.unhooked for ddp in self._hooked)
