import math
from xml.etree import ElementTree

import pytest

from nbdist.output.chart import MAX_ITEMS, MAX_PANELS, MAX_POINTS, Chart, Series


def lines_of(chart):
    paths = ElementTree.fromstring(chart.svg()).iterfind(".//{*}path[@class]")
    return {path.get("class"): path.get("d") for path in paths}


def texts_of(chart):
    return [text.text for text in ElementTree.fromstring(chart.svg()).iterfind(".//{*}text")]


def test_each_rank_has_a_line_and_nan_leaves_a_gap():
    chart = Chart()
    for step, value in enumerate([3.0, 2.0, math.nan, 1.0]):
        chart.add(0, step, {"loss": value})
        chart.add(1, step, {"loss": step})
    assert {name: d.count("M") for name, d in lines_of(chart).items()} == {"rank-0": 2, "rank-1": 1}
    assert chart.text() == "loss: [0] 1  [1] 3"


@pytest.mark.parametrize(
    "values", [[0.0], [5.0, 5.0], [math.inf], [-1e308, 1e308], [0.0, 5e-324], [1.0, 1.0 + 2e-16]]
)
def test_awkward_values_are_drawn_at_real_places(values):
    chart = Chart()
    for value in values:
        chart.add(0, None, {"x": value})
    assert set(lines_of(chart)["rank-0"]) <= set("MLh0123456789. ")


def test_a_name_stays_text():
    chart = Chart()
    chart.add(0, 0, {"<script>&\x00": 1.0})
    assert "<script>& " in texts_of(chart)


def test_names_without_a_panel_are_counted():
    chart = Chart()
    chart.add(0, 0, {f"m{i}": 1.0 for i in range(MAX_PANELS + 2)})
    assert "2 more in pool.metrics" in texts_of(chart)


def test_a_retried_item_starts_its_line_again():
    chart = Chart()
    for rank in (0, 1):
        for step in range(3):
            chart.add(rank, None, {"loss": step}, item=7, starts=not step)
    assert {name: d.count("L") for name, d in lines_of(chart).items()} == {"item-7": 2}
    assert chart.text() == "loss: [item 7] 2"


def test_the_chart_of_a_huge_map_stays_small():
    chart = Chart()
    for item in range(10 * MAX_ITEMS):
        chart.add(0, 0, {"loss": item}, item, starts=True)
    assert len(lines_of(chart)) == MAX_ITEMS
    assert f"items after the first {MAX_ITEMS} are in pool.metrics" in texts_of(chart)


def test_a_long_series_is_averaged_down():
    series = Series()
    for step in range(10_000):
        series.add(None, 2.0 * step)
    assert MAX_POINTS // 2 <= len(series.points) <= MAX_POINTS
    assert all(y == 2 * x for x, y in series.points)
    assert series.points[-1][0] > 9_950
