"""The figures of sweep.py, from the rows of its CSV files."""

import re
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
lazy from matplotlib import colormaps

from figures import style
from figures.style import create_axes, save_figure
from support.tables import Row, Table, group_rows

ACCURACY = r"(icl|logic|memorize|exact)_.*|.*_acc"  # matches the names of accuracies


def get_panel(rows: Table, metric: str) -> style.Panel:
    if re.fullmatch(ACCURACY, metric):
        return style.Panel(rows, metric, style.LABELS.get(metric, metric), "accuracy")
    return style.Panel(rows, metric, metric, metric)


def summarize_seeds(rows: Table, metric: str) -> Row:
    values = [float(row[metric]) for row in rows]
    return {"mean": fmean(values), "low": min(values), "high": max(values)}


def summarize_curve(rows: Table, metric: str) -> np.ndarray:
    """Return the steps at which every seed has metric, and its mean, lowest and highest values."""
    seed_count = len(group_rows(rows, "index"))
    points = [
        (int(step), *summarize_seeds(group, metric).values())
        for (step,), group in group_rows([row for row in rows if row.get(metric)], "step").items()
        if len(group) == seed_count
    ]
    return np.array(points).reshape(-1, 4).T


def plot_curves(title: str, curves: dict[str, Table], metrics: list[str], path: Path) -> None:
    """Plot each metric's mean and range over seeds, with one line for each condition in curves."""
    panels = [name for name in metrics if not name.endswith("_null")]
    axes = create_axes(f"{title}. Grey: the null", len(panels), 3, (4, 3.1))
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    for ax, metric in zip(axes, panels, strict=True):
        for index, (label, rows) in enumerate(curves.items()):
            steps, null, _, _ = summarize_curve(rows, f"{metric}_null")
            ax.plot(steps, null, style.LINE_STYLES[index % 4], c=style.GREY, lw=1)
            steps, mean, low, high = summarize_curve(rows, metric)
            options: Row = dict(ms=4, markevery=1 + len(mean) // 5, clip_on=False, in_layout=False)
            ax.plot(
                steps, mean, style.get_line_format(index), c=colors[index], label=label, **options
            )
            ax.fill_between(steps, low, high, color=colors[index], alpha=0.1, lw=0)
        style.format_axes(ax, get_panel(list(chain(*curves.values())), metric))
    save_figure(axes, path, shared_legend=True)


def plot_final_values(title: str, scores: dict[str, dict[str, Row]], path: Path) -> None:
    """Plot the accuracies in scores[metric][model][condition], each a mean with its range."""
    metrics = [name for name in scores if re.fullmatch(ACCURACY, name)]
    bar_count = sum(map(len, scores[metrics[0]].values()))
    axes = create_axes(title, len(metrics), 3, (5.6, 1.3 + 0.27 * bar_count))
    for ax, metric in zip(axes, metrics, strict=True):
        style.draw_bars(ax, scores[metric], get_panel([], metric).title, "accuracy")
    save_figure(axes, path, shared_legend=True)


def plot_pca(table: Table, path: Path) -> None:
    rows_by_run = group_rows(table, "run")
    axes = create_axes("Entity embeddings by depth, by PCA", len(rows_by_run), 4, (4.2, 4))
    for ax, ((title,), rows) in zip(axes, rows_by_run.items(), strict=False):
        points = np.array([[row["x"], row["y"], row["held_out"]] for row in rows], dtype=float)
        style.draw_arrows(ax, points[:, :2], title, points[:, 2])
    save_figure(axes, path, shared_legend=True)
