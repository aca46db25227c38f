"""What code on a rank reports: numbers for the pool's chart, and lines for people."""

from __future__ import annotations

import sys
import warnings
from typing import Any, TextIO

from nbdist.spmd import context
from nbdist.spmd.where import get_rank, get_world_size


def log(step: float | None = None, **values: Any) -> None:
    """Record numbers, as in `log(step=i, loss=loss)`. Outside a pool they are printed."""
    record = context.current.record
    convert = _as_float if record is None else _unless_on_a_gpu
    at = None if step is None else convert("step", step)
    numbers = {name: convert(name, value) for name, value in values.items()}
    if not values and not isinstance(step, int | None):
        warnings.warn("log took this number for the step. Name it: log(loss=loss)", stacklevel=2)
    if record is not None:
        record(at, numbers)
    else:
        words = [] if at is None else [f"step={at:.15g}"]
        words += [f"{name}={number:.6g}" for name, number in numbers.items()]
        say(" ".join(words), sys.stdout)


def say(line: str, stream: TextIO) -> None:
    """Write a line whole. A pool labels it with the rank; under torchrun we have to."""
    needs_label = context.current.device is None and get_world_size() > 1
    stream.write(f"[{get_rank()}] {line}\n" if needs_label else f"{line}\n")
    stream.flush()


def _unless_on_a_gpu(name: str, value: Any) -> Any:
    """Reading a number there would make the CPU wait, so the rank fetches it on the side."""
    if getattr(value, "is_cuda", False):
        import torch

        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_complex()
        if plain and value.numel() == 1 and not torch.cuda.is_current_stream_capturing():
            return value
    return _as_float(name, value)


def _as_float(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (RuntimeError, TypeError, ValueError):
        pass
    if name == "step" and isinstance(value, dict):
        raise TypeError("log takes names, not a dict. Write log(**values).")
    what = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {value!r:.60}"
    raise TypeError(f"log takes one real number for each name, but {name} {what}.")
