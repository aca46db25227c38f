"""Reads and sets random generators of Python, NumPy and torch."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from nbdist.engine import seeding
from nbdist.engine.snapshots.data import counts_epochs
from nbdist.engine.snapshots.scope import GENERATOR, Item
from nbdist.wire.survey import fingerprint


def generator_state(generator: Any) -> Any:
    if counts_epochs(generator):
        return generator.iteration
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()  # A tensor is slow to pickle.
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def generator_digests(items: Iterable[Item]) -> dict[str, bytes]:
    states = ((item.name, generator_state(item.value)) for item in items if item.kind == GENERATOR)
    return {name: fingerprint(own, {}) or b"" for name, own in states}


def set_generator_state(generator: Any, saved: Any) -> None:
    if counts_epochs(generator):
        generator.iteration = saved
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = saved
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(saved))
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(saved)


def global_generators() -> list[Any]:
    return [random, numpy.random, *seeding.torch_generators()]
