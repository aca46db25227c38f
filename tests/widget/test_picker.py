import importlib

import ipywidgets
import pytest

from nbdist.devices.device import Device
from nbdist.devices.readings import GpuUser, Reading
from nbdist.errors import SpecError
from nbdist.notebook.widget.picker import Offer, Picker, picker

GIB = 1 << 30


def offer(index, used, *users):
    device = Device(index, "H100", 80 * GIB, f"GPU-{index}")
    return Offer(device, Reading(memory_used=used, memory_total=80 * GIB), users)


@pytest.fixture(autouse=True)
def four_cards(monkeypatch):
    offers = [offer(0, GIB, GpuUser(5, "maria", None)), offer(1, 50 * GIB), offer(2, GIB // 2)]
    module = importlib.import_module("nbdist.notebook.widget.picker")
    monkeypatch.setattr(module, "_survey", lambda: ([*offers, offer(3, None)], ""))


def find(widget, kind):
    inner = [found for child in getattr(widget, "children", ()) for found in find(child, kind)]
    return [widget, *inner] if isinstance(widget, kind) else inner


def test_outside_a_notebook_it_is_a_table_of_who_uses_what():
    rows = repr(picker(print, print)).splitlines()[1:]
    verdicts = [row.split("  ")[-1].strip() for row in rows]
    assert verdicts == ["in use by maria", "in use", "free", "n/a"]


def test_start_is_given_the_ticked_gpus_and_its_error_is_shown():
    calls = []

    def start(*args):
        calls.append(args)
        raise SpecError("no <luck>")

    frame = Picker(start, print).frame
    ticks, go = find(frame, ipywidgets.Checkbox), find(frame, ipywidgets.Button)[-1]
    assert [tick.value for tick in ticks] == [False, False, True, True]
    ticks[3].value = False
    go.click()
    assert "no &lt;luck&gt;" in find(frame, ipywidgets.HTML)[-1].value
    ticks[2].value = False
    go.click()
    assert "at least one" in find(frame, ipywidgets.HTML)[-1].value
    assert calls == [("2,", None)]
