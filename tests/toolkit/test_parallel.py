import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

import nbdist
from tests.toolkit import training as script
from tests.toolkit.training import training

CONFIG = {"lr": 0.1}


@pytest.fixture(scope="module")
def weights():
    (result,) = nbdist.Parallel().run(training, CONFIG, steps=3)
    return pytest.approx(result["weights"], abs=1e-5)


@pytest.fixture
def meeting():
    with socket.socket() as holder:  # Node 0 can take this port, and nothing else is given it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        yield {"backend": "gloo", "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}


def on_both_nodes(work):
    with ThreadPoolExecutor(2) as threads:
        return [threads.submit(work, node_rank) for node_rank in range(2)]


def test_alone_it_is_rank_zero_and_leaves_nothing_behind(capsys):
    environment = dict(os.environ)
    with nbdist.Parallel() as parallel:
        (result,) = parallel.run(training, CONFIG, steps=3)
        assert parallel.run(lambda _, x, func: x + func, nbdist.PerRank([1]), func=2) == [3]
        with pytest.raises(ZeroDivisionError):
            parallel.run(lambda local_rank: 1 / local_rank)
    assert (result["place"], result["pid"]) == ([0, 0, 0, 1], os.getpid())
    assert "start of training, on 1 rank\nParallel: end of training" in capsys.readouterr().err
    assert not dist.is_initialized()
    assert {name for name in os.environ.keys() - environment if "RANK" in name} == set()


def test_it_starts_ranks_and_stops_them(weights):
    with nbdist.Parallel(nproc_per_node=2) as parallel:
        results = parallel.run(training, CONFIG, steps=3)
        assert parallel.run(lambda _: os.getpid()) == [result["pid"] for result in results]
    assert [result["place"] for result in results] == [[0, 0, 0, 2], [1, 1, 1, 2]]
    assert [result["weights"] for result in results] == [weights, weights]
    assert not any(psutil.pid_exists(result["pid"]) for result in results)


def test_under_torchrun_it_runs_in_place(weights):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, script.__file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = sorted(line for line in done.stdout.splitlines() if "{" in line)  # gloo may print too.
    rows = list(map(json.loads, lines))
    assert [(ranks, result["place"], result["weights"]) for _, ranks, result in rows] == 2 * [
        ([0], [0, 0, 0, 2], weights),
        ([1], [1, 1, 1, 2], weights),
    ]
    assert done.stderr.count("start of training, on 2 ranks") == 2


def test_on_a_pools_ranks_it_uses_their_group(pool):
    def inside(_, **options):
        return nbdist.Parallel(**options).run(lambda rank: nbdist.all_reduce(rank + 1))[0]

    assert pool.run(inside, backend="gloo", nproc_per_node=2) == [3, 3]
    with pytest.raises(nbdist.RankError, match="already one of 2 ranks"):
        pool.run(inside, nproc_per_node=3)
    with pytest.raises(nbdist.RankError, match="uses gloo"):
        pool.run(inside, backend="nccl")


@pytest.mark.slow
def test_two_nodes_form_one_group_and_a_failure_ends_both(weights, meeting):
    results = {}

    def fail_on_rank_3(_):
        assert nbdist.get_rank() != 3, "planted"
        nbdist.barrier()

    def node(node_rank):
        with nbdist.Parallel(nproc_per_node=2, node_rank=node_rank, **meeting) as parallel:
            results.update(parallel.run(training, CONFIG, steps=3).by_rank)
            letters = parallel.run(lambda _, x: nbdist.all_gather(x), nbdist.PerRank("abcd"))
            assert letters == [list("abcd")] * 2
            parallel.run(fail_on_rank_3)

    first, second = on_both_nodes(node)
    assert isinstance(first.exception(), nbdist.RankError)
    assert "planted" in str(second.exception())
    assert [results[r]["place"] for r in range(4)] == [[r % 2, r, r, 4] for r in range(4)]
    assert [result["weights"] for result in results.values()] == [weights] * 4


def test_two_nodes_end_cleanly(meeting):
    def node(node_rank):
        parallel = nbdist.Parallel(nproc_per_node=1, node_rank=node_rank, **meeting)
        return parallel.run(lambda _: nbdist.all_reduce(nbdist.get_rank() + 1)).by_rank

    assert [future.result() for future in on_both_nodes(node)] == [{0: 3}, {1: 3}]


def test_nodes_that_disagree_are_both_told(meeting):
    def node(node_rank):
        nbdist.Parallel(nproc_per_node=1 + node_rank, node_rank=node_rank, **meeting).run(abs)

    for future in on_both_nodes(node):
        assert "but another has nnodes=2, nproc_per_node=" in str(future.exception())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"backend": "mpi"}, "unknown backend 'mpi'"),
        ({"nproc_per_node": 0}, "nproc_per_node"),
        ({"nnodes": 0}, "nnodes"),
        ({"nnodes": 2}, "needs nproc_per_node, node_rank, master_addr, master_port"),
        ({"nnodes": 2, "node_rank": 2}, "node_rank is a whole number from 0 to 1"),
        ({"master_port": 70000}, "master_port"),
        ({"master_addr": 5}, "master_addr"),
    ],
)
def test_bad_arguments_are_named(options, text):
    with pytest.raises(ValueError, match=text):
        nbdist.Parallel(**options)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="nprocs"):
        nbdist.Parallel(nprocs=2)
