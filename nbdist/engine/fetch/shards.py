"""Where DTensor, FSDP2 and FSDP1 keep the parts of a tensor, and how to gather one.

Their state dicts would need the wrapper, and would disturb a running job. Tried with torch 2.13.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.engine.groups import heap
from nbdist.engine.training import wrappers

# FSDP1 may leave no object for a parameter. These stand for them, from one fetch to the next.
_stand_ins = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Shard:
    local: torch.Tensor
    shape: tuple[int, ...]  # Of the whole.
    peers: frozenset[int]
    gather: Callable[[], torch.Tensor]  # Every peer must call it.


def of_dtensor(tensor: Any) -> Shard:
    peers = frozenset(tensor.device_mesh.mesh.flatten().tolist())
    kind = tensor.device_mesh.device_type  # It is not the tensor's with CPU offloading.
    return Shard(
        tensor._local_tensor,
        tuple(tensor.shape),
        peers,
        lambda: tensor.detach().to(kind).full_tensor(),
    )


def fsdp2_parameters(model: Any) -> Iterator[tuple[Any, Any]]:
    """What each module shows, and its shard. They differ after a forward pass with no backward."""
    for group in wrappers.fsdp2_groups(model._get_fsdp_state()):
        for parameter in group.fsdp_params:
            place = parameter._module_info
            yield place.module._parameters.get(place.param_name), parameter.sharded_param


@dataclass(frozen=True)
class Flattened:
    """One of the parameters that FSDP1 has laid end to end and then cut up."""

    handle: Any
    index: int
    parameter: torch.Tensor  # The user's, or a stand-in.
    places: list[tuple[torch.nn.Module, str]]

    @property
    def flat(self) -> Any:
        return self.handle.flat_param

    @property
    def requires_grad(self) -> bool:
        return bool((self.flat if self.flat._params is None else self.parameter).requires_grad)

    @property
    def peers(self) -> frozenset[int]:
        if not self.handle.uses_sharded_strategy:
            return frozenset([dist.get_rank()])
        return frozenset(dist.get_process_group_ranks(self.handle.process_group))

    def own_shard(self) -> Shard:
        return self.shard(self.cut(_local_shard(self.flat)))

    def cut(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter's part of a tensor that is laid out as the rank's shard is."""
        return _cut(flat, self.flat._shard_param_infos[self.index])

    def shard(self, local: torch.Tensor) -> Shard:
        shape = tuple(self.flat._shapes[self.index])
        return Shard(local, shape, self.peers, lambda: self._gather(local, shape))

    def _gather(self, local: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        flat, handle = self.flat, self.handle
        whole = torch.zeros(flat._numels[self.index], dtype=local.dtype, device=handle.device)
        start = flat._shard_param_infos[self.index].intra_param_start_idx or 0
        whole[start : start + local.numel()] = local
        if handle.uses_sharded_strategy:  # Adding bytes to zeros keeps every bit.
            dist.all_reduce(whole.view(torch.uint8), group=handle.process_group)
        with contextlib.suppress(AttributeError):  # An older torch flattens by rows.
            if not flat._contiguities[self.index]:
                return whole.as_strided(shape, flat._strides[self.index])
        return whole.view(shape)

    def share(self, value: Any) -> list[Any]:
        """The peers' values."""
        if not self.handle.uses_sharded_strategy:
            return [value]
        values = [None] * len(self.peers)
        dist.all_gather_object(values, value, group=self.handle.process_group)
        return values


def _local_shard(flat: Any) -> torch.Tensor:
    shard: torch.Tensor = getattr(flat, "_local_shard", flat.data)  # Set by the first forward pass.
    return shard


def _cut(tensor: torch.Tensor, place: Any) -> torch.Tensor:
    start = place.offset_in_shard or 0
    return tensor.detach()[start : start + (place.numel_in_shard or 0)]


def flattened() -> Iterator[Flattened]:
    """Of every FSDP1 model there is, since an optimizer does not lead to its model."""
    classes = wrappers.reset_after_any_error()
    models = heap.instances(*classes) if classes else []
    for handle in filter(None, (vars(model).get("_handle") for model in models)):
        flat = handle.flat_param
        parameters = flat._params or _stand_ins.setdefault(flat, _make_stand_ins(flat))
        for index, (name, module, _) in enumerate(flat._param_infos):
            tied = [
                (other.module, other.param_name)
                for other in flat._shared_param_infos
                if other.prim_module is module and other.prim_param_name == name
            ]
            yield Flattened(handle, index, parameters[index], [(module, name), *tied])


def _make_stand_ins(flat: Any) -> list[torch.Tensor]:
    """They count the optimizer's steps with the flat parameter, and view only the rank's shard."""
    stand_ins = [flat.detach() for _ in flat._param_infos]
    for stand_in, place in zip(stand_ins, flat._shard_param_infos, strict=True):
        stand_in.data = _cut(_local_shard(flat), place)
    return stand_ins


def require_plain(part: Flattened) -> None:
    if part.flat._param_extensions[part.index] is not None:
        raise pickle.PicklingError(
            "FSDP1 around tensor parallelism cannot be gathered here; use fully_shard, or return "
            "torch.distributed.checkpoint's full state dict"
        )
