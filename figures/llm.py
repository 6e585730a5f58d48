"""The figures of llm_probe.py."""

import textwrap
from pathlib import Path

import numpy as np

from figures import style
from figures.style import Panel, create_axes, get_layer_rows, save_figure
from support.tables import Row

DISTANCE = "squared distance of unit vectors"


def plot_layers(results: dict[str, Row], title: str, path: Path) -> None:
    """Plot the paper's Figures 7b, 15 and 16, with one row of panels for each prompt."""
    panels = []
    for name, result in results.items():
        rows = result["layers"]
        panels += [
            Panel(rows, "prob", f"{name}: target {result['target']!r}", "logit lens probability"),
            Panel(rows, "rank", "Its rank, by the logit lens", "rank"),
            Panel(rows, "energy energy_stated energy_null", "Dirichlet energy", DISTANCE),
        ]
    style.plot_panels(title, panels, 3, path)


def plot_pca(by_layer: dict[int, np.ndarray], names: list[str], title: str, path: Path) -> None:
    """Plot the paper's Figures 8 and 17, from points (n_words, 2): sources, then counterparts."""
    axes = create_axes(title, len(by_layer), 6, (2.8, 2.5) if len(by_layer) > 2 else (4.5, 4))
    for ax, (layer, points) in zip(axes, by_layer.items(), strict=True):
        style.draw_arrows(ax, points, f"layer {layer}")
        style.name_points(ax, points, names)
    save_figure(axes, path, shared_legend=True)


def plot_controls(controls: Row, model: str, path: Path) -> None:
    axes = create_axes(f"{model} on {controls['n']} random prompts", 4, 2, (5.4, 3.5))
    accuracies = {
        "top answer": controls["intact"]["accuracy"],
        "forced choice": controls["intact"]["forced_choice"],
        "forced choice, structure broken": controls["broken"]["forced_choice"],
        "baseline: copy the last entity": controls["copy_last"],
        "chance": controls["chance"],
    }
    style.draw_bars(axes[0], {"": accuracies}, "With 95% intervals", "accuracy")
    panels = [  # (metric, control condition, title, ylabel)
        ("energy", "broken", "Energy of all counterparts", DISTANCE),
        ("energy_stated", "wrong_pair", "Energy of the adjacent pair", DISTANCE),
        ("advantage", "broken", "Pairs that are never adjacent", "null minus energy"),
    ]
    for ax, (metric, control, title, ylabel) in zip(axes[1:], panels, strict=True):
        rows = get_layer_rows(
            {name: controls[name]["layers"][metric] for name in ("intact", control)}
        )
        style.draw_curves(ax, Panel(rows, f"intact {control}", title, ylabel))
    save_figure(axes, path)


def plot_word_relations(relations: dict[str, Row], model: str, path: Path) -> None:
    """Plot one row of panels for each relation."""
    model, *names = style.get_display_names([model, *relations], max_length=60)
    columns = [  # (metrics, title, ylabel)
        ("parallelism parallelism_null", "are offsets parallel?", "mean cosine of offsets"),
        ("offset no_offset queries_allowed", "the offset test", "accuracy"),
        ("steered other_vector random_vector few_shot zero_shot", "steering", "accuracy"),
    ]
    panels = []
    for name, result in zip(names, relations.values(), strict=True):
        rows = get_layer_rows(result)
        for metrics, title, ylabel in columns:
            panels.append(Panel(rows, metrics, textwrap.fill(f"{name:.60}: {title}", 46), ylabel))
    style.plot_panels(f"{model}: is a relation between words one vector?", panels, 3, path)
