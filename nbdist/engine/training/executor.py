"""A rank's side of `ParallelExecutor`: its replica, and one step on its share of a batch."""

from __future__ import annotations

import contextlib
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from nbdist.engine import tasks
from nbdist.spmd.where import get_device, get_world_size

Step = Callable[[Any, Any], Mapping[str, Any]]
_BUCKET_BYTES = 32 << 20  # Few collectives, without a second copy of all the gradients.


@dataclass
class _Replica:
    model: torch.nn.Module
    optimizer: Any = None


def install(key: str, model: torch.nn.Module, make_optimizer: Callable[[Any], Any] | None) -> None:
    model.to(get_device())
    optimizer = make_optimizer(model.parameters()) if make_optimizer else None
    if make_optimizer and not callable(getattr(optimizer, "step", None)):
        raise TypeError(f"optimizer must return an optimizer, but returned {optimizer!r:.60}")
    tasks.stash[key] = _Replica(model, optimizer)


def share(key: str, owner: str, make_optimizer: Callable[[Any], Any] | None) -> None:
    install(key, tasks.stash[owner].model, make_optimizer)


def has_replicas() -> bool:
    return any(isinstance(held, _Replica) for held in list(tasks.stash.values()))


def state_dict(key: str) -> Any:
    return tasks.stash[key].model.state_dict()


def run_step(
    key: str,
    step: Step,
    batch: Any,
    counts: Sequence[int],
    fetch_list: Sequence[str],
    loss_name: str | None,
) -> list[torch.Tensor] | None:
    """`counts` has every rank's number of samples. A rank with none fetches nothing."""
    replica: _Replica = tasks.stash[key]
    model, weight = replica.model, counts[dist.get_rank()] / sum(counts)
    if replica.optimizer is None:
        with _evaluating(model):
            return _fetch(step(model, batch), fetch_list) if weight else None

    assert loss_name is not None
    model.zero_grad()
    fetched = None
    if weight:
        loss, *fetched = _fetch(step(model, batch), [loss_name, *fetch_list])
        if loss.numel() != 1:
            raise ValueError(
                f"{loss_name!r} must be one number, the mean over the samples, but has shape "
                f"{tuple(loss.shape)}"
            )
        (loss * weight).backward()
        fetched = [value.detach().clone() for value in fetched]  # A weight is about to change.
    if get_world_size() > 1:
        _sum_gradients([p for p in model.parameters() if p.requires_grad])
        source = next(rank for rank, count in enumerate(counts) if count)
        _in_buckets(model.buffers(), lambda flat: dist.broadcast(flat.view(torch.uint8), source))
    replica.optimizer.step()
    return fetched


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:  # Parents come first, so a frozen layer stays frozen.
            module.train(mode)


def _fetch(outputs: Any, names: Sequence[str]) -> list[torch.Tensor]:
    if not isinstance(outputs, Mapping):
        raise TypeError(
            f"step must return a dict of tensors, such as {{'loss': loss}}, but returned a "
            f"{type(outputs).__name__}"
        )
    for name in names:
        if name not in outputs:
            raise ValueError(f"step returned no {name!r}; it has {', '.join(map(repr, outputs))}")
        if not isinstance(outputs[name], (torch.Tensor, numbers.Number)):
            kind = type(outputs[name]).__name__
            raise TypeError(f"only tensors and numbers can be fetched, but {name!r} is a {kind}")
    return [torch.as_tensor(outputs[name]) for name in names]


def _sum_gradients(parameters: list[torch.nn.Parameter]) -> None:
    """A parameter that no rank used keeps no gradient, so that the optimizer leaves it alone."""
    used = torch.tensor([p.grad is not None for p in parameters], device=get_device()).int()
    dist.all_reduce(used)
    gradients = []
    for parameter, users in zip(parameters, used.tolist(), strict=True):
        if users:
            own = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            gradients.append(parameter.grad)
    _in_buckets(gradients, dist.all_reduce)


@torch.no_grad()
def _in_buckets(tensors: Iterable[torch.Tensor], collective: Callable[[torch.Tensor], Any]) -> None:
    """Apply an in-place collective to all of `tensors`."""
    buckets: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)
    offset = 0
    for tensor in filter(torch.numel, tensors):
        buckets[tensor.dtype, offset // _BUCKET_BYTES].append(tensor)
        offset += tensor.nbytes
    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
