"""The figures of erd.py and arc.py."""

from pathlib import Path
from typing import Any

import numpy as np

from figures import style
from figures.style import Panel, create_axes, draw_bars, save_figure
from support.tables import Row

type LabeledGrids = dict[str, np.ndarray]

# ARC's ten colors, then white for padding.
HEX_COLORS = "000000 0074D9 FF4136 2ECC40 FFDC00 AAAAAA F012BE FF851B 7FDBFF 870C25 FFFFFF"
PALETTE = np.frombuffer(bytes.fromhex(HEX_COLORS), np.uint8).reshape(-1, 3)
DARK_COLORS = (1, 9)
BLANK = len(PALETTE) - 1


def draw_grids(ax: style.Axes, grids: LabeledGrids) -> None:
    """Draw grids side by side, each above its label. Small grids also show each cell's number."""
    height, width = map(max, zip(*(grid.shape for grid in grids.values()), strict=True))
    width = max(height, width)  # square slots, so that the labels of narrow grids do not overlap
    image = np.full((height, len(grids) * (width + 1) - 1), BLANK)
    centers = []
    for index, grid in enumerate(grids.values()):
        left = index * (width + 1) + (width - grid.shape[1]) // 2
        image[: len(grid), left : left + grid.shape[1]] = grid
        centers.append(left + (grid[0] != BLANK).sum() / 2 - 0.5)
    ax.imshow(PALETTE[image])
    for (y, x), color in np.ndenumerate(image):
        if width <= 6 and 0 < color < BLANK:
            text_color = "white" if color in DARK_COLORS else "black"
            ax.text(x, y, color, ha="center", va="center", size=6, c=text_color, in_layout=False)
    ax.set(xticks=centers, xticklabels=list(grids), yticks=[], frame_on=False)
    ax.tick_params(length=0, labelsize=8)


def plot_grids(title: str, panels: list[tuple[str, LabeledGrids]], path: Path) -> None:
    """Plot panels, each a title and its grids."""
    axes: Any = create_axes(title, len(panels), 2, (6.5, 2.1))
    for ax, (panel_title, grids) in zip(axes, panels, strict=False):
        draw_grids(ax, grids)
        ax.set_title(panel_title, size=8, parse_math=False)
    axes[0].figure.set_layout_engine("constrained", wspace=0.1)
    save_figure(axes, path)


def plot_geometry(rules: list[str], projections: Row, path: Path) -> None:
    """Plot the poster's parallelograms and clusters. projections has, for each model, the points of
    one task's inputs and then outputs (grids, 2), and those of the vectors (rules, tasks, 2)."""
    axes = create_axes("Is a rule a direction? Encodings by PCA", 2 * len(projections), 2, (6, 4.2))
    for row, (model, (grids, deltas)) in enumerate(sorted(projections.items())):  # Trained first
        left, right = axes[2 * row : 2 * row + 2]
        title = f"{model}: mean encodings of rule 0's pairs"
        style.draw_arrows(left, grids, title, labels=("inputs", "outputs"))
        for half in np.split(grids, 2):  # complete the first two arrows to a parallelogram
            left.plot(*half[:2].T, ":", color=style.GREY)
        left.set_aspect("equal", adjustable="datalim")
        for index, points in enumerate(deltas):
            marker = style.MARKERS[index % len(style.MARKERS)]
            label = f"{index}  {rules[index]}"
            right.plot(*points.T, marker, color=f"C{index}", ms=3, alpha=0.6, label=label)
        right.plot(*deltas.mean(1).T, "k+")
        # The means are numbered, because the names of similar rules would overlap.
        style.name_points(right, deltas.mean(1), [str(index) for index in range(len(rules))])
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, markerscale=2)
        right.set(title=f"{model}: vectors, and each rule's mean", **style.PCA_LABELS)
    save_figure(axes, path, shared_legend=True)


def plot_arithmetic(rules: list[str], results: dict[str, Row], path: Path) -> None:
    """Plot each model's result from erd.analyze_geometry in one column."""
    axes = create_axes("a is to b as c is to d, a rule that was never trained on", 4, 2, (6, 3.2))
    for column, (model, result) in enumerate(results.items()):
        points = result["corners"]  # (4, tasks, 2)
        ax = axes[column]
        for index, (letter, rule) in enumerate(zip("abcd", rules, strict=True)):
            options: Row = dict(color=style.COLORS[index], ms=4, alpha=0.5)
            ax.plot(*points[index].T, style.MARKERS[index], label=f"{letter}: {rule}", **options)
        a, b, c, _ = points.mean(1)
        ax.plot(*np.transpose([a, b, b - a + c, c, a]), "--", color=style.GREY, lw=1)
        ax.plot(*b - a + c, "k*", ms=12, label="b - a + c")
        title = (
            f"{model}: of the four, d is nearest b - a + c in {result['nearest_is_d']:.0%} of tasks"
        )
        ax.set(title=title, **style.PCA_LABELS)
        labels = ["input", "+ a", "+ b", "+ c", "+ b - a + c", "rule d"]
        draw_grids(axes[2 + column], dict(zip(labels, result["grids"], strict=True)))
        axes[2 + column].set_title(f"{model}: one input plus each vector, decoded")
    axes[0].get_gridspec().set_height_ratios([3, 1])  # type: ignore[union-attr]
    save_figure(axes, path, shared_legend=True)


def plot_erd_dynamics(rows: list[Row], held_out: dict[str, Row], path: Path) -> None:
    """held_out has the final scores of each kind of held-out rule, by the source of its vector."""
    axes = create_axes("Exact match on new grids", 2, 2, (5.6, 4.4))
    metrics = " ".join(name for name in rows[0] if name.startswith("exact_match"))
    style.draw_curves(axes[0], Panel(rows, metrics, "Through training", "accuracy"))
    axes[0].legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, fontsize=8)
    sources = held_out["region, color"]
    series = {source: {kind: held_out[kind][source] for kind in held_out} for source in sources}
    draw_bars(axes[1], series, "Held-out rules by kind, and by move", "accuracy")
    axes[1].legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, fontsize=8)
    save_figure(axes, path)


def plot_arc_dynamics(rows: list[Row], path: Path) -> None:
    grids = Panel(rows, "exact_seen exact_unseen", "Whole grids", "exact match")
    cells = Panel(rows, "cells_seen cells_unseen", "Cells", "accuracy")
    style.plot_panels("Training on RE-ARC", [grids, cells], 2, path)


def plot_ablations(scores: dict[str, Row], task_count: int, path: Path) -> None:
    axes = create_axes(f"Ablations on {task_count} ARC tasks", 1, 1, (7.5, 1 + 0.3 * len(scores)))
    draw_bars(axes[0], {"": scores}, "", "official score, with its 95% interval")
    save_figure(axes, path)
