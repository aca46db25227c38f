import pytest

ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator({})
model = make_model()
model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(make_data(), 8))
for x, y in loader:
    step(model, optimizer, x, y, accelerator.backward)
accelerator.end_training()
accelerator.num_processes, weights(model)
"""
ARGUMENTS = """
from transformers import TrainingArguments
arguments = TrainingArguments(
    "out", per_device_train_batch_size=8, num_train_epochs=1, optim="sgd", learning_rate=0.1,
    lr_scheduler_type="constant", max_grad_norm=0, save_strategy="no", report_to=[],
)
"""
TRAINER = """
from transformers import Trainer

class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.net(x), labels)}

rows = [{"x": x, "labels": y} for x, y in make_data()]
trainer = Trainer(Regression(), arguments, train_dataset=rows)
trainer.train()
assert trainer.is_world_process_zero() == (rank == 0)
trainer.args.world_size, weights(trainer.model)
"""


@pytest.fixture(autouse=True)
def libraries():
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")


def test_accelerator_with_one_precision_after_another(anywhere, trains_together):
    trains_together(ACCELERATE.format("mixed_precision='bf16'"), tolerance=0.02)
    assert anywhere.ranks("accelerator.mixed_precision") == ["bf16"] * 2
    trains_together(ACCELERATE.format(""))
    assert anywhere.ranks("accelerator.mixed_precision") == ["no"] * 2


def test_a_run_ends_with_its_cell_or_with_end_training(notebook):
    notebook.run("%%prun\nfrom accelerate import Accelerator\nAccelerator(mixed_precision='bf16')")
    code = """
first = Accelerator()
before = first.mixed_precision
first.end_training()
before, Accelerator(mixed_precision="bf16").mixed_precision, Accelerator().mixed_precision
"""
    assert notebook.ranks(code) == [("no", "bf16", "bf16")] * 2


def test_a_bare_partial_state_sees_the_pool(notebook):
    code = "from accelerate import PartialState\nPartialState._reset_state()\n"
    assert notebook.ranks(f"{code}PartialState().process_index") == [0, 1]


def test_notebook_launcher_uses_the_ranks(notebook):
    notebook.run("""%%prun
from accelerate import Accelerator, notebook_launcher
def look(found):
    accelerator = Accelerator()
    found += accelerator.process_index, accelerator.mixed_precision
""")
    launch = "found = []\nnotebook_launcher(look, (found,), {}, mixed_precision='bf16')\nfound"
    assert notebook.ranks(launch.format(2)) == [[0, "bf16"], [1, "bf16"]]
    assert "world size of 8" in notebook.run(f"%%prun\n{launch.format(8)}", "RankError").text


def test_trainer(anywhere, trains_together):
    trains_together(ARGUMENTS + TRAINER)


def test_trainer_with_arguments_from_an_ordinary_cell(notebook, trains_together):
    notebook.run(ARGUMENTS)
    trains_together(TRAINER)


def test_an_edit_to_the_notebooks_arguments_arrives_and_keeps_the_world(notebook, trains_together):
    notebook.run(ARGUMENTS + "arguments.learning_rate = 5")
    notebook.run("%%prun --push arguments\nassert arguments.world_size == world_size")
    notebook.run("arguments.learning_rate = 0.1")
    trains_together(TRAINER)
    notebook.run("arguments.learning_rate = 0.2")
    read = "trainer.args.learning_rate, arguments.world_size == world_size"
    assert set(notebook.ranks(read)) == {(0.2, True)}


def test_an_accelerator_from_an_ordinary_cell_is_refused(notebook):
    notebook.run("from accelerate import Accelerator\nlonely = Accelerator()")
    cell = notebook.run("%%prun\nlonely.num_processes", raises="TransferError")
    assert "Make it, or the Trainer that holds it, in a %%prun cell" in cell.text


def test_a_tokenizers_calls_are_no_work_and_its_new_tokens_are(notebook):
    notebook.run("""
import tokenizers, transformers
words = tokenizers.models.WordLevel({f"w{n}": n for n in range(9000)}, "w0")
tok = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="w1")
bare = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))""")
    notebook.run("%%prun\ntok(['w2'], padding=True), bare;")
    assert not notebook.run("tok.add_tokens(['new']); bare.enable_padding(length=2)").stderr
    assert notebook.ranks("tok('new').input_ids, bare.encode('a').ids") == [([9000], [0, 0])] * 2
    notebook.run("%%prun\ntok.add_tokens(['newer']);")
    assert "%nbdist fetch tok" in notebook.run("len(tok)").stderr
    notebook.run("bare = tokenizers.Tokenizer(words)")
    notebook.run("%%prun --push bare\nbare.enable_truncation(2)")
    assert "%nbdist fetch bare" in notebook.run("bare.encode('w2')").stderr


def test_the_ranks_follow_the_libraries_switches(notebook):
    read = "jax.config.jax_enable_x64, datasets.is_caching_enabled()"
    for on, caching in ((True, "disable"), (False, "enable")):
        notebook.run(f"import datasets, jax\njax.config.update('jax_enable_x64', {on})")
        notebook.run(f"datasets.{caching}_caching()")
        assert notebook.ranks(read) == [(on, not on)] * 2
