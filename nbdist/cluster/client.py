"""A plain ipyparallel client, for `pool.client`."""

from __future__ import annotations

import time
from typing import Any

from ipyparallel import Client

from nbdist.cluster.roster import Roster
from nbdist.errors import NbdistError

_REGISTRATION_SECONDS = 60


def connect(cluster: Roster, client: Any = None) -> Any:
    """A client that knows the current engine of every living rank."""
    if client is None or client._closed:
        client = Client(cluster.client_info, profile_dir=cluster.folder)
    # The hub announces an engine only after its first heartbeat, which the pool did not wait for.
    deadline = time.monotonic() + _REGISTRATION_SECONDS
    while any(client._engines.get(r) != cluster.members[r].spec.address for r in cluster.living()):
        if time.monotonic() > deadline:
            raise NbdistError("the engines did not register with ipyparallel's hub")
        status = client._send_recv(client._query_stream, "connection_request")
        client._update_engines(status["content"]["engines"])
        time.sleep(0.05)
    return client
