"""Data-parallel training that a loop in the notebook steps, one batch at a time."""

from __future__ import annotations

import itertools
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nbdist.devices.selection import name_ranks
from nbdist.engine.training import executor as training
from nbdist.errors import NbdistError, SpecError
from nbdist.pool.view import View
from nbdist.values.batches import as_tensors, for_device, lengths
from nbdist.values.per_rank import PerRank
from nbdist.values.split import split

_REPLICAS = (
    "a ParallelExecutor has trained its replicas. Load the executor's state_dict() into the model"
)
_COUNT = (
    "nbdist: `{name}` is an integer, and run gives its mean over the ranks' shares, not its sum. "
    "For a total, let step return a value for each sample, and add them up here"
)
_WEIGHTS = (
    "nbdist: the ranks are weighted by the lengths of the feed's first field, {first}, but another "
    "has {other}. Put one with an entry for each sample first"
)


class ParallelExecutor:
    """Keeps a replica of `model` on every rank, where `step(model, batch)` returns a dict.

    To train, give `optimizer`, a function of the parameters, and `loss_name`, the key of a mean
    over the batch's samples. Otherwise `step` runs under `eval()` and `no_grad`. `share_vars_from`
    uses another executor's live weights in place of `model`.
    """

    def __init__(
        self,
        pool: View,
        model: torch.nn.Module | None = None,
        step: training.Step | None = None,
        *,
        optimizer: Callable[[Any], Any] | None = None,
        loss_name: str | None = None,
        share_vars_from: ParallelExecutor | None = None,
    ) -> None:
        if not isinstance(pool, View):
            raise TypeError(f"the first argument is a DevicePool, not a {type(pool).__name__}")
        self._control = pool._control
        ranks = self._control.status().ranks
        if len(pool._ranks) != len(ranks):
            raise SpecError("an executor uses every rank; pass the pool without options(ranks=...)")
        if not callable(step):
            raise TypeError("step must be a function of (model, batch) that returns a dict")
        if optimizer is not None and not callable(optimizer):
            raise TypeError(
                "optimizer is a function of the parameters, since each rank makes its own: "
                "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)"
            )
        if optimizer is not None and loss_name is None:
            raise SpecError("an optimizer needs loss_name, the key of the loss in step's dict")
        self._pool, self._step, self._loss_name = pool, step, loss_name
        self._trains = optimizer is not None
        self._counts: set[str] = set()  # The integer outputs that the user was told of.
        self._told_weights = False
        self._key = uuid.uuid4().hex
        self._replacements = [rank.replacements for rank in ranks]
        weakref.finalize(self, self._control.forget, self._key).atexit = False
        if share_vars_from is None:
            _check_model(model)
            self._model: Callable[[], Any] = weakref.ref(model)
            pool._call(training.install, self._key, model, optimizer)
        else:
            self._check_owner(share_vars_from, model)
            self._model = share_vars_from._model
            pool._call(training.share, self._key, share_vars_from._key, optimizer)

    def _check_owner(self, owner: object, model: object) -> None:
        if not isinstance(owner, ParallelExecutor):
            raise TypeError(f"share_vars_from is a ParallelExecutor, not a {type(owner).__name__}")
        if model is not None:
            raise SpecError("give either a model or share_vars_from, not both")
        if owner._control is not self._control:
            raise SpecError("share_vars_from is an executor on another pool; pass its pool here")
        owner._check_replicas()

    def run(self, fetch_list: Iterable[str], feed: Any) -> list[torch.Tensor]:
        """One step on `feed`: a PerRank of batches, or one batch to split leaf by leaf.

        Returns the named outputs: scalars as their mean over the samples, others joined.
        """
        if isinstance(fetch_list, str):
            raise TypeError(f"fetch_list is a list of names, as in [{fetch_list!r}]")
        names = list(fetch_list)
        self._check_replicas()
        batches, counts = self._shares(feed)
        fetched = self._pool._call(
            training.run_step, self._key, self._step, batches, counts, names, self._loss_name
        )
        if self._trains and (model := self._model()) is not None:
            self._pool._trained_a_copy(model, _REPLICAS)
        columns = list(zip(*itertools.compress(fetched, counts), strict=True))
        weights = [count for count in counts if count]
        for name, parts in zip(names, columns, strict=True):
            if parts[1:] and all(map(_is_a_count, parts)) and name not in self._counts:
                self._counts.add(name)
                print(_COUNT.format(name=name), file=sys.stderr)
        return [_join(name, parts, weights) for name, parts in zip(names, columns, strict=True)]

    def _shares(self, feed: Any) -> tuple[PerRank[Any], list[int]]:
        ranks = list(self._pool._ranks)
        if not isinstance(feed, PerRank):
            batches = split(as_tensors(feed, stacks=False), len(ranks), "feed")
        elif feed.ranks == ranks:
            batches = [as_tensors(batch, stacks=False) for batch in feed]
        else:
            raise SpecError(
                f"feed has batches for {name_ranks(feed.ranks)}, but the pool has "
                f"{name_ranks(ranks)}"
            )
        fields = list(map(lengths, batches))
        counts = [own[0] if own else 0 for own in fields]
        if not any(counts):
            raise SpecError("feed has no samples; they are counted along its first tensor or list")
        others = (list(field) for field in zip(*fields, strict=False))
        other = next((field for field in others if not _weigh_alike(field, counts)), None)
        if other and not self._told_weights:
            self._told_weights = True
            print(_WEIGHTS.format(first=counts, other=other), file=sys.stderr)
        return PerRank(map(for_device, batches)), counts

    def state_dict(self) -> dict[str, Any]:
        """The model's weights and buffers, on the host."""
        if not self._intact():
            self._check_replicas()
        view = self._pool.options(ranks=self._intact()[:1])
        weights: dict[str, Any] = view._call(training.state_dict, self._key)[0]
        return weights

    def _intact(self) -> list[int]:
        """The ranks whose process is still the one that got a replica."""
        now = self._control.status()
        if now.broken:
            raise NbdistError(now.trouble)
        return [
            x.rank for x in now.ranks if x.alive and x.replacements == self._replacements[x.rank]
        ]

    def _check_replicas(self) -> None:
        intact = self._intact()
        if lost := set(self._pool._ranks).difference(intact):
            source = "state_dict(), which still works" if intact else "a checkpoint"
            raise NbdistError(
                f"{name_ranks(lost)} died, and this executor's replica with it. Load the weights "
                f"from {source}, and make a new executor"
            )


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model is a torch.nn.Module, not a {type(model).__name__}; or give share_vars_from"
        )
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise SpecError("each rank would start the model's lazy layers differently; call it once")


def _weigh_alike(lengths: Sequence[int], counts: Sequence[int]) -> bool:
    """A field of one length on all ranks, such as class weights, has no say if it comes later."""
    shares = zip(lengths, counts, strict=True)
    return len(set(lengths)) == 1 or all(a * sum(counts) == b * sum(lengths) for a, b in shares)


def _is_a_count(part: torch.Tensor) -> bool:
    return not part.ndim and part.dtype in (torch.int32, torch.int64)


def _join(name: str, parts: Sequence[torch.Tensor], counts: Sequence[int]) -> torch.Tensor:
    if not any(part.ndim for part in parts):
        values = torch.stack(list(parts))
        mean = (values * torch.tensor(counts, dtype=torch.float64)).sum() / sum(counts)
        return mean.to(torch.result_type(values, 1.0))
    try:  # A share of one sample may have been squeezed to a scalar.
        return torch.cat([torch.atleast_1d(part) for part in parts])
    except RuntimeError:
        shapes = ", ".join(str(tuple(part.shape)) for part in parts)
        raise SpecError(
            f"cannot join {name!r} along its first axis: the ranks gave {shapes}"
        ) from None
