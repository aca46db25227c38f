"""What a rank runs on."""

from __future__ import annotations

from dataclasses import dataclass, field

import psutil


@dataclass(frozen=True)
class Device:
    """A GPU, a MIG instance or the CPU.

    `id` counts the visible GPUs, as `--gpus` does. `memory` is in bytes, and None where a card
    does not say.
    """

    id: int
    name: str
    memory: int | None
    uuid: str | None = None
    # CUDA's own number for it under CUDA_DEVICE_ORDER=PCI_BUS_ID, where that is certain.
    cuda_index: int | None = field(default=None, compare=False, repr=False)

    @property
    def is_gpu(self) -> bool:
        return self.uuid is not None

    @property
    def is_mig(self) -> bool:
        return self.uuid is not None and self.uuid.startswith("MIG-")


def cpu_devices(n: int) -> tuple[Device, ...]:
    """One device for each of `n` CPU ranks. They share the host's memory."""
    memory = psutil.virtual_memory().total
    return tuple(Device(index, "CPU", memory) for index in range(n))
