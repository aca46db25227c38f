"""Two trials in a map give exactly what they give one after the other in a plain process."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

TRIALS = """
import os, tempfile, torch
from torch.utils.data import DataLoader, TensorDataset

def trial_data(target):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True) + target)

def trial_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)

def with_accelerate(target):
    import accelerate
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), trial_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(trial_data(target), 4))
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return model.bias.item(), accelerator.num_processes, accelerator.is_local_main_process

def with_transformers(target, arguments=None):
    import transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = trial_model()
        def forward(self, x, labels):
            return {"loss": (self.linear(x) - labels).square().mean()}
    rows, model = [{"x": x, "labels": y} for x, y in trial_data(target)], Model()
    trainer = transformers.Trainer(model, arguments or trial_arguments(), train_dataset=rows)
    steps = trainer.train().global_step
    return model.linear.bias.item(), steps, trainer.args.world_size, trainer.args.should_save

def trial_arguments():
    import transformers
    return transformers.TrainingArguments(tempfile.mkdtemp(), per_device_train_batch_size=4, num_train_epochs=1, learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True)

def with_lightning(target, strategy="auto"):
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = trial_model()
        def training_step(self, batch):
            return (self.linear(batch[0]) - batch[1]).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    model = Model()
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(max_epochs=1, strategy=strategy, default_root_dir=folder, enable_progress_bar=False)
        trainer.fit(model, DataLoader(trial_data(target), 4))
        written = sorted(name for _, _, names in os.walk(folder) for name in names)
    return model.linear.bias.item(), trainer.world_size, written

def with_fabric(target):
    import lightning
    fabric, model = lightning.Fabric(), trial_model()
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for x, y in fabric.setup_dataloaders(DataLoader(trial_data(target), 4)):
        fabric.backward((model(x) - y).square().mean())
        optimizer.step()
    return model.bias.item(), fabric.world_size, fabric.is_global_zero

def with_torchmetrics(target):
    import torchmetrics
    metric = torchmetrics.MeanSquaredError()
    metric.update(trial_data(target).tensors[1], torch.zeros(16, 1))
    return metric.compute().item()

def with_ignite(target):
    import ignite.distributed as idist
    from ignite import engine, metrics
    model, loader = idist.auto_model(trial_model()), idist.auto_dataloader(trial_data(target), batch_size=4)
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1))
    engine.create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(loader)
    judge = engine.create_supervised_evaluator(model, {"error": metrics.MeanSquaredError()})
    return judge.run(loader).metrics["error"], idist.get_world_size(), idist.get_nproc_per_node()
"""
# What each library says of the pool, from state that it made or cached before the trials.
CACHED = {
    "accelerate": (
        "import accelerate; kept = accelerate.Accelerator(mixed_precision='bf16')",
        "kept.gather(torch.tensor([rank])).tolist() == [0, 1] and kept.mixed_precision == 'bf16'",
    ),
    "transformers": ("kept = trial_arguments()", "(kept.process_index, kept.world_size) == (rank, 2)"),
    "lightning": (
        "import lightning",
        "lightning.pytorch.utilities.rank_zero_only.rank == rank and lightning.Trainer().world_size == 2",
    ),
    "fabric": ("import lightning; kept = lightning.Fabric(); kept.launch()", "kept.all_reduce(torch.ones(1), reduce_op='sum').item() == 2"),
    "torchmetrics": ("import torchmetrics; kept = torchmetrics.SumMetric(); kept.update(1)", "kept.compute().item() == 2"),
    "ignite": ("import ignite.distributed as idist; idist.sync()", "idist.get_nproc_per_node() == idist.all_reduce(1) == 2"),
}  # fmt: skip
BOTH_RANKS = "[next(pool.options(ranks=r).map({}, [10 * r])) for r in (0, 1)]"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    trials = ", ".join(f"{name!r}: [with_{name}(0), with_{name}(10)]" for name in CACHED)
    trials += ", 'ddp': [with_lightning(0, 'ddp'), with_lightning(10, 'ddp')]"
    command = [sys.executable, "-c", f"{TRIALS}\nprint({{{trials}}})"]
    output = subprocess.check_output(command, cwd=tmp_path_factory.mktemp("plain"), text=True)
    return ast.literal_eval(output.splitlines()[-1])


@pytest.fixture(scope="module")
def sweeps(notebook):
    notebook.run(f"{TRIALS}\npool = nbdist.current_pool()")
    return notebook


def value_of(notebook, expression):
    """Libraries print, so the value is read apart."""
    notebook.run(f"_value = {expression}")
    return notebook.eval("_value")


@pytest.mark.parametrize("library", CACHED)
def test_trials_are_independent_and_leave_the_pool_as_it_was(sweeps, plain, library):
    prepare, is_intact = CACHED[library]
    sweeps.run(f"%%prun\n{prepare}")
    assert value_of(sweeps, f"list(pool.map(with_{library}, [0, 10]))") == plain[library]
    assert sweeps.ranks(f"with_{library}(10 * rank)", "--solo") == plain[library]
    assert sweeps.ranks(is_intact) == [True, True]


def test_libraries_that_an_item_imported_first_still_join_the_pool(new_kernel, plain):
    kernel = new_kernel()
    kernel.run(f"%nbdist start --cpus 2\nimport nbdist\npool = nbdist.current_pool()\n{TRIALS}")
    for library in ("accelerate", "lightning", "ignite"):
        assert sorted(kernel.ranks(f"with_{library}(10 * rank)", "--solo")) == sorted(
            plain[library]
        )
        assert kernel.ranks("\n".join(CACHED[library])) == [True, True]


def test_lightnings_ddp_strategy_trains_alone(sweeps, plain):
    trial = "lambda target: with_lightning(target, 'ddp')"
    assert value_of(sweeps, BOTH_RANKS.format(trial)) == plain["ddp"]


def test_training_arguments_of_the_notebook_serve_trials_and_the_pool(sweeps, plain):
    sweeps.run("%%prun\n" + CACHED["accelerate"][0])
    sweeps.run("notebooks = trial_arguments()")
    trial = "lambda target: with_transformers(target, notebooks)"
    assert value_of(sweeps, BOTH_RANKS.format(trial)) == plain["transformers"]
    assert sweeps.ranks(CACHED["accelerate"][1]) == [True, True]
    assert sweeps.ranks("with_transformers(0, notebooks)[1:]") == [(2, 2, True), (2, 2, False)]


def test_each_trial_chooses_its_own_precision(sweeps):
    trial = "lambda p: __import__('accelerate').Accelerator(mixed_precision=p).mixed_precision"
    precisions = ["no", "bf16"] * 20
    assert value_of(sweeps, f"list(pool.map({trial}, {precisions}))") == precisions


@pytest.mark.parametrize(("made", "used"), [("", "--solo"), ("--solo", "")])
def test_an_accelerator_of_the_other_world_is_refused(sweeps, made, used):
    sweeps.run(f"%%prun --cpus 2 {made}\nimport accelerate\nkept = accelerate.Accelerator()")
    cell = sweeps.run(f"%%prun {used}\nkept.prepare(DataLoader(range(4)))", "RankError")
    assert "Make a new one here" in cell.traceback


def test_on_the_second_of_two_stand_in_gpus_libraries_take_only_that_one():
    script = Path(__file__).with_name("second_gpu.py")
    subprocess.run([sys.executable, script], check=True)
