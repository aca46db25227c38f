"""Giving every rank the value of every other, on gloo and NCCL alike.

torch's collectives need equal sizes on all ranks, and gloo aborts the process if they differ. So
an exchange opens with one all-gather of a fixed size, which carries a small value whole, and
otherwise tells everyone the size of what follows:

    all_gather   each rank's length, and the start of its pickle
    broadcast    the rest of each long pickle
    broadcast    each large tensor, as bytes, so that under NCCL it stays off the host
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import NbdistError, TransferError
from nbdist.spmd.arrays import from_tensor, kind_of, to_tensor
from nbdist.spmd.group import has_peers, transport_device
from nbdist.spmd.where import get_device, get_rank, get_world_size

_LENGTH_BYTES = 8
_OPENING_BYTES = 1024
_LARGE_TENSOR_BYTES = 2**16
_HOST = torch.device("cpu")


class MismatchError(NbdistError, ValueError):
    """The ranks brought things to one collective that do not fit together. All of them raise it."""


def require_same(problem: str, descriptions: Sequence[str]) -> None:
    """Raise unless every rank's description is the same."""
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise MismatchError(
                f"{problem}: rank 0 has {descriptions[0]}, but rank {rank} has {description}."
            )


def exchange(call: str, value: Any, *, on_host: bool = False) -> list[Any]:
    """Every rank's `value` in rank order, this rank's uncopied. All must be in the same `call`.

    A GPU's tensors and arrays arrive on the receiver's own device, wherever they are nested.
    `on_host` keeps the pickles off the GPU, which a pool's groups allow.
    """
    if not has_peers(call):
        return [value]
    me = get_rank()
    packer = _Packer()
    payload = packer.pack(value)
    layouts = [(tuple(tensor.shape), tensor.dtype) for tensor in packer.large]
    message = pickle.dumps((call, packer.failure, layouts, payload))
    messages = _gather_bytes(message, _HOST if on_host else transport_device())
    calls, failures, all_layouts, payloads = zip(*map(pickle.loads, messages), strict=True)

    require_same("The ranks are in different collectives", [f"called {call}" for call in calls])
    for rank, failure in enumerate(failures):
        if failure:
            raise TransferError(f"{call} cannot pickle the value of rank {rank}: {failure}")

    # Move everything before unpickling, which could fail on one rank and strand the others.
    large: list[list[torch.Tensor]] = [[] for _ in messages]
    for src, expected in enumerate(all_layouts):
        for index, (shape, dtype) in enumerate(expected):
            if src == me:
                copy_from(src, packer.large[index])
            else:
                large[src].append(torch.empty(shape, dtype=dtype, device=transport_device()))
                copy_from(src, large[src][-1])
    return [
        value if rank == me else _Unpacker(payload, large[rank]).load()
        for rank, payload in enumerate(payloads)
    ]


def copy_from(src: int, tensor: torch.Tensor) -> None:
    """Overwrite `tensor` with that of rank `src`, which must have the same shape and dtype."""
    if not tensor.numel():
        return
    is_source = get_rank() == src
    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=transport_device())
    if is_source:
        buffer.copy_(tensor.detach())
    dist.broadcast(_as_bytes(buffer), src)  # Every backend moves bytes, and not every dtype.
    if not is_source:
        tensor.detach().copy_(buffer)


def _as_bytes(fresh: torch.Tensor) -> torch.Tensor:
    return fresh.view(-1).view(torch.uint8)


def _from_host(data: bytes, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _to_host(data: torch.Tensor) -> bytes:
    return data.cpu().numpy().tobytes()


def _gather_bytes(message: bytes, device: torch.device) -> list[bytes]:
    framed = len(message).to_bytes(_LENGTH_BYTES, "little") + message
    opening = _from_host(framed[:_OPENING_BYTES].ljust(_OPENING_BYTES), device)
    openings = [torch.empty_like(opening) for _ in range(get_world_size())]
    dist.all_gather(openings, opening)

    messages = []
    for src, received in enumerate(map(_to_host, openings)):
        end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
        if end > _OPENING_BYTES:
            if src == get_rank():
                rest = _from_host(framed[_OPENING_BYTES:], device)
            else:
                rest = torch.empty(end - _OPENING_BYTES, dtype=torch.uint8, device=device)
            dist.broadcast(rest, src)
            received += _to_host(rest)
        messages.append(received[_LENGTH_BYTES:end])
    return messages


class _Packer(pickle.Pickler):
    """Pickles a value without its large tensors, and without naming any GPU."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=4)  # Protocol 5 keeps NumPy arrays read-only.
        self._array_types = (torch.Tensor, getattr(sys.modules.get("cupy"), "ndarray", None))
        self.large: list[torch.Tensor] = []
        self.failure = ""

    def pack(self, value: object) -> bytes:
        try:
            self.dump(value)
        except Exception as error:  # `__reduce__` can raise anything, and all ranks must hear.
            self.failure = f"{type(error).__name__}: {error}"
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> object:
        # A Parameter or other subclass pickles itself.
        if type(obj) not in self._array_types or not (kind := kind_of(obj)):
            return None
        tensor = to_tensor(obj)
        if tensor.nbytes >= _LARGE_TENSOR_BYTES:
            self.large.append(tensor)
            return kind, tensor.is_cpu, len(self.large) - 1
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST).copy_(tensor)
        return kind, tensor.is_cpu, (tuple(copy.shape), copy.dtype, _to_host(_as_bytes(copy)))


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: bytes, large: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(payload))
        self._large = large

    def persistent_load(self, pid: Any) -> Any:
        kind, on_host, content = pid
        if isinstance(content, int):
            tensor = self._large[content]
        else:
            shape, dtype, data = content
            tensor = torch.empty(shape, dtype=dtype, device=_HOST)
            if data:
                _as_bytes(tensor).copy_(_from_host(data, _HOST))
        return from_tensor(tensor, kind, _HOST if on_host else get_device())
