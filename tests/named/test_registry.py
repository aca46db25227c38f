"""Records, with a small program that holds one in place of a pool."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

import nbdist
from nbdist.errors import NbdistError, SpecError
from nbdist.pool.named import registry
from nbdist.pool.named.channel import Channel, HungUp
from tests.named.helpers import command


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def hold():
    processes = []

    def start(name, **changes):
        code = "import sys; from nbdist.pool.named import registry as r; r.claim(sys.argv[1], 0)"
        words = [sys.executable, "-uc", f"{code}; print(); input()", name]
        processes.append(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        processes[-1].stdout.readline()
        path = registry.folder_of(name) / "record.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_name_is_never_a_path(hold, state):
    for name in ("../../up", "/", "<b>é $(x)"):
        hold(name)
    assert [entry.name for entry in registry.entries()] == ["../../up", "/", "<b>é $(x)"]
    assert {entry.folder.parent for entry in registry.entries()} == {
        state / "nbdist" / socket.gethostname()
    }
    assert list(state.parent.iterdir()) == [state]


def test_hosts_that_share_a_home_keep_apart(hold, monkeypatch):
    hold("a")
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        assert registry.find("a") is None
    assert registry.find("a")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": ""}, "line of text"),
        ({"name": "a\nb"}, "line of text"),
        ({"name": 3}, "line of text"),
        ({"name": "a", "idle": "soon"}, "or never"),
        ({"idle": "1h"}, "add --name"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(SpecError, match=said):
        nbdist.DevicePool(cpus=1, **options)


def test_a_stale_record_is_removed_and_kills_nobody(hold):
    bystander = hold("other")
    gone = hold("stale", pid=bystander.pid, created=registry.birth(bystander.pid))
    gone.kill()
    gone.wait()
    assert "These are: 'other'" in command("stop", "stale", code=1)
    assert bystander.poll() is None and not registry.folder_of("stale").exists()


def test_another_version_is_refused_but_listed_and_stopped(hold):
    process = hold("future", format=99)
    with pytest.raises(NbdistError, match=r"format 99.*nbdist stop future"):
        nbdist.attach("future")
    assert json.loads(command("list", "--json"))[0]["state"] == "another version"
    command("status", "future", code=1)
    command("stop", "future")
    assert process.wait() and "No named pool" in command("list")


@pytest.mark.parametrize("wrong", ["key", "answer"])
def test_both_sides_must_have_read_the_record(hold, wrong):
    hold("a")
    entry = registry.require("a")

    async def meet():
        accepted = asyncio.get_running_loop().create_future()

        async def accept(*streams):
            accepted.set_result(await Channel.accept(entry, *streams))

        async with await asyncio.start_server(accept, "127.0.0.1") as server:
            port = server.sockets[0].getsockname()[1]
            guess = registry.Entry(entry.folder, entry.record | {"port": port, wrong: "0" * 64})
            with pytest.raises(HungUp):
                await Channel.connect(guess)
            assert ((await accepted) is None) == (wrong == "key")

    asyncio.run(meet())


def test_the_command_imports_nothing_heavy(hold):
    hold("a")
    words = [sys.executable, "-X", "importtime", "-m", "nbdist", "list"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "not answering" in done.stdout and "psutil" in imported
    assert imported.isdisjoint({"torch", "numpy", "IPython", "zmq"})
    assert "logs" in command("--help") and "NAME" in command("stop", code=2)
    assert os.listdir(registry.folder_of("a"))
