"""The user's named pools on this host: a private folder for each, with a record and a log.

A daemon holds a lock in its folder for as long as it lives. That lock, and never a process id, says
whether a record is stale. Every format keeps `format`, `name`, `pid` and `created`, so that any
version can list and stop any pool.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import platform
import secrets
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from nbdist.errors import NbdistError, SpecError

FORMAT = 1
LOG = "output.log"
_RECORD = "record.json"
_LOCK = "lock"
_MAX_NAME = 100
_LOG_SECONDS = 30 * 24 * 3600  # The log of a pool that ended by itself stays so long.
_STOP_SECONDS = 20


@dataclass(frozen=True)
class Entry:
    """A pool that is alive."""

    folder: Path
    record: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.record["name"])

    @property
    def mismatch(self) -> str:
        """Why this process cannot talk to it."""
        theirs, ours = (self.record.get("format"), self.record.get("made_by")), (FORMAT, _made_by())
        if theirs == ours:
            return ""
        return (
            f"pool {self.name!r} was started by {theirs[1]} (format {theirs[0]}), and this is "
            f"{ours[1]} (format {ours[0]}). Attach with that installation, or end the pool with: "
            f"nbdist stop {shlex.quote(self.name)}"
        )


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise SpecError(f"a pool's name is a line of text, such as 'llama', not {name!r}")
    if len(name) > _MAX_NAME:
        raise SpecError(f"a pool's name has at most {_MAX_NAME} characters")
    return name


def folder_of(name: str) -> Path:
    return _root() / hashlib.sha256(check_name(name).encode()).hexdigest()[:32]


def entries() -> list[Entry]:
    if not os.path.isdir(_root()):
        return []
    with _guard():
        found = (_read(folder) for folder in _root().iterdir() if folder.is_dir())
        return sorted(filter(None, found), key=lambda entry: entry.name)


def find(name: str) -> Entry | None:
    with _guard():
        return _read(folder_of(name))


def require(name: str) -> Entry:
    if entry := find(name):
        return entry
    text = f"no pool named {name!r} is running on {socket.gethostname()}"
    if (log := folder_of(name) / LOG).exists():
        last = "".join(log.read_text(errors="replace").splitlines()[-1:]).strip("- ")[:200]
        raise SpecError(f"{text}. Its log ends with {last!r}; see: nbdist logs {shlex.quote(name)}")
    others = ", ".join(repr(entry.name) for entry in entries())
    raise SpecError(f"{text}. " + (f"These are: {others}" if others else "There are none"))


def claim(name: str, port: int) -> Entry | None:
    """Make this process the pool of that name until it exits. None if another is."""
    with _guard():
        if _read(folder := folder_of(name)):
            return None
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        fcntl.flock(private(folder / _LOCK, os.O_RDWR), fcntl.LOCK_EX)  # It is never closed.
        record = {"format": FORMAT, "name": name, "pid": os.getpid(), "created": birth(os.getpid())}
        record |= {"made_by": _made_by(), "port": port, "since": time.time()}
        record |= {"key": secrets.token_hex(32), "answer": secrets.token_hex(32)}
        with open(private(folder / "new", os.O_WRONLY), "w") as file:
            json.dump(record, file)
        os.rename(folder / "new", folder / _RECORD)
        return Entry(folder, record)


def stop(entry: Entry) -> None:
    """Returns when the pool, its record and its log are gone."""

    def has_ended() -> bool:
        return find(entry.name) != entry

    pid = entry.record["pid"]
    for number in (signal.SIGTERM, signal.SIGKILL):
        if not has_ended() and birth(pid) == entry.record["created"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
            _wait(has_ended)
    if not has_ended():
        raise NbdistError(f"pool {entry.name!r} did not end, or its process is hidden from here")
    forget(entry.name)


def stop_named(name: str) -> None:
    """A pool that has ended by itself has only its log left to remove."""
    if not find(name) and (folder_of(name) / LOG).exists():
        return forget(name)
    return stop(require(name))


def forget(name: str) -> None:
    """Remove what a pool that has ended left."""
    with _guard():
        if not _read(folder := folder_of(name)):
            shutil.rmtree(folder, ignore_errors=True)


def birth(pid: int) -> float | None:
    """What tells a living process from others that had its id. Setting the clock leaves it."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None


def private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _made_by() -> str:
    python = ".".join(platform.python_version_tuple()[:2])  # Functions travel as its bytecode.
    return f"nbdist {importlib.metadata.version('nbdist')} on Python {python}"


def _root() -> Path:
    return Path(platformdirs.user_state_dir("nbdist"), socket.gethostname())


@contextlib.contextmanager
def _guard() -> Iterator[None]:
    """One at a time, since trying a pool's lock looks like holding it."""
    root = _root()
    with contextlib.ExitStack() as stack:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            if root.stat().st_uid != os.geteuid():
                raise PermissionError("it belongs to another user")
            root.chmod(0o700)
            file = stack.enter_context(open(private(root / _LOCK, os.O_RDWR)))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork may keep the file open.
        except OSError as error:
            raise NbdistError(
                f"cannot keep named pools in {root}: {error}. Set XDG_STATE_HOME to a folder of "
                "your own, on a file system with locks"
            ) from None
        yield


def _read(folder: Path) -> Entry | None:
    """Cleans up after a pool that has ended."""
    with contextlib.suppress(FileNotFoundError), open(folder / _LOCK, "r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
        except BlockingIOError:
            return Entry(folder, json.loads((folder / _RECORD).read_text()))
    for name in (_RECORD, _LOCK):
        (folder / name).unlink(missing_ok=True)
    log = folder / LOG
    if not log.exists() or time.time() - log.stat().st_mtime > _LOG_SECONDS:
        shutil.rmtree(folder, ignore_errors=True)
    return None


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
