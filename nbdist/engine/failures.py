"""Describes an exception for the notebook, in the user's own frames."""

from __future__ import annotations

import contextlib
import dis
import re
import time
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist

from nbdist.engine.groups import dead
from nbdist.engine.groups.breaker import BROKEN
from nbdist.engine.training import replicas
from nbdist.errors import NbdistError, is_plumbing
from nbdist.wire import codec
from nbdist.wire.messages import Failure

# torch gives most of these no type of their own.
_LOST_CONNECTION = re.compile(
    r"gloo/transport.*(Connection|closed|Timed out|Read error|timeout|Broken pipe)"
    r"|Application timeout caused pair closure"
    rf"|NCCL.*(abort|remote process|Connection)|{BROKEN}",
    re.DOTALL,
)
_STORE_ERRORS = (dist.DistNetworkError, dist.DistStoreError)
_GROUP_MODULES = ("torch.distributed.", "nbdist.engine.groups.")


def describe(error: BaseException, device: torch.device, hint: str = "") -> Failure:
    summary = traceback.TracebackException.from_exception(error)
    _drop_plumbing(summary)
    text = "".join(summary.format()).replace("Traceback (most recent call last):\n", "")
    message = "\n".join([_text(error), *getattr(error, "__notes__", ())])
    if isinstance(error, SyntaxError):
        text = text.rstrip().rpartition("\n")[0]
    else:  # Ranks that differ only in their message then share a traceback.
        text = text.removesuffix("".join(summary.format_exception_only()))
    exception = None
    with contextlib.suppress(NbdistError):  # The text above is enough without it.
        parcel = codec.pack(error, "the exception").parcel
        exception = parcel if parcel.is_inline else None
    from_peer = _is_from_peer(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ValueError) and dead.is_left_behind(frames[-1].f_locals.get("group")):
        hint = dead.LEFT_BEHIND  # torch says only that it does not know the group.
    elif from_peer and dead.is_dead(dist.group.WORLD) and BROKEN not in message:
        hint = BROKEN  # DDP and compiled code call gloo past our checks.
    return Failure(
        kind=type(error).__name__,
        message=f"{message}: {hint}" if hint else message,
        traceback=text.rstrip(),
        time=time.time(),
        exception=exception,
        interrupted=isinstance(error, KeyboardInterrupt),
        from_peer=from_peer,
        in_a_pass=replicas.came_in_a_pass(error),
        ruined=not from_peer and _context_is_ruined(message, device),
        handling=describe(own, device) if (own := _own_error_behind(error)) else None,
    )


def _own_error_behind(error: BaseException) -> BaseException | None:
    """What a rank was handling when it was stopped, as in `finally: dist.barrier()`."""
    own = (x for x in _with_contexts(error) if isinstance(x, Exception) and not _is_from_peer(x))
    return None if (first := next(own, None)) is error else first


def follows_a_peers_error(error: BaseException | None) -> bool:
    """Whether it is a lost connection, or was raised while one was handled."""
    return any(map(_is_lost_connection, _with_contexts(error)))


def _with_contexts(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__context__


def _is_from_peer(error: BaseException) -> bool:
    """Whether a group raised it for a lost connection, or it quotes an error that is such."""
    text, seen = _text(error), set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and _text(link) in text:
        if _is_lost_connection(link):
            return True
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return False


def _is_lost_connection(error: BaseException) -> bool:
    origin = error.__traceback__
    if origin is None or not isinstance(error, RuntimeError):
        return False
    while origin.tb_next is not None:
        origin = origin.tb_next
    frame = origin.tb_frame
    in_a_group = str(frame.f_globals.get("__name__")).startswith(_GROUP_MODULES)
    instruction = frame.f_code.co_code[origin.tb_lasti : origin.tb_lasti + 1]
    if not in_a_group and instruction == bytes([dis.opmap["RAISE_VARARGS"]]):
        return False  # Python code raised it. A group's errors come out of a call to native code.
    lost_store = in_a_group and isinstance(error, _STORE_ERRORS)
    return lost_store or bool(_LOST_CONNECTION.search(_text(error)))


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its message cannot be printed>"


def _drop_plumbing(summary: traceback.TracebackException | None) -> None:
    if summary is not None:
        summary.stack[:] = [frame for frame in summary.stack if not is_plumbing(frame.filename)]
        grouped = getattr(summary, "exceptions", None) or ()
        for linked in (summary.__cause__, summary.__context__, *grouped):
            _drop_plumbing(linked)


def _context_is_ruined(message: str, device: torch.device) -> bool:
    """Such errors are sticky: every later CUDA call repeats them."""
    if device.type != "cuda" or not re.search("cuda|cublas|cudnn", message, re.IGNORECASE):
        return False
    try:
        torch.cuda.current_stream(device).query()  # Unlike synchronize, this never waits.
    except RuntimeError:
        return True
    return False
