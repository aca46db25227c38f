"""The magics' pool: starting it, reusing it, and knowing when notebook code has run."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from nbdist.errors import SpecError
from nbdist.pool.current import current_pool, set_current_pool

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool
    from nbdist.pool.request import PoolRequest


class Session:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.last_pool: DevicePool | None = None  # Stays after a stop, for `restart`.
        self._executions = 0  # Of cells and widget callbacks, since the last pool cell.
        self._cell = ""

    def require(self) -> DevicePool:
        if pool := current_pool():
            return pool
        state = "the pool has stopped" if self.last_pool else "there is no pool yet"
        raise SpecError(f"{state}; start one with %%prun --gpus N or %nbdist start")

    def check(self, request: PoolRequest) -> None:
        """A running pool must already be what is asked for: its state is never dropped silently."""
        pool = current_pool()
        if pool is not None and not pool._meets(request):
            raise SpecError(
                f"the running pool is a {repr(pool)[1:-1]}, which is not what was asked for. Use "
                "--restart to replace it and lose its variables, or --ranks to run on a part of it"
            )

    def start(self, request: PoolRequest, *, replace: bool = False) -> DevicePool:
        from nbdist.pool.device_pool import DevicePool

        if replace:
            request.resolve()  # A bad spec must not cost the running pool.
            self.stop()
        self.check(request)
        pool = self.last_pool = current_pool() or DevicePool._from_request(request)
        set_current_pool(pool)
        return pool

    def restart(self) -> DevicePool:
        if self.last_pool is None:
            raise SpecError("there is no pool to restart; start one with %nbdist start")
        self.last_pool._restart()
        return self.last_pool

    def stop(self) -> None:
        if pool := current_pool():
            pool.close()

    def nothing_ran_since_last_cell(self) -> bool:
        """Call it once a pool cell. True if this is a cell of its own that follows another."""
        alone = self._executions == 1 and self._cell.lstrip().startswith("%%prun")
        self._executions, self._cell = (0 if self._cell.lstrip().startswith("%%prun") else 1), ""
        return alone

    def cell_goes_to_pool(self) -> None:
        """For a cell that does not say so itself."""
        self._cell = "%%prun"

    def code_will_run(self) -> None:
        self._executions += 1

    def before_cell(self, info: Any) -> None:
        self._cell = info.raw_cell or ""
        if pool := current_pool():
            pool._names.cell_starts()

    def after_cell(self, result: Any) -> None:
        pool = current_pool()
        source = result and result.success and result.info.raw_cell
        if pool is None or not source or not self._executions:
            return
        from nbdist.names.reads import analyse

        with contextlib.suppress(SyntaxError):
            python = self.shell.input_transformer_manager.transform_cell(source)
            pool._names.cell_assigned(analyse(python).sure_writes)
