"""Pools on a real Slurm cluster of two nodes."""

import pytest

from tests.multihost import checks
from tests.multihost.machines import wait_until

pytestmark = [pytest.mark.multihost, pytest.mark.usefixtures("slurm")]


@pytest.fixture(scope="module")
def notebook(open_notebook):
    return open_notebook()


def jobs(network, fields="%A"):
    return network.notebook.run(f"squeue -h -t PD,CF,R -o '{fields}'").splitlines()


class TestASubmittedJob:
    @pytest.fixture(scope="class")
    @staticmethod
    def kernel(notebook):
        notebook.run(
            "%nbdist start --slurm --nodes 2 --cpus 2 --partition other --time 10 --account lab "
            "--sbatch='--gres=gpu:2 --comment=\"a b; $HOME\"'"
        )
        yield notebook
        notebook.run("%nbdist stop")

    def test_the_job_has_the_options(self, kernel, network):
        assert jobs(network, "%D|%C|%P|%l|%a|%k") == ["2|4|other|10:00|lab|a b; $HOME"]
        assert kernel.ranks("os.environ['SLURM_GPUS_ON_NODE']") == ["2"] * 4

    def test_ranks_are_contiguous_by_node(self, kernel):
        places = kernel.ranks("os.environ['SLURMD_NODENAME'], local_rank", "--cpus 2")
        assert places == [("n1", 0), ("n1", 1), ("n2", 0), ("n2", 1)]

    def test_ddp_equals_one_host(self, kernel):
        checks.ddp_equals_one_host(kernel)

    def test_one_rank_fails(self, kernel):
        checks.one_rank_fails(kernel)

    def test_a_restart_keeps_the_job(self, kernel, network):
        before, pids = jobs(network), kernel.ranks("os.getpid()")
        assert "afresh" not in kernel.run("%nbdist restart").text
        assert jobs(network) == before and not set(kernel.ranks("os.getpid()")) & set(pids)
        assert kernel.ranks(checks.SUM) == [6] * 4

    def test_a_cut_link_spares_the_other_node_and_stop_cancels(self, kernel, network):
        checks.link_is_cut(kernel, network, "n2")
        assert not jobs(network)


def test_a_waiting_job_shows_its_place_and_can_be_interrupted(notebook, network):
    ahead = network.notebook.run("sbatch --parsable --begin=now+1hour -o /dev/null --wrap true")
    cell = notebook.start("%nbdist start --slurm --cpus 1 --sbatch=--hold")
    notebook.until(lambda: "is number 2 of 2 in the queue (JobHeldUser)" in cell.text or cell.idle)
    notebook.interrupt()
    notebook.finish(cell, raises="KeyboardInterrupt")
    assert jobs(network) == [ahead]
    network.notebook.run(f"scancel {ahead}")


def test_a_job_that_is_cancelled_while_it_waits(notebook, network):
    cell = notebook.start("%nbdist start --slurm --cpus 1 --sbatch=--hold")
    notebook.until(lambda: "in the queue" in cell.text or cell.idle)
    network.notebook.run(f"scancel {jobs(network)[0]}")
    assert "is cancelled" in notebook.finish(cell, raises="NbdistError").text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cpus 1 --partition none", "invalid partition"),
        ("--gpus 4", "node configuration is not available"),
    ],
)
def test_sbatchs_refusal_is_shown(notebook, network, flags, words):
    assert words in notebook.run(f"%nbdist start --slurm {flags}", raises="NbdistError").text
    assert not network.leftovers()


def test_the_notebooks_own_allocation_is_used_and_kept(open_notebook, network):
    kernel = open_notebook("salloc", "-N2", "-n4", "--gpus=4", "srun", "-N1", "-n1", "--gpus=1")
    (job,) = jobs(network)
    too_many = kernel.run("%nbdist start --slurm --nodes 3 --cpus 2", raises="UsageError")
    assert "has only n[1-2]" in too_many.text
    kernel.run("%nbdist start --slurm --cpus 2")
    assert kernel.ranks(f"{checks.SUM}, os.environ['SLURM_JOB_ID']") == [(6, job)] * 4
    assert kernel.ranks("{'SLURM_PROCID', 'SLURM_NTASKS'} & os.environ.keys()") == [set()] * 4
    assert kernel.ranks("os.environ['SLURM_GPUS_ON_NODE']") == ["2"] * 4
    kernel.run("%nbdist stop")
    assert jobs(network) == [job]
    assert not network.leftovers()
    network.notebook.run(f"scancel {job}")


def test_the_job_ends_when_the_notebook_is_killed(notebook, network):
    notebook.run("%nbdist start --slurm --nodes 2 --cpus 2")
    checks.notebook_is_killed(notebook, network)
    wait_until(lambda: not jobs(network))


def test_a_waiting_job_ends_when_the_notebook_is_killed(open_notebook, network):
    kernel = open_notebook()
    cell = kernel.start("%nbdist start --slurm --cpus 1 --sbatch=--hold")
    kernel.until(lambda: "in the queue" in cell.text or cell.idle)
    assert jobs(network)
    kernel.process.kill()
    wait_until(lambda: not jobs(network) and not network.leftovers())
