"""A console that catches up shows what one shows that was there all along."""

import uuid
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from nbdist.output import outlet, record
from nbdist.output.record import Record
from nbdist.output.transcript import Transcript
from nbdist.wire.messages import Note, Printed, Publish
from tests.output.test_console import Bench, out, shown

EVENTS = st.sampled_from(
    [
        *map(out, ["a\n", "b", "c\nd\n", "\r1%", "\r2%", "\n", "\x1b[A"]),
        shown("picture", transient={"display_id": "x"}),
        Publish("clear_output", {"wait": True}),
        Publish("clear_output", {"wait": False}),
    ]
)


def screen():
    bench = Bench(uuid.uuid4())
    with mock.patch.object(outlet, "current_shell", lambda: bench):
        return bench, bench.console()


def by_rank(lines):
    return [[line.split("] ")[1] for line in lines if rank in line.split("]")[0]] for rank in "01"]


@given(st.lists(st.tuples(st.integers(0, 1), EVENTS), max_size=14), st.integers(0, 14))
def test_nothing_is_lost_or_repeated_wherever_it_joins(events, joins):
    (first, early), (second, late) = screen(), screen()
    with mock.patch.object(record.time, "time", lambda: 1.0):
        transcript = Transcript(Record(range(2), None), early)
        for event in events[:joins]:
            transcript.receive(*event)
        transcript.follow(late)
        for event in events[joins:]:
            transcript.receive(*event)
        transcript.close()
    assert by_rank(second.lines) == by_rank(first.lines)


def test_redrawing_takes_no_room():
    kept = Record([0], None)
    kept.add(0, shown("0", transient={"display_id": "x"}))
    kept.add(0, Publish("comm_open", {"comm_id": "w", "data": {"state": {"max": 9, "value": 0}}}))
    for step in range(1000):
        kept.add(0, Printed("stderr", f"\r{step}"))
        kept.add(0, shown(str(step), "update_display_data", transient={"display_id": "x"}))
        kept.add(0, Publish("comm_msg", {"comm_id": "w", "data": {"state": {"value": step}}}))
    kept.finish()
    display, widget, bar = (entry.event for entry in kept.entries)
    assert (display.kind, display.content["data"]) == ("display_data", {"text/plain": "999"})
    assert widget.content["data"]["state"] == {"max": 9, "value": 999} and bar.text == "999"


def test_past_the_cap_the_end_is_kept_and_that_is_told(monkeypatch):
    monkeypatch.setattr(record, "MAX_BYTES", 1000)
    transcript = Transcript(Record([0], None))
    for step in range(100):
        transcript.receive(0, out(f"{step}\n"))
    transcript.receive(0, Note("careful"))
    transcript.close()
    bench, console = screen()
    transcript.follow(console)
    assert "Only the last" in bench.lines[0]
    assert bench.lines[1:] == ["[0] 97", "[0] 98", "[0] 99", "careful"]
