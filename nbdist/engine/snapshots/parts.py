"""Where a snapshot's bytes lie.

a rank's part    its manifest, then the tensors that are its own
a host's part    the tensors that are equal on all ranks. Each of the host's ranks writes a share.
"""

from __future__ import annotations

import pickle
import weakref
from array import array
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from nbdist.engine.snapshots.entries import Capture, Entry
from nbdist.engine.snapshots.memory import Block
from nbdist.engine.snapshots.packing import Stored, Table, Target, Unpacker, identity
from nbdist.spmd.where import synchronize_device

_ALIGNMENT = 64
_MANIFEST_STEP = 1 << 16  # Its size varies a little, and a part is reused only at the same size.
_HEADER_BYTES = 8


class Manifest(NamedTuple):
    entries: list[Entry]
    random: bytes  # Empty if it went with the rank.
    stored: list[Stored]
    shared: frozenset[int]
    offsets: array[int]  # In the host's part, or else from the end of the manifest.
    own_bytes: int
    shared_bytes: int
    contents: dict[str, list[str]]  # These two are as in a `Capture`.
    other_generators: dict[str, bytes]
    is_lent: bool = False


def rank_part(rank: int) -> str:
    return f"rank {rank}"


def host_part(host: int) -> str:
    return f"host {host}"


def padded(size: int, step: int = _ALIGNMENT) -> int:
    return -(-size // step) * step


def lay_out(capture: Capture, alike: Collection[str]) -> Manifest:
    table = capture.table
    shared = [index for name in sorted(alike) for index in capture.comparable.get(name, ())]
    offsets, sizes = array("q", bytes(8 * len(table.tensors))), []
    members = frozenset(shared)
    for indices in ([i for i in range(len(offsets)) if i not in members], shared):
        end = 0
        for index in indices:
            offsets[index] = end
            end += padded(table.tensors[index].nbytes)
        sizes.append(end)
    own_bytes, shared_bytes = sizes
    return Manifest(
        capture.entries,
        capture.random,
        table.stored,
        members,
        offsets,
        own_bytes,
        shared_bytes,
        capture.contents,
        capture.other_generators,
    )


def own_size(manifest: Manifest, pickled: bytes) -> int:
    return _start(len(pickled)) + padded(manifest.own_bytes, _MANIFEST_STEP)


def _start(manifest_bytes: int) -> int:
    return padded(_HEADER_BYTES + manifest_bytes, _MANIFEST_STEP)


def _manifest_bytes(own: Block) -> int:
    return int.from_bytes(own.data.numpy().data[:_HEADER_BYTES], "little")


def body(own: Block) -> Block:
    """What follows the manifest."""
    return Block(own.data[_start(_manifest_bytes(own)) :])


def share_of(total: int, rank: int, writers: Collection[int]) -> range:
    each = padded(-(-total // len(writers)))
    place = sorted(writers).index(rank)
    return range(place * each, (place + 1) * each)


class Writer:
    """Writes a rank's tensors. The caller waits for the GPU.

    Finding the state takes Python about as long as a GPU takes to copy it. So the last snapshot's
    tensors start moving first, and those that turn out to be right are not copied again.
    """

    def __init__(self) -> None:
        self.alike: list[str] = []  # The entries that were equal on all ranks last time.
        self._size = 0  # Of the part that it wrote last.
        self._last: list[tuple[weakref.ref[torch.Tensor], int, Stored]] = []
        self._ahead: set[tuple[Any, ...]] = set()

    def start_ahead(self, spare: Block | None) -> None:
        self._ahead = set()
        if spare is None or len(spare.data) != self._size:
            return
        for reference, offset, stored in self._last:
            tensor = reference()
            if tensor is not None and (tensor.dtype, tensor.shape) == stored[:2]:
                spare.view(offset, *stored[:3]).copy_(tensor, non_blocking=True)
                self._ahead.add(_stamp(tensor, offset, stored))

    def write_own(self, own: Block, table: Table, manifest: Manifest, pickled: bytes) -> None:
        start = _start(len(pickled))
        places = [
            (tensor, start + manifest.offsets[index], table.stored[index])
            for index, tensor in enumerate(table.tensors)
            if index not in manifest.shared
        ]
        left = [place for place in places if _stamp(*place) not in self._ahead]
        if len(places) - len(left) < len(self._ahead):
            synchronize_device()  # A wrong one must not land on top of what follows.
        write_manifest(own, pickled)
        for tensor, offset, stored in left:
            own.view(offset, *stored[:3]).copy_(tensor, non_blocking=True)
        self._size, self._ahead = len(own.data), set()
        self._last = [(weakref.ref(t), at, s) for t, at, s in places if not t.is_inference()]


def _stamp(tensor: torch.Tensor, offset: int, stored: Stored) -> tuple[Any, ...]:
    version = None if tensor.is_inference() else tensor._version
    return offset, stored.stride, identity(tensor), version


def write_manifest(own: Block, pickled: bytes) -> None:
    framed = len(pickled).to_bytes(_HEADER_BYTES, "little") + pickled
    own.data.numpy().data[: len(framed)] = framed


def targets(host: Block, table: Table, manifest: Manifest, share: range) -> dict[int, Target]:
    """For each tensor that lies in this share of the host's part."""
    found = {}
    for index in manifest.shared:
        offset = manifest.offsets[index]
        low, high = max(offset, share.start), min(offset + table.tensors[index].nbytes, share.stop)
        if low < high:
            found[index] = Target(low - offset, host.data, slice(low, high))
    return found


def read(own: Block, host: Block | None, device: torch.device) -> tuple[Manifest, Unpacker]:
    data = own.data.numpy().data[_HEADER_BYTES:][: _manifest_bytes(own)]
    manifest: Manifest = pickle.loads(data)
    tensors = body(own)

    def view(index: int) -> torch.Tensor:
        block = host if host and index in manifest.shared else tensors
        return block.view(manifest.offsets[index], *manifest.stored[index][:3])

    return manifest, Unpacker(manifest.stored, view, device)
