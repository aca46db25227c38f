"""Splits values into a table of tensors and a small pickle, and puts them together again.

It reads `DTensor._local_tensor`, since `to_local()` goes through autograd.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle
import torch
import xxhash

from nbdist.wire import codec, definitions

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ROW_WORDS = 1024
_SAMPLE_ELEMENTS = 8
HEAD_ELEMENTS = 1 << 16
_BUFFER_BYTES = 1 << 16
_CACHED_BYTES = 1 << 18  # With its copy, it must fit a core's own cache.

_WRITABLE = 0x200  # PyBUF_WRITE
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

Piece = tuple[memoryview, memoryview | None]  # Bytes, and where they go.


class Sharding(NamedTuple):
    mesh: str
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Stored(NamedTuple):
    """A tensor in a snapshot. Of a DTensor, this rank's shard."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    on_gpu: bool
    sharding: Sharding | None

    def describe(self) -> str:
        shape = self.sharding.shape if self.sharding else self.shape
        text = f"{str(self.dtype).removeprefix('torch.')} of shape {shape}"
        if self.sharding:
            text += f" placed as {self.sharding.placements} on ranks {self.sharding.mesh}"
        return text

    def fits(self, other: Stored) -> bool:
        same_parts = (self.sharding or ())[:3] == (other.sharding or ())[:3]
        return same_parts and (self.dtype, self.shape) == (other.dtype, other.shape)


class Pickled(NamedTuple):
    data: bytes
    buffers: list[int]  # Large arrays' bytes are in the table too.
    tensors: list[int]
    trained: list[int]  # Those of the tensors that get gradients.


class Target(NamedTuple):
    """Where a run of a tensor's bytes goes."""

    start: int
    block: torch.Tensor
    place: slice  # In the block.

    def fill(self, data: torch.Tensor) -> None:
        room = self.block[self.place]
        room.copy_(data[self.start :][: len(room)], non_blocking=True)

    def pieces(self, source: memoryview) -> list[Piece]:
        """All of `source`."""
        room = _memory(self.block)[self.place]
        end = self.start + len(room)
        return [
            (source[: self.start], None),
            (source[self.start : end], room),
            (source[end:], None),
        ]


def _memory(tensor: torch.Tensor) -> memoryview:
    """Of a dense one on the CPU, which must be kept. torch's own views take ten times as long."""
    return _view(tensor.data_ptr(), tensor.nbytes, _WRITABLE)  # type: ignore[no-any-return]


def _dtensor() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(tensor: Any) -> torch.Tensor:
    is_sharded = type(tensor) not in _PLAIN and type(tensor) is _dtensor()
    found: torch.Tensor = tensor._local_tensor if is_sharded else tensor
    return found


