"""Tells listeners when a backward pass is about to start. torch has no hook for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbdist.engine.adapters.patching import after_import, around

listeners: list[Callable[[], None]] = []


def _call(function: Callable[..., None], *args: Any) -> None:
    function(*args)


# Calls a function out of torch.compile's sight, so that it is neither compiled nor guarded on.
eagerly = _call


def _announce() -> None:
    for listener in list(listeners):
        listener()


def install() -> None:
    @around(torch.autograd, "backward")
    def _(backward: Any, *args: Any, **kwargs: Any) -> Any:
        eagerly(_announce)
        return backward(*args, **kwargs)

    def hide(dynamo: Any) -> None:
        global eagerly
        eagerly = dynamo.disable(_call)

    after_import("torch._dynamo", hide)  # Importing it takes seconds, so we never do it first.
