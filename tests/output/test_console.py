"""The console against a recording kernel, with time in the test's hands."""

import contextlib
import io
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from nbdist.output import outlet
from nbdist.output.console import MAX_DISPLAYS, Console
from nbdist.output.overflow import MAX_BYTES, MAX_LINES
from nbdist.output.terminal import TICK
from nbdist.wire.messages import Logged, Note, Printed, Publish


class KernelStream(io.StringIO):
    parent_header = session = None


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.timers, self.sent, self.to_ranks = [], [], []
        self.kernel = SimpleNamespace(
            iopub_socket=object(), session=self, comm_manager=SimpleNamespace(comms={})
        )
        self.parent_header = {"header": {"msg_id": str(folder)}}
        self.display_pub = KernelStream()

    def console(self, count=2, show=None, streams=KernelStream):
        self.out, self.err = streams(), streams()
        with contextlib.redirect_stdout(self.out), contextlib.redirect_stderr(self.err):
            return Console(
                range(count),
                show=show,
                folder=str(self.folder),
                to_rank=lambda *args: self.to_ranks.append(args),
                call_later=lambda _, callback: self.timers.append(callback),
            )

    def send(self, socket, kind, content, **_):
        self.sent.append((kind, content))

    def tick(self, count=2):
        for _ in range(count):
            due, self.timers = self.timers, []
            for callback in due:
                callback()

    @property
    def lines(self):
        """What a front end would show."""
        shown = []
        for kind, content in self.sent:
            if kind == "clear_output":
                shown = []
            elif kind == "update_display_data":
                shown = [
                    content if c.get("transient") == content["transient"] else c for c in shown
                ]
            elif not kind.startswith("comm"):
                shown.append(content)
        texts = (c.get("text") or c["data"].get("text/plain", "") for c in shown)
        return [line for text in texts for line in text.splitlines()]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(outlet, "current_shell", lambda: bench)
    return bench


def out(text):
    return Printed("stdout", text)


def shown(text, kind="display_data", **more):
    return Publish(kind, {"data": {"text/plain": text}, "metadata": {}, **more})


def test_an_empty_call_sends_nothing_and_sets_no_timer(bench):
    bench.console().close()
    assert bench.sent == bench.timers == []


def test_lines_are_merged_within_a_quarter_second_and_the_timer_then_rests(bench):
    console = bench.console()
    console.receive(0, out("same\n"))
    bench.tick(1)
    console.receive(1, out("same\n"))
    bench.tick(int(0.25 / TICK) - 1)
    assert bench.lines == ["[0-1] same"]
    assert bench.timers == []


def test_a_bar_does_not_overtake_the_line_before_it(bench):
    console = bench.console()
    console.receive(0, out("first\n"))
    console.receive(0, Printed("stderr", "\r1%"))
    bench.tick()
    assert bench.lines == ["[0] first", "[0] 1%"]


def test_show_hides_ranks_but_never_notes_or_errors(bench):
    console = bench.console(show={1})
    for rank in (0, 1):
        console.receive(rank, out("hi\n"))
        console.receive(rank, Note("careful"))
        console.receive(rank, shown("7", "execute_result"))
    console.error("it\nbroke")
    console.close()
    assert bench.lines == ["careful", "[1] hi", "it", "broke", "[1] 7"]


def test_the_status_updates_in_place_and_goes(bench):
    console = bench.console()
    for text in ("one", "two"):
        console.status(text)
        bench.tick(1)
        assert bench.lines == [text]
    console.close()
    assert bench.lines == []


def test_output_after_the_end_still_shows(bench):
    console = bench.console()
    console.close()
    console.receive(1, out("late\n"))
    bench.tick()
    assert bench.lines == ["[1] late"]


def test_a_rank_clears_only_its_own_part_of_the_cell(bench):
    earlier, console = bench.console(), bench.console()
    earlier.receive(1, out("earlier call\n"))
    earlier.close()
    for rank in (0, 1):
        console.receive(rank, out("both\n"))
        console.receive(rank, shown(f"figure {rank}"))
    console.receive(0, Publish("clear_output", {"wait": True}))
    bench.tick()
    assert "[0] figure 0" in bench.lines
    console.receive(0, out("new\n"))
    console.close()
    assert bench.lines == ["[1] earlier call", "[1] both", "[1] figure 1", "[0] new"]


