"""Keeps the ranks in step with the notebook: switches, and locally folder, path and environment."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, NamedTuple

from nbdist.wire import switches
from nbdist.wire.launch import is_launcher_variable
from nbdist.wire.messages import Surroundings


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


def wanted(first: Setting, *, local: bool) -> Setting:
    """What ranks that started with `first` should have now."""
    return (setting_now() if local else first)._replace(switches=switches.read())


def changes(old: Setting, new: Setting) -> Surroundings | None:
    if old == new:
        return None
    keys = {key for key in old.env.keys() | new.env.keys() if old.env.get(key) != new.env.get(key)}
    names = set(map(os.fsdecode, keys)) - {"CUDA_VISIBLE_DEVICES"}
    return Surroundings(
        new.cwd if new.cwd != old.cwd else None,
        new.path if new.path != old.path else None,
        {name: os.environ.get(name) for name in names if not is_launcher_variable(name)},
        {name: value for name, value in new.switches.items() if value != old.switches[name]},
    )
