"""Process-wide choices that a notebook makes in its first cell, and expects everywhere."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from nbdist.wire import loggers


class _Switch(NamedTuple):
    default: Any
    read: Callable[[Any], Any]  # Both are given the torch module.
    write: Callable[[Any, Any], None]


def _attribute(path: str, default: Any) -> _Switch:
    owner, _, name = path.rpartition(".")
    return _Switch(
        default,
        attrgetter(path),
        lambda torch, value: setattr(attrgetter(owner)(torch), name, value),
    )


def _attention(kernel: str) -> _Switch:
    return _Switch(
        True,
        lambda torch: getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")(),
        lambda torch, on: getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(on),
    )


def _of(
    library: str, default: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], Any]
) -> _Switch:
    """Another library's. A rank imports it only if the notebook has left the default."""

    def apply(_: Any, value: Any) -> None:
        if value != default or library in sys.modules:
            write(importlib.import_module(library), value)

    return _Switch(default, lambda _: read(sys.modules.get(library)), apply)


def _sklearn(key: str, default: Any) -> _Switch:
    return _of(
        "sklearn",
        default,
        lambda sklearn: sklearn.get_config().get(key, default),
        lambda sklearn, value: sklearn.set_config(**{key: value}),
    )


def _set_logging_level(_: Any, level: int) -> None:
    logging.root.setLevel(level)
    if logging.lastResort:  # A handler of ours would make the user's basicConfig do nothing.
        logging.lastResort.setLevel(min(level, logging.WARNING))


GRAD_MODE, LOGGERS = "grad mode", "loggers"
_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_ATTRIBUTES = {
    "backends.cudnn.enabled": True,
    "backends.cudnn.benchmark": False,
    "backends.cudnn.deterministic": False,
    "backends.cudnn.allow_tf32": True,
    "backends.mkldnn.enabled": True,
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "backends.cuda.matmul.allow_fp16_accumulation": False,
    # The older switches above also set these, and each of these sets those below it.
    "backends.fp32_precision": "none",
    "backends.cuda.matmul.fp32_precision": "none",
    "backends.cudnn.fp32_precision": "none",
    "backends.cudnn.conv.fp32_precision": "tf32",
    "backends.cudnn.rnn.fp32_precision": "tf32",
}
_SWITCHES = {
    "default dtype": _Switch(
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
    "anomaly detection": _Switch(
        (False, True),
        lambda torch: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda torch, mode: torch.set_anomaly_enabled(*mode),
    ),
    GRAD_MODE: _Switch(
        True, lambda torch: torch.is_grad_enabled(), lambda torch, on: torch.set_grad_enabled(on)
    ),
    **{f"torch.{path}": _attribute(path, default) for path, default in _ATTRIBUTES.items()},
    **{f"{k} attention": _attention(k) for k in _KERNELS},
    "NumPy's errors": _of(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, how: numpy.seterr(**how),
    ),
    "scikit-learn's output": _sklearn("transform_output", "default"),
    "scikit-learn's routing": _sklearn("enable_metadata_routing", False),
    "JAX's 64 bits": _of(
        "jax",
        False,
        attrgetter("config.jax_enable_x64"),
        lambda jax, on: jax.config.update("jax_enable_x64", on),
    ),
    "datasets' cache": _of(
        "datasets",
        True,
        lambda datasets: datasets.is_caching_enabled(),
        lambda datasets, on: datasets.enable_caching() if on else datasets.disable_caching(),
    ),
    "logging level": _Switch(logging.WARNING, lambda _: logging.root.level, _set_logging_level),
    LOGGERS: _Switch({}, lambda _: loggers.read(), lambda _, setups: loggers.apply(setups)),
}
_SETTERS = {
    "set_default_dtype": "default dtype",
    "set_float32_matmul_precision": "matmul precision",
    "matmul.allow_tf32": "matmul precision",
    "use_deterministic_algorithms": "determinism",
    "set_deterministic_debug_mode": "determinism",
    "set_detect_anomaly": "anomaly detection",
    "set_grad_enabled": GRAD_MODE,
    "seterr": "NumPy's errors",
    "set_config(transform_output)": "scikit-learn's output",
    "set_config(enable_metadata_routing)": "scikit-learn's routing",
    **dict.fromkeys(["enable_caching", "disable_caching"], "datasets' cache"),
    **{f"enable_{kernel}_sdp": f"{kernel} attention" for kernel in _KERNELS},
    **{".".join(path.split(".")[-2:]): f"torch.{path}" for path in _ATTRIBUTES},
}
DEFAULTS = {name: switch.default for name, switch in _SWITCHES.items()}


def set_by(code: str) -> list[str]:
    """For a function's name, or the last two words of an attribute."""
    return [_SETTERS[code]] if code in _SETTERS else []


def read() -> dict[str, Any]:
    values, torch = dict(DEFAULTS), sys.modules.get("torch")
    for name, switch in _SWITCHES.items():
        try:
            values[name] = switch.read(torch)
        except (AttributeError, RuntimeError):
            continue  # A library is missing or older, or has a precision for each backend.
    return values


def is_autocasting() -> bool:
    """It is for one thread, one kind of device and a block of code, so ranks cannot follow it."""
    is_enabled = getattr(sys.modules.get("torch"), "is_autocast_enabled", None)
    return is_enabled is not None and (is_enabled("cuda") or is_enabled("cpu"))


def apply(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        _SWITCHES[name].write(sys.modules["torch"], value)
