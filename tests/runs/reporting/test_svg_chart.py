import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.runs.reporting.svg_chart import compute_ticks, format_ticks

FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(FLOATS, st.sampled_from([0, 1e-12, 1e-7, 1e-3, 1, 7, 1e6]))
def test_ticks_enclose_range_and_labels_are_their_true_values(minimum, relative_range):
    maximum = minimum + abs(minimum) * relative_range
    ticks = compute_ticks(minimum, maximum)
    tolerance = 1e-4 * (ticks[1] - ticks[0])
    assert len(ticks) <= 8 and ticks[0] - tolerance <= minimum <= maximum <= ticks[-1] + tolerance
    labels = [float(label.replace(",", "")) for label in format_ticks(ticks)]
    assert labels == pytest.approx(ticks, abs=tolerance, rel=0)


def test_step_ticks_are_integers_and_abbreviated():
    assert format_ticks(compute_ticks(1, 1, is_integer=True)) == ["0", "1", "2"]
    assert format_ticks(compute_ticks(2000, 1e6), abbreviates=True) == [
        "0",
        "0.2M",
        "0.4M",
        "0.6M",
        "0.8M",
        "1M",
    ]
