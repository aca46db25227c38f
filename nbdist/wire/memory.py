"""What holds a rank's memory. Sizes are in bytes."""

from __future__ import annotations

import enum
from dataclasses import field

from nbdist.wire.frozen import frozen
from nbdist.wire.messages import Urgent

HOST = "cpu"


class Part(enum.Enum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    BUFFERS = "buffers"
    BUCKETS = "DDP's buckets"
    STATE = "state"
    TENSORS = "tensors"
    ARRAYS = "arrays"
    BASES = "bases of views"
    GRAPHS = "autograd graphs"
    TRACEBACK = "a traceback's locals"
    OBJECTS = "Python objects"


@frozen
class Holder:
    """What one variable keeps on one device, apart from what an earlier one keeps too."""

    name: str
    scope: str  # The function whose local it is.
    kind: str  # Its type; for an array, with its dtype and shape.
    device: str
    parts: dict[Part, int] = field(default_factory=dict)
    graphs: int = 0
    is_array: bool = False  # It is one tensor or array, and no container.
    viewed: int = 0  # How much of the bases its views show.

    @property
    def size(self) -> int:
        return sum(self.parts.values())

    @property
    def label(self) -> str:
        return f"`{self.name}`" + (f" in {self.scope}()" if self.scope else "")

    @property
    def contents(self) -> str:
        return describe_parts({part.value: size for part, size in self.parts.items()})


@frozen
class Census:
    device: str
    holders: tuple[Holder, ...]  # The largest first.
    allocated: int | None  # On a GPU, by torch and CuPy together.
    reserved: int | None
    resident: int
    host_total: int
    host_available: int
    running: bool = False  # Users' code was, meanwhile.
    complete: bool = True
    in_backward: bool = False  # A backward pass went on, so gradients and its graph were left out.
    cpu_seconds: float = 0.0


@frozen
class TakeCensus(Urgent[Census]):
    """For the side thread."""


def in_units(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count / 1024**power:.{1 if power >= 3 else 0}f} {unit}"


def describe_parts(sizes: dict[str, int]) -> str:
    """Such as "weights 96 MiB, gradients 96 MiB"."""
    parts = [part for part in sizes.items() if part[1] >= sum(sizes.values()) / 100]
    if len(parts) == 1:
        return parts[0][0]
    parts.sort(key=lambda part: -part[1])
    return ", ".join(f"{name} {in_units(size)}" for name, size in parts)
