"""Starts a cluster and its process group, or leaves nothing behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.cluster.mesh import find_cut
from nbdist.errors import NbdistError, interruption
from nbdist.host import networks
from nbdist.names.surroundings import setting_now
from nbdist.output.console import Console
from nbdist.pool.dispatch import Dispatcher
from nbdist.pool.request import PoolRequest
from nbdist.wire import messages as m
from nbdist.wire.launch import HostSpec


def start(request: PoolRequest, *, sees_whole_group: bool) -> tuple[Cluster, Dispatcher]:
    site, template, notice = request.resolve()
    cluster = Cluster(site)
    console = Console(
        (), show=None, folder=cluster.folder, to_rank=print, call_later=loop.draw_later
    )
    if notice:
        console.note(notice)
    starting = loop.schedule(
        _start(cluster, template, request.backend, console.status, sees_whole_group)
    )
    try:
        dispatcher = starting.result()
        unused = [host.hello.infiniband for host in cluster.hosts if host.hello]
        if not template.interface and (advice := networks.advice(unused)):
            console.note(advice)
        return cluster, dispatcher
    except BaseException as error:
        starting.cancel()
        cluster.close()
        if isinstance(error, KeyboardInterrupt):
            raise interruption("the pool's start was interrupted, and nothing is left") from None
        raise
    finally:
        console.close()


async def _start(
    cluster: Cluster,
    template: HostSpec,
    backend: str | None,
    status: Callable[[str], None],
    sees_whole_group: bool,
) -> Dispatcher:
    setting = setting_now()
    status("starting the pool: importing torch")
    await cluster.start(template, backend, status)
    status("starting the pool: connecting the ranks")
    dispatcher = Dispatcher(cluster, setting, sees_whole_group=sees_whole_group)
    if cut := await find_cut(cluster):
        raise NbdistError(
            f"cannot connect the ranks: {cut}. Open the hosts' firewalls to each "
            "other, or choose another network with --interface"
        )
    join = m.Join(await cluster.ask(0, m.OpenStore()), m.Layout())
    await asyncio.gather(*(cluster.ask(member.rank, join) for member in cluster.members))
    return dispatcher
