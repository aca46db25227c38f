"""Lightning and Fabric: a rank is a process that torchrun started, not a notebook."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from nbdist.engine.adapters.patching import after_import, around
from nbdist.engine.solo.state import is_solo, keep_apart
from nbdist.spmd.where import get_device, get_rank
from nbdist.wire.launch import RankSpec

_FABRIC = ("lightning.fabric", "lightning_fabric")
_TRAINER = ("lightning.pytorch", "pytorch_lightning")


def install(spec: RankSpec) -> None:
    for package in _FABRIC:
        after_import(f"{package}.utilities.imports", _not_interactive)
        after_import(f"{package}.utilities.rank_zero", _rank_zero_when_solo)
        after_import(f"{package}.plugins.environments.torchelastic", _first_when_solo)
    after_import("torchmetrics.utilities.prints", _rank_zero_when_solo)
    for package in (*_FABRIC, *_TRAINER):
        after_import(f"{package}.accelerators.cpu", partial(_count_cpu_ranks, spec))
        after_import(f"{package}.accelerators.cuda", _own_gpu_when_solo)
        if spec.world_size > 1:
            setup = "setup_module" if package in _FABRIC else "setup"
            after_import(f"{package}.strategies.single_device", partial(_warn_if_alone, setup))


def _not_interactive(module: Any) -> None:
    """It sees IPython's sys.ps1, and would refuse "ddp" and fork inside each rank."""
    module._IS_INTERACTIVE = False


def _count_cpu_ranks(spec: RankSpec, module: Any) -> None:
    """devices="auto" means all of the host's ranks, as it does on GPUs."""
    module.CPUAccelerator.auto_device_count = staticmethod(
        lambda: 1 if is_solo() else len(spec.devices)
    )


def _rank_zero_when_solo(module: Any) -> None:
    """A trial on another rank would otherwise write no log and no checkpoint."""
    keep_apart(module.rank_zero_only, "rank", pool=get_rank(), solo=0)


def _first_when_solo(module: Any) -> None:
    """It looks its device up by this number, in a list that then has only one."""

    @around(module.TorchElasticEnvironment, "local_rank")
    def _(local_rank: Any, self: Any) -> Any:
        return 0 if is_solo() else local_rank(self)


def _own_gpu_when_solo(module: Any) -> None:
    """One GPU, and every GPU, both mean the rank's own."""
    accelerator = module.CUDAAccelerator
    count, parse = accelerator.auto_device_count, accelerator.parse_devices

    def parse_devices(devices: Any) -> Any:
        found = parse(devices)
        if is_solo() and found and (len(found) == 1 or devices in (-1, "-1", "auto")):
            return [get_device().index]
        return found

    accelerator.auto_device_count = staticmethod(lambda: 1 if is_solo() else count())
    accelerator.parse_devices = staticmethod(parse_devices)


def _warn_if_alone(setup: str, module: Any) -> None:
    @around(module.SingleDeviceStrategy, setup)
    def _(set_up: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_solo():
            print(  # Python would show a warning for the first run only.
                "nbdist: Lightning is set up for one device, so each rank runs alone. To train "
                'together, make the Trainer or Fabric in a %%prun cell, with devices="auto". For '
                "a trial on each rank, use --solo",
                file=sys.stderr,
            )
        return set_up(*args, **kwargs)
