"""Type checks that never import a library: a value can only be of a kind that is loaded."""

from __future__ import annotations

import itertools
import sys
from argparse import Namespace
from types import ModuleType, SimpleNamespace
from typing import Any


def is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def local_part(array: Any) -> Any:
    """This rank's shard of a DTensor, and any other array itself."""
    return array._local_tensor if is_dtensor(array) else array


def is_parameter(value: object) -> bool:
    return is_a(value, "torch.nn", "Parameter")


def is_module(value: object) -> bool:
    return is_a(value, "torch.nn", "Module")


def is_optimizer(value: object) -> bool:
    return is_a(value, "torch.optim", "Optimizer")


def is_scheduler(value: object) -> bool:
    return is_a(value, "torch.optim.lr_scheduler", "LRScheduler")


def is_plain_instance(value: object) -> bool:
    """An object that is no more than its attributes, as settings usually are."""
    kind = type(value)
    if kind.__module__ == "__main__":
        return kind.__bases__ == (object,) and kind.__dictoffset__ != 0
    return kind is SimpleNamespace or kind is Namespace


def is_model(value: object) -> bool:
    """A module with parameters. One whose class forgot `super().__init__()` has none."""
    module: Any = value
    return is_module(value) and "_parameters" in vars(value) and any(map(id, module.parameters()))


def holds_weights(value: Any, depth: int = 2) -> bool:
    """Whether it is a model or an optimizer, or has one near its surface, as a trainer does."""
    if is_model(value) or is_optimizer(value):
        return True
    if not depth or isinstance(value, (type, ModuleType)):
        return False
    inside = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", ())
    items = itertools.islice(inside.values() if isinstance(inside, dict) else inside, 200)
    return any(holds_weights(item, depth - 1) for item in items)


def is_editable(value: object) -> bool:
    """Whether a rank's copy follows the notebook's edits in place."""
    return type(value) in (list, dict) or is_plain_instance(value)


def is_ndarray(value: object) -> bool:
    return is_a(value, "numpy", "ndarray")


def is_cupy_array(value: object) -> bool:
    return is_a(value, "cupy", "ndarray")


def is_frame(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")


def is_polars(value: object) -> bool:
    return is_a(value, "polars", "DataFrame") or is_a(value, "polars", "Series")


def is_arrow_dataset(value: object) -> bool:
    """Hugging Face's."""
    return is_a(value, "datasets", "Dataset")


def is_tokenizer(value: object) -> bool:
    """What is inside one of transformers' fast tokenizers."""
    return is_a(value, "tokenizers", "Tokenizer")


def is_torch_dataset(value: object) -> bool:
    return is_a(value, "torch.utils.data", "Dataset")


def is_random_generator(value: object) -> bool:
    return (
        is_a(value, "random", "Random")
        or is_a(value, "numpy.random", "Generator")
        or is_a(value, "numpy.random", "RandomState")
        or is_a(value, "torch", "Generator")
    )


def has_state(value: object) -> bool:
    """Whether a snapshot would take something of it."""
    return hasattr(type(value), "state_dict") or holds_weights(value)
