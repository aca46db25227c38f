"""Sites that wrap Slurm's commands, print banners, or run several clusters."""

import os
import shutil

import pytest

from nbdist.cluster.slurm import submitted_job
from nbdist.errors import NbdistError

# Naming a cluster needs slurmdbd, so the wrapper notes the name and keeps it from the command.
WRAPPER = """#!/bin/sh
echo "{name} $SLURM_CLUSTERS $SLURM_NETWORK" >> {log}
unset SLURM_CLUSTERS SLURM_NETWORK
case {name} in
    sbatch) echo "Welcome. You have used 80% of 5000 hours"; echo "$({real} "$@");east"; exit ;;
    squeue) echo "CLUSTER: east" ;;
esac
exec {real} "$@"
"""


@pytest.mark.parametrize(
    ("output", "job"),
    [
        ("41", ("41", None)),
        ("41;east-2", ("41", "east-2")),
        ("Maintenance on 12 May\n2026\n41\nYou have 3 jobs", ("41", None)),
        ("Quota: 80%\nSubmitted batch job 41", ("41", None)),
        ("Submitted batch job 41 on cluster east", ("41", "east")),
    ],
)
def test_the_job_is_found_in_what_sbatch_prints(output, job):
    assert submitted_job(output) == job


def test_no_other_number_passes_for_the_job():
    with pytest.raises(NbdistError, match=r"no job id(?s:.*)Down until 12 May"):
        submitted_job("Down until 12 May")


@pytest.mark.multihost
def test_every_command_follows_the_job_to_its_cluster(slurm, open_notebook, network):
    tools, log = network.folder / "tools", network.folder / "commands"
    tools.mkdir()
    for name in ("sbatch", "squeue", "scontrol", "srun", "scancel"):
        (tools / name).write_text(WRAPPER.format(name=name, real=shutil.which(name), log=log))
        (tools / name).chmod(0o755)
    site = ["SLURM_CLUSTERS=west,east", "SLURM_NETWORK=fast", f"PATH={tools}:{os.environ['PATH']}"]
    kernel = open_notebook(*site)
    kernel.run("%nbdist start --slurm --cpus 1")
    assert kernel.ranks("os.environ['SLURMD_NODENAME']") == ["n1"]
    kernel.run("%nbdist stop")
    assert not network.notebook.run("squeue -h -t PD,CF,R")
    later = {f"{name} east fast" for name in ("squeue", "scontrol", "srun", "scancel")}
    assert set(log.read_text().splitlines()) == {"sbatch west,east fast", *later}
