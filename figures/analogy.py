"""The figures of train.py and probe.py."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from figures import style
from figures.style import Panel, create_axes, draw_bars, save_figure
from support.tables import Row

MAX_MATCHES = 40  # in a figure
ENERGY = ("energy energy_null", "Dirichlet energy of unit embeddings", "mean squared distance")
RAW_ENERGY = (
    "energy_raw",
    "Dirichlet energy of raw embeddings (Eq. 1)",
    "sum of squared distances",
)


class Trajectory(NamedTuple):
    names: list[str]  # of the entities
    rows: list[Row]
    points: list[np.ndarray]  # (n_entities, 2) for each row, on that row's principal components
    centered_points: list[np.ndarray]  # centered by category, on the last row's components


def plot_dynamics(rows: list[Row], title: str, path: Path) -> None:
    """Plot accuracy, loss, energy and alignment, and a panel for each metric that a fork adds."""
    names = [name for name, value in rows[-1].items() if isinstance(value, int | float)]
    accuracies = [name for name in names if name.endswith("_acc")]
    panels = [
        Panel(rows, " ".join([*accuracies, "analogy_prob"]), "Accuracy", "accuracy"),
        Panel(rows, "loss", "Training loss", "cross-entropy"),
        Panel(rows, "alignment", "Alignment of centered embeddings", "cosine"),
        Panel(rows, *ENERGY),
    ]
    for name in names:
        if name not in (*style.LABELS, *accuracies, "step", "epoch") and not name.endswith("_null"):
            panels.append(Panel(rows, f"{name} {name}_null", name, name))
    panels = [panel for panel in panels if panel.metrics.split()[0] in names]
    style.plot_panels(title, panels, 2, path)


def plot_matches(matches: list[Row], facts: list[list[str]], path: Path) -> None:
    """Plot each graph on a circle, with matched entities at the same angle."""
    pairs = {row["entity"]: row["match"] for row in matches if row["match"]}
    pairs = dict(list(pairs.items())[:MAX_MATCHES])
    angles = np.linspace(0, 2 * np.pi, len(pairs), endpoint=False)
    points = np.column_stack([np.sin(angles), np.cos(angles)])
    sides = [list(pairs), list(pairs.values())]
    edges = [
        {(side.index(s), r, side.index(t)) for s, r, t in facts if s in side and t in side}
        for side in sides
    ]
    title = f"{len(pairs)} of {len(matches)} entities and their matches, each at the same angle"
    axes = create_axes(title, 2, 2, (5.5, 5.5))
    labels = np.reshape(style.get_display_names(sides[0] + sides[1]), (2, -1))
    for ax, own, names, title in zip(axes, edges, labels, ["Entities", "Matches"], strict=True):
        shared = edges[0] & edges[1]
        for chosen, line_format, color, label in [
            (shared, "-", style.GREEN, "an edge of both graphs"),
            (own - shared, ":", style.RED, "an edge of this graph alone"),
        ]:
            # NaN separates the segments of one line.
            segments: Any = [(points[s], points[t], [np.nan] * 2) for s, _, t in chosen]
            ax.plot(*np.reshape(segments, (-1, 2)).T, line_format, c=color, lw=1, label=label)
        for (x, y), name in zip(1.12 * points, names, strict=True):
            ax.text(x, y, name, ha="center", va="center", size=9, parse_math=False)
        ax.set(title=title, xlim=(-1.3, 1.3), ylim=(-1.2, 1.2), aspect="equal")
        ax.set_axis_off()
    save_figure(axes, path, shared_legend=True)


def plot_attention(weights: np.ndarray, names: list[str], path: Path) -> None:
    """Plot weights (n_layers, n_heads, n_queries, n_keys)."""
    n_layers, n_heads, *_ = weights.shape
    size = 1.8 + 0.4 * len(names)
    axes = create_axes("Mean attention weights", n_layers * n_heads, n_heads, (size, size))
    for ax, index in zip(axes, np.ndindex(n_layers, n_heads), strict=True):
        style.draw_heatmap(ax, weights[index], names, names, ".2f")
        ax.set(title="layer {}, head {}".format(*index), xlabel="key", ylabel="query")
    save_figure(axes, path)


def plot_signals(rows: list[Row], path: Path) -> None:
    """Plot the paper's Figure 6, with nulls."""
    rows = [row | {"attention_null": 0.5} for row in rows]
    parallelisms = "parallelism_trained parallelism_held_out parallelism_null"
    panels = [
        Panel(rows, "analogy_prob", "The correct answer", "probability"),
        Panel(rows, *ENERGY),
        Panel(rows, *RAW_ENERGY),
        Panel(rows, "attention attention_null", "Attention", "weight, mean over heads and layers"),
        Panel(rows, parallelisms, "Parallelism", "cos(target - source, f)"),
    ]
    style.plot_panels("The analogy, and the paper's three signals", panels, 3, path)


