import pytest

MODULE = """
import lightning as L

class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self)

quiet = dict(logger=False, enable_checkpointing=False)
"""
FIT = """
trainer = L.Trainer(max_epochs=1, {}, **quiet)
model = Regression()
trainer.fit(model, DataLoader(make_data(), 8))
trainer.world_size, weights(model)
"""


@pytest.fixture(autouse=True)
def library():
    pytest.importorskip("lightning")


@pytest.mark.parametrize("options", ["strategy='ddp', devices=world_size", "devices='auto'"])
def test_trainer(anywhere, trains_together, options):
    trains_together(MODULE + FIT.format(options))


def test_fabric(anywhere, trains_together):
    trains_together("""
from lightning import Fabric
fabric = Fabric(strategy="ddp")
fabric.launch()
model = make_model()
model, optimizer = fabric.setup(model, sgd(model))
for x, y in fabric.setup_dataloaders(DataLoader(make_data(), 8)):
    step(model, optimizer, x, y, fabric.backward)
fabric.world_size, weights(model)
""")


@pytest.mark.parametrize(
    "code", [FIT.format("devices=1"), "L.Fabric(devices=1).setup(make_model())"]
)
def test_separate_runs_are_not_quiet(notebook, code):
    assert "each rank runs alone" in notebook.run(f"%%prun\n{MODULE}{code}").stderr


def test_the_stop_button_ends_a_fit_and_the_next_one_works(notebook, trains_together):
    cell = notebook.start(f"""%%prun\n{MODULE}
class Announce(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            print("under", "way")

trainer = L.Trainer(max_epochs=-1, callbacks=Announce(), enable_progress_bar=False, **quiet)
trainer.fit(Regression(), DataLoader(make_data(), 8))
""")
    notebook.until(lambda: "under way" in cell.text or cell.idle)
    notebook.interrupt()
    notebook.finish(cell, raises="KeyboardInterrupt")
    trains_together(FIT.format("strategy='ddp'"))
