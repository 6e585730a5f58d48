"""The plot style, and the panels that figures are built from.

A metric has one color (from Okabe and Ito's palette) and one line style in every figure of a
run. Line styles differ too, so that lines are distinguishable without color vision.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib import font_manager
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from support import files
from support.cli import print_once
from support.tables import Row

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
GREY = "#777777"
COLORS = [BLUE, ORANGE, GREEN, "#CC79A7", RED, "black"]
LINE_STYLES = ["--", "-.", "-", ":"]
MARKERS = "os^Dvx"
# The y limits, by axis label
LIMITS = {"accuracy": (-0.03, 1.03), "cosine": (-1.05, 1.05)}
PCA_LABELS = dict(xlabel="first component", ylabel="second component")
BAR_STYLES = [(GREEN, ""), ("silver", "//"), (BLUE, "..")]  # (color, hatch) of each series

# A metric's index here selects its color and line style. A null is always grey.
LABELS = {
    "train_acc": "training facts",
    "comp_acc": "held-out two-hop facts",
    "analogy_acc": "held-out analogy",
    "analogy_prob": "held-out analogy, probability",
    "alignment": "held-out counterparts",
    "attention_null": "uniform attention (null)",
    "energy": "counterparts",
    "energy_stated": "only those joined by ~",
    "energy_null": "mismatched pairs (null)",
    "parallelism_trained": "trained pairs",
    "parallelism_held_out": "held-out pairs",
    "attention": "f to source",
    "parallelism_null": "mismatched pairs (null)",
    "parallelism": "true pairs",
    "steered": "its own vector",
    "other_vector": "another relation's",
    "random_vector": "a random vector",
    "few_shot": "few-shot",
    "zero_shot": "zero-shot",
    "offset": "query + offset",
    "no_offset": "no offset",
    "queries_allowed": "query words allowed",
    "intact": "intact",
    "broken": "structure broken",
    "wrong_pair": "a wrong pair",
    "icl_one_fact": "one fact",
    "icl_two_words": "two words",
    "icl_direction": "direction",
    "icl_two_people": "two people",
    "icl_2x2": "2x2",
    "icl_3x3": "3x3",
    "icl_completion": "the paper's test",
    "icl_controlled": "inverse or symmetric",
    "icl_completion_inverse": "paper's test, inverse",
    "icl_completion_symmetric": "paper's test, symmetric",
    "logic_qa_inverse": "logic QA, inverse",
    "logic_qa_symmetric": "logic QA, symmetric",
    "logic_qa": "logic QA, forward",
    "logic_qa_reverse": "logic QA, reverse",
    "memorize_completion": "recall, by completion",
    "memorize_qa": "memorize QA",
    "icl_qa": "in-context QA",
    "exact_match": "trained rules",
    "exact_match_shuffles": "flips and cycles",
    "exact_match_unseen_rules": "held-out rules, from their examples",
    "exact_match_vector_arithmetic": "held-out rules, from b - a + c",
    "exact_match_vector_arithmetic_control": "the control: b, c or their mean",
    "exact_seen": "whole grids, training tasks",
    "exact_unseen": "whole grids, held-out tasks",
    "cells_seen": "cells, training tasks",
    "cells_unseen": "cells, held-out tasks",
    "rank": "target",
    "prob": "target",
    "loss": "training loss",
    "energy_raw": "counterparts",
}


def get_display_names(texts: list[str], max_length: int = 16) -> list[str]:
    """Replace each text that is too long or that the font lacks by a number, and print the key."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    numbers: dict[str, str] = {}
    for text in dict.fromkeys(texts):
        if len(text) > max_length or not all(map(font.get_char_index, map(ord, text))):
            numbers[text] = f"#{len(numbers) + 1}"
            print_once(f"In the figures, {numbers[text]} is {text!r}")
    return [numbers.get(text, text) for text in texts]


def create_axes(title: str, count: int, column_count: int, size: tuple[float, float]) -> list[Axes]:
    """Return a new figure's `count` axes, row by row. size is that of one panel, in inches."""
    count = max(1, count)
    column_count = min(count, column_count)
    row_count = math.ceil(count / column_count)
    width = size[0] * column_count
    figure = Figure((width, size[1] * row_count + 0.4), layout="constrained")
    figure.suptitle(textwrap.fill(title, int(10 * width)), parse_math=False)
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def save_figure(axes: list[Axes], path: Path, shared_legend: bool = False) -> None:
    """With shared_legend, put the first panel's legend under all panels."""
    figure: Any = axes[0].figure
    if shared_legend:
        handles, labels = axes[0].get_legend_handles_labels()
        label_width = 0.09 * max(map(len, labels), default=0) + 0.8  # inches
        column_count = max(1, min(4, int(figure.get_figwidth() / label_width)))
        figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / column_count)
        options = dict(
            loc="outside lower center", ncols=column_count, handlelength=3, frameon=False
        )
        for text in figure.legend(handles, labels, **options).get_texts():
            text.set_parse_math(False)  # a label may contain a user's dollar signs
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    files.write_result(path, buffer.getvalue())


def get_layer_rows(curves: Row) -> list[Row]:
    """Convert {metric: its value at each layer, or a constant} to one row per layer."""
    columns = [array.tolist() for array in np.broadcast_arrays(*curves.values())]
    rows = enumerate(zip(*columns, strict=True))
    return [dict(zip(curves, values, strict=True), layer=layer) for layer, values in rows]


class Panel(NamedTuple):
    rows: list[Row]  # each has a "step" or a "layer", which is the x axis
    metrics: str  # separated by spaces; a metric that the rows lack is skipped
    title: str
    ylabel: str


def get_line_format(index: int) -> str:
    return MARKERS[index % 6] + LINE_STYLES[index % 4]


