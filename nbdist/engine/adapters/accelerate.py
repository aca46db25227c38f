"""accelerate: CPU ranks train together, and each cell's first Accelerator starts afresh.

In a world of one it works as in a process that no launcher started, but on the rank's own device.
"""

from __future__ import annotations

import inspect
import os
from functools import partial
from typing import Any

import psutil
import torch
from IPython.core.getipython import get_ipython

from nbdist.engine import items
from nbdist.engine.adapters.patching import after_import, around, environment
from nbdist.engine.adapters.process_group import check_world_size
from nbdist.engine.solo.state import is_solo, keep_apart
from nbdist.errors import NbdistError, TransferError
from nbdist.spmd.where import get_device
from nbdist.wire.launch import RankSpec


def install(spec: RankSpec) -> None:
    after_import("accelerate.state", partial(_patch_state, spec))
    after_import("accelerate.utils.modeling", _keep_to_own_gpu)
    after_import("accelerate.accelerator", _patch_accelerator)
    after_import("accelerate.launchers", partial(_launch_in_place, spec))


def is_alone(state: Any) -> bool:
    """Whether this state was made for one process: in the notebook, or in a solo call."""
    return bool(vars(state).get("distributed_type") == "NO")


def _patch_state(spec: RankSpec, module: Any) -> None:
    # An object keeps the dict that it was made with, so the pool's also work in a solo call.
    for kind in (module.PartialState, module.AcceleratorState, module.GradientState):
        keep_apart(kind, "_shared_state", pool={}, solo={})
    if not spec.device.is_gpu:  # It would otherwise run each CPU rank as a process of its own.
        os.environ["ACCELERATE_USE_CPU"] = "true"

    @around(module.PartialState, "__init__")
    def _(init: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
        cpu = cpu or not spec.device.is_gpu  # This class ignores the variable.
        if not is_solo() or self._shared_state:
            init(self, cpu, **kwargs)
            return
        device = "cpu" if cpu else str(get_device())
        with environment({"LOCAL_RANK": None, "ACCELERATE_TORCH_DEVICE": device}):
            init(self, cpu, **{**kwargs, "backend": None})


def _keep_to_own_gpu(module: Any) -> None:
    """device_map="auto" would spread one trial's model over the GPUs of all the others."""

    @around(module, "get_max_memory")
    def _(get_max_memory: Any, max_memory: Any = None) -> Any:
        if max_memory is None and is_solo() and (device := get_device()).type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            max_memory = {device.index: free, "cpu": psutil.virtual_memory().available}
        return get_max_memory(max_memory)


def _patch_accelerator(module: Any) -> None:
    _forget_earlier_runs(module)

    @around(module.Accelerator, "prepare")
    def _(prepare: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_alone(self.state) != is_solo():
            made, harm = (
                ("for the whole pool", "give this trial a part of its data")
                if is_solo()
                else ("in a solo call", "train each rank alone")
            )
            raise NbdistError(
                f"this Accelerator was made {made}, and would {harm}. Make a new one here, or a "
                "new Trainer"
            )
        return prepare(self, *args, **kwargs)

    def refuse_the_notebooks(self: Any, attributes: dict[str, Any]) -> None:
        if is_alone(attributes["state"]):
            raise TransferError(
                "an Accelerator that was made in the notebook would train each rank alone. "
                "Make it, or the Trainer that holds it, in a %%prun cell"
            )
        vars(self).update(attributes)

    module.Accelerator.__setstate__ = refuse_the_notebooks


def _forget_earlier_runs(module: Any) -> None:
    """The first Accelerator of a process fixes the precision and plugins of all later ones."""
    last_run: list[int | None] = []  # Its item, until it ends.

    def run_has_ended() -> None:
        last_run.clear()

    shell: Any = get_ipython()
    shell.events.register("pre_execute", run_has_ended)

    @around(module.Accelerator, "end_training")
    def _(end_training: Any, self: Any) -> None:
        end_training(self)
        run_has_ended()

    @around(module.Accelerator, "__init__")
    def _(init: Any, *args: Any, **kwargs: Any) -> None:
        # Only now, so that an earlier cell's Accelerator works until it is replaced.
        if last_run != [items.running()]:
            module.AcceleratorState._reset_state()
            module.GradientState._reset_state()
        last_run[:] = [items.running()]
        init(*args, **kwargs)


def _launch_in_place(spec: RankSpec, module: Any) -> None:
    """The ranks are the processes that `notebook_launcher` would start."""

    @around(module, "notebook_launcher")
    def _(launch: Any, *args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(launch).bind(*args, **kwargs).arguments
        if processes := asked.get("num_processes"):
            check_world_size(spec, processes * asked.get("num_nodes", 1), "notebook_launcher")
        precision = asked.get("mixed_precision", "no")
        with module.patch_environment(accelerate_mixed_precision=precision):
            asked["function"](*asked.get("args", ()))
