"""The magics' pool: starting it, reusing it, and knowing when notebook code has run."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Any

from nbdist.errors import SpecError, interruption
from nbdist.pool.current import current_pool, set_current_pool

if TYPE_CHECKING:
    from nbdist.notebook.safekeeping import Safekeeping
    from nbdist.pool.device_pool import DevicePool
    from nbdist.pool.request import PoolRequest


_KEPT = (
    "Its snapshots are kept for the next %nbdist restart, but not for other devices: {snapshots}"
)
_GONE = "Its snapshots are gone: {snapshots}"


def _another_is_running(pool: DevicePool) -> str:
    way = "%nbdist detach leaves it running" if pool.name else "A pool is named as it starts"
    return (
        f"this kernel has a {repr(pool)[1:-1]}, and can have only one. {way}, and %nbdist stop "
        "ends it, with its variables"
    )


class Session:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.last_pool: DevicePool | None = None  # Stays after a stop, for `restart`.
        self.safekeeping: Safekeeping | None = None
        self._executions = 0  # Of cells and widget callbacks, since the last pool cell.
        self._cell = ""

    def require(self) -> DevicePool:
        if pool := self._current():
            return pool
        self._refuse_if_left()
        from nbdist.notebook.greeting import way_to_named_pools

        if snapshots := self._snapshots():
            raise SpecError(f"the pool has stopped. {_KEPT.format(snapshots=snapshots)}")
        state = "the pool has stopped" if self.last_pool else "there is no pool yet"
        text = f"{state}; start one with %%prun --gpus N or %nbdist start"
        raise SpecError(". ".join(filter(None, [text, way_to_named_pools()])))

    def _current(self) -> DevicePool | None:
        if (pool := current_pool()) and pool._has_left:  # Another kernel has taken it over.
            pool.detach()
        return current_pool()

    def _refuse_if_left(self) -> None:
        if self.last_pool and self.last_pool._has_left:
            raise SpecError(self.last_pool._control.status().trouble)

    def check(self, request: PoolRequest) -> None:
        """A running pool must already be what is asked for: its state is never dropped silently."""
        if (pool := current_pool()) is None:
            return
        what = repr(pool)[1:-1]
        if request.name not in (None, pool.name):
            raise SpecError(_another_is_running(pool))
        if not pool._meets(request):
            raise SpecError(
                f"the running pool is a {what}, which is not what was asked for. Use "
                "--restart to replace it and lose its variables, or --ranks to run on a part of it"
            )

    def start(self, request: PoolRequest, *, replace: bool = False) -> DevicePool:
        from nbdist.notebook.greeting import way_to_named_pools
        from nbdist.pool.device_pool import DevicePool

        if request.name and (pool := self._current()) and pool.name and pool._control.is_broken:
            pool.close()  # It holds nothing any more.
        last = self.last_pool
        is_same = last and (last._request, last.name) == (request, request.name)
        if is_same and (replace if current_pool() else self._snapshots()):
            return self.restart()  # It can be warm, and keeps the snapshots.
        if replace:
            request.resolve()  # A bad spec must not cost the running pool.
            self._refuse_if_left()
            self.stop()
        self.check(request)
        if not (current_pool() or request.name) and (way := way_to_named_pools()):
            print(f"nbdist: this starts another pool. {way}", file=sys.stderr)
        return self._use(current_pool() or DevicePool._from_request(request))

    def attach(self, name: str, *, force: bool = False) -> DevicePool:
        from nbdist.pool.device_pool import attach

        old = self._current()
        if old and not old._control.is_broken:
            if old.name == name:
                return old
            if old.name is None:
                raise SpecError(_another_is_running(old))
        new = attach(name, force=force)
        if old:
            old._let_go()
        return self._use(new)

    def _use(self, pool: DevicePool) -> DevicePool:
        if self.last_pool and self.last_pool._estate:
            self._end(self.last_pool)
        self.last_pool = pool
        set_current_pool(pool)
        return pool

    def restart(self) -> DevicePool:
        if self.last_pool is None:
            raise SpecError("there is no pool to restart; start one with %nbdist start")
        self._refuse_if_left()
        was_running, snapshots = current_pool() is not None, self._snapshots()
        try:
            why = self.last_pool._restart()
        except BaseException as error:
            text = _KEPT if self._snapshots() else _GONE * (self.last_pool.name is None)
            if snapshots and text and current_pool() is None:
                print(f"nbdist: no pool now. {text.format(snapshots=snapshots)}", file=sys.stderr)
            if isinstance(error, KeyboardInterrupt):
                rest = ", and the old ranks go on" * (current_pool() is not None)
                raise interruption(f"the restart was interrupted{rest}") from None
            raise
        is_lost = bool(why and snapshots and not self._snapshots())
        if why and (was_running or is_lost):
            lost = f". {_GONE.format(snapshots=snapshots)}" * is_lost
            print(f"nbdist: the pool started afresh, as {why}{lost}", file=sys.stderr)
        return self.last_pool

    def stop(self) -> None:
        if (left := self.last_pool) and left._has_left:
            way = f"%nbdist stop {shlex.quote(left.name or '')} ends it"
            print(f"nbdist: this kernel has left the pool, which goes on; {way}", file=sys.stderr)
        self._end(current_pool() or self.last_pool)

    def _end(self, pool: DevicePool | None) -> None:
        if snapshots := self._snapshots():
            print(f"nbdist: the pool's snapshots end with it: {snapshots}", file=sys.stderr)
        if pool:
            pool.close()

    def _snapshots(self) -> str:
        """The running pool's, or else those that a failed restart has left."""
        pool, estate = current_pool(), self.last_pool and self.last_pool._estate
        catalog = pool._control.catalog() if pool else estate and estate.catalog
        return ", ".join(record.name for record in catalog.records) if catalog else ""

    def let_go(self) -> None:
        if pool := current_pool():
            pool._let_go()

    def nothing_ran_since_last_cell(self) -> bool:
        """Call it as a pool cell is planned. True if it is a cell of its own that follows one."""
        is_pool_cell = self._is_pool_cell()
        alone = self._executions == 1 and is_pool_cell
        self._executions, self._cell = int(not is_pool_cell), ""
        return alone

    def _is_pool_cell(self) -> bool:
        """An expression in braces among the flags is the notebook's code."""
        header = self._cell.lstrip().partition("\n")[0]
        return header.startswith("%%prun") and "(" not in header

    def cell_goes_to_pool(self) -> None:
        """For a cell that does not say so itself."""
        self._cell = "%%prun"
        self.require()._names.cell_goes_to_pool()

    def code_will_run(self) -> None:
        self._executions += 1

    def before_cell(self, info: Any) -> None:
        self._cell = info.raw_cell or ""
        if self._is_pool_cell() and (pool := current_pool()):
            pool._names.cell_goes_to_pool()