def find_row_indices(rows: list[Row], fractions: list[float]) -> list[int]:
    """Return the index of the first row at or after each fraction of the run."""
    steps = [row["step"] for row in rows]
    return np.searchsorted(steps, np.multiply(fractions, steps[-1])).tolist()


def plot_pca(trajectory: Trajectory, is_held_out: np.ndarray, path: Path) -> None:
    """Plot the paper's Figures 5 and 12."""
    names, rows, points, _ = trajectory
    axes = create_axes("Entity embeddings through training, by PCA", 6, 3, (3.8, 3.4))
    indices = find_row_indices(rows, [0, 1 / 30, 1 / 10, 1 / 5, 1 / 2.4, 1])
    oriented = points[0]
    for ax, index in zip(axes, indices, strict=True):
        is_flipped = (points[index] * oriented).sum(0) < 0  # a component's sign is arbitrary
        oriented = np.where(is_flipped, -points[index], points[index])
        title = "step {step:,}: energy {energy:.2f}".format_map(rows[index])
        style.draw_arrows(ax, oriented, title, is_held_out)
    style.name_points(axes[-1], oriented, names)
    save_figure(axes, path, shared_legend=True)


def plot_interventions(results: dict[str, dict[str, Row]], path: Path) -> None:
    axes = create_axes("The effect of each intervention", len(results["intact"]), 2, (5.6, 3.8))
    for ax, split in zip(axes, results["intact"], strict=True):
        series: dict[str, Row] = defaultdict(dict)
        for name, result in results.items():
            label = "random control, same norm" if "_control" in name else "intervention"
            series[label][name.removesuffix("_control")] = result[split]["p_target"]
        draw_bars(ax, series, f"{split} analogies", "probability of the counterpart")
    save_figure(axes, path, shared_legend=True)


def plot_parts(results: Row, middle: dict[str, Row], path: Path) -> None:
    axes = create_axes("The mechanism: each test beside its null", 4, 2, (6, 3.4))
    lens = {name: {"lens": row["lens"], "null": row["lens_null"]} for name, row in middle.items()}
    patching = {name: {"moved": row["moved"], "null": row["null"]} for name, row in middle.items()}
    style.draw_tests(axes[0], results["alignment"], "Are counterparts aligned?", "cosine")
    style.draw_tests(axes[1], results["parts"], "Is an entity an offset plus a place?")
    style.draw_tests(axes[2], lens, 'The middle entity of "e r1 r2", by the logit lens', "accuracy")
    style.draw_tests(axes[3], patching, "Patching the middle entity")
    save_figure(axes, path, shared_legend=True)


def plot_shapes(trajectories: dict[str, Trajectory], path: Path) -> None:
    """Plot one row of panels per run. Lines join each category's entities in one fixed order."""
    title = "The two categories through training, each centered (lines are outlines, not edges)"
    axes = create_axes(title, 4 * len(trajectories), 4, (3.3, 3.3))
    for run_index, (run_name, (names, rows, _, points)) in enumerate(trajectories.items()):
        n_pairs = len(names) // 2
        run_axes = axes[4 * run_index : 4 * run_index + 4]
        by_angle = np.arctan2(*points[-1][:n_pairs].T).argsort()
        outline = np.append(by_angle, by_angle[0])
        for ax, index in zip(run_axes, find_row_indices(rows, [0, 0.1, 0.3, 1]), strict=True):
            first, second = np.split(points[index], 2)
            ax.plot(*first[outline].T, "o-", color=style.BLUE, label="first category")
            ax.plot(*second[outline].T, "s--", color=style.ORANGE, ms=4, label="second category")
            ax.set_title("step {step:,}: cosine {cosine:.2f}".format(**rows[index]))
            ax.set(xlabel="first component", xticks=[], yticks=[])
        run_axes[0].set_ylabel(f"{run_name[-30:]}\nsecond component", parse_math=False)
        style.name_points(run_axes[-1], points[-1], names)
    save_figure(axes, path, shared_legend=True)
