"""gloo's line for each new group."""

import pytest

from nbdist.host.chatter import Decoder

PARTS = ["[Gloo] Rank ", "1", " is connected to ", "3", " peer ranks. "]
PARTS += ["Expected number of connected peer ranks is : ", "3", "\n"]


def shown(*writes):
    decoder = Decoder()
    return "".join(decoder.decode(write.encode()) for write in writes)


@pytest.mark.parametrize("cut", range(len(PARTS)))
def test_it_goes_however_it_is_read(cut):
    assert shown("é\n" + "".join(PARTS[:cut]), "".join(PARTS[cut:]) + "after") == "é\nafter"


@pytest.mark.parametrize(
    "writes", [[*PARTS[:-2], "4", "\n"], ["[Gloo] Rank ", "0 is mine\n"], ["[Gloo]"]]
)
def test_other_lines_stay(writes):
    assert shown(*writes) == "".join(writes)
