"""Counts point-to-point messages, which torch's flight recorder leaves out for gloo."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nbdist.engine.groups import c10d
from nbdist.engine.groups.breaker import Breaker
from nbdist.wire.traffic import ANYONE

Key = tuple[str, int, int]


class Messaging:
    def __init__(self, breaker: Breaker) -> None:
        self.sent: Counter[Key] = Counter()
        self.received: Counter[Key] = Counter()
        self.uncollective: Counter[str] = Counter()  # Sequence numbers that these took up.
        self.started = 0
        self._breaker = breaker
        self._met: set[tuple[str, int]] = set()
        self._wrap("send", self.sent, lambda _, peer, tag=0: (peer, tag))
        self._wrap("recv", self.received, lambda _, peer, tag=0: (peer, tag))
        self._wrap("recv_anysource", self.received, lambda _, tag=0: (ANYONE, tag))
        self._wrap("monitored_barrier", Counter(), lambda *_: (ANYONE, 0))

    def reset(self) -> None:
        for record in (self.sent, self.received, self.uncollective, self._met):
            record.clear()

    def _wrap(
        self, method: str, counter: Counter[Key], address: Callable[..., tuple[int, int]]
    ) -> None:
        original = getattr(dist.ProcessGroup, method)

        def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
            ranks = c10d.members(group)
            peer, tag = address(*args, *kwargs.values())
            if not ranks or peer not in (ANYONE, *range(len(ranks))):
                return original(group, *args, **kwargs)
            on_gpu = peer != ANYONE and any(tensor.is_cuda for tensor in _tensors(*args, **kwargs))
            on_nccl = peer != ANYONE and c10d.uses_nccl(group, on_gpu=on_gpu)  # It ignores tags.
            lane, backend = c10d.lane(group, on_gpu=on_gpu)
            key = (lane, peer if peer == ANYONE else ranks[peer], 0 if on_nccl else tag)
            before = c10d.sequence_number(backend)
            self.started += 1
            counter[key] += 1  # First, since on NCCL the call itself may wait for the peer.
            try:
                if on_nccl and (group.group_name, peer) not in self._met:
                    c10d.meet(group, peer)
                    self._met.add((group.group_name, peer))
                work = original(group, *args, **kwargs)
            except Exception:
                counter[key] -= 1
                raise
            finally:
                self.uncollective[lane] += c10d.sequence_number(backend) - before
            return _AnySender(work, self._breaker) if method == "recv_anysource" else work

        setattr(dist.ProcessGroup, method, counted)


def _tensors(tensors: Any, *_: Any, **__: Any) -> Any:
    return tensors


class _AnySender:
    """A receive from any rank. Closing connections does not free it, so a spare thread waits."""

    def __init__(self, work: Any, breaker: Breaker) -> None:
        self._work = work
        self._breaker = breaker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def wait_for_any_sender(self, *args: Any, **kwargs: Any) -> Any:
        return self._breaker.wait_for(lambda: self._work.wait(*args, **kwargs), grace=0)

    wait = wait_for_any_sender
