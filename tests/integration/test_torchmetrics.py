"""Metrics keep their state in plain attributes, and each rank has that of its own samples."""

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
