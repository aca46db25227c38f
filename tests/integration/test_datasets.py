"""Hugging Face datasets and polars frames are scattered, and joined again in order."""

import pickle

import pytest

from nbdist.values.fold import fold
from nbdist.values.split import split


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "stored", ["", "table.save_to_disk('t{0}'); table = datasets.load_from_disk('t{0}')"]
)
def test_a_dataset_goes_out_in_slices_and_comes_back_whole(notebook, rows, stored):
    notebook.run(f"import datasets\ntable = datasets.Dataset.from_dict({{'x': range({rows})}})")
    notebook.run(f"{stored.format(rows)}\ntable = table.shuffle(seed=0)")
    work = "table.map(lambda row: {'y': 2 * row['x'], 'by': rank}, keep_in_memory=True)"
    notebook.run(f"%%prun --scatter table --reduce cat --out joined\n{work}")
    x = notebook.eval("list(table['x'])")
    assert notebook.eval("joined.to_dict()") == {
        "x": x,
        "y": [2 * value for value in x],
        "by": [0, 0, 0, 1, 1][:rows],
    }


def test_a_slice_of_a_dataset_keeps_its_features_and_format_and_is_small():
    import datasets

    table = datasets.Dataset.from_dict({"x": range(99_000), "y": [0, 1] * 49_500})
    table = table.cast_column("y", datasets.ClassLabel(names=["no", "yes"]))
    part = split(table.with_format("numpy", ["y"]), 10)[1]
    assert part.features == table.features and part[1:3]["y"].tolist() == [1, 0]
    assert list(part[0]) == ["y"]
    assert len(pickle.dumps(part)) < len(pickle.dumps(table)) / 5
    doubled = table.with_transform(lambda rows: {"z": [2 * x for x in rows["x"]]})
    assert split(doubled, 2)[1][0] == {"z": 99_000}


def test_a_polars_frame_goes_out_in_slices_and_comes_back_whole(notebook):
    notebook.run("import polars as pl\nframe = pl.DataFrame({'x': range(5)})")
    notebook.run("%%prun --scatter frame --reduce cat --out joined\nframe.with_columns(by=rank)")
    assert notebook.eval("joined.rows()") == list(enumerate([0, 0, 0, 1, 1]))


def test_polars_series_and_lazy_frames():
    import polars as pl

    series = pl.Series("x", ["a", "b"])
    assert fold(split(series, 3), "cat").equals(series)
    with pytest.raises(ValueError, match=r"collect\(\)"):
        split(series.to_frame().lazy(), 2)


def test_a_torch_dataset_of_the_notebook_is_scattered(notebook):
    notebook.run(
        "class Squares(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 5\n"
        "    def __getitem__(self, index): return index ** 2\n"
        "squares = Squares()"
    )
    batches = "[batch.tolist() for batch in DataLoader(squares, 9)]"
    assert notebook.ranks(batches, "--scatter squares") == [[[0, 1, 4]], [[9, 16]]]


def test_a_notebooks_function_has_the_same_fingerprint_on_the_ranks(notebook):
    notebook.run("""
import datasets
GAIN, plain = 2, datasets.Dataset.from_dict({"x": [1, 2]})
def scaled(row): return {"y": row["x"] * GAIN}
here = plain.map(scaled)._fingerprint""")
    assert set(notebook.ranks("plain.map(scaled)._fingerprint")) == {notebook.eval("here")}
