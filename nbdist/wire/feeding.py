"""A copy of a mini-batch, for one whose memory is about to be filled again."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from nbdist.values.fold import rebuild
from nbdist.wire import ring
from nbdist.wire.parcel import MAPPED_BYTES


def copied(batch: Any) -> Any:
    if isinstance(batch, (Mapping, tuple)):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return rebuild(batch, list(map(copied, parts)))
    if not isinstance(batch, torch.Tensor):
        return copy.deepcopy(batch)
    is_plain = type(batch) is torch.Tensor and batch.layout is torch.strided and batch.is_cpu
    if not is_plain or batch.nbytes < MAPPED_BYTES:
        return batch.detach().clone()
    memory = torch.frombuffer(ring.borrow(batch.nbytes), dtype=batch.dtype)
    order = torch.empty_like(batch, device="meta").stride()  # Such as channels last.
    return memory.as_strided(batch.shape, order).copy_(batch.detach())
