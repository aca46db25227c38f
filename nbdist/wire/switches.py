"""Process-wide choices that a notebook makes in its first cell, and expects everywhere."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbdist.wire import loggers


class _Switch(NamedTuple):
    default: Any
    read: Callable[[Any], Any]  # Both are given the torch module.
    write: Callable[[Any, Any], None]


def _cudnn(name: str) -> _Switch:
    return _Switch(
        False,
        lambda torch: getattr(torch.backends.cudnn, name),
        lambda torch, value: setattr(torch.backends.cudnn, name, value),
    )


def _set_logging_level(_: Any, level: int) -> None:
    logging.root.setLevel(level)
    if logging.lastResort:  # A handler of ours would make the user's basicConfig do nothing.
        logging.lastResort.setLevel(min(level, logging.WARNING))


_SWITCHES = {
    "dtype": _Switch(
        "torch.float32",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
    ),
    "matmul precision": _Switch(
        "highest",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, precision: torch.set_float32_matmul_precision(precision),
    ),
    "determinism": _Switch(
        0,
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.set_deterministic_debug_mode(mode),
    ),
    "cudnn.benchmark": _cudnn("benchmark"),
    "cudnn.deterministic": _cudnn("deterministic"),
    "logging level": _Switch(logging.WARNING, lambda _: logging.root.level, _set_logging_level),
    "loggers": _Switch({}, lambda _: loggers.read(), lambda _, setups: loggers.apply(setups)),
}
DEFAULTS = {name: switch.default for name, switch in _SWITCHES.items()}


def read() -> dict[str, Any]:
    values, torch = dict(DEFAULTS), sys.modules.get("torch")
    for name, switch in _SWITCHES.items():
        # torch may not be imported, and has no one precision once it was set for each backend.
        with contextlib.suppress(AttributeError, RuntimeError):
            values[name] = switch.read(torch)
    return values


def apply(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        _SWITCHES[name].write(sys.modules["torch"], value)
