"""Keepers on the nodes of a Slurm job: the notebook's own, or one submitted for the pool.

A submitted job only holds its nodes. Keepers join it as steps, one for each node, because Slurm
stores a job's script and environment, and they must not hold keys.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nbdist.cluster.remote import RemoteSite, Share, output_of
from nbdist.cluster.tether import Tethered
from nbdist.errors import NbdistError, SpecError

_STEP = "nbdist"
_LONGEST_PAUSE_SECONDS = 5
_WAITING = ("PENDING", "CONFIGURING")
_SITE_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_NETWORK")
# A line as --parsable prints it, or as sbatch does behind a site's wrapper that drops the option.
_SUBMITTED = re.compile(r"(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?")
# The job ends by itself once it has no keepers, should the notebook's whole machine go down.
_SCRIPT = f"""#!/bin/sh
unset SLURM_CLUSTERS
while sleep 60; do
    steps=$(squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format=%j) || continue
    case $steps in *{_STEP}*) ;; *) exit 0 ;; esac
done
"""


def current_job() -> str | None:
    """The id of the allocation that this process runs in."""
    return os.environ.get("SLURM_JOB_ID") or None


def submitted_job(output: str) -> tuple[str, str | None]:
    """The job's id and its cluster, if sbatch names one. A site may print a banner around them."""
    for line in reversed(output.splitlines()):
        if found := _SUBMITTED.fullmatch(line.strip()):
            return found[1], found[2]
    raise NbdistError(
        f"sbatch printed no job id. If squeue shows a job named nbdist, cancel it:\n{output}"
    )


def sbatch_resources(share: Share, nodes: int, others: Sequence[str]) -> list[str]:
    """Options that ask for a core for each rank, and for GPUs unless the `others` do."""
    options = [f"--nodes={nodes}", f"--ntasks-per-node={share.cpus or len(share.gpus or [0])}"]
    if share.cpus or any(re.match(r"--gpus|-G|(--gres=)?(\S+,)?gpu:", o) for o in others):
        return options
    if share.gpus is None:
        raise SpecError(
            "a new Slurm job needs to know how many devices to ask for on each node; "
            "give --gpus N or --cpus N"
        )
    return [*options, f"--gres=gpu:{max(share.gpus) + 1}"]


