import pytest

from figures import style

pytestmark = pytest.mark.renders


def test_rank_axis_is_logarithmic_and_covers_the_data():
    (ax,) = style.create_axes("", 1, 1, (4, 3))
    rows = style.get_layer_rows({"rank": [40_000, 30, 1]})
    style.draw_curves(ax, style.Panel(rows, "rank", "", "rank"))
    low, high = ax.get_ylim()
    assert ax.get_yscale() == "log" and 0.1 < low < 1 and high > 40_000


def test_bars_have_their_values_and_align_with_their_categories():
    (ax,) = style.create_axes("", 1, 1, (4, 3))
    series = {"test": {"a": 0.9, "b": dict(mean=0.5, low=0.4, high=0.7)}, "null": {"b": 0.1}}
    style.draw_bars(ax, series, "", "accuracy")
    categories = [label.get_text() for label in ax.get_yticklabels()]
    bars = [(categories[round(bar.get_center()[1])], bar.get_width()) for bar in ax.patches]
    assert bars == [("a", 0.9), ("b", 0.5), ("b", 0.1)]
