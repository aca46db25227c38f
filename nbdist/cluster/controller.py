"""ipyparallel's controller as one process, which ends and cleans up when its owner is gone."""

from __future__ import annotations

import json
import os
import shutil
import threading
import time
from typing import Any, NoReturn

import zmq
from ipyparallel.controller import app
from traitlets.config import Config

from nbdist.wire.launch import SPEC_VARIABLE


class Controller(app.IPController):  # type: ignore[misc]
    def init_hub(self) -> None:
        app.Process = threading.Thread  # For the heart monitor.
        super().init_hub()
        hub = self.hub
        # The hub would otherwise get, parse and remember a copy of every direct message.
        hub.monitor.setsockopt(zmq.UNSUBSCRIBE, b"")
        for topic in (b"heartmonitor", b"intask", b"outtask", b"tracktask"):
            hub.monitor.setsockopt(zmq.SUBSCRIBE, topic)
        assign_id = hub.new_engine_id

        def replace_engine(rank: int) -> Any:
            hub.unregister_engine(None, {"content": {"id": rank}})
            return assign_id(rank)

        hub.new_engine_id = replace_engine

    def init_signal(self) -> None:
        """There are no children to end, so signals keep their defaults."""


def _watch_owner(owner: int, folder: str) -> NoReturn:
    while os.getppid() == owner:
        time.sleep(0.25)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    spec = json.loads(os.environ.pop(SPEC_VARIABLE))
    threading.Thread(target=_watch_owner, args=(spec["owner"], spec["folder"]), daemon=True).start()
    config = Config()
    config.IPController.update(
        enable_curve=True,
        curve_secretkey=spec["secret"].encode(),
        curve_publickey=spec["engine"]["curve_serverkey"].encode(),
        engine_ip=spec["engine"]["interface"].removeprefix("tcp://"),
        client_ip="127.0.0.1",
        monitor_ip="127.0.0.1",
        ports=[spec["monitor"]],
        use_threads=True,
        broadcast_scheduler_depth=0,
        db_class="nodb",
        registration_timeout=600,
    )
    config.Session.key = spec["engine"]["key"].encode()
    # Keepers report deaths. Hearts only complete an engine's registration with the hub.
    config.HeartMonitor.update(period=500, max_heartmonitor_misses=10**6)
    controller = Controller.instance(
        config=config,
        engine_info=spec["engine"],
        client_info=spec["client"],
        write_connection_files=False,
    )
    controller.initialize([f"--profile-dir={spec['folder']}", "--log-level=ERROR"])
    controller.hub.engine_state_file = ""  # Never read, and the system may clean its folder.
    controller.start()


if __name__ == "__main__":
    main()
