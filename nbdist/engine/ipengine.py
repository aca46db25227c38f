"""The ipyparallel engine that a rank is, and every private API of ipykernel that we use.

Our requests arrive on the engine's own shell and control sockets, but skip Jupyter's JSON framing
and status messages, which would cost several times what the rest of an empty call does. Jupyter's
own messages, such as those of `pool.client`, are handled as usual.

Tried with ipyparallel 9.2 on ipykernel 6.17 and 7.4.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tqdm.std
from ipykernel.iostream import OutStream
from ipyparallel.engine.app import IPEngine
from traitlets.config import Config

from nbdist.engine.adapters.patching import around
from nbdist.wire import sockets
from nbdist.wire.launch import HostSpec, RankSpec
from nbdist.wire.messages import Publish

Handler = Callable[[bytes], None]
_RELAYED = {
    "display_data",
    "update_display_data",
    "clear_output",
    "comm_open",
    "comm_msg",
    "comm_close",
}


class Engine(IPEngine):  # type: ignore[misc]
    on_ready: Callable[[Engine], None]
    _serving_client = False

    @classmethod
    def run(cls, host: HostSpec, spec: RankSpec, on_ready: Callable[[Engine], None]) -> None:
        config = Config()
        config.IPEngine.id = spec.rank
        config.IPEngine.timeout = 120
        config.IPEngine.enable_nanny = False  # The keeper does its work, without a process a rank.
        config.IPEngine.max_heartbeat_misses = 0
        config.HistoryManager.enabled = False
        config.Session.session = spec.address
        profile = os.path.join(host.folder or "", f"rank-{spec.rank}")
        os.makedirs(profile, exist_ok=True)
        engine = cls.instance(config=config, connection_info_env=json.dumps(host.connection))
        engine.on_ready = on_ready
        _leave_out_own_exit_handlers()
        path = list(sys.path)
        engine.initialize([f"--profile-dir={profile}", "--log-level=CRITICAL"])
        sys.path[:] = path
        engine.start()

    async def complete_registration(self, *args: Any) -> None:
        path = list(sys.path)
        with _hidden("debugpy"):  # Half of a rank's start, for a debugger that nothing can reach.
            await super().complete_registration(*args)
        sys.path[:] = path
        # Text bars, which the notebook labels by rank. tqdm.auto would choose widgets in a kernel.
        self.kernel.shell.config.pop("IPKernelApp", None)
        vars(tqdm)["autonotebook"] = sys.modules["tqdm.autonotebook"] = tqdm.std
        self.on_ready(self)

    def init_signal(self) -> None:
        """SIGTERM keeps its default, so that it ends the rank like any other process."""

    def redirect_output(self, iopub: Any) -> None:
        """Output stays on fd 1 and fd 2, except while a plain ipyparallel client is served."""
        kernel = self.kernel
        before, after = kernel.pre_handler_hook, kernel.post_handler_hook
        other = [OutStream(self.session, iopub, n, watchfd=False) for n in ("stdout", "stderr")]

        def swap(hook: Callable[[], None]) -> None:
            self._serving_client = not self._serving_client
            for stream in other:
                if self._serving_client:
                    stream.set_parent(kernel.get_parent("shell"))
            sys.stdout.flush()
            sys.stderr.flush()
            (sys.stdout, sys.stderr), other[:] = other, [sys.stdout, sys.stderr]
            hook()

        kernel.pre_handler_hook = lambda: swap(before)
        kernel.post_handler_hook = lambda: swap(after)

    def route(self, main: Handler, side: Handler, publish: Callable[[Publish], None]) -> None:
        """Hand our requests to the main and side threads, and displays and comms to `publish`."""

        def outside_event_loop(request: bytes) -> None:
            # Users' code may then run a loop of its own, as it does in a script.
            loop = asyncio.get_running_loop()
            asyncio._set_running_loop(None)
            try:
                main(request)
            finally:
                asyncio._set_running_loop(loop)
                asyncio.set_event_loop(loop)

        self._main, self._dispatch = main, _divert(self.kernel.shell_stream, outside_event_loop)
        control = self.kernel.control_stream
        control.io_loop.add_callback(_divert, control, side)
        send = self.session.send

        def send_or_publish(stream: Any, message: Any, *args: Any, **more: Any) -> Any:
            whole = message if isinstance(message, dict) else None
            kind = whole["header"]["msg_type"] if whole else message
            if kind not in _RELAYED or self._serving_client:
                return send(stream, message, *args, **more)
            content = whole["content"] if whole else args[0] if args else more.get("content", {})
            buffers = tuple(bytes(buffer) for buffer in more.get("buffers") or ())
            # Through JSON, so that nothing arrives that needs this process's classes.
            content = json.loads(self.session.pack(content))
            return publish(Publish(kind, content, more.get("metadata") or {}, buffers))

        self.session.send = send_or_publish

    def next_request(self, seconds: float) -> Callable[[], None] | None:
        """For a main thread that is in the middle of a call. Returns what serves the request."""
        stream = self.kernel.shell_stream
        if not stream.socket.poll(int(seconds * 1000)):
            return None
        frames = stream.socket.recv_multipart(copy=False)
        if _is_ours(frames):
            return lambda: self._main(frames[-1].bytes)
        stream.io_loop.add_callback(self._dispatch, frames)  # It waits for the call's end.
        return None

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        loop = self.kernel.control_stream.io_loop
        loop.add_callback(loop.add_handler, fd, lambda *_: on_readable(), loop.READ)

    def deliver_comm(self, message: Publish) -> None:
        whole = self.session.msg(message.kind, message.content, metadata=message.metadata)
        whole["buffers"] = [memoryview(buffer) for buffer in message.buffers]
        getattr(self.kernel.comm_manager, message.kind)(None, None, whole)


def _is_ours(frames: list[Any]) -> bool:
    """Ours are two addresses and a pickle. Jupyter's have at least six frames."""
    return len(frames) <= 3


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if modules.get(module) is None:
            del modules[module]


def _leave_out_own_exit_handlers() -> None:
    """They would wait for the engine's threads and sockets, which simply end with the process."""

    @around(atexit, "register")
    def _(register: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_own = str(getattr(handler, "__module__", "")).startswith(("ipykernel.", "IPython."))
        return handler if is_own else register(handler, *args, **kwargs)


def _divert(stream: Any, handle: Handler) -> Callable[[list[Any]], Any]:
    jupyter, socket = stream._recv_callback, stream.socket

    def dispatch(frames: list[Any]) -> Any:
        return handle(frames[-1].bytes) if _is_ours(frames) else jupyter(frames)

    def on_events(fd: Any, events: int) -> None:
        """The stream's own handler is slow, so it gets only what is left after one message."""
        if sockets.has_message(socket):
            stream._run_callback(dispatch, socket.recv_multipart(copy=False))
        if not socket.closed and (stream.sending() or sockets.has_message(socket)):
            stream.io_loop.add_callback(stream._handle_events, fd, events)

    stream.on_recv(dispatch, copy=False)
    stream.io_loop.remove_handler(socket)
    stream.io_loop.add_handler(socket, on_events, stream.io_loop.READ)
    return dispatch
