"""Mini-batches as tensors that land on the device of the rank that receives them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from nbdist.errors import SpecError
from nbdist.values import kinds
from nbdist.values.fold import rebuild

FOR_DEVICE = "_nbdist_for_device"  # Marks a host tensor that should land as a CUDA one does.


def as_tensors(batch: Any, *, stacks: bool) -> Any:
    """Arrays become tensors, and lists of samples are collated.

    A list of arrays is either samples or, as from a DataLoader, a batch's fields. It is taken as
    samples only with `stacks`, and if they are alike.
    """
    if isinstance(batch, list) and batch:
        if not all(getattr(part, "ndim", 0) for part in batch):
            return _collate(batch)
        batch = tuple(batch)
        if stacks and len({(part.shape, getattr(part, "dtype", None)) for part in batch}) == 1:
            return _collate(batch)
    if isinstance(batch, (Mapping, tuple)):
        return rebuild(batch, [as_tensors(part, stacks=stacks) for part in _parts(batch)])
    return _tensor(batch)


def for_device(batch: Any) -> Any:
    """The same batch, whose tensors move to the receiving rank's device when they are sent."""
    if isinstance(batch, (Mapping, tuple)):
        return rebuild(batch, [for_device(part) for part in _parts(batch)])
    if isinstance(batch, torch.Tensor):
        batch = batch.detach()  # The mark must not show on the caller's own tensor.
        setattr(batch, FOR_DEVICE, True)
    return batch


def lengths(batch: Any) -> list[int]:
    """Of each leaf that has one. The first is the number of samples."""
    if isinstance(batch, (Mapping, tuple)):
        return [length for part in _parts(batch) for length in lengths(part)]
    return [len(batch)] if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else []


def gives_fields(batches: object) -> bool:
    """Whether its lists are known to be a batch's fields. Another collator may give samples."""
    return getattr(batches, "collate_fn", None) is torch.utils.data.default_collate


def may_be_fields(lists: Sequence[Any], stacked: Sequence[Any]) -> bool:
    """Whether the ranks' lists of arrays look like fields, and would then weigh differently."""
    pairs = zip(lists, stacked, strict=True)
    if not all(type(was) is list and torch.is_tensor(now) and now.ndim > 1 for was, now in pairs):
        return False
    are_arrays = all(getattr(parts[0], "ndim", 0) for parts in lists)
    counts, sizes = zip(*(batch.shape[:2] for batch in stacked), strict=True)
    return are_arrays and len(set(counts)) == 1 < len(set(sizes))


def _parts(batch: Mapping[Any, Any] | tuple[Any, ...]) -> list[Any]:
    return list(batch.values() if isinstance(batch, Mapping) else batch)


def _tensor(value: Any) -> Any:
    """Whatever torch cannot hold, such as text, stays as it is."""
    if kinds.is_cupy_array(value):
        array = value.get()
    else:
        array = value.to_numpy() if kinds.is_frame(value) else value
    if not isinstance(array, (numpy.ndarray, numpy.generic)) or array.dtype.kind not in "biufc":
        return value
    if kinds.is_a(array, "numpy.ma", "MaskedArray") and numpy.ma.is_masked(array):
        raise SpecError(
            "the batch has a masked array, and a tensor would bring back the masked numbers. "
            "Feed its filled(value), and its mask as another field"
        )
    return torch.from_numpy(numpy.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))


def _collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    try:
        if isinstance(first, Mapping):
            return rebuild(first, [_collate([sample[key] for sample in samples]) for key in first])
        if _is_numbers(first):
            return torch.tensor(samples)
        if isinstance(first, (tuple, list)):
            fields = [_collate(column) for column in zip(*samples, strict=True)]
            return rebuild(first, fields) if isinstance(first, tuple) else tuple(fields)
        if isinstance(_tensor(first), torch.Tensor):
            return torch.stack([_tensor(sample) for sample in samples])
    except SpecError:
        raise
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SpecError(
            f"cannot collate samples that differ in form ({type(error).__name__}: {error}); "
            "give them all the same fields and shapes, by padding if need be. If the list holds "
            "a batch's fields, as from a DataLoader, make it a tuple"
        ) from None
    return list(samples)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, numbers.Number) and not isinstance(value, numpy.generic)
