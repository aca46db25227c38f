"""The keeper's loop. It has one thread, so that it can fork.

    notebook <-- controller's control queue <-- keeper <-- events socket, fd 1, fd 2 <-- rank

It outlives a rank, so it can report the signal and last output and start a successor. It does not
outlive the controller: when that link drops, it ends every process below it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import zmq

from nbdist.devices.readings import Sampler
from nbdist.host.beacon import Beacon, knock
from nbdist.host.child import Child, open_descriptors
from nbdist.host.installation import Installation, noting_misses
from nbdist.host.preparation import check_way_back, no_way_back, own_address, prepare
from nbdist.host.vault import Vault, VaultRequest
from nbdist.wire import messages as m
from nbdist.wire import sockets
from nbdist.wire.launch import (
    END_SECONDS,
    OWNER,
    SPEC_VARIABLE,
    HostSpec,
    RankSpec,
    keeper_address,
)
from nbdist.wire.parcel import Label, Segment

_PULSE_SECONDS = 1.0
_GREETING_SECONDS = 0.02
_OUTPUT_REST_SECONDS = 0.02  # Lets lines gather, so that a flood makes few messages.
_CONNECT_SECONDS = 30
_ORPHAN_SECONDS = 2  # For ranks to end once the notebook is gone, whose successor wants the GPUs.
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGIO)


class Keeper:
    def __init__(self, spec: HostSpec) -> None:
        self._spec = spec
        with noting_misses() as missed:
            self._hello = prepare(spec)
        self._installation = Installation(missed - sys.modules.keys())
        self._inherited = open_descriptors()
        self._beacon = None
        if spec.owner_pid is None and not self._hello.error:
            self._beacon = Beacon(own_address(spec))
            self._hello = replace(self._hello, beacon=self._beacon.address)
        self._children: dict[int, Child] = {}
        self._ranks: dict[int, RankSpec] = {}
        self._hung_up: set[Child] = set()
        self._segments: dict[str, Segment] = {}
        self._vault = Vault()
        self._sampler = Sampler()
        self._heard = self._is_ending = False
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        address = keeper_address(spec.host)
        self._socket = sockets.connect(zmq.Context(), spec.connection, "control", address)
        self._link_lost = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)

    def serve(self) -> None:
        try:
            self._serve()
        finally:
            _ignore_stop_signals()
            self._is_ending = True
            self._end_ranks()

    def _serve(self) -> None:
        started = pulse_at = output_at = time.monotonic()
        while self._spec.owner_pid in (None, os.getppid()):
            now = time.monotonic()
            if now >= pulse_at:
                if not self._heard and now - started > _CONNECT_SECONDS:
                    sys.exit(no_way_back(self._spec, f"no answer in {_CONNECT_SECONDS} s"))
                self._send(sockets.KEEPER, pickle.dumps(self._hello))
                with contextlib.suppress(OSError):  # It is told when a rank cannot start.
                    _keep_folder(self._spec)
                pulse_at = now + (_PULSE_SECONDS if self._heard else _GREETING_SECONDS)
            resting = now < output_at
            ready = self._poll((min(pulse_at, output_at) if resting else pulse_at) - now, resting)
            if self._link_lost in ready:
                return
            for child in self._children.values():
                if child.events.fileno() in ready and not child.relay_events():
                    self._hung_up.add(child)
                if not ready.isdisjoint(child.pipes):
                    child.relay_output()
                    output_at = time.monotonic() + _OUTPUT_REST_SECONDS
            if self._beacon and self._beacon.fd in ready:
                self._beacon.hang_up()
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if self._socket in ready:
                self._answer(*pickle.loads(self._socket.recv_multipart()[-1]))

    def _poll(self, seconds: float, resting: bool) -> set[Any]:
        sources: list[Any] = [self._socket, self._link_lost, self._wakeup]
        sources += [self._beacon.fd] if self._beacon else []
        for child in self._children.values():
            sources += [] if resting else child.pipes
            sources += [] if child in self._hung_up else [child.events.fileno()]
        ready = zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(seconds * 1000) + 1)
        return {source for source, _ in ready}

    def _send(self, source: int, event: bytes) -> None:
        if not self._is_ending:
            sockets.send(self._socket, OWNER, event + sockets.SOURCE.pack(source))

    def _end_ranks(self) -> None:
        """Returns when they have ended, or their time is up."""
        for child in self._children.values():
            child.end()
        deadline = time.monotonic() + END_SECONDS
        while self._children and time.monotonic() < deadline:
            if self._link_lost.poll(0) or self._spec.owner_pid not in (None, os.getppid()):
                deadline = min(deadline, time.monotonic() + _ORPHAN_SECONDS)
            time.sleep(0.002)
            for child in self._children.values():  # A handler that prints or logs must not block.
                child.relay_events()
                child.relay_output()
            self._reap()

    def _make_room(self) -> None:
        """For new ranks, which want the same devices."""
        self._end_ranks()
        for child in self._children.values():
            child.kill()
        self._end_ranks()
        if self._children:
            raise OSError("a rank outlives being killed")
        _end_descendants()
        self._segments.clear()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for rank, child in list(self._children.items()):
                    if child.pid == ended[0]:
                        self._hung_up.discard(child)
                        self._children.pop(rank).bury(ended[1])

    def _answer(self, ask: int, request: m.Request[Any]) -> None:
        self._heard = True
        reply = self._reply(request, ask)
        if ask:
            self._send(sockets.KEEPER, pickle.dumps(reply))

    def _reply(self, request: m.Request[Any], ask: int = 0) -> m.Reply:
        try:
            return m.Reply(ask, self._handle(request))
        except Exception:
            return m.Reply(ask, error=traceback.format_exc())

    def _handle(self, request: m.Request[Any]) -> Any:
        match request:
            case m.Spawn(spec):
                return self._spawn(spec)
            case m.Kill(rank) if rank in self._children:
                self._children[rank].kill()
            case m.EndRanks():
                self._make_room()
            case m.FindChange(path):
                first = os.environ["PYTHONPATH"] if "PYTHONPATH" in self._spec.env else ""
                path = path and (*filter(None, first.split(os.pathsep)), *path)
                return self._installation.find_change(path)
            case m.Sample():
                pids = {rank: child.pid for rank, child in self._children.items()}
                ranks = self._ranks.items()
                return {r: self._sampler.read(spec.device, pids.get(r)) for r, spec in ranks}
            case m.Knock(beacons):
                return knock(beacons)
            case _ if isinstance(request, VaultRequest):
                return self._vault.handle(request)
            case m.Piece():
                return self._store(request)
            case m.Release(segments):
                for segment in segments:
                    self._segments.pop(segment, None)
        return None

    def _spawn(self, spec: RankSpec) -> int:
        self._sampler.close()  # NCCL uses NVML, whose state does not survive a fork.
        _keep_folder(self._spec)
        relay = partial(self._send, spec.rank)
        child = Child(self._spec, spec, self._inherited, relay, self._reply)
        self._children[spec.rank], self._ranks[spec.rank] = child, spec
        return child.pid

    def _store(self, piece: m.Piece) -> Label | None:
        try:
            if piece.offset == 0:
                self._segments[piece.segment] = Segment.shared(piece.total)
            self._segments[piece.segment].write(piece.offset, piece.data)
        except (OSError, KeyError):
            self._segments.pop(piece.segment, None)
            return None
        return replace(self._segments[piece.segment].label, id=piece.segment)


def _keep_folder(spec: HostSpec) -> None:
    """Systems clean their temporary folders, and ranks keep their sockets in the pool's."""
    if folder := spec.folder:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if os.lstat(folder).st_uid != os.geteuid():
            raise PermissionError(f"{folder} was removed, and another user has taken its name")


