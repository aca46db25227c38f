"""Says when a learning rate that a look has set will not last."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.engine.training import state
from nbdist.engine.training.state import Kind, Named


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


class Rates:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._set: dict[int, tuple[str, list[float]]] = {}  # By optimizer, until its next step.
        self._hook: Any = None
        self._before: dict[str, tuple[Any, list[float]]] = {}  # While a cell is watched.

    @contextlib.contextmanager
    def watched(self, named: Named) -> Iterator[None]:
        optimizers = {found.name: state.unwrap(found.value) for found in named.of(Kind.OPTIMIZER)}
        schedulers = {found.name: state.unwrap(found.value) for found in named.of(Kind.SCHEDULER)}
        self._before = {name: (own, _rates(own)) for name, own in optimizers.items()}
        epochs = {name: getattr(s, "last_epoch", None) for name, s in schedulers.items()}
        try:
            yield
        finally:
            before, self._before = self._before, {}
        for name, (optimizer, rates) in before.items():
            if _rates(optimizer) == rates:
                continue
            self._set[id(optimizer)] = name, _rates(optimizer)
            for own, scheduler in schedulers.items():
                serves = scheduler.optimizer.param_groups is optimizer.param_groups
                moved = getattr(scheduler, "last_epoch", None) != epochs[own]
                if serves and not moved and _ignores_the_rate(scheduler):
                    self._tell(
                        f"`{own}` will overwrite the learning rate of `{name}` at its next step. "
                        "Change the schedule instead, such as its `base_lrs`"
                    )

    def rolled_back(self) -> None:
        """The rates that came back are nobody's setting."""
        self._set.clear()
        self._before = {name: (own, _rates(own)) for name, (own, _) in self._before.items()}

    def check_at_next_step(self) -> None:
        """A loop may set the rate by hand, which only shows when the job goes on."""
        if self._set and self._hook is None:
            self._hook = register_optimizer_step_pre_hook(self._check)

    def forget(self) -> None:
        self._set.clear()
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _check(self, optimizer: Any, *_: Any) -> None:
        name, rates = self._set.pop(id(optimizer), ("", None))
        if rates not in (None, _rates(optimizer)):
            self._tell(f"the job has overwritten the learning rate of `{name}` that a cell set")


def _ignores_the_rate(scheduler: Any) -> bool:
    """Asks a copy of it for its next rates, from two different ones."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return False
    if parts := getattr(scheduler, "_schedulers", None):
        milestones = getattr(scheduler, "_milestones", None)
        if milestones is not None:
            parts = [parts[sum(scheduler.last_epoch + 1 >= step for step in milestones)]]
        return any(map(_ignores_the_rate, parts))
    answers = []
    for rate in (1.0, 2.0):
        trial = copy.copy(scheduler)
        trial.optimizer = copy.copy(state.unwrap(scheduler.optimizer))
        trial.optimizer.param_groups = [{**g, "lr": rate} for g in scheduler.optimizer.param_groups]
        trial.last_epoch += 1
        with warnings.catch_warnings(), contextlib.suppress(Exception):  # It is the user's code.
            warnings.simplefilter("ignore")
            answers.append(list(map(float, trial.get_lr())))
    return len(answers) == 2 and answers[0] == answers[1]