def is_storable(value: object) -> bool:
    """Whether it is no more than its bytes. Other tensors pickle themselves."""
    tensor = local(value)
    if type(tensor) not in _PLAIN and type(tensor).__name__ != "FlatParameter":
        return False
    odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout is torch.strided and not odd


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for tied weights, and for a parameter and its `detach()`."""
    tensor = local(tensor)
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


class Table:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.wholes: list[torch.Tensor] = []  # A DTensor, where `tensors` has its shard.
        self.stored: list[Stored] = []
        self.meshes: dict[str, Any] = {}
        self._mesh_names: dict[int, str] = {}
        self._indices: dict[tuple[Any, ...], int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        index = self._indices.setdefault(identity(tensor), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(local(tensor))
            self.wholes.append(tensor)
            self.stored.append(self.describe(tensor))
        return index

    def describe(self, tensor: Any) -> Stored:
        own, sharding = local(tensor), None
        if own is not tensor:
            mesh = tensor.device_mesh
            if id(mesh) not in self._mesh_names:
                name = self._mesh_names[id(mesh)] = str(mesh.mesh.tolist())
                self.meshes[name] = mesh
            name = self._mesh_names[id(mesh)]
            sharding = Sharding(name, tensor.placements, tuple(tensor.shape), tensor.stride())
        # Its own order in memory, such as channels last, but without gaps.
        dense = own if own.is_contiguous() else torch.empty_like(own, device="meta")
        return Stored(own.dtype, tuple(own.shape), dense.stride(), not own.is_cpu, sharding)

    def pickle(self, value: object) -> Pickled:
        buffers: list[int] = []

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _BUFFER_BYTES:
                data = bytearray(raw) if raw.readonly else raw
                buffers.append(self.add(torch.frombuffer(data, dtype=torch.uint8)))
            return raw.nbytes < _BUFFER_BYTES

        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5, buffer_callback=set_aside)
        pickler.table, pickler.tensors, pickler.trained = self, [], []
        pickler.dump(value)
        return Pickled(file.getvalue(), buffers, pickler.tensors, pickler.trained)

    def flat(self, index: int) -> torch.Tensor:
        """Its elements in the order in which they are stored."""
        tensor, stored = self.tensors[index].detach().resolve_conj(), self.stored[index]
        if tensor.stride() != stored.stride:
            tensor = tensor.new_empty_strided(stored.shape, stored.stride).copy_(tensor)
        return tensor.as_strided((tensor.numel(),), (1,))

    def sample(self, index: int) -> bytes:
        return self.flat(index)[:_SAMPLE_ELEMENTS].view(torch.uint8).cpu().numpy().tobytes()

    def bytes_of(self, index: int) -> torch.Tensor:
        return self.flat(index).view(torch.uint8)

    def _dense(self, index: int) -> torch.Tensor:
        """Itself if its memory is its bytes, and is on the CPU."""
        tensor = self.tensors[index]
        is_plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj()
        is_there = 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()  # FSDP frees storages.
        return tensor if is_plain and is_there else self.bytes_of(index)

    def digest(self, indices: Sequence[int], targets: Mapping[int, Target]) -> bytes:
        """It fills these tensors' `targets` on the way, so that memory is read once.

        A GPU sends only the sums of each tensor's rows and columns, of 64-bit words.
        """
        hashed = xxhash.xxh3_128(repr([self.stored[index][:3] for index in indices]).encode())
        sums: list[torch.Tensor] = []
        pieces: list[Piece] = []
        tensors = [self._dense(index) for index in indices]
        for index, data in zip(indices, tensors, strict=True):
            target = targets.get(index)
            if not data.is_cpu:
                sums += _sums(data)
                if target:
                    target.fill(data)
            elif target:
                pieces += target.pieces(_memory(data))
            else:
                pieces.append((_memory(data), None))
        _pour(pieces, hashed)  # Only now, since it empties the cache, which slows torch.
        if sums:
            hashed.update(torch.cat(sums).cpu().numpy().data)
        return hashed.digest()


def digest_heads(tensors: Iterable[torch.Tensor]) -> bytes:
    """Of their first elements. Flattening would copy all of an expanded one."""
    table, heads = Table(), []
    for tensor in map(local, tensors):
        for axis, size in enumerate(tensor.shape):
            rest = max(1, tensor.shape[axis + 1 :].numel())
            tensor = tensor.narrow(axis, 0, min(size, max(1, HEAD_ELEMENTS // rest)))
        heads.append(table.add(tensor))
    return table.digest(heads, {})


def _pour(pieces: list[Piece], hashed: xxhash.xxh3_128) -> None:
    for piece, room in pieces:
        if room is None:
            hashed.update(piece)
            continue
        for at in range(0, len(piece), _CACHED_BYTES):
            room[at : at + _CACHED_BYTES] = part = piece[at : at + _CACHED_BYTES]
            hashed.update(part)


def _sums(data: torch.Tensor) -> list[torch.Tensor]:
    whole = len(data) - len(data) % (8 * _ROW_WORDS)
    if not whole:
        return [data]
    aligned = data.clone() if data.storage_offset() % 8 else data
    rows = aligned[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    return [rows.sum(0).view(torch.uint8), rows.sum(1).view(torch.uint8), data[whole:]]


def _tensor(*_: object) -> None:
    """Stands for a tensor of the table in a pickle."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    table: Table
    tensors: list[int]
    trained: list[int]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_storable(value):
            self.tensors.append(index := self.table.add(value))
            if is_trained := value.requires_grad and value.is_leaf:
                self.trained.append(index)
            return _tensor, (index, isinstance(value, torch.nn.Parameter), is_trained)
        # cloudpickle would put old methods, with copies of the globals, back into a live class.
        if isinstance(value, (type, FunctionType, CodeType)):
            return codec.Encoder(codec.main_namespace()).reducer_override(value)
        special = definitions.reduce_decorated(value) or definitions.reduce_singleton(value)
        return special or super().reducer_override(value)


class Unpacker:
    """`read` gives the stored tensor with an index, in the snapshot's own memory."""

    def __init__(
        self,
        stored: Sequence[Stored],
        read: Callable[[int], torch.Tensor],
        device: torch.device,
    ) -> None:
        self.stored = stored
        self.read = read
        self.live = Table()  # Describes the tensors that the rank has now.
        self._device = device

    def copy(self, indices: Iterable[int]) -> Unpacker:
        """One for these tensors that outlasts the snapshot."""
        copies = {index: self.read(index).clone() for index in indices}
        return Unpacker(self.stored, copies.__getitem__, self._device)

    def fresh(self, index: int, device: torch.device | None = None) -> Any:
        stored = self.stored[index]
        place = device or (self._device if stored.on_gpu else "cpu")
        tensor = self.read(index).to(place, copy=True)
        if stored.sharding is None:
            return tensor
        mesh, placements, shape, stride = stored.sharding
        if mesh not in self.live.meshes:
            raise ValueError(f"no model is sharded over ranks {mesh} now")
        return _dtensor().from_local(
            tensor, self.live.meshes[mesh], placements, shape=torch.Size(shape), stride=stride
        )

    def load(self, pickled: Pickled, kept: Mapping[int, torch.Tensor] | None = None) -> Any:
        """`kept` has live tensors to use in place of new ones."""

        def tensor(index: int, is_parameter: bool, requires_grad: bool) -> Any:
            if kept and index in kept:
                return kept[index]
            made = self.fresh(index).requires_grad_(requires_grad)
            return torch.nn.Parameter(made, requires_grad) if is_parameter else made

        buffers = (self.fresh(index).numpy() for index in pickled.buffers)
        unpickler = _Unpickler(io.BytesIO(pickled.data), buffers=buffers)
        unpickler.tensor = tensor
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    tensor: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensor if found is _tensor else found
