"""What autograd graphs have saved, read without unpacking it: that could recompute or communicate.

torch shows a saved tensor in its packed form from version 2.8. Before that, nothing is found.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from nbdist.engine import stack
from nbdist.engine.frames import local_variables

Node = Any


class Trust(enum.Enum):
    """What can be read. A backward pass frees tensors without the GIL, so reading could crash."""

    ALL = enum.auto()
    OTHER_GRAPHS = enum.auto()  # Neither gradients nor the graph of the pass that is under way.
    TENSORS = enum.auto()  # Neither gradients nor any graph.


class Graphs:
    def __init__(self, trust: Trust) -> None:
        self._seen: set[tuple[type, int]] = set()
        if trust is Trust.OTHER_GRAPHS:
            for frame in filter(runs_backward, stack.main_thread_frames()):
                outputs = local_variables(frame).get("t_outputs", ())
                roots = [getattr(out, "grad_fn", getattr(out, "node", None)) for out in outputs]
                list(_nodes(roots, self._seen))

    def saved(self, root: Node) -> Iterator[Any]:
        """The tensors and other objects that no earlier graph has given."""
        for node in _nodes([root], self._seen):
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable
                continue
            yield from list(getattr(node, "__dict__", {}).values())  # A custom function's `ctx`.
            for name in _saved_names(node.__class__):
                with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
                    raw = getattr(node, name)
                    packed = raw if isinstance(raw, (tuple, list)) else [raw]
                    yield from [part for one in packed for part in contents(one)]


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def contents(saved: Any) -> list[Any]:
    """A saved tensor, or what it was packed into. A checkpoint's hook holds its inputs."""
    return [getattr(saved, part, None) for part in ("data", "unpack_hook")]


def terms(node: Node) -> int:
    """How many results were added up to make this one, as `total += loss` does."""
    count = 0
    while type(node).__name__.startswith("AddBackward"):
        count, node = count + 1, node.next_functions[0][0]
    return max(count, 1)


def _nodes(roots: Iterable[Node], seen: set[tuple[type, int]]) -> Iterator[Node]:
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and (key := _key(node)) not in seen:
            if type(node).__name__ != "AccumulateGrad":  # These all have one number.
                seen.add(key)
            yield node
            pending += [following for following, _ in node.next_functions]


def _key(node: Node) -> tuple[type, int]:
    """A node's Python object lives only while it is held, so its id would come round again."""
    return type(node), node._sequence_nr()


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
