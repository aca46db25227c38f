"""Makes DDP and FSDP models usable after a step was cut short, and checksums DDP's weights."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any

import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine.groups import heap
from nbdist.engine.training import wrappers
from nbdist.engine.training.accumulation import Accumulations
from nbdist.spmd.where import synchronize_device
from nbdist.values import kinds
from nbdist.wire.messages import Accumulation

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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


def checksums(variables: dict[str, Any]) -> tuple[list[str], dict[str, bytes]]:
    """One for each variable that is, or wraps, a DDP model over all the ranks, or else a note."""
    notes, found = [], {}
    for name, value in variables.items():
        try:
            if kinds.is_module(value) and hasattr(value, "_modules"):
                model = value._modules.get("_orig_mod", value)  # As torch.compile wraps it.
                replicated = isinstance(model, DistributedDataParallel)
                if replicated and model.process_group is torch.distributed.group.WORLD:
                    found[name] = _checksum(model)
        except Exception as error:
            notes.append(f"the replicas of `{name}` could not be compared ({error!r})")
    return notes, found


def _checksum(model: DistributedDataParallel) -> bytes:
    """Sums of the bits, taken on the device: exact, and nothing large is copied."""
    named = model.module.named_parameters()
    own = [p.detach() for name, p in named if name not in model.parameters_to_ignore]
    plain = [p for p in own if type(p) is torch.Tensor and p.element_size() in _INTEGERS]
    bits = [p.view(_INTEGERS[p.element_size()]) for p in plain]
    return xxhash.xxh3_64_digest(repr([int(b.sum(dtype=b.dtype)) for b in bits]).encode())
