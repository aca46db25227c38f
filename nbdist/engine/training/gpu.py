"""All that the step guard asks of CUDA."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

_CHUNK_BYTES = 8 << 20
_STREAMS = 8
_STREAM_SECONDS = 0.1


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned = torch.empty(0, device="cpu")

    def holds(self, value: torch.Tensor | torch.UntypedStorage) -> bool:
        return value.device == self._device

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def is_busy(self) -> bool:
        return not torch.cuda.default_stream(self._device).query()

    def mark(self) -> Any:
        """Its `query()` is true once the GPU has done what is queued now."""
        return torch.cuda.current_stream(self._device).record_event()

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def prepare(self) -> None:
        """While the GPU is idle, since pinning memory can wait for it."""
        if not self._pinned.numel():
            self._pinned = torch.empty(
                _CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
            )

    def reader(self) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """Copies bytes to the host, past whatever is queued. It launches no kernel."""
        stream = self._free_stream()

        def read(source: torch.Tensor, target: torch.Tensor) -> None:
            with torch.cuda.stream(stream):
                if self._pinned.numel():
                    source = self._pinned[: len(source)].copy_(source)
                target.copy_(source)

        return read

    def _free_stream(self) -> Any:
        """Streams share the card's few queues, so one may stand behind the collective too."""
        for _ in range(_STREAMS):
            stream = torch.cuda.Stream(self._device, priority=-1)
            mark, deadline = stream.record_event(), time.monotonic() + _STREAM_SECONDS
            while time.monotonic() < deadline:
                if mark.query():
                    return stream
                time.sleep(0.001)
        return stream


def chunks(storage: torch.UntypedStorage) -> tuple[torch.Tensor, ...]:
    """Views of its bytes."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return tuple(whole.split(_CHUNK_BYTES))
