"""Tells a new notebook what the rank holds. It runs beside a job, so it touches no device."""

from __future__ import annotations

from nbdist.engine.names.holding import code_in
from nbdist.engine.names.namespace import RankNames
from nbdist.wire import definitions
from nbdist.wire.offers import Introduction


def introduce(names: RankNames) -> Introduction:
    job = names.change_notebook()
    origins, namespace = dict(names.origins), dict(names.namespace)
    visible = (namespace.keys() - names.initial) | origins.keys()
    stamps = {n: origins[n].stamp if n in origins else job.stamp if job else 0 for n in visible}
    return Introduction(
        stamps,
        frozenset(name for name in visible if name not in origins or origins[name].own),
        frozenset(name for name, origin in origins.items() if origin.is_scattered),
        code_in([namespace[name] for name in visible & namespace.keys()], names.namespace),
        definitions.received_tokens(),
        (job.stamp, job.watch.names | visible) if job else None,
    )
