"""Makes DDP and FSDP models usable after a step was cut short."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any

import torch

from nbdist.engine.groups import heap
from nbdist.engine.training import wrappers
from nbdist.engine.training.accumulation import Accumulations
from nbdist.spmd.where import synchronize_device
from nbdist.wire.messages import Accumulation


def came_in_a_pass(error: BaseException | None) -> bool:
    """Whether it cut short a backward pass, or the forward pass of such a model."""
    seen = set()
    while error is not None and id(error) not in seen:
        if any(_is_in_a_pass(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _is_in_a_pass(frame: FrameType) -> bool:
    if frame.f_code.co_name in ("_call_impl", "forward"):
        return isinstance(frame.f_locals.get("self"), wrappers.classes())
    return frame.f_globals is vars(torch.autograd)


def reset_models(
    variables: dict[str, Any], *, every: bool
) -> tuple[list[str], dict[str, tuple[Accumulation, ...]]]:
    """Returns a note on each model that could not be reset, and what FSDP2 models accumulated."""
    classes = wrappers.classes() if every else wrappers.reset_after_any_error()
    notes, accumulated = [], Accumulations(variables)
    for model in heap.instances(*classes) if classes else ():
        try:
            synchronize_device()
            accumulated.examine(model)
            wrappers.reset(model)
        except Exception as error:  # It must not cost the pool.
            notes.append(
                f"the step of a {type(model).__name__} could not be cleared ({error!r}). Its "
                "weights are intact; build it again from its state dict before training on"
            )
    return notes, accumulated.found
