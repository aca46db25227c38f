"""transformers' and Lightning's trainers, which make optimizers and schedulers as a run starts.

So a run that was under way at the snapshot gets them back when the trainer next starts, as it would
from a checkpoint. Sets transformers' private counters for logging. Tried with transformers 5.27
and Lightning 2.6.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from nbdist.engine.snapshots.entries import Entry
    from nbdist.engine.snapshots.packing import Unpacker


class Progress(NamedTuple):
    is_unfinished: bool
    position: Any


class Resume(NamedTuple):
    """What a trainer gets when it next starts."""

    name: str  # The trainer's, at the rollback.
    progress: Progress
    waiting: list[Entry]
    unpacker: Unpacker
    apply: Callable[[Resume, Any], object]


class Trainer:
    progress_name = ""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @property
    def is_running(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        runs = (frame for frame in frames if frame.f_code.co_name in ("train", "fit"))
        return any(frame.f_locals.get("self") is self.trainer for frame in runs)

    @property
    def is_unfinished(self) -> bool:
        """A run is under way, or was cut short."""
        raise NotImplementedError

    def position(self) -> Any:
        raise NotImplementedError

    def prepare(self, progress: Progress) -> None:
        """Make the parts that it had then, between two runs."""

    def go_back(self, progress: Progress, *, starting: bool) -> None:
        raise NotImplementedError

    @property
    def pending(self) -> Resume | None:
        resumes = (getattr(callback, "nbdist_resume", None) for callback in self._callbacks())
        return next(filter(None, resumes), None)

    def at_next_start(self, resume: Resume | None) -> None:
        """In place of what was set before. A run that starts from a checkpoint skips it."""
        ours = [callback for callback in self._callbacks() if hasattr(callback, "nbdist_resume")]
        if resume and not ours:
            self._callbacks().insert(0, callback := self._callback())
            ours = [callback]
        for callback in ours:
            callback.nbdist_resume = resume

    def _callbacks(self) -> list[Any]:
        raise NotImplementedError

    def _callback(self) -> Any:
        raise NotImplementedError


def _resume(callback: Any, trainer: Any, *, from_checkpoint: bool) -> None:
    resume, callback.nbdist_resume = callback.nbdist_resume, None
    if resume and not from_checkpoint:
        resume.apply(resume, trainer)


class _Transformers(Trainer):
    progress_name = "state"

    @property
    def is_unfinished(self) -> bool:
        return bool(self.trainer.is_in_train)

    def position(self) -> Any:
        return self.trainer.state.global_step, self.trainer.optimizer is not None

    def prepare(self, progress: Progress) -> None:
        if progress.position[1] and self.trainer.optimizer is None and not progress.is_unfinished:
            self.trainer.create_optimizer()

    def go_back(self, progress: Progress, *, starting: bool) -> None:
        trainer, (step, had_optimizer) = self.trainer, progress.position
        trainer.state.global_step, trainer.is_in_train = step, starting
        trainer._globalstep_last_logged = trainer._initial_global_step = step
        if not had_optimizer:
            trainer.optimizer = trainer.lr_scheduler = None

    def _callbacks(self) -> list[Any]:
        callbacks: list[Any] = self.trainer.callback_handler.callbacks
        return callbacks

    def _callback(self) -> Any:
        def on_train_begin(callback: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
            _resume(callback, self.trainer, from_checkpoint=state.global_step > 0)

        base = sys.modules["transformers"].TrainerCallback
        return type("Rollback", (base,), {"on_train_begin": on_train_begin})()


class _Lightning(Trainer):
    progress_name = "fit_loop"

    @property
    def is_unfinished(self) -> bool:
        state = self.trainer.state
        return state.fn == "fit" and state.status in ("running", "interrupted")

    def position(self) -> Any:
        return self.trainer.fit_loop.state_dict()

    def go_back(self, progress: Progress, *, starting: bool) -> None:
        self.trainer.fit_loop.load_state_dict(progress.position)
        if not starting:
            self.trainer.fit_loop.restarting = False
            self.trainer.state.status = type(self.trainer.state.status).FINISHED

    def _callbacks(self) -> list[Any]:
        callbacks: list[Any] = self.trainer.callbacks
        return callbacks

    def _callback(self) -> Any:
        def on_fit_start(callback: Any, trainer: Any, _: Any) -> None:
            _resume(callback, trainer, from_checkpoint=trainer.ckpt_path is not None)

        module = inspect.getmodule(self.trainer.fit_loop)
        package = str(module and module.__name__).partition(".loops")[0]  # It has two names.
        base = importlib.import_module(package).Callback
        return type("Rollback", (base,), {"on_fit_start": on_fit_start})()


def adapt(trainer: Any) -> Trainer:
    return _Lightning(trainer) if hasattr(trainer, "fit_loop") else _Transformers(trainer)
