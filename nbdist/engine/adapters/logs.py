"""logging: a rank's own `basicConfig` takes the place of the notebook's."""

from __future__ import annotations

import logging
from typing import Any

from nbdist.engine.adapters.patching import around
from nbdist.wire import loggers
from nbdist.wire.launch import RankSpec


def install(spec: RankSpec) -> None:
    @around(logging, "basicConfig")
    def _(configure: Any, **options: Any) -> None:
        loggers.clear_root()
        configure(**options)
