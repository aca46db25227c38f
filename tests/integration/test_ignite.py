import pytest

TRAINING = """
import ignite.distributed as idist
from ignite.engine import create_supervised_trainer

def training(local_rank):
    global result
    assert local_rank == idist.get_local_rank() == idist.get_rank() == rank
    assert (idist.get_nproc_per_node(), idist.get_nnodes()) == (2, 1)
    model = idist.auto_model(make_model())
    trainer = create_supervised_trainer(model, idist.auto_optim(sgd(model)), torch.nn.MSELoss())
    trainer.run(idist.auto_dataloader(make_data(), batch_size=16))
    result = idist.get_world_size(), weights(model)

result = None
"""


@pytest.fixture(autouse=True)
def library():
    pytest.importorskip("ignite")


@pytest.mark.parametrize(
    "launch",
    [
        "training(idist.get_local_rank())",
        "with idist.Parallel('gloo') as parallel: parallel.run(training)",
        "with idist.Parallel('gloo', nproc_per_node=2) as parallel: parallel.run(training)",
    ],
    ids=["bare", "parallel", "spawning"],
)
def test_idist(anywhere, trains_together, launch):
    trains_together(f"{TRAINING}{launch}\nresult")


def test_one_rank_can_ask_where_it_is(notebook):
    notebook.run(f"%%prun\n{TRAINING}with idist.Parallel('gloo'): pass")
    assert notebook.ranks("idist.get_rank(), idist.get_world_size()", "--ranks 1") == [(1, 2)]


def test_another_number_of_processes_is_refused(notebook):
    launch = "with idist.Parallel('gloo', nproc_per_node=4) as parallel: parallel.run(training)"
    assert "world size of 4" in notebook.run(f"%%prun\n{TRAINING}{launch}", "RankError").text