def test_a_loop_that_clears_never_reaches_the_cap(bench):
    console = bench.console(1)
    for step in range(20):
        console.receive(0, Publish("clear_output", {"wait": False}))
        console.receive(0, out(f"{step}{'.' * (MAX_BYTES // 10)}\n"))
        bench.tick(1)
    console.close()
    assert [line.rstrip(".") for line in bench.lines] == ["[0] 19"]


def test_a_burst_of_updates_is_one_message_for_each_rank(bench):
    console, named = bench.console(), {"transient": {"display_id": "x"}}
    for rank in (0, 1):
        console.receive(rank, shown("start", **named))
        for step in range(100):
            console.receive(rank, shown(f"{rank}:{step}", "update_display_data", **named))
    console.close()
    assert bench.lines == ["[0] 0:99", "[1] 1:99"]
    assert len(bench.sent) == 4


def test_a_flood_shows_its_ends_and_is_saved_whole(bench):
    console = bench.console(4)
    for start in range(0, 20_000, 1000):
        for rank in range(4):
            console.receive(rank, out("".join(f"{rank}:{i}\n" for i in range(start, start + 1000))))
        bench.tick(1)
    assert bench.lines[-1] == "[3] 3:19999"
    console.error("boom")
    console.close()
    lines = bench.lines
    assert (lines[0], lines[-2], lines[-1]) == ("[0] 0:0", "[3] 3:19999", "boom")
    saved = Path(re.search(r"is in (\S+)", lines[MAX_LINES])[1]).read_text().splitlines()
    for rank in range(4):
        own = [line for line in saved if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] {rank}:{i}" for i in range(20_000)]


def test_a_flood_with_nowhere_to_go_says_so(bench):
    bench.folder /= "missing"
    console = bench.console(1)
    console.receive(0, out("x" * 2 * MAX_BYTES + "\nend\n"))
    console.close()
    assert "could not be saved" in bench.lines[0]
    assert bench.lines[-1] == "[0] end"


def test_alternating_streams_and_endless_displays_cost_few_messages(bench):
    console = bench.console(1)
    for step in range(2000):
        console.receive(0, out(f"{step}\n"))
        console.receive(0, Printed("stderr", f"{step}\n"))
    console.flush()
    assert len(bench.sent) == 2
    for step in range(2000):
        console.receive(0, shown(str(step)))
    console.close()
    assert len(bench.sent) == 2 + MAX_DISPLAYS + 1
    assert len(bench.lines) == 6000


def test_comm_messages_are_relayed_both_ways(bench):
    console = bench.console()
    console.receive(1, Publish("comm_open", {"comm_id": "c", "target_name": "t"}))
    message = {"header": {"msg_type": "comm_msg"}, "content": {"comm_id": "c"}}
    bench.kernel.comm_manager.comms["c"].handle_msg(message)
    assert bench.to_ranks == [(1, Publish("comm_msg", {"comm_id": "c"}))]
    console.receive(1, Publish("comm_close", {"comm_id": "c"}))
    assert [kind for kind, _ in bench.sent] == ["comm_open", "comm_close"]
    assert bench.kernel.comm_manager.comms == {}


def test_a_script_gets_plain_text(bench):
    bench.kernel = bench.display_pub = None
    console = bench.console(streams=io.StringIO)
    console.status("waiting")
    console.receive(0, Printed("stderr", "\r1%"))
    console.receive(0, Logged(0, {"loss": 0.5}))
    console.receive(1, shown("figure"))
    bench.tick()
    console.receive(0, Printed("stderr", "\r100%\n"))
    console.close()
    assert bench.out.getvalue() == "[1] figure\nloss: [0] 0.5\n"
    assert bench.err.getvalue() == "[0] 100%\n"


def test_a_terminal_redraws_its_bars_in_place(bench):
    class Tty(io.StringIO):
        def isatty(self):
            return True

    bench.kernel = bench.display_pub = None
    console = bench.console(streams=Tty)
    for rank in (0, 1):
        console.receive(rank, Printed("stderr", "\r1%"))
    bench.tick()
    console.close()
    assert bench.err.getvalue() == "[0] 1%\n[1] 1%\x1b[A\r\x1b[J[0-1] 1%\n"
