"""The handler of the stop button, which each call swaps on both sides.

`signal` tries to turn every handler into an enum, which takes ten times as long as the swap.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
from signal import SIGINT
from typing import Any


def handler() -> Any:
    return _signal.getsignal(SIGINT)


def handle_with(function: Any) -> None:
    _signal.signal(SIGINT, function)
