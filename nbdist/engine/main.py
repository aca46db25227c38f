"""A rank's start: its environment, its device, then the engine."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import pickle
import secrets
import sys

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from nbdist.devices.selection import placement
from nbdist.engine import adapters, items
from nbdist.engine.ipengine import Engine
from nbdist.engine.names import workers
from nbdist.engine.rank import Rank
from nbdist.engine.training import passes
from nbdist.errors import NbdistError
from nbdist.wire import arrays, imports
from nbdist.wire.launch import HostSpec, RankSpec, is_launcher_variable


def main(
    host: HostSpec,
    spec: RankSpec,
    address: str,
    events: int,
    lifeline: int,
    crashes: int,
    logs: int,
) -> None:
    """`address` is where other hosts reach this one. The descriptors lead to the keeper."""
    os.set_inheritable(crashes, False)
    faulthandler.enable(crashes, all_threads=False)
    items.show_in(crashes)
    sys.argv = [""]
    _set_environment(spec)
    device = _bind_device(spec)
    # Ranks are forked from one process, and would otherwise draw the same numbers.
    torch.seed()
    numpy.random.seed()
    # A hook is kept under a running number, and a model brings those of the process it came from.
    RemovableHandle.next_id = secrets.randbits(62)
    # multiprocessing's temporary files are removed with the pool's, even after a SIGKILL.
    if len(host.folder or "") < 70:  # Its sockets' paths must stay short.
        multiprocessing.current_process()._config["tempdir"] = host.folder  # type: ignore[attr-defined]
    imports.watch()
    workers.send_definitions_by_value()
    # A loader's worker that collected an old process group would crash, as it lacks its threads.
    os.register_at_fork(after_in_child=gc.freeze)

    def on_ready(engine: Engine) -> None:
        rank = Rank(engine, spec, device, address, events, logs)
        adapters.install(spec)
        passes.install()
        engine.watch(lifeline, lambda: rank.ending.hear(lifeline))
        engine.route(rank.on_main_thread, rank.on_side_thread, rank.uplink.send)

    Engine.run(host, spec, on_ready)


def _set_environment(spec: RankSpec) -> None:
    """torchrun's variables. MASTER_ADDR and MASTER_PORT follow with the process group."""
    for name in list(filter(is_launcher_variable, os.environ)):
        del os.environ[name]
    variables = {
        "RANK": spec.rank,
        "ROLE_RANK": spec.rank,
        "LOCAL_RANK": spec.local_rank,
        "GROUP_RANK": spec.host,
        "WORLD_SIZE": spec.world_size,
        "ROLE_WORLD_SIZE": spec.world_size,
        "LOCAL_WORLD_SIZE": len(spec.devices),
        "GROUP_WORLD_SIZE": spec.host_count,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": spec.pool_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _bind_device(spec: RankSpec) -> torch.device:
    place = placement(spec.devices, spec.local_rank)
    os.environ["CUDA_VISIBLE_DEVICES"] = place[0] if place else ""
    if place is None:
        return torch.device("cpu")
    try:
        torch.cuda.set_device(place[1])
        torch.cuda.synchronize()
    except RuntimeError as error:
        message = f"torch {torch.__version__} cannot use {spec.device.name}: {error}"
        raise NbdistError(f"{message}\nRun %nbdist doctor, or use --cpus") from None
    # CuPy follows the CUDA runtime's current device, which torch has just set.
    arrays.land_on_gpu(place[1])
    return torch.device("cuda", place[1])


if __name__ == "__main__":
    main(*pickle.loads(bytes.fromhex(os.environ.pop("NBDIST_RANK"))))
