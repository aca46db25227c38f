"""Snapshots of transformers' and Lightning's trainers, which make their own optimizers."""

import re

import pytest

from tests.integration.conftest import COMMON

# All rows are equal, so the weights do not depend on the loader's position.
SHARED = """
row = torch.ones(4), torch.ones(1)
def maybe_die(step):
    if step == int(os.environ.get("DIE_AT", -1)) and nbdist.get_rank() == 0:
        os.kill(os.getpid(), 9)
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments

class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, x, labels):
        maybe_die(trainer.state.global_step)
        return {"loss": torch.nn.functional.mse_loss(self.net(x), labels)}

model = Regression()
arguments = TrainingArguments(
    "out", max_steps=10, learning_rate=0.01, save_strategy="no", report_to=[], disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=[{"x": row[0], "labels": row[1]}] * 64)
def fit(): trainer.train()
"""
LIGHTNING = """
import lightning as L

class Regression(L.LightningModule):
    rate = 0.01

    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch):
        maybe_die(self.global_step)
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), self.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)
        return [adam], [{"scheduler": scheduler, "interval": "step"}]

model = Regression()
trainer = L.Trainer(
    max_steps=10, strategy="ddp", devices=world_size, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
def fit(): trainer.fit(model, DataLoader([row] * 64, 8))
"""
RATE = {"transformers": "trainer.args.learning_rate", "lightning": "model.rate"}
MORE = {
    "transformers": "fit()",
    "lightning": "trainer.fit_loop.epoch_loop.max_steps = 15; fit()",
}


@pytest.mark.parametrize("library", MORE)
def test_a_trainer_goes_back_and_outlives_a_death(new_kernel, library):
    pytest.importorskip(library)
    build = f"%%prun\n{TRANSFORMERS if library == 'transformers' else LIGHTNING}"
    kernel = new_kernel()
    kernel.run(f"%nbdist start --cpus 2\n{COMMON}\ndel alone\n{SHARED}")
    kernel.run(build)
    kernel.run("%nbdist snapshot new")
    trained = kernel.ranks("fit()\nweights(model)")
    kernel.run("%nbdist snapshot trained")
    further = kernel.ranks(f"{MORE[library]}\nweights(model)")
    assert further != trained
    kernel.run("%nbdist rollback trained")
    assert kernel.ranks("weights(model)") == trained
    assert kernel.ranks(f"{MORE[library]}\nweights(model)") == further

    kernel.run(build)
    kernel.run("%nbdist rollback trained")
    assert kernel.ranks(f"{MORE[library]}\nweights(model)") == further

    kernel.run(build)
    kernel.ranks("fit()")
    kernel.run("%nbdist rollback new")
    assert kernel.ranks("fit()\nweights(model)") == trained

    kernel.run(build)
    error = kernel.run("%%prun\nos.environ['DIE_AT'] = '6'; fit()", "RankDiedError").traceback
    assert "after 6 optimizer steps" in error
    kernel.run(build)
    assert "when it next starts" in kernel.run(re.search(r"%nbdist rollback \S+", error)[0]).stdout
    kernel.run("%nbdist snapshot waiting")
    for _ in range(2):
        for own in kernel.ranks("os.environ.pop('DIE_AT', ''); fit()\nweights(model)"):
            assert own == pytest.approx(trained[0], abs=1e-6)
        kernel.run("%nbdist rollback waiting")
    assert "nbdist:" not in kernel.run("%%prun\nfit()").text

    kernel.run(build)
    kernel.run("%nbdist rollback waiting")
    said = kernel.run(f"%%prun\n{RATE[library]} = 0.5; fit()").text
    assert "the learning rate went back from 0.5 to 0.01" in said


def test_a_rollback_restores_the_place_in_an_accumulation(new_kernel):
    pytest.importorskip("accelerate")
    kernel = new_kernel()
    kernel.run("""%%prun --cpus 2
import accelerate, nbdist, torch
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=True)
net = torch.nn.Linear(1, 1)
net, sgd = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
def replay():
    nbdist.rollback()
    for step in range(3):
        with accelerator.accumulate(net):
            accelerator.backward(net(torch.ones(1) * step).square().sum())
            sgd.step(); sgd.zero_grad()
    return [p.item() for p in net.parameters()]
nbdist.snapshot()""")
    assert kernel.ranks("replay() == replay()") == [True, True]


@pytest.mark.parametrize("sampler", ["shuffle=True", "sampler=DistributedSampler(range(40), 1, 0)"])
def test_the_next_shuffle_of_accelerates_loader_goes_back(kernel, sampler):
    pytest.importorskip("accelerate")
    kernel.run(
        "%%prun\n"
        + f"""
import nbdist, torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler
layer, rows = torch.nn.Linear(1, 1), Accelerator().prepare(DataLoader(range(40), 4, {sampler}))
def order(): return [batch.tolist() for batch in rows]
order(); nbdist.snapshot(only="layer")"""
    )
    first, second = kernel.ranks("order()"), kernel.ranks("order()")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("order()") == first != second
