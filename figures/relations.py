"""The figures of relations.py."""

from pathlib import Path

import numpy as np

from figures import style
from figures.style import Panel, create_axes, save_figure
from support.tables import Row

QUESTIONS = {
    "person": "Which heads carry the person?\nPatched from the question about the other person",
    "word": "Which heads carry the word?\nPatched from the question with the other word",
    "sum": "Are the two added? The sum of both changes",
    "whose": 'Is "whose" a direction? Exchanged between facts',
    "inverse": 'Is "inverse" a direction? Added to the word',
}


def plot_suites(rows: list[Row], baselines: dict[str, Row], title: str, path: Path) -> None:
    axes = create_axes(f"Tests on new tables. {title}", 2, 2, (6.6, 4.2))
    style.draw_curves(axes[0], Panel(rows, " ".join(baselines), "Through training", "accuracy"))
    scores = [row | {"the model": rows[-1][name]} for name, row in baselines.items()]
    values = np.transpose([list(row.values()) for row in scores])
    style.draw_heatmap(axes[1], values, scores[0], map(style.LABELS.get, baselines), ".0%")
    axes[1].set(title="The model beside four shortcuts", xlabel="test")
    save_figure(axes, path)


def plot_mechanism(results: Row, path: Path) -> None:
    axes = create_axes("How a question finds its fact: each test beside its null", 6, 2, (6, 3.2))
    for ax, (key, title) in zip(axes, QUESTIONS.items(), strict=False):
        style.draw_tests(ax, results[key], title)
    attention = results["attention"]
    values = np.exp([list(row.values()) for row in attention.values()])
    style.draw_heatmap(axes[5], values, attention, next(iter(attention.values())), ".2g")
    axes[5].set(title="Attention to a fact (geometric mean)", xlabel="what matches the question")
    save_figure(axes, path, shared_legend=True)


def plot_dynamics(rows: list[Row], title: str, path: Path) -> None:
    """Plot the paper's Figure 6."""
    by_type = "icl_completion_inverse icl_completion_symmetric logic_qa_inverse logic_qa_symmetric"
    questions = "memorize_completion memorize_qa logic_qa logic_qa_reverse icl_qa"
    panels = [
        Panel(rows, by_type, "By relation type", "accuracy"),
        Panel(rows, questions, "Questions after fine-tuning, and recall", "accuracy"),
    ]
    style.plot_panels(f"The paper's tests through training. {title}", panels, 2, path)


def plot_logit_lens(suites: dict[str, list[Row]], path: Path) -> None:
    panels = []
    for key, ylabel in {"logit": "logit", "prob": "probability", "rank": "rank"}.items():
        curves = {name: [row[key] for row in rows] for name, rows in suites.items()}
        panels.append(
            Panel(style.get_layer_rows(curves), " ".join(suites), f"Mean {ylabel}", ylabel)
        )
    style.plot_panels("The answer's first token, by the logit lens", panels, 3, path)