def _end_descendants() -> None:
    """Rounds go on until none is left, as one may fork while the others are killed."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not psutil.wait_procs(descendants, timeout=2)[0]:
            return


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop(*_: object) -> None:
    _ignore_stop_signals()  # A second one would cut the cleaning short.
    sys.exit()


def _stop_with_stdin() -> None:
    """Stop at any more input, or its end. By a signal, as importing torch can take a minute."""
    tether = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def check(*_: object) -> None:
        if select.select([tether], [], [], 0)[0]:
            _stop()

    signal.signal(signal.SIGIO, check)
    fcntl.fcntl(tether, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(tether, fcntl.F_SETFL, fcntl.fcntl(tether, fcntl.F_GETFL) | os.O_ASYNC)
    check()


def main(*, tethered: bool = False) -> None:
    spec = HostSpec.loads(os.environ.pop(SPEC_VARIABLE))
    folder = spec.folder or tempfile.mkdtemp(prefix="nbdist-")
    if sys.platform == "linux":  # Adopt the ranks' orphans, so that none escapes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _stop)
    complaint = ""
    try:
        if tethered:
            _stop_with_stdin()
            check_way_back(spec)
        Keeper(replace(spec, folder=folder)).serve()
    except BaseException as error:
        _ignore_stop_signals()
        stopped = isinstance(error, SystemExit)
        complaint = str(error) if stopped else traceback.format_exc()
    _end_descendants()
    if spec.owner_pid != os.getppid():  # A living owner reads the logs there, then removes it.
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # Nobody may be left to read it.
        os.write(2, complaint.encode())
    os._exit(bool(complaint))


if __name__ == "__main__":
    main()
