"""Takes out the line that gloo prints for each group in torch 2.10, even for a repair's."""

from __future__ import annotations

import codecs
import re

_START = "[Gloo] Rank "
_LINE = re.compile(
    r"\[Gloo\] Rank \d+ is connected to (\d+) peer ranks\. "
    r"Expected number of connected peer ranks is : \1\n"
)
_BEGUN = re.compile(r"\[Gloo\] Rank [\w .:]*\Z")  # It is written in parts.


class Decoder:
    """Of one of a rank's streams."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def decode(self, data: bytes) -> str:
        text, self._held = self._held + self._decoder.decode(data), ""
        if _START not in text:
            return text
        if begun := _BEGUN.search(text):
            text, self._held = text[: begun.start()], begun[0]
        return _LINE.sub("", text)
