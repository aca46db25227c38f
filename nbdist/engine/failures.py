"""Describes an exception for the notebook, in the user's own frames."""

from __future__ import annotations

import contextlib
import re
import time
import traceback

import torch

from nbdist.engine.training import replicas
from nbdist.errors import NbdistError, is_plumbing
from nbdist.wire import codec
from nbdist.wire.messages import Failure

_CONNECTION_ERROR = re.compile(
    r"gloo.*(Connection|closed|Timed out|Read error|timeout)"
    r"|Application timeout caused pair closure"
    r"|NCCL.*(abort|remote process|Connection)|[Ff]ailed to recv|Connection (was likely )?closed"
    r"|process group was aborted",
    re.DOTALL,
)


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
    connection = isinstance(error, RuntimeError) and _CONNECTION_ERROR.search(message)
    return Failure(
        kind=type(error).__name__,
        message=f"{message}: {hint}" if hint else message,
        traceback=text.rstrip(),
        time=time.time(),
        exception=exception,
        interrupted=isinstance(error, KeyboardInterrupt),
        from_peer=bool(connection),
        in_a_pass=replicas.came_in_a_pass(error),
        ruined=not connection and _context_is_ruined(message, device),
    )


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
