"""How encoded bytes travel: inside a message, through shared memory, or in pieces.

The sender copies its buffers once into a `Package`, a snapshot that later changes cannot reach.
The receiver gets a `Parcel` that says where the bytes are. Shared memory is a memfd: it has no
name, only its owner's user can open it, and the kernel frees it with the last process that uses it.
A result has one reader, and its rank waits for it, so its large buffers can be lent instead.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from nbdist.wire import pages, ring
from nbdist.wire.frozen import frozen
from nbdist.wire.remote_memory import Place

MAPPED_BYTES = 1 << 20  # A smaller buffer is cheaper to copy than to map.
PIECE_BYTES = 8 << 20
_INLINE_BYTES = 128 << 10
_OWN_SEGMENT_BYTES = 16 << 20
_MAX_SEGMENTS = 64
_STEP_BYTES = 128 << 20
_REPORTED_BYTES = 1 << 30
_WRITERS = min(8, os.cpu_count() or 1)
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_progress: ContextVar[Callable[[int, int], None]] = ContextVar("progress")

Buffer = bytearray | memoryview
Span = tuple[int, int, int]  # A segment's index, an offset and a size.


@frozen
class Label:
    """Where one segment is: here in `data`, at `path` or `place`, or else sent in pieces."""

    id: str
    size: int
    data: bytes | None = None
    path: str | None = None
    place: Place | None = None


@frozen
class Parcel:
    labels: tuple[Label, ...]
    spans: tuple[tuple[Span, ...], ...]  # For each buffer, its stripes.
    small: bytes = b""  # In place of both, if there is one small buffer. Most have no more.

    @property
    def size(self) -> int:
        return len(self.small) or sum(label.size for label in self.labels)

    @property
    def is_inline(self) -> bool:
        return not self.labels or all(label.data is not None for label in self.labels)

    def open(self, assembled: dict[str, Segment] | None = None) -> list[Buffer]:
        """The buffers, writable and private. `assembled` has the segments that came in pieces."""
        return [bytearray(self.small)] if self.small else self.keep(assembled).open()

    def keep(self, assembled: dict[str, Segment] | None = None) -> Package:
        """The same bytes, which then outlive their sender. Shared memory is not copied."""
        package = Package.__new__(Package)
        package.segments = [
            (assembled or {}).pop(label.id)
            if label.data is None and label.path is None
            else Segment.attach(label)
            for label in self.labels
        ]
        labels = (segment.label for segment in package.segments)
        package.parcel = self if self.is_inline else Parcel(tuple(labels), self.spans)
        return package


class Segment:
    """A run of bytes, in shared memory if `fd` is set."""

    def __init__(self, size: int, *, fd: int | None = None, data: Any = None) -> None:
        self.id = os.urandom(16).hex()
        self.size = size
        self.fd = fd
        self._data = bytearray(size) if fd is None and data is None else data
        self._file: ring.File | None = None
        if fd is not None:
            self._on_drop = weakref.finalize(self, _close, fd, size)
            self._on_drop.atexit = False

    @classmethod
    def reused(cls, size: int) -> Segment | None:
        """Shared memory that an earlier package has left."""
        if (file := ring.take(size)) is None:
            return None
        segment = cls(size, fd=file.fd)
        segment.offer_for_reuse(file)
        return segment

    def offer_for_reuse(self, file: ring.File) -> None:
        """Once this segment is dropped."""
        self._on_drop.detach()
        self._file = file
        weakref.finalize(self, ring.give_back, file).atexit = False

    @classmethod
    def shared(cls, size: int) -> Segment:
        """Raises OSError where there is no shared memory."""
        # Through libc, since conda's builds of Python lack os.memfd_create.
        if not hasattr(_libc, "memfd_create"):
            raise OSError("this system has no memfd")
        if (fd := _libc.memfd_create(b"nbdist", _MFD_CLOEXEC)) < 0:
            raise pages.last_error()
        segment = cls(size, fd=fd)
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
        return segment

    @classmethod
    def attach(cls, label: Label) -> Segment:
        if label.path is None:
            return cls(label.size, data=label.data)
        segment = cls(label.size, fd=(fd := os.open(label.path, os.O_RDONLY)))
        ring.hold(fd)
        return segment

    @property
    def label(self) -> Label:
        if self.fd is not None:
            return Label(self.id, self.size, path=f"/proc/{os.getpid()}/fd/{self.fd}")
        if isinstance(self._data, memoryview):
            return Label(self.id, self.size, place=Place.of(self._data))
        return Label(self.id, self.size, bytes(self._data) if self.size <= _INLINE_BYTES else None)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        if self.fd is None:
            memoryview(self._data)[offset : offset + len(view)] = view
            return
        if self._file is not None and self._file.memory is not None:
            import numpy  # Its copy lets other threads run.

            into = numpy.frombuffer(self._file.memory, "u1", len(view), offset)
            into[:] = numpy.frombuffer(view, "u1")
            return
        while view:
            written = os.pwrite(self.fd, view, offset)
            view, offset = view[written:], offset + written

    def read(self, offset: int, size: int) -> bytes:
        if self.fd is None:
            return bytes(memoryview(self._data)[offset : offset + size])
        return os.pread(self.fd, size, offset)

    def as_buffer(self) -> Buffer | None:
        """Its own memory, if that is writable and private."""
        return self._data if isinstance(self._data, (bytearray, memoryview)) else None


class Package:
    """A snapshot of some buffers. Its parcel can be opened for as long as it lives."""

    def __init__(self, buffers: Sequence[memoryview], *, lend: bool = False) -> None:
        """With `lend`, large buffers are not copied, and must not change while it lives."""
        self.segments: list[Segment] = []
        if len(buffers) == 1 and 0 < len(buffers[0]) <= _INLINE_BYTES:
            self.parcel = Parcel((), (), bytes(buffers[0]))
            return
        lent = {i: b for i, b in enumerate(buffers) if lend and len(b) >= MAPPED_BYTES}
        buffers = [buffer for index, buffer in enumerate(buffers) if index not in lent]
        # A large buffer gets segments of its own, so that it is freed on its own.
        large = max(_OWN_SEGMENT_BYTES, sum(map(len, buffers)) // _MAX_SEGMENTS)
        contents: list[list[tuple[int, memoryview]]] = [[]]
        spans: list[tuple[Span, ...]] = []
        end = 0
        for buffer in buffers:
            if len(buffer) >= large:
                stripes = _stripes(buffer, large)
                spans.append(tuple((i, 0, len(s)) for i, s in enumerate(stripes, len(contents))))
                contents += [[(0, stripe)] for stripe in stripes]
                continue
            if len(buffer) >= MAPPED_BYTES:
                end += -end % mmap.ALLOCATIONGRANULARITY
            spans.append(((0, end, len(buffer)),))
            contents[0].append((end, buffer))
            end += len(buffer)
        fill = partial(_fill, advance=_counter(sum(map(len, buffers))))
        if len(contents) > 2:
            writers = ThreadPoolExecutor(_WRITERS)
            try:  # After a stop, the closure of its `map` would keep the segments in a traceback.
                futures = list(map(partial(writers.submit, fill), contents))
                self.segments = [future.result() for future in futures]
            finally:
                writers.shutdown(cancel_futures=True)
        else:
            self.segments = list(map(fill, contents))
        for index, buffer in lent.items():
            spans.insert(index, ((len(self.segments), 0, len(buffer)),))
            self.segments.append(Segment(len(buffer), data=buffer))
        self.parcel = Parcel(tuple(segment.label for segment in self.segments), tuple(spans))

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process on this host, which must load it while this one lives."""
        loose = {
            label.id: Segment(segment.size, data=bytearray(segment.read(0, segment.size)))
            for segment, label in zip(self.segments, self.parcel.labels, strict=True)
            if label.data is None and label.path is None
        }
        return self.parcel.keep, (loose,)

    def open(self) -> list[Buffer]:
        """For its one reader, who may be given its own memory."""
        if self.parcel.small:
            return self.parcel.open()
        segments, spans = self.segments, self.parcel.spans
        return [_join([(segments[i], *rest) for i, *rest in stripes]) for stripes in spans]


