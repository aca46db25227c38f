"""What a widget's callback writes and reads counts as a cell's code does."""

import pytest

from tests.kernel import Cell

SETUP = """
import ipywidgets, sys
history, total = [], 0
class Panel:
    def __init__(self):
        self.history = history
    def reset(self, _):
        self.history.clear()
def reset(_):
    global total
    history.clear()
    total = 0
def fail_half_way(_):
    global total
    history.clear()
    raise ValueError
    total = 0
def reset_and_add(_):
    reset(_)
    pool.run(add)
def add(_):
    global total
    history.append(1)
    total += 1
"""


def click(kernel, *callbacks):
    kernel.run(
        "widget = ipywidgets.Button()" + "".join(f"\nwidget.on_click({c})" for c in callbacks)
    )
    return send(kernel, {"method": "custom", "content": {"event": "click"}})


def choose(kernel, *callbacks):
    observers = "".join(f"\nwidget.observe({c}, 'value')" for c in callbacks)
    kernel.run(f"widget = ipywidgets.Dropdown(options='ab'){observers}")
    return send(kernel, {"method": "update", "state": {"index": 1}})


def send(kernel, data):
    content = {"comm_id": kernel.eval("widget.model_id"), "data": data}
    message = kernel.client.session.msg("comm_msg", content)
    cell = kernel._cells[message["msg_id"]] = Cell(message["msg_id"])
    kernel.client.shell_channel.send(message)
    kernel.until(lambda: cell.idle)
    return cell


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        ("reset", (0, 0)),
        ("lambda _: history.clear()", (0, 2)),
        ("Panel().reset", (0, 2)),
        ("fail_half_way", (0, 2)),
        ("reset_and_add", (1, 1)),
        ("lambda _: None", (2, 2)),
        ("print", (2, 2)),
    ],
)
def test_a_write_that_changes_nothing_in_the_notebook_arrives(kernel, callback, expected):
    kernel.run(SETUP)
    kernel.run("%%prun\nadd(0), add(0)")
    click(kernel, callback)
    assert kernel.ranks("len(history), total") == [expected] * 2
    assert kernel.eval("sys.getprofile()") is None


@pytest.mark.parametrize("act", [click, choose])
@pytest.mark.parametrize(
    ("callbacks", "expected"),
    [
        (["lambda _: None", "reset"], (0, 0)),
        (["lambda _: pool.run(add)", "print", "reset"], (0, 0)),
        (["reset", "lambda _: pool.run(add)"], (1, 1)),
        (["lambda _: None", "fail_half_way"], (0, 2)),
    ],
)
def test_each_of_an_events_callbacks_counts(kernel, act, callbacks, expected):
    kernel.run(SETUP)
    kernel.run("%%prun\nadd(0), add(0)")
    act(kernel, *callbacks)
    assert kernel.ranks("len(history), total") == [expected] * 2
    assert kernel.eval("sys.getprofile()") is None


@pytest.mark.parametrize("act", [click, choose])
def test_an_only_callback_runs_with_no_profiler(kernel, act):
    kernel.run(f"{SETUP}seen = []")
    act(kernel, "lambda _: seen.append(sys.getprofile())")
    assert kernel.eval("seen") == [None]


def test_reading_what_the_ranks_have_trained_is_told(kernel):
    kernel.run("import ipywidgets\nnet = torch.nn.Linear(1, 1)")
    kernel.run("%%prun\nnet.bias.data += 1")
    assert "%nbdist fetch net" in click(kernel, "lambda _: print(net.bias)").stderr


def test_a_click_from_code_counts(kernel):
    kernel.run(f"{SETUP}button = ipywidgets.Button()\nbutton.on_click(Panel().reset)")
    for act in (
        lambda: kernel.run("button.click()"),
        lambda: click(kernel, "lambda _: button.click()"),
    ):
        kernel.run("%%prun\nadd(0)")
        act()
        assert kernel.ranks("history") == [[]] * 2


def test_an_observer_that_code_may_have_set_off_is_told(kernel):
    kernel.run(f"{SETUP}slider = ipywidgets.IntSlider()\nslider.observe(reset, 'value')")
    kernel.run("%%prun\nadd(0)")
    kernel.run("slider.description = 'steps'")
    assert not kernel.run("%%prun\nhistory;").text.strip()
    kernel.run("slider.value = 3")
    assert "--push history" in kernel.run("%%prun\nhistory;").text
