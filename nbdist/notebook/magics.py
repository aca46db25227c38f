"""`%%prun` and `%nbdist`. Loading them imports nothing heavy: the pool is imported on first use."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand
from IPython.display import display

from nbdist.errors import SpecError
from nbdist.notebook import flags
from nbdist.notebook.auto import Auto
from nbdist.notebook.defaults import Nbdist
from nbdist.notebook.session import Session
from nbdist.pool.current import current_pool

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise UsageError(str(error)) from None


def run_on_pool(
    session: Session, defaults: Nbdist, words: list[str], cell: str, first_line: int
) -> Any:
    words = defaults.fill(words, starts_pool=session.last_pool is None, runs_cell=True)
    options = flags.read_for_cell(tuple(words))
    from nbdist.notebook.cell import run_cell

    with _as_usage_errors():
        return run_cell(session, options, cell, first_line=first_line)


def prun_magic(
    session: Session, defaults: Nbdist, profiler: Callable[[str, str], Any]
) -> Callable[[str, str], Any]:
    @no_var_expand
    def prun(line: str, cell: str) -> Any:
        """Run this cell on every rank of a pool: one process for each GPU.

        The cell can read the notebook's variables, and rank, local_rank, world_size and device.
        torch.distributed is ready. What it assigns stays on the ranks, for later cells and for
        %nbdist fetch. The first cell with --gpus or --cpus starts the pool; later ones reuse it.

        Where it runs:
          --gpus SPEC      a count (4), GPU ids (0,2 or 2-3, or 3, for GPU 3 alone) or all
          --cpus N         N CPU ranks
          --restart        replace the running pool first, losing its variables
          --ranks SPEC     run on these ranks only: 0 or 0,2 or 1-3
          --solo           run each rank on its own, as for one trial on each device
        What goes in and comes back:
          --push NAMES     send these notebook variables, replacing the ranks' own
          --scatter NAMES  give each rank its own slice of these
          --out NAME       bring each rank's last expression into the notebook, as NAME
          --reduce OP      combine those: sum, mean, min, max, cat, stack, first, or a function
          --show SPEC      show output from these ranks only
        A long run:
          --background     keep the notebook free; the cell's value is a nbdist.Job
          --now            run between two steps of the running job, which then goes on
          --timeout TIME   interrupt the cell after this long: 90, 30s, 5m or 1h30m
        Why it is slow:
          --trace [FILE]   give a verdict and a timeline; FILE gets a Chrome trace
          --profile        profile each rank's Python; takes -s, -l, -D, -T and -q, as below

        %nbdist? lists the other commands, and %config Nbdist the defaults that can be set.

        With only the profiler's short flags, or bare before any pool was started, %%prun is
        IPython's profiler:
        """
        if line and flags.is_for_profiler(line):
            return profiler(flags.plain_dashes(line), cell)
        words = flags.split_line(line, session.shell) if line else []
        if not words and session.last_pool is None:
            from nbdist.notebook.greeting import way_to_named_pools

            text = "nbdist: no pool yet, so this is IPython's profiler; --gpus N starts one"
            print(". ".join(filter(None, [text, way_to_named_pools()])), file=sys.stderr)
            return profiler("", cell)
        return run_on_pool(session, defaults, words, cell, first_line=2)

    prun.__doc__ = f"{inspect.getdoc(prun)}\n\n{inspect.getdoc(profiler)}"
    return prun


class Commands:
    """The forms of `%nbdist`: each public method is one."""

    def __init__(self, session: Session, defaults: Nbdist, auto: Auto) -> None:
        self._session = session
        self._defaults = defaults
        self._auto = auto

    @classmethod
    def names(cls) -> Sequence[str]:
        return [n for n, v in vars(cls).items() if inspect.isfunction(v) and not n.startswith("_")]

    def _magic(self) -> Callable[[str], Any]:
        @no_var_expand
        def nbdist(line: str) -> Any:
            """Show or manage the pool of ranks that %%prun cells run on.

            %nbdist             the live widget; with no pool, a device picker

            The pool:
              start             start one: --gpus SPEC or --cpus N, --env K=V, --backend NAME
                                over SSH: --hosts a,b or a:8,b:4, --python PATH, --interface NIC
                                on Slurm: --slurm, --nodes N, --partition, --time, --account,
                                --sbatch='--more=options'
                                to outlive the kernel: --name NAME, --idle TIME or never
              stop [NAME]       end it
              restart           new ranks on the same devices; only the snapshots stay
              auto on|off       run every cell on the pool; %%local keeps one in the notebook
            Results:
              fetch NAMES       bring these from the ranks, a model whole and unwrapped
                                --ranks SPEC takes those ranks' values; also --timeout TIME
              who               the ranks' variables, and how the notebook's compare
            A long run:
              interrupt         stop what runs, and drop what is queued
              pause             hold the running job between two steps; cells run meanwhile
              resume            let it go on
              watch             show the running or last job here, from its start to its end
              snapshot [NAME]   save the training state in memory; --only model,step
              rollback [NAME]   restore it in place, by default the latest; --only model
              snapshots         list them; --drop NAME, --drop-all
              attach NAME       use a named pool; --force takes it from another kernel
              detach            leave a named pool running
              list              your named pools
            What is wrong:
              status            a plain table of the ranks
              stacks            where each rank is now
              memory            what holds each rank's memory, by variable
              trace [SECONDS] [FILE]
                                why the running job is slow, as %%prun --trace says for a cell
              debug [RANK]      post-mortem debugger on the last failure
              doctor            versions, devices, and why one is unusable
            """
            command, *words = flags.split_line(line, self._session.shell) or ["_widget"]
            if command not in (*self.names(), "_widget"):
                hint = flags.suggestion(command, self.names())
                raise UsageError(f"%nbdist: unknown command {command!r}. {hint} See %nbdist?")
            method = getattr(self, command)
            try:
                inspect.signature(method).bind(*words)
            except TypeError:
                raise UsageError(
                    f"%nbdist {command}: cannot take {' '.join(words)!r}; see %nbdist?"
                ) from None
            with _as_usage_errors():
                return method(*words)

        return nbdist

    def _widget(self) -> None:
        from nbdist.notebook.widget import picker
        from nbdist.pool.request import PoolRequest

        def start(gpus: str | None, cpus: int | None) -> DevicePool:
            return self._session.start(PoolRequest(gpus, cpus))

        pool = current_pool()
        display(pool.widget() if pool else picker(start, self._session.attach))

    def start(self, *words: str) -> None:
        from nbdist.notebook.greeting import greeting
        from nbdist.notebook.safekeeping import Safekeeping
        from nbdist.pool.request import PoolRequest

        filled = self._defaults.fill(list(words), starts_pool=True, runs_cell=False)
        options = vars(flags.START.read(filled))
        request, before = PoolRequest(**{**options, "env": dict(options["env"])}), current_pool()
        pool = self._session.start(request)
        print(greeting(pool, is_news=pool is not before))
        if pool is not before and pool._attachment and not pool._attachment.is_new:
            self._session.safekeeping = Safekeeping(pool)
            self._session.safekeeping.begin()

    def attach(self, *words: str) -> None:
        from nbdist.notebook.greeting import greeting
        from nbdist.pool.named import listing, registry

        options, before = flags.ATTACH.read(list(words)), current_pool()
        if not (name := options.name or options.named):
            if len(entries := registry.entries()) != 1:
                pools = listing.overview(listing.summaries(entries))
                raise SpecError(f"%nbdist attach takes the name of a pool.\n{pools}")
            name = entries[0].name
        pool = self._session.attach(name, force=options.force)
        print(greeting(pool, is_news=pool is not before))

    def detach(self) -> None:
        from nbdist.notebook.greeting import lifetime

        (pool := self._session.require()).detach()
        print(f"Pool {pool.name!r} goes on. {lifetime(pool)}")

    def list(self) -> None:
        from nbdist.pool.named import listing, registry

        print(listing.overview(listing.summaries(registry.entries())))

    def watch(self) -> Any:
        return self._session.require()._watch()

    def stop(self, name: str | None = None) -> None:
        from nbdist.pool.named import registry

        if name is None or ((pool := current_pool()) and pool.name == name and not pool._has_left):
            self._session.stop()
        else:
            registry.stop_named(name)

    def restart(self) -> None:
        print(repr(self._session.restart())[1:-1])

    def interrupt(self) -> None:
        self._session.require()._control.interrupt()

    def pause(self) -> None:
        pool = self._session.require()
        pool._pause(True)
        if not pool._control.is_paused:
            raise SpecError("there is no job to pause; %%prun --background starts one")
        print("The job is paused between two steps. Cells run meanwhile; %nbdist resume goes on.")

    def resume(self) -> None:
        pool = self._session.require()
        if not pool._control.is_paused:
            raise SpecError("no job is paused")
        pool._pause(False)

    def fetch(self, *words: str) -> None:
        options = flags.FETCH.read(list(words))
        view = self._session.require().options(ranks=options.ranks, timeout=options.timeout)
        view.fetch(*(name for names in options.names for name in names))

    def who(self) -> None:
        from nbdist.notebook.reports import who

        print(who(self._session.require()))

    def snapshot(self, *words: str) -> None:
        from nbdist.notebook.snapshots import take

        take(self._session.require(), list(words))

    def rollback(self, *words: str) -> None:
        from nbdist.notebook.snapshots import roll_back

        roll_back(self._session.require(), list(words))

    def snapshots(self, *words: str) -> None:
        from nbdist.notebook.snapshots import manage

        manage(self._session.require(), list(words))

    def status(self) -> None:
        from nbdist.notebook.reports import status

        pool = current_pool()
        print(status(pool) if pool else "No pool is running. Start one with %nbdist start.")

    def stacks(self) -> None:
        from nbdist.notebook.reports import stacks

        print(stacks(self._session.require()))

    def memory(self) -> None:
        from nbdist.notebook.memory import render

        pool = self._session.require()
        display(render(pool.memory(), pool.number_of_devices), raw=True)

    def trace(self, first: str = "", second: str = "") -> None:
        from nbdist.notebook.traces.job import trace_job

        trace_job(self._session.require(), *filter(None, (first, second)))

    def debug(self, rank: str | None = None) -> None:
        from nbdist.devices.selection import parse_ranks
        from nbdist.engine import tasks

        pool = self._session.require()
        failed = pool._control.last_failed
        chosen = failed[:1] if rank is None else parse_ranks(rank, pool.number_of_devices)
        if len(chosen) != 1 or not failed:
            raise SpecError(
                "debug needs one rank's failure, whose frames go when the next cell starts"
            )
        pool.options(ranks=chosen)._call(tasks.debug, keeps_failure=True)

    def auto(self, state: str = "") -> None:
        if state not in ("on", "off"):
            now = "on" if self._auto.on else "off"
            raise SpecError(f"%nbdist auto takes on or off; it is {now} now")
        if state == "on":
            self._session.require()
        self._auto.switch(state == "on")

    def doctor(self) -> None:
        from nbdist.notebook.doctor import examine

        print(examine())
