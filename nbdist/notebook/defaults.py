"""What `%config Nbdist.NAME = VALUE` sets."""

from __future__ import annotations

from typing import Any

from traitlets import Float, Int, List, Unicode, Union
from traitlets.config import Configurable


def _ids(help: str) -> Any:
    return Union([Int(), Unicode(), List(Int())], default_value=None, allow_none=True, help=help)


class Nbdist(Configurable):
    """Defaults for the flags of %%prun and %nbdist start."""

    gpus = _ids("--gpus, for a pool that is started with no devices named.").tag(config=True)
    cpus = Int(None, allow_none=True, help="--cpus, likewise.").tag(config=True)
    show = _ids("--show: the ranks whose output a cell shows.").tag(config=True)
    timeout = Union(
        [Float(), Unicode()], default_value=None, allow_none=True, help='--timeout: 90 or "5m".'
    ).tag(config=True)

    def fill(self, words: list[str], *, starts_pool: bool, runs_cell: bool) -> list[str]:
        """`words` after the defaults as flags, so that both are checked alike and `words` win."""
        names = ["show", "timeout"] if runs_cell else []
        if starts_pool and not any(word.startswith(("--gpus", "--cpus")) for word in words):
            names += ["gpus", "cpus"]
        values = {name: value for name in names if (value := getattr(self, name)) is not None}
        return [*(f"--{name}={_text(value)}" for name, value in values.items()), *words]


def _text(value: object) -> str:
    return "".join(f"{item}," for item in value) if isinstance(value, list) else str(value)
