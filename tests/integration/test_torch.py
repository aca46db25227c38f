"""Scripts written for torchrun, and torch's own kinds of parallelism."""

import pytest

SCRIPT = """
import argparse, os, sys
import torch, torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.device_mesh import init_device_mesh

def main():
    global seen
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=1)
    epochs = parser.parse_args().epochs
    init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "model"))
    local = dist.new_group([0, 1], use_local_synchronization=True)
    total = torch.ones(1)
    for group in (None, dist.new_group([0, 1]), local, mesh.get_group("data")):
        dist.all_reduce(total, group=group)
    seen = epochs, total.item()
    destroy_process_group()

if __name__ == "__main__":
    sys.exit(main())
"""
GROUP_WORKS = "total = torch.ones(1); dist.all_reduce(total); total.item()"


@pytest.mark.parametrize(
    ("cell", "epochs"),
    [(SCRIPT, 1), ("%run train.py --epochs 2", 2)],
    ids=["pasted", "run"],
)
def test_a_torchrun_script_runs_twice(notebook, cell, epochs):
    (notebook.folder / "train.py").write_text(SCRIPT)
    for _ in range(2):
        notebook.run("%%prun\nseen = None")
        notebook.run(f"%%prun\n{cell}")
        assert notebook.ranks("seen") == [(epochs, 16.0)] * 2
        assert notebook.ranks(GROUP_WORKS) == [2.0, 2.0]


@pytest.mark.parametrize("command", ["%run broken.py", "%run -m broken"])
def test_a_script_that_fails_fails_its_cell_and_the_group_is_rebuilt(notebook, command):
    (notebook.folder / "broken.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group()\n"
        "assert dist.get_rank() == 0, 'bad shard'\n"
        "dist.barrier()\n"
    )
    cell = notebook.run(f"%%prun\n{command}", raises="RankError")
    assert "bad shard" in cell.text
    assert "broken.py" in cell.text
    assert notebook.ranks(GROUP_WORKS) == [2.0, 2.0]


def test_a_script_with_a_bad_argument_fails_its_cell(notebook):
    (notebook.folder / "train.py").write_text(SCRIPT)
    cell = notebook.run("%%prun\n%run train.py --epochs many", raises="RankError")
    assert "invalid int value" in cell.text


def test_functions_imported_in_the_notebook_spare_the_group_too(notebook):
    notebook.run(
        "from torch.distributed import init_process_group as up, destroy_process_group as down"
    )
    assert notebook.ranks(f"up('cpu:gloo,cuda:nccl'); down(dist.group.WORLD); {GROUP_WORKS}") == [
        2,
        2,
    ]


def test_a_sub_group_can_be_destroyed(notebook):
    code = "pair = dist.new_group([0, 1]); dist.destroy_process_group(pair); dist.get_backend(pair)"
    assert "raised ValueError" in notebook.run(f"%%prun\n{code}", raises="RankError").text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("'nccl'", "asks for nccl, but the pool's group uses gloo"),
        ("world_size=3", "--restart --cpus 3"),
        ("rank=0", "asks for rank 0 on rank 1"),
    ],
)
def test_another_group_than_the_pools_is_refused(notebook, arguments, reason):
    cell = notebook.run(f"%%prun\ndist.init_process_group({arguments})", raises="RankError")
    assert reason in cell.text
    assert notebook.ranks(GROUP_WORKS) == [2.0, 2.0]


def test_ddp_with_a_distributed_sampler(anywhere, trains_together):
    trains_together("""
model = torch.nn.parallel.DistributedDataParallel(make_model())
data = make_data()
for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
    step(model, sgd(model), x, y)
dist.get_world_size(), weights(model)
""")


SHARDED = """
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def whole(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return torch.cat([tensor.flatten() for tensor in state.values()]).tolist()

mesh = init_device_mesh("cpu", (world_size,))
"""
FSDP = f"""{SHARDED}
model = fully_shard(make_model(), mesh=mesh)
step(model, sgd(model), *make_data()[rank::world_size])
"""


def test_fsdp2(anywhere, trains_together):
    trains_together(f"{FSDP}mesh.size(), whole(model)")


def test_tensor_parallelism(anywhere, trains_together):
    trains_together(f"""{SHARDED}
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model = parallelize_module(make_model(), mesh, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
assert model[0].weight.to_local().shape == (4, 4)
step(model, sgd(model), *make_data().tensors)
mesh.size(), whole(model)
""")


def test_a_distributed_checkpoint_is_loaded_in_the_next_cell(anywhere, trains_together, tmp_path):
    anywhere.run(f"""%%prun\n{FSDP}
import torch.distributed.checkpoint as dcp
dcp.save(model.state_dict(), checkpoint_id={str(tmp_path)!r})
""")
    trains_together(f"""
model = fully_shard(make_model(), mesh=mesh)
dcp.load(model.state_dict(), checkpoint_id={str(tmp_path)!r})
mesh.size(), whole(model)
""")


@pytest.mark.parametrize("flags", ["--out state", "--reduce first"])
def test_a_sharded_state_dict_says_how_to_get_it_whole(notebook, flags):
    cell = notebook.run(f"%%prun {flags}\n{FSDP}model.state_dict()", raises="RankError")
    assert "full_tensor()" in cell.text
    notebook.run(
        "%%prun --reduce first --out state\n"
        "{name: shard.full_tensor() for name, shard in model.state_dict().items()}"
    )
    assert notebook.eval("torch.allclose(state['0.weight'], alone[0].weight, atol=1e-6)")
