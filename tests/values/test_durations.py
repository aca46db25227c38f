from datetime import timedelta

import pytest

from nbdist.errors import SpecError
from nbdist.values.durations import to_seconds


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        *[(90, 90), ("1e3", 1000), (".5", 0.5), (timedelta(minutes=2), 120), ("30s", 30)],
        *[("5m", 300), ("5 Min", 300), ("1.5h", 5400), ("1h30m", 5400), ("500ms", 0.5)],
        ("2d 1s", 172801),
    ],
)
def test_durations(duration, seconds):
    assert to_seconds(duration) == seconds


@pytest.mark.parametrize(
    "bad", [0, -1, "", "0s", "-5m", "m", "5x", "1h30", "1:30", "nan", "inf", []]
)
def test_what_is_no_duration_is_refused_with_examples(bad):
    with pytest.raises(SpecError, match="30s, 5m"):
        to_seconds(bad)
