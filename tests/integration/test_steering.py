"""Looks and stops in the training loops of other libraries, with accumulation and a scheduler."""

import pytest

SETUP = """
import itertools, random, time, types
from torch.nn.parallel import DistributedDataParallel as DDP
run = types.SimpleNamespace()
class Enough(Exception): pass

def count_pass():
    "It ends the run between two steps, after `run.limit` passes or else when a file says so."
    if run.passes == 4 and rank == 0: open("under way", "w").close()
    if run.passes % 2 == 0 and nbdist.all_reduce(run.passes == run.limit or (not run.limit and os.path.exists("over"))):
        raise Enough
    run.passes += 1

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        run.net = self.net = torch.nn.Sequential(make_model(), torch.nn.Dropout(0.2))
    def forward(self, x, labels):
        count_pass()
        return {"loss": torch.nn.functional.mse_loss(self.net(x), labels)}

def optimize(model):
    run.optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.999)
    return run.optimizer, run.scheduler

def loader(): return DataLoader(make_data(), 2, shuffle=True)

def plain(model):
    optimizer, scheduler = optimize(model)
    for epoch in itertools.count():
        for index, (x, y) in enumerate(loader()):
            model(x, y)["loss"].backward()
            if index % 2:
                optimizer.step(); scheduler.step(); optimizer.zero_grad()

def ddp(): plain(DDP(Net()))

def fsdp2():
    from torch.distributed.fsdp import fully_shard
    model = Net()
    fully_shard(model.net)
    plain(fully_shard(model))

def accelerate():
    from accelerate import Accelerator
    accelerator, model = Accelerator(gradient_accumulation_steps=2), Net()
    optimizer, scheduler = optimize(model)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    for epoch in itertools.count():
        for x, y in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(x, y)["loss"])
                optimizer.step()
                if accelerator.sync_gradients: scheduler.step()
                optimizer.zero_grad()

def transformers():
    from transformers import Trainer, TrainingArguments
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=10**6,
        save_strategy="no", report_to=[], disable_tqdm=True, logging_strategy="no",
    )
    model, rows = Net(), [{"x": x, "labels": y} for x, y in make_data()]
    Trainer(model, arguments, train_dataset=rows, optimizers=optimize(model)).train()

def lightning():
    import lightning as L
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def training_step(self, batch): return self.net(*batch)["loss"]
        def configure_optimizers(self):
            optimizer, scheduler = optimize(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
    L.Trainer(
        max_epochs=-1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    ).fit(Module(), loader())

def ignite():
    from ignite.engine import Events, create_supervised_trainer
    model = DDP(Net())
    optimizer, scheduler = optimize(model)
    trainer = create_supervised_trainer(
        model, optimizer, lambda out, _: out["loss"], gradient_accumulation_steps=2,
        prepare_batch=lambda batch, **_: (batch, None), model_fn=lambda model, batch: model(*batch),
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: scheduler.step())
    trainer.run(loader(), max_epochs=10**6)

def fit(how, limit=None):
    run.passes, run.limit = 0, limit
    try: how()
    except Enough: return standing()

def standing():
    whole = lambda t: getattr(t, "full_tensor", lambda: t)().tolist()
    states = list(run.optimizer.state.values())
    (steps,) = {int(state["step"]) for state in states}
    assert steps == run.scheduler.last_epoch == run.passes / 2, (steps, run.scheduler.last_epoch, run.passes)
    return run.passes, [whole(t) for t in (*run.net.parameters(), *(s["exp_avg"] for s in states))]
"""
LOOK = """%%prun --now
standing()
run.net.eval()
with torch.no_grad():
    for x, y in loader(): run.net(x)
"""
STOPS = 34


@pytest.fixture(params=["ddp", "fsdp2", "accelerate", "transformers", "lightning", "ignite"])
def how(request, notebook):
    if request.param not in ("ddp", "fsdp2"):
        pytest.importorskip(request.param)
    notebook.run(f"%%prun\n{SETUP}")
    (notebook.folder / "over").unlink(missing_ok=True)
    yield request.param
    notebook.run("%nbdist interrupt")


def start(notebook, code, delay=0):
    (notebook.folder / "under way").unlink(missing_ok=True)
    cell = notebook.run(f"%%prun --background --out ended\n{code}")
    notebook.run(f"""job = _
import time
while not (os.path.exists("under way") or job.done()): time.sleep(0.001)
time.sleep({delay})""")
    return cell


def test_looks_leave_no_trace(notebook, how):
    start(notebook, f"fit({how})")
    for _ in range(5):
        notebook.run(LOOK)
    notebook.run("%%prun --now\nif rank: dist.barrier()", "DeadlockError")
    notebook.run("open('over', 'w').close(); job.result()")
    looked = notebook.eval("list(ended)")
    assert notebook.ranks(f"fit({how}, {looked[0][0]})") == looked


@pytest.mark.timeout(600)
def test_random_stops_leave_no_replica_different(notebook, how):
    repairs = "nbdist.current_pool()._dispatcher.supervisor.machine.repair.count"
    before = notebook.eval(repairs)
    for _ in range(STOPS):
        cell = start(notebook, f"fit({how})", "__import__('random').uniform(0, 0.05)")
        notebook.run("job.interrupt(); job.result()", "KeyboardInterrupt")
        first, second = notebook.ranks("standing()")
        assert first == second and "differ" not in cell.text
    assert notebook.eval(repairs) == before
