"""Keeps torch's C++ logs of a broken group out of the output, where our own error explains it."""

from __future__ import annotations

import re

# A log's later lines end at a blank one. NCCL's own text may put one before the stack too.
_LOG = re.compile(
    r"^(\[rank\d+\]:)?\[[WE]\d.*(\[c10d\]|ProcessGroupNCCL).*\n((.+\n)+\n)?"
    r"(Exception raised from .*\n(.+\n)+\n)?",
    re.MULTILINE,
)
_NCCL_ERROR = re.compile(r"\[E\d.*ProcessGroupNCCL")
# A process that holds a GPU closes its sockets well before it can be seen to have ended.
DEATH_NOTICE_SECONDS = 5.0


def has_nccl_error(text: str) -> bool:
    return "ProcessGroupNCCL" in text and bool(_NCCL_ERROR.search(text))


def split_off(text: str) -> tuple[str, str]:
    """The rest of `text`, and the logs in it."""
    return _LOG.sub("", text), "".join(log[0] for log in _LOG.finditer(text))
