from dataclasses import replace
from xml.etree import ElementTree

import pytest

from nbdist.devices.device import Device
from nbdist.devices.readings import Reading
from nbdist.notebook.widget import markup, wording
from nbdist.notebook.widget.frame import PlainTable
from nbdist.notebook.widget.monitor import RankView
from nbdist.wire.memory import Holder, Part
from nbdist.wire.messages import Holdings
from nbdist.wire.traffic import Frame

GIB = 1 << 30
VIEW = RankView(3, "node", Device(1, "NVIDIA H100", 80 * GIB, "GPU-1"), "running", pid=77)


def text_of(html):
    return " ".join(" ".join(ElementTree.fromstring(html).itertext()).split())


def test_a_row_says_what_the_rank_and_its_card_are_doing():
    view = replace(
        VIEW,
        state="waiting",
        collective="all_reduce",
        line=Frame("<cell>", 14, "<module>", "loss.backward()"),
        line_seconds=72.5,
        reading=Reading(97.0, 40 * GIB, 80 * GIB, 64.0, 512.0),
        holdings=Holdings(38 * GIB, 5 << 20),
    )
    assert text_of(markup.row(view)) == (
        "3 H100 GPU 1 · 64 °C · 512 W waiting in all_reduce line 14 for 1m 12s loss.backward() "
        "97% 40.0 / 80 GiB torch 38.0 GiB · CuPy 5 MiB"
    )


def test_a_missing_reading_is_unavailable_and_a_zero_is_zero():
    assert text_of(markup.row(VIEW)) == "3 H100 GPU 1 · n/a °C · n/a W running n/a n/a torch n/a"
    assert "0% 0.0 / 80 GiB" in text_of(markup.row(replace(VIEW, reading=Reading(0, 0, 80 * GIB))))


def test_a_straggler_and_a_full_card_are_named_in_words():
    view = replace(VIEW, straggler=True, reading=Reading(1, 76 * GIB, 80 * GIB))
    assert "straggler" in text_of(markup.row(view))
    assert "95% full" in text_of(markup.row(view))


def test_a_sparkline_leaves_a_gap_for_a_missing_reading():
    svg = ElementTree.fromstring(markup.sparkline(((4, 0), (3, 100), (2, None), (1, 0)), 100))
    assert svg[1].get("d") == "M56.0 96L57.0 6M59.0 96"


def test_nothing_from_a_rank_or_a_device_becomes_markup():
    evil = '"><img src=x>&'
    frame = Frame(evil, 1, evil, evil)
    view = replace(
        VIEW,
        host=evil,
        device=replace(VIEW.device, name=evil),
        collective=evil,
        stack=(frame,),
        line=frame,
        last_output=evil,
        holders=(Holder(evil, evil, evil, evil, {Part.TENSORS: 4}),),
    )
    table = PlainTable(wording.table([view]))._repr_html_()
    for html in (markup.row(view), markup.details(view), markup.host_heading(evil, True), table):
        assert evil in text_of(html)
        assert ElementTree.fromstring(html).find(".//img") is None


def test_last_output_shows_a_bar_once():
    assert wording.last_lines("a\r\n\x1b[31mb\x1b[0m\n\r1%\r99%") == "a\nb\n99%"


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (1023, "1023 B"), (1024, "1 KiB"), (3 * GIB // 2, "1.5 GiB")]
)
def test_sizes(count, text):
    assert wording.size(count) == text