def format_axes(ax: Axes, panel: Panel) -> None:
    """Label ax. The ylabel determines the y scale, and train.py's steps get a square-root axis."""
    if panel.ylabel == "rank":
        ax.set_yscale("log", base=2)
        ax.yaxis.set_major_formatter("{x:g}")
    ax.set_title(panel.title, parse_math=False)
    ax.set(xlabel="layer (0 is the embedding)", ylabel=panel.ylabel, ylim=LIMITS.get(panel.ylabel))
    ax.locator_params("x", integer=True, nbins=5)
    if "step" in panel.rows[0]:
        last_step = max(1, *(int(row["step"]) for row in panel.rows))
        ax.set(xlabel="training step", xlim=(0, last_step))
    if "train_acc" in panel.rows[0]:
        ax.set_xscale("function", functions=(np.sqrt, np.square))  # stretches the early steps
        ax.set_xticks([float(f"{last_step * k**2 / 16:.1g}") for k in range(5)])
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()


def draw_curves(ax: Axes, panel: Panel) -> None:
    x = "step" if "step" in panel.rows[0] else "layer"
    for metric in panel.metrics.split():
        points = np.array(
            [(row[x], row[metric]) for row in panel.rows if row.get(metric) is not None]
        )
        index = [*LABELS, metric].index(metric)
        is_sparse = len(points) < max(2, len(panel.rows))
        line_format = get_line_format(index) if is_sparse else LINE_STYLES[index % 4]
        color = GREY if metric.endswith("_null") else COLORS[index % 6]
        if len(points):
            ax.plot(
                *points.T,
                line_format,
                c=color,
                lw=2,
                label=LABELS.get(metric, metric),
                clip_on=False,
                in_layout=False,
            )
            ax.legend(fontsize=8, framealpha=0.6)
    format_axes(ax, panel)


def plot_panels(title: str, panels: list[Panel], column_count: int, path: Path) -> None:
    axes = create_axes(title, len(panels), column_count, (4.6, 3.4))
    for ax, panel in zip(axes, panels, strict=True):
        draw_curves(ax, panel)
    save_figure(axes, path)


def draw_bars(ax: Axes, series: Mapping[str, Row], title: str, xlabel: str) -> None:
    """Draw series[label][category] as horizontal bars, grouped by category. A value is a number,
    or a dict of mean, low and high, which adds an error bar."""
    categories = list(dict.fromkeys(name for values in series.values() for name in values))
    height = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        y = [categories.index(name) - 0.4 + (index + 0.5) * height for name in values]
        intervals = [
            [*value.values()] if isinstance(value, dict) else [value] * 3
            for value in values.values()
        ]
        mean, low, high = np.array(intervals, float).reshape(-1, 3).T
        color, hatch = BAR_STYLES[index % len(BAR_STYLES)]
        errors = np.abs([mean - low, high - mean])
        bars = ax.barh(y, mean, height, xerr=errors, label=label, color=color, hatch=hatch)
        ax.bar_label(bars, fmt="{:z.2f}", size=8, padding=2)
    labels = [textwrap.fill(name, 36) for name in categories]
    ax.set_yticks(range(len(labels)), labels, size=9, parse_math=False)
    ax.margins(x=0.12)
    ax.invert_yaxis()
    ax.set(
        title=title,
        xlabel=xlabel,
        xlim=(0, 1.12) if xlabel.startswith(("accuracy", "answers")) else None,
    )


def draw_tests(
    ax: Axes, rows: Row, title: str, xlabel: str = "answers that change as predicted"
) -> None:
    """Draw the first two values of each of rows: a test and its null."""
    series = {
        label: {name: [*row.values()][index] for name, row in rows.items()}
        for index, label in enumerate(["test", "null"])
    }
    draw_bars(ax, series, title, xlabel)


def draw_heatmap(
    ax: Axes, values: Any, rows: Iterable[Any], columns: Iterable[Any], spec: str
) -> None:
    """Draw values between 0 and 1, each formatted with spec, under row and column labels."""
    ax.imshow(values, cmap="Greens", vmin=0, vmax=1.7, aspect="auto")
    for (y, x), value in np.ndenumerate(values):
        ax.text(x, y, format(value, spec), ha="center", va="center", size=9)
    ax.set_xticks(range(len(values[0])), columns, size=9, parse_math=False)
    ax.set_yticks(range(len(values)), rows, size=9, parse_math=False)


def draw_arrows(
    ax: Axes,
    points: np.ndarray,
    title: str,
    is_held_out: Any = (),
    labels: Sequence[str] = ("first category", "second category"),
) -> None:
    """Plot points (2 * n_pairs, 2), with an arrow from each source to its counterpart."""
    sources, targets = np.split(points, 2)
    ax.plot(*sources.T, "o", color=BLUE, label=labels[0])
    ax.plot(*targets.T, "s", color=ORANGE, label=labels[1])
    held_out_style: Row = dict(color=RED, lw=2.5)
    if any(is_held_out):
        ax.plot([], [], label="held-out analogy", **held_out_style)
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        line_style = held_out_style if index in np.flatnonzero(is_held_out) else dict(color=GREY)
        ax.annotate(
            "", target, source, arrowprops=dict(arrowstyle="->", **line_style), in_layout=False
        )
    ax.locator_params(nbins=4)
    ax.set_title(title, parse_math=False)
    ax.set(**PCA_LABELS)


def name_points(ax: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Label up to 100 points: the first half above, and their counterparts below."""
    for index, (point, name) in enumerate(zip(points[:100], names, strict=False)):
        offset = (0, 10 if index < len(names) / 2 else -10)
        text = ax.annotate(name, point, offset, textcoords="offset points", parse_math=False)
        text.set(size=8, ha="center", va="center", in_layout=False)
    ax.margins(0.2)
