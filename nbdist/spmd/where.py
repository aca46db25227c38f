"""Which rank this is, and which device is its own."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from nbdist.devices.device import Device
from nbdist.errors import SpecError
from nbdist.spmd import context

if TYPE_CHECKING:
    import torch


def ready_distributed() -> ModuleType | None:
    """torch.distributed if it has a process group, which it cannot before it is imported."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def get_rank() -> int:
    """This process's rank among all hosts."""
    if place := context.current.alone:
        return place.rank
    dist = ready_distributed()
    return int(dist.get_rank() if dist else os.environ.get("RANK", 0))


def get_local_rank() -> int:
    """This process's rank on its host."""
    return int(os.environ.get("LOCAL_RANK", get_rank()))


def get_world_size() -> int:
    """How many ranks there are."""
    if place := context.current.alone:
        return place.world_size
    dist = ready_distributed()
    return int(dist.get_world_size() if dist else os.environ.get("WORLD_SIZE", 1))


def get_device(device: torch.device | Device | str | int | None = None) -> torch.device:
    """This rank's device, or the one given: a torch or pool device, a name, or a CUDA index.

    A lone process has the first GPU, or else the CPU.
    """
    import torch

    if device is None:
        return context.current.device or _device_outside_a_pool()
    if isinstance(device, Device):
        device = _cuda_index(device) if device.is_gpu else "cpu"
    try:
        return torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise TypeError(
            f"{device!r} is not a device. Pass a torch.device, a name such as 'cpu' or 'cuda:0', "
            "a CUDA index, or nothing for this rank's own."
        ) from None


def get_array_module() -> ModuleType:
    """CuPy on a GPU rank that has it, and NumPy otherwise."""
    if get_device().type != "cuda" or not importlib.util.find_spec("cupy"):
        return importlib.import_module("numpy")
    cupy = importlib.import_module("cupy")
    if context.current.device is None:  # torchrun leaves every rank on GPU 0.
        use_own_device()
    return cupy


def use_own_device() -> None:
    """Make this rank's GPU the calling thread's current one, for torch and CuPy."""
    if context.current.device is None and get_world_size() == 1:
        return  # The first GPU is current already, and asking would open a CUDA context.
    import torch

    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if cupy := sys.modules.get("cupy"):
            cupy.cuda.Device(device.index).use()


def synchronize_device() -> None:
    """Wait for the work that torch or CuPy has queued on this rank's GPU."""
    loaded_torch = sys.modules.get("torch")
    if "cupy" in sys.modules or (loaded_torch and loaded_torch.cuda.is_initialized()):
        import torch

        if (device := get_device()).type == "cuda":
            torch.cuda.synchronize(device)


def _cuda_index(gpu: Device) -> int:
    """A rank numbers the pool's GPUs from 0, whatever their ids are in the notebook."""
    if context.current.device is None:
        return gpu.id
    if gpu.uuid not in context.current.gpus:
        raise SpecError(f"this rank cannot see GPU {gpu.id}; get_device() gives its own")
    return context.current.gpus.index(gpu.uuid)


def _device_outside_a_pool() -> torch.device:
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A script under torchrun may have chosen its GPU by a rule of its own.
    has_chosen = get_world_size() > 1 and torch.cuda.is_initialized()
    chosen = torch.cuda.current_device() if has_chosen else 0
    return torch.device("cuda", chosen or get_local_rank() % torch.cuda.device_count())
