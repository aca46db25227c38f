"""Marking the end of a step by hand."""

from __future__ import annotations

import sys

import torch

from nbdist.spmd import context


def pause_point() -> None:
    """Mark a step boundary, where `%%prun --now`, a pause or a stop may hold this rank.

    It is for loops with no `torch.optim` optimizer. All ranks should pass it equally often.
    Outside a pool, and inside compiled code, it does nothing.
    """
    if not torch.compiler.is_compiling() and context.current.pause_point is not None:
        context.current.pause_point(sys._getframe(1))