def _stripes(buffer: memoryview, least: int) -> list[memoryview]:
    """One memfd takes one writer at a time, so a buffer is spread over several."""
    size = max(least, -(-len(buffer) // _WRITERS))
    size += -size % pages.HUGE_BYTES
    return [buffer[start : start + size] for start in range(0, len(buffer), size)]


def _join(stripes: list[tuple[Any, ...]]) -> Buffer:
    size = sum(length for _, _, length in stripes)
    if size >= MAPPED_BYTES and all(segment.fd is not None for segment, _, _ in stripes):
        return pages.map_files([(s.fd, *rest) for s, *rest in stripes], mmap.MAP_PRIVATE)
    if size == stripes[0][0].size and (whole := stripes[0][0].as_buffer()) is not None:
        return whole  # type: ignore[no-any-return]
    joined = bytearray()
    for segment, offset, length in stripes:
        for start in range(0, length, _STEP_BYTES):
            joined += segment.read(offset + start, min(_STEP_BYTES, length - start))
    return joined


def _close(fd: int, size: int) -> None:
    """The last to close a memfd waits while its pages are freed, so a large one gets a thread."""
    if size >= _OWN_SEGMENT_BYTES:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            _thread.start_new_thread(os.close, (fd,))  # Takes no lock, as a finalizer must not.
            return
    os.close(fd)


@contextlib.contextmanager
def reporting(progress: Callable[[int, int], None]) -> Iterator[None]:
    """While large packages are made, `progress` hears of the bytes written and the total."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def _counter(total: int) -> Callable[[int], None]:
    progress, written = _progress.get(None), 0

    def advance(size: int) -> None:
        nonlocal written
        written += size
        if progress is not None and total >= _REPORTED_BYTES:
            progress(min(total, written), total)

    return advance


def _fill(content: list[tuple[int, memoryview]], advance: Callable[[int], None]) -> Segment:
    size = content[-1][0] + len(content[-1][1]) if content else 0

    def filled(segment: Segment) -> Segment:
        for offset, buffer in content:
            for start in range(0, len(buffer), _STEP_BYTES):
                step = buffer[start : start + _STEP_BYTES]
                segment.write(offset + start, step)
                advance(len(step))
        return segment

    if size >= MAPPED_BYTES and (segment := Segment.reused(size)):
        return filled(segment)
    if size > _INLINE_BYTES:
        with contextlib.suppress(OSError):  # No room: these bytes will travel in pieces.
            segment = Segment.shared(size)
            if size < MAPPED_BYTES or segment.fd is None:
                return filled(segment)
            pages.make_huge(pages.map_files([(segment.fd, 0, size)], mmap.MAP_SHARED))
            filled(segment).offer_for_reuse(ring.File(segment.fd, size, os.getpid()))
            return segment
    return filled(Segment(size))
