"""transformers: TrainingArguments follow the world where they are used, wherever they were made.

For one process, it would take GPU 0 or every GPU. In a solo call it gets the rank's own.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch

from nbdist.engine.adapters.accelerate import is_alone
from nbdist.engine.adapters.patching import after_import, around, replaced
from nbdist.engine.solo.state import is_solo
from nbdist.spmd.where import get_device
from nbdist.wire.launch import RankSpec

_CACHES = ("_setup_devices", "__cached__setup_devices")  # Its new name, and its old.


def install(spec: RankSpec) -> None:
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.pipelines.base", _patch_pipeline)


def _patch_arguments(module: Any) -> None:
    _follow_the_world(module)
    _own_gpu_when_solo(module.TrainingArguments)
    logging.getLogger(module.__name__).addFilter(
        lambda record: not (is_solo() and "process group is initialized" in str(record.msg))
    )


def _follow_the_world(module: Any) -> None:
    def arrive(self: Any, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        state = attributes.get("distributed_state")
        if state is not None and is_alone(state):
            for cached in _CACHES:
                vars(self).pop(cached, None)
            with _state_set_aside(module):
                _ = self.device  # Sets up the devices again.

    def get_state(self: Any) -> Any:
        state = vars(self).get("distributed_state")
        if state is None or vars(state) is module.PartialState._shared_state:
            return state
        return module.PartialState(cpu=self.use_cpu)

    module.TrainingArguments.__setstate__ = arrive
    module.TrainingArguments.distributed_state = property(
        get_state, lambda self, state: vars(self).update(distributed_state=state)
    )


@contextlib.contextmanager
def _state_set_aside(module: Any) -> Iterator[None]:
    """Setting up devices clears accelerate's state, which a Trainer on the rank may be using."""
    with (
        replaced(module.PartialState, "_shared_state", {}),
        replaced(module.AcceleratorState, "_shared_state", {}),
    ):
        yield


def _own_gpu_when_solo(arguments: Any) -> None:
    cached = vars(arguments)["_setup_devices"]
    set_up: Any = cached.fget if isinstance(cached, property) else cached.func

    def _setup_devices(self: Any) -> Any:
        if not is_solo():
            return set_up(self)
        with replaced(torch.cuda, "set_device", lambda device: None):  # It would open GPU 0.
            device = set_up(self)
        self._n_gpu = min(self._n_gpu, 1)
        return get_device() if device.type == "cuda" else device

    arguments._setup_devices = functools.cached_property(_setup_devices)
    arguments._setup_devices.__set_name__(arguments, "_setup_devices")


def _patch_pipeline(module: Any) -> None:
    """Where there is a process group, it ignores its `device` and stays where its model is."""

    @around(module.Pipeline, "__init__")
    def _(init: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        model, device = given["model"], given.get("device")
        if is_solo() and device != -1 and getattr(model, "hf_device_map", None) is None:
            model.to(get_device() if device is None or isinstance(device, int) else device)
        init(*args, **kwargs)
