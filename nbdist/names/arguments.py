"""Models of which the ranks have trained a copy that goes by no name, such as an argument."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any

from nbdist.wire.twins import NEAR, reach

_ARGUMENT = (
    "the ranks trained the copy that they got as an argument. Have the function return its "
    "state_dict(), or read the model as a global, which %nbdist fetch can bring here"
)


class TrainedCopies:
    def __init__(self) -> None:
        self._models: dict[int, tuple[weakref.ref[Any], int, str]] = {}

    def add(self, model: Any, why: str) -> None:
        """`why` ends the note."""
        key = id(model)
        reference = weakref.ref(model, lambda _: self._models.pop(key, None))
        self._models[key] = reference, _version(model), why

    def add_arguments(self, layers: Iterable[Any], shapes: Collection[tuple[int, ...]]) -> None:
        """A call got these layers, and changed weights of these shapes."""
        for layer in layers if shapes else ():
            own = getattr(layer, "_parameters", {}).values()
            if any(w is not None and w.requires_grad and tuple(w.shape) in shapes for w in own):
                self.add(layer, _ARGUMENT)

    def take(self, value: Any) -> str:
        """Once, for a value that holds such a model, unless it has since been given new weights."""
        keys = reach([value], NEAR).keys() & self._models.keys() if self._models else ()
        for reference, version, why in [self._models.pop(key) for key in keys]:
            if (model := reference()) is not None and _version(model) == version:
                return why
        return ""


def _version(model: Any) -> int:
    return next((w._version for w in model.parameters() if not w.is_inference()), 0)
