"""What a kernel is told when it starts a pool, or attaches to one."""

from __future__ import annotations

import math
import shlex
import time
from typing import TYPE_CHECKING

from nbdist.pool.named import registry
from nbdist.values.durations import in_words

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool
    from nbdist.pool.named.attachment import Inherited


def greeting(pool: DevicePool, *, is_news: bool) -> str:
    attachment, what = pool._attachment, repr(pool)[1:-1]
    if attachment is None or not is_news:
        return what
    if attachment.is_new:
        return f"{what}\nIt outlives this kernel: {lifetime(pool)}"
    lines = [f"Attached to {what}", *map(_news, attachment.inherited)]
    if pool._control.is_paused:
        lines.append("The job is paused, so cells run as with --now until %nbdist resume.")
    return "\n".join(lines + ["%nbdist watch shows the output."] * bool(attachment.inherited))


def lifetime(pool: DevicePool) -> str:
    name, idle = shlex.quote(pool.name or ""), pool._request.idle_seconds
    ends = f"after {in_words(idle)} with no kernel and no job" if idle < math.inf else ""
    return (
        f"%nbdist attach {name} comes back to it.\nIt ends {ends + ', or ' if ends else 'only '}"
        "with %nbdist stop."
    )


def _news(left: Inherited) -> str:
    job, title, out = left.job, left.purpose.title, left.purpose.out if left.binds else None
    if not job.done():
        state = "is running" if job.running() else "is queued"
        age = in_words(max(0, time.time() - left.purpose.began))
        return f"{title}, from {age} ago, {state}" + f"; its result will be in `{out}`" * bool(out)
    if job.exception():
        was_stopped = isinstance(job.exception(), KeyboardInterrupt)
        return f"{title} {'was stopped' if was_stopped else 'failed'}"
    return f"{title} has finished" + (f"; its result is in `{out}`" * bool(out))


def way_to_named_pools() -> str:
    """For a kernel that may have lost one."""
    names = [shlex.quote(entry.name) for entry in registry.entries()]
    if len(names) > 1:
        return f"The named pools {', '.join(names)} are running; %nbdist attach NAME uses one"
    return "".join(f"Pool {name} is running; %nbdist attach {name} uses it" for name in names)
