"""Keeps the ranks in step with the notebook: switches, and locally folder, path and environment."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from nbdist.wire import switches
from nbdist.wire.launch import is_launcher_variable
from nbdist.wire.messages import Surroundings

FOLDER = "working folder"


class Setting(NamedTuple):
    cwd: str | None
    path: tuple[str, ...]
    env: dict[bytes, bytes]
    switches: dict[str, Any]


def setting_now() -> Setting:
    """What a rank would have, if it were started now."""
    cwd = None
    with contextlib.suppress(FileNotFoundError):
        cwd = os.getcwd()
    # Decoding all of os.environ would cost a tenth of an empty call.
    env = dict(getattr(os.environ, "_data", None) or os.environb)
    path = tuple(entry for entry in sys.path if isinstance(entry, str))
    return Setting(cwd, path, env, switches.DEFAULTS)


class Following:
    """A queued call may yet be dropped, so a rank may have any setting that is on its way."""

    def __init__(self, first: Setting, *, local: bool) -> None:
        self._first, self._local = first, local
        self._grad_mode = first.switches[switches.GRAD_MODE]
        self._sent: defaultdict[int, dict[int, Setting]] = defaultdict(lambda: {0: self._first})
        # Nothing changes within an epoch, since no notebook code runs.
        self.wanted = functools.lru_cache(maxsize=1)(self._read)

    def leave_alone(self, variables: Collection[str]) -> None:
        """The ranks were started with their own values, which only a later change replaces."""
        keys, now = set(map(os.fsencode, variables)), setting_now().env
        env = {key: value for key, value in self._first.env.items() if key not in keys}
        self._first = self._first._replace(env=env | {key: now[key] for key in keys & now.keys()})

    def _read(self, epoch: int, is_cell: bool) -> Setting:
        """A function may be called inside `torch.no_grad()`, so only a cell takes the grad mode."""
        now = switches.read()
        self._grad_mode = now[switches.GRAD_MODE] if is_cell else self._grad_mode
        now[switches.GRAD_MODE] = self._grad_mode
        return (setting_now() if self._local else self._first)._replace(switches=now)

    def send(self, rank: int, stamp: int, new: Setting, *, only_path: bool) -> Surroundings | None:
        sent = self._sent[rank]
        if only_path:
            entries = tuple(entry for entry in new.path if entry not in sent[min(sent)].path)
            return Surroundings(sys_path=new.path) if entries else None
        if changes := _changes(sent.values(), new):
            sent[stamp] = new
        return changes

    def renew(self, names: Collection[str]) -> None:
        """Send these again, since a rank may have set its own. A variable is named with a $."""
        for sent in self._sent.values() if names else ():
            sent.update({stamp: self._forget(old, names) for stamp, old in sent.items()})

    def _forget(self, old: Setting, names: Collection[str]) -> Setting:
        new = old._replace(switches=old.switches | dict.fromkeys(old.switches.keys() & names))
        if not self._local:
            return new
        variables = {os.fsencode(name[1:]): b"\0" for name in names if name[0] == "$"}
        return new._replace(cwd="" if FOLDER in names else old.cwd, env=old.env | variables)

    def held_back(self, rank: int, job: int, new: Setting, words: Collection[str]) -> list[str]:
        """Notes for a look at the job with this stamp. `words` are those in the look's code."""
        sent = self._sent[rank]
        its = max((stamp for stamp in sent if stamp <= job), default=min(sent))
        changes = _changes([sent[its]], new) or Surroundings()
        names = [*changes.switches, *(f"${name}" for name in changes.env if name in words)]
        names += [FOLDER] * (changes.cwd is not None)
        return [f"the notebook's change of {name} applies when the job has ended" for name in names]

    def delivered(self, rank: int, stamp: int) -> None:
        if stamp in (sent := self._sent[rank]):
            self._sent[rank] = {later: new for later, new in sent.items() if later >= stamp}

    def rank_lost(self, rank: int) -> None:
        self._sent.pop(rank, None)


def _changes(possible: Collection[Setting], new: Setting) -> Surroundings | None:
    olds = [old for old in possible if old != new]
    if not olds:
        return None
    keys = {key for old in olds for key, _ in old.env.items() ^ new.env.items()}
    names = set(map(os.fsdecode, keys)) - {"CUDA_VISIBLE_DEVICES"}
    return Surroundings(
        new.cwd if any(old.cwd != new.cwd for old in olds) else None,
        new.path if any(old.path != new.path for old in olds) else None,
        {name: os.environ.get(name) for name in names if not is_launcher_variable(name)},
        {n: v for n, v in new.switches.items() if any(old.switches[n] != v for old in olds)},
    )
