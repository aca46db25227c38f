"""The visible GPUs, found through NVML so that the notebook opens no CUDA context."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nbdist.devices.device import Device
from nbdist.devices.diagnosis import USE_CPUS, explain_absence
from nbdist.devices.nvml import offered
from nbdist.devices.visibility import BUS_ORDER, Card, hides_everything, visible_cards
from nbdist.errors import NbdistError


@dataclass(frozen=True)
class Inventory:
    """The visible GPUs. If there are none, `why_none` is a clause that says why."""

    gpus: tuple[Device, ...]
    why_none: str = ""


def discover(environ: Mapping[str, str] = os.environ) -> Inventory:
    """The GPUs that `environ` leaves visible. A card split by MIG counts as its instances.

    Raises NbdistError if there are GPUs, but none that can be used.
    """
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    hidden = f"CUDA_VISIBLE_DEVICES={setting!r} leaves no GPU visible"
    if hides_everything(setting):
        return Inventory((), hidden)

    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Inventory((), explain_absence(error.value))
    try:
        cards = _cards()
    except pynvml.NVMLError as error:
        raise NbdistError(
            f"The NVIDIA driver cannot list its GPUs ({error}). See what `nvidia-smi` says. "
            + USE_CPUS
        ) from error
    finally:
        offered(pynvml.nvmlShutdown)

    if environ.get("CUDA_DEVICE_ORDER", BUS_ORDER) == BUS_ORDER:
        cards = _numbered(cards)
    visible = visible_cards(cards, setting)
    if not visible:
        return Inventory((), hidden if cards else "the NVIDIA driver shows no GPU to this process")
    gpus = [device for card in visible for device in card.devices]
    if not gpus:
        raise NbdistError(f"{visible[0].fault} {USE_CPUS}")
    return Inventory(tuple(replace(gpu, id=index) for index, gpu in enumerate(gpus)))


def _numbered(cards: list[Card]) -> list[Card]:
    """NVML lists cards in bus order. CUDA counts differently once one is faulty or split."""
    if not all(card.devices and not card.devices[0].is_mig for card in cards):
        return cards
    return [
        replace(card, devices=(replace(card.devices[0], cuda_index=index),))
        for index, card in enumerate(cards)
    ]


def _cards() -> list[Card]:
    import pynvml

    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards.append(_card(index))
        except pynvml.NVMLError as error:
            # CUDA does not count a card that a cgroup keeps from us.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                fault = f"GPU {index} does not answer ({error}). Reset it, or reboot."
                cards.append(Card("", (), fault))
    return cards


def _card(index: int) -> Card:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    mode = offered(pynvml.nvmlDeviceGetMigMode, handle)
    if mode is None or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return Card(uuid, (_device(handle),))

    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = [offered(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    instances = tuple(_device(instance) for instance in found if instance is not None)
    if instances:
        return Card(uuid, instances)
    remedy = "Create one with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off."
    return Card(uuid, (), f"GPU {index} is in MIG mode and has no instance. {remedy}")


def _device(handle: object) -> Device:
    import pynvml

    memory = offered(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Device(
        id=0,  # Numbered once it is known which are visible.
        name=offered(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        memory=None if memory is None else memory.total,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
    )
