"""Starts a cluster and its process group, or leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.cluster.mesh import find_cut
from nbdist.errors import NbdistError, SpecError, interruption
from nbdist.host import networks
from nbdist.names.surroundings import Setting, setting_now
from nbdist.output.console import Console
from nbdist.pool.request import PoolRequest
from nbdist.wire import messages as m
from nbdist.wire.launch import HostSpec

if TYPE_CHECKING:
    from nbdist.pool.dispatch import Dispatcher

T = TypeVar("T")


def require_folder() -> None:
    """Neither torch nor the controller starts without one."""
    if setting_now().cwd is None:
        raise SpecError("the working folder has been deleted; change to another, as with %cd ~")


def start(request: PoolRequest, *, sees_whole_group: bool) -> tuple[Cluster, Dispatcher]:
    site, template, notice = request.resolve()
    cluster = Cluster(site)
    dispatch = functools.partial(_dispatch, cluster, setting_now(), sees_whole_group)
    with showing_start(cluster.close) as console:
        if notice:
            console.note(notice)
        dispatcher = wait(connect(cluster, template, request.backend, console.status, dispatch))
        for note in advice(cluster, template):
            console.note(note)
        return cluster, dispatcher


def start_again(
    old: Cluster, first: Setting, close: Callable[[Cluster], None], *, sees_whole_group: bool
) -> tuple[Cluster, Dispatcher]:
    """New ranks from the old cluster's keepers, which started with `first`. Or else `close`."""
    cluster = old

    async def renew() -> Dispatcher:
        nonlocal cluster
        cluster = old.hand_over()
        await cluster.start_again()
        return await join(cluster, lambda: _dispatch(cluster, first, sees_whole_group))

    def undo() -> None:
        loop.schedule(asyncio.sleep(0)).result()  # By now it is known who has the processes.
        close(cluster)

    with showing_start(undo) as console:
        console.status("restarting the pool")
        dispatcher = wait(renew())
        return cluster, dispatcher


def _dispatch(cluster: Cluster, first: Setting, sees_whole_group: bool) -> Dispatcher:
    from nbdist.names.names import Names
    from nbdist.pool.dispatch import Dispatcher
    from nbdist.supervisor.supervisor import Supervisor

    names = Names(len(cluster.members), first, local=cluster.is_local)
    supervisor = Supervisor(cluster, names.rank_lost, sees_whole_group=sees_whole_group)
    return Dispatcher(cluster, supervisor, names)


@contextlib.contextmanager
def showing_start(undo: Callable[[], None], *, undoes_all: bool = True) -> Iterator[Console]:
    console = Console((), show=None, folder="", to_rank=print, call_later=loop.draw_later)
    try:
        yield console
    except BaseException as error:
        undo()
        if isinstance(error, KeyboardInterrupt):
            text = "the pool's start was interrupted, and no process is left"
            raise interruption(text if undoes_all else "attaching was interrupted") from None
        raise
    finally:
        console.close()


def wait(work: Coroutine[Any, Any, T]) -> T:
    future = loop.schedule(work)
    try:
        return future.result()
    finally:
        future.cancel()


async def connect(
    cluster: Cluster,
    template: HostSpec,
    backend: str | None,
    status: Callable[[str], None],
    supervise: Callable[[], T],
) -> T:
    status("starting the pool: importing torch")
    await cluster.launch(template, status)
    importlib.import_module("nbdist.pool.dispatch")  # Most of nbdist, while the keepers load torch.
    await cluster.start(backend)
    status("starting the pool: connecting the ranks")
    return await join(cluster, supervise)


async def join(cluster: Cluster, supervise: Callable[[], T]) -> T:
    """Make the process group of new ranks. `supervise` is called first."""
    supervising = supervise()
    if cut := await find_cut(cluster):
        raise NbdistError(
            f"cannot connect the ranks: {cut}. Open the hosts' firewalls to each "
            "other, or choose another network with --interface"
        )
    request = m.Join(await cluster.ask(0, m.OpenStore()), m.Layout())
    await asyncio.gather(*(cluster.ask(member.rank, request) for member in cluster.members))
    return supervising


def advice(cluster: Cluster, template: HostSpec) -> list[str]:
    unused = [host.hello.infiniband for host in cluster.hosts if host.hello]
    return [text] if not template.interface and (text := networks.advice(unused)) else []
