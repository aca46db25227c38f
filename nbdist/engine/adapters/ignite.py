"""ignite: `idist` and its `Parallel` take the pool as it is, instead of working it out."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.distributed as dist

from nbdist.engine.adapters.patching import after_import, around
from nbdist.engine.adapters.process_group import check_world_size
from nbdist.engine.solo.state import is_solo, keep_apart
from nbdist.spmd.where import get_device
from nbdist.wire.launch import RankSpec


def install(spec: RankSpec) -> None:
    after_import("ignite.distributed.comp_models.native", partial(_patch, spec))
    after_import("ignite.distributed.utils", _cache_for_each_world)
    after_import("ignite.distributed.auto", _own_gpu_when_solo)


def _cache_for_each_world(module: Any) -> None:
    keep_apart(module, "_model", pool=module._SerialModel(), solo=module._SerialModel())
    keep_apart(module, "_need_to_sync", pool=True, solo=True)


def _own_gpu_when_solo(module: Any) -> None:
    """For one process it spreads the model over every visible GPU."""

    @around(module, "auto_model")
    def _(auto_model: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model.to(get_device()) if is_solo() else auto_model(model, *args, **kwargs)


def _patch(spec: RankSpec, module: Any) -> None:
    model = module._NativeDistModel
    # Inside a Slurm job it would take every rank for the notebook's one task.
    model._identify_local_rank = lambda self: setattr(self, "_local_rank", spec.local_rank)
    # A collective, which a first idist.get_rank() on one rank alone would wait in.
    model._compute_nproc_per_node = lambda self: len(spec.devices)

    @around(model, "_create_from_backend")
    def _(_: Any, self: Any, backend: str, **options: Any) -> None:
        size, rank = options.get("world_size") or -1, options.get("rank")
        dist.init_process_group(backend, world_size=size, rank=-1 if rank is None else rank)
        self._init_from_context()

    def spawn(
        function: Any, args: Any, kwargs_dict: Any = None, nproc_per_node: int = 1, **options: Any
    ) -> None:
        """The ranks are the processes that it would start."""
        check_world_size(spec, nproc_per_node * options.get("nnodes", 1), "ignite")
        dist.init_process_group(options.get("backend"))
        function(spec.local_rank, *args, **kwargs_dict or {})

    model.spawn = staticmethod(spawn)
