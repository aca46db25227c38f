"""CUDA_VISIBLE_DEVICES, applied without CUDA: NVML ignores that variable."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbdist.devices.device import Device

BUS_ORDER = "PCI_BUS_ID"  # The CUDA_DEVICE_ORDER in which CUDA numbers cards as NVML does.
_INDEX = re.compile(r"\+?[0-9]+")  # CUDA reads a leading number, so "1gpu" is 1.
_UUID_PREFIXES = ("GPU-", "MIG-")


@dataclass(frozen=True)
class Card:
    """A physical card: its `devices` are itself or its MIG instances, or `fault` says why none."""

    uuid: str
    devices: tuple[Device, ...]
    fault: str = ""


def hides_everything(setting: str | None) -> bool:
    """Whether this value shows no GPU on any machine, as "" and "-1" do."""
    if setting is None:
        return False
    first = setting.strip()
    return not (_INDEX.match(first) or first.startswith(_UUID_PREFIXES))


def visible_cards(cards: Sequence[Card], setting: str | None) -> list[Card]:
    """What a CUDA_VISIBLE_DEVICES of `setting` leaves of `cards`, in its order.

    An invalid entry ends the list, and a repeated one empties it. Indices are nvidia-smi's, which
    on a machine with mixed models are CUDA's only under CUDA_DEVICE_ORDER=PCI_BUS_ID.
    """
    if setting is None:
        return list(cards)
    visible: list[Card] = []
    for entry in setting.split(","):
        card = _named_by(entry.strip(), cards)
        if card is None:
            break
        if card in visible:
            return []
        visible.append(card)
    return visible


def _named_by(entry: str, cards: Sequence[Card]) -> Card | None:
    # Naming a card that is split by MIG gives its first instance.
    whole = [replace(card, devices=card.devices[:1]) for card in cards]
    if index := _INDEX.match(entry):
        matches = whole[int(index[0]) :][:1]
    elif entry.startswith("GPU-"):
        matches = [card for card in whole if card.uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        matches = [
            replace(card, devices=(device,))
            for card in cards
            for device in card.devices
            if device.uuid and device.uuid.startswith(entry)
        ]
    else:
        matches = []
    return matches[0] if len(matches) == 1 else None
