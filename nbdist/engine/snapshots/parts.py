"""Where a snapshot's bytes lie.

a rank's part    its manifest, then the tensors that are its own
a host's part    the tensors that are equal on all ranks. Each of the host's ranks writes a share.
"""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Collection
from typing import NamedTuple

import torch

from nbdist.engine.snapshots.entries import Capture, Entry
from nbdist.engine.snapshots.memory import Block
from nbdist.engine.snapshots.packing import Stored, Table, Unpacker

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
        capture.entries, capture.random, table.stored, members, offsets, own_bytes, shared_bytes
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


def write_manifest(own: Block, pickled: bytes) -> None:
    framed = len(pickled).to_bytes(_HEADER_BYTES, "little") + pickled
    own.data.numpy().data[: len(framed)] = framed


def write(table: Table, manifest: Manifest, own: Block, host: Block | None, share: range) -> None:
    """The caller waits for the GPU."""
    for index, tensor in enumerate(table.tensors):
        offset, stored = manifest.offsets[index], table.stored[index]
        if index not in manifest.shared:
            own.view(offset, *stored[:3]).copy_(tensor, non_blocking=True)
        elif host and (low := max(offset, share.start)) < min(offset + tensor.nbytes, share.stop):
            size = stored.dtype.itemsize
            source = table.flat(index)[(low - offset) // size : (share.stop - offset) // size]
            host.view(low, stored.dtype, source.shape, (1,)).copy_(source, non_blocking=True)


def read(own: Block, host: Block | None, device: torch.device) -> tuple[Manifest, Unpacker]:
    data = own.data.numpy().data[_HEADER_BYTES:][: _manifest_bytes(own)]
    manifest: Manifest = pickle.loads(data)
    tensors = body(own)

    def view(index: int) -> torch.Tensor:
        block = host if host and index in manifest.shared else tensors
        return block.view(manifest.offsets[index], *manifest.stored[index][:3])

    return manifest, Unpacker(manifest.stored, view, device)
