"""`input()`, `getpass()` and the debugger ask in the notebook."""

from __future__ import annotations

import bdb
import builtins
import getpass
import pdb
import queue
import sys
from types import TracebackType
from typing import Any

from nbdist.engine.uplink import Uplink
from nbdist.errors import NbdistError, is_plumbing
from nbdist.wire.messages import Prompt


class Prompts:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self.answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.interrupted = 0  # Tells a prompt that came after a stop from one that it ended.
        builtins.input = self._input
        getpass.getpass = lambda prompt="Password: ", stream=None: self._ask(prompt, password=True)
        sys.breakpointhook = _breakpoint

    def _input(self, prompt: object = "") -> str:
        debugger = isinstance(sys._getframe(1).f_locals.get("self"), bdb.Bdb)
        try:
            return self._ask(str(prompt), debugger=debugger)
        except KeyboardInterrupt:
            if debugger:  # It would only ask again. The end of input makes it quit.
                raise EOFError from None
            raise

    def _ask(self, text: str, *, password: bool = False, debugger: bool = False) -> str:
        self.answers = queue.SimpleQueue()  # Drops a late answer to an interrupted prompt.
        self._uplink.send(Prompt(text, password, debugger, self.interrupted))
        answer = self.answers.get()
        if answer is None:
            raise EOFError("the notebook cannot take input here")
        return answer


def _debugger() -> pdb.Pdb:
    return pdb.Pdb(skip=["nbdist.*"], nosigint=True, readrc=False)


def _breakpoint(*_: Any, **__: Any) -> None:
    _debugger().set_trace(sys._getframe(1))


def post_mortem(tb: TracebackType | None) -> None:
    """Open the debugger on the user's frames of a traceback."""
    while tb is not None and is_plumbing(tb.tb_frame.f_code.co_filename):
        tb = tb.tb_next
    if tb is None:
        raise NbdistError("there is no failure to debug; its frames go when the next cell starts")
    debugger = _debugger()
    debugger.reset()
    debugger.interaction(None, tb)