class SlurmSite(RemoteSite):
    """`job` is the allocation to use. Without one, `options` go to sbatch."""

    def __init__(
        self,
        share: Share,
        python: str | None,
        interface: str | None,
        *,
        job: str | None,
        nodes: int | None,
        options: Sequence[str],
    ) -> None:
        super().__init__(python and os.path.expanduser(python), interface)
        self._share = share
        self._job = job
        # Naming a cluster needs slurmdbd, so it is named only where the site does so already.
        named = job and os.environ.get("SLURM_CLUSTERS")
        self._cluster = os.environ.get("SLURM_CLUSTER_NAME") if named else None
        self._nodes = nodes
        self._options = options
        self._gpus: dict[str, int] = {}
        self._guard: Tethered | None = None
        self._to_cancel = False
        self._submitting = threading.Lock()  # A stop must learn the id of a job that is on its way.
        self._stopped = False

    async def address(self, folder: str, status: Callable[[str], None]) -> str:
        if self._job is None:
            status("starting the pool: submitting a Slurm job")
            await asyncio.to_thread(self._submit, folder)
            self._guard_job(folder)
        listed = await self._wait_for_nodes(status)
        names = await self._expand(listed)
        self._gpus = await self._gpus_by_node()
        if (self._nodes or 0) > len(names):
            raise SpecError(
                f"{self._nodes} nodes were asked for, but Slurm job {self._job} has only "
                f"{listed}. Leave --nodes out to use them all"
            )
        self.shares = dict.fromkeys(names[: self._nodes], self._share)
        details = await self._ask("scontrol", "--oneliner", "show", "node", listed)
        addresses = dict(re.findall(r"NodeName=(\S+).* NodeAddr=(\S+)", details))
        return await self._own_address({name: addresses.get(name, name) for name in self.names})

    def _submit(self, folder: str) -> None:
        with self._submitting:
            if not self._stopped:
                output = _sbatch(self._options, folder, self._environment())
                self._job, self._cluster = submitted_job(output)
                self._to_cancel = True

    def _guard_job(self, folder: str) -> None:
        """A process that outlives a killed notebook, and sees its stdin close."""
        command = ["/bin/sh", "-c", 'read line; scancel "$0"; rm -rf "$1"', str(self._job), folder]
        self._guard = Tethered("job", command, self._environment(), folder, lambda *_: None)

    async def _wait_for_nodes(self, status: Callable[[str], None]) -> str:
        pause = 0.2
        while True:
            rows = await self._ask("squeue", "-h", "-tall", f"-j{self._job}", "-o%A|%T|%N|%P|%r")
            jobs = dict(re.findall(r"^(\d+)\|(.*)", rows, re.MULTILINE))
            state, nodes, partition, reason = jobs.get(str(self._job), "GONE|||None").split("|", 3)
            if state == "RUNNING":
                status(f"starting the pool: Slurm job {self._job} runs on {nodes}")
                return str(nodes)
            why = "" if reason == "None" else f" ({reason})"
            if state not in _WAITING:
                raise NbdistError(
                    f"Slurm job {self._job} is {state.lower()}{why}, so it has no nodes to use. "
                    f"See: scontrol show job {self._job}"
                )
            rows = await self._ask("squeue", "-h", "-tPD", f"-p{partition}", "-S-p,i", "-o%A")
            queue = list(filter(str.isdigit, rows.splitlines()))  # Not "CLUSTER: name".
            place = "waits for its nodes"
            if self._job in queue:
                place = f"is number {queue.index(self._job) + 1} of {len(queue)} in the queue"
            status(f"Slurm job {self._job} {place}{why}. Interrupt to cancel it")
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def _carrier(self, name: str, command: list[str]) -> list[str]:
        # Or the step would inherit a job's --gpus, which counts those of all its nodes.
        gpus = [f"--gres=gpu:{self._gpus[name]}"] if self._gpus.get(name) else []
        return [
            *("srun", f"--jobid={self._job}", f"--nodelist={name}", "--nodes=1", "--ntasks=1"),
            # All that the job has on the node, even if the notebook's own step has it too.
            *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", *gpus),
            *("--export=ALL", "--quiet", f"--job-name={_STEP}", *command),
        ]

    def _environment(self) -> Mapping[str, str]:
        """Without what describes the notebook's own step, which srun would take for our request.

        SLURM_CLUSTERS is every command's -M. On another cluster, the same id is another job.
        """
        kept = {
            name: value
            for name, value in os.environ.items()
            if name in _SITE_SETTINGS or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
            if name != "CUDA_VISIBLE_DEVICES"
        }
        return {**kept, "SLURM_CLUSTERS": self._cluster} if self._cluster else kept

    async def _ask(self, *command: str) -> str:
        return await asyncio.to_thread(output_of, command, self._environment())

    async def _expand(self, nodes: str) -> list[str]:
        return (await self._ask("scontrol", "show", "hostnames", nodes)).split()

    async def _gpus_by_node(self) -> dict[str, int]:
        """From lines such as "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1)"."""
        details = await self._ask("scontrol", "--details", "show", "job", str(self._job))
        # An array's first id also lists its other jobs.
        own = next((p for p in details.split("\n\n") if p.startswith(f"JobId={self._job} ")), "")
        return {
            name: sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:(]+:)?(\d+)", gres)))
            for nodes, gres in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S*)", own, re.MULTILINE)
            for name in await self._expand(nodes)
        }

    def stop(self) -> None:
        super().stop()
        with self._submitting:
            self._stopped = True
            if self._to_cancel:
                self._to_cancel = False
                with contextlib.suppress(NbdistError):  # Then the job ends by itself.
                    output_of(["scancel", str(self._job)], self._environment())
        if self._guard is not None:
            self._guard.stop()
            self._guard.hang_up()


def _sbatch(options: Sequence[str], folder: str, env: Mapping[str, str]) -> str:
    """Not through ipyparallel's SlurmLauncher, which knows neither banners nor clusters."""
    script = Path(folder, "job.sh")
    script.write_text(_SCRIPT)
    command = ["sbatch", "--parsable", "--job-name=nbdist", "--output=/dev/null", "--no-requeue"]
    return output_of([*command, *options, str(script)], env)
