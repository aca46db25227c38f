"""Metrics keep their state in plain attributes, and each rank has that of its own samples."""

import pytest

METRICS = """
import torchmetrics
truth, scores = torch.tensor([1, 0]), torch.tensor([0.9, 0.1])
"""


def test_a_fetched_model_tells_that_its_metric_is_one_ranks(notebook):
    notebook.run(f"{METRICS}scored = make_model()\nscored.mean = torchmetrics.MeanMetric()")
    notebook.run("%%prun\nscored.mean.update(rank)")
    assert "`scored.mean.mean_value` came from rank 0" in notebook.run("%nbdist fetch scored").text


def test_resetting_a_metric_that_keeps_lists_is_told(notebook):
    notebook.run(f"{METRICS}area = torchmetrics.AUROC(task='binary')")
    notebook.run("%%prun\narea.update(scores, truth)")
    notebook.run("area.reset()")
    assert "--push area" in notebook.run("%%prun\narea;").text


@pytest.mark.parametrize("where", ["%nbdist fetch judged\n", "%%prun\n"])
def test_a_metric_that_was_changed_in_place_still_resets(notebook, where):
    notebook.run("import torchmetrics\njudged = torch.nn.Linear(1, 1)")
    notebook.run("judged.mean = torchmetrics.MeanMetric(sync_on_compute=False)")
    notebook.run("%%prun --push judged\njudged.bias.data.zero_();")
    notebook.run("judged.eval();")
    notebook.run(f"""{where}for value in (1, 5, 2):
    judged.mean.reset(); judged.mean.update(value)
    assert judged.mean.compute() == value""")
    notebook.run("another = torchmetrics.MeanMetric()")
    assert not notebook.run("%%prun\nanother;").text.strip()
