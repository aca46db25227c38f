import pytest

from nbdist.host.preparation import size_recorder

OLD, NEW = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"


@pytest.mark.parametrize(
    ("torch", "before", "after"),
    [
        ("2.4.1+cu121", {}, {OLD: "32"}),
        ("2.7.0", {NEW: "9"}, {NEW: "9", OLD: "9"}),
        ("2.8.0a0+git1", {}, {NEW: "32"}),
        ("2.11.0", {NEW: "9"}, {NEW: "9"}),
        ("2.11.0", {OLD: "9"}, {OLD: "9"}),
    ],
)
def test_the_flight_recorder_is_sized_under_the_name_that_torch_reads(torch, before, after):
    size_recorder(torch, before)
    assert before == after
