"""The ranks' steps in a snapshot or a rollback. A step that fails on one rank fails on all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist.devices.selection import name_ranks
from nbdist.engine.snapshots.memory import Memory
from nbdist.errors import SpecError
from nbdist.spmd.exchange import exchange
from nbdist.spmd.group import has_peers
from nbdist.wire.catalog import Catalog, newest
from nbdist.wire.launch import RankSpec

T = TypeVar("T")
_TAG = 0x736E6170


class Team:
    def __init__(self, spec: RankSpec, memory: Memory, call: str) -> None:
        """Starts from the newest catalog: a death may have kept the last change from a host."""
        self.rank = spec.rank
        self.host = spec.host
        self.memory = memory
        self._call = call
        if has_peers(call):
            _meet()
        self.catalog = memory.sync()
        answers = self.share((spec.host, self.catalog.version))
        self.hosts: list[int] = [host for host, _ in answers]  # By rank.
        if len({version for _, version in answers}) > 1:
            self.publish(newest(self.share(self.catalog)))

    def share(self, value: T) -> list[T]:
        return exchange(self._call, value, on_host=True)

    def together(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives on each rank."""
        value: Any = None
        problem = ""
        try:
            value = work()
        except Exception as error:  # It runs users' `state_dict`, and the others wait for us.
            problem = describe(error)
        values, problems = zip(*self.share((value, problem)), strict=True)
        if any(problems):
            raise SpecError("; ".join(self.attribute(dict(enumerate(problems)))))
        return list(values)

    def attribute(self, texts: Mapping[int, str]) -> list[str]:
        """Each text once, with its ranks unless it is true of all."""
        ranks = {text: [r for r in texts if texts[r] == text] for text in texts.values() if text}
        return [
            text if len(own) == len(self.hosts) else f"on {name_ranks(own)}, {text}"
            for text, own in ranks.items()
        ]

    def gather_notes(self, notes: list[list[str]]) -> tuple[str, ...]:
        """`notes` has a list for each rank."""
        distinct = dict.fromkeys(note for own in notes for note in own)
        said = ({r: note for r, own in enumerate(notes) if note in own} for note in distinct)
        return tuple(line for texts in said for line in self.attribute(texts))

    def publish(self, catalog: Catalog) -> None:
        self.catalog = self.memory.sync(catalog)


def _meet() -> None:
    """By messages, since a rank that came alone would pair its collective with the model's."""
    token, others = torch.zeros(1, device="cpu"), range(1, dist.get_world_size())
    if dist.get_rank():
        dist.send(token, 0, tag=_TAG)
        dist.recv(token, 0, tag=_TAG)
        return
    for move in (dist.recv, dist.send):
        for other in others:
            move(token, other, tag=_TAG)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, SpecError) else f"{type(error).__name__}: {error}"
