"""Find an answer's window: the part of the input that the output replaces."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from arc_agi.features import Window, crop_window, find_objects, rank_colors
from data import BLANK, MAX_SIDE, Example, Grid


def find_candidate_windows(grid: Grid) -> dict[str, Window]:
    """Return the bounding boxes that an answer may be cropped from, by description."""
    background, *colors = rank_colors(grid)
    masks = {"all": grid != background} | {f"color {c}": grid == c for c in range(BLANK)}
    masks |= {f"color of rank {i}": grid == colors[i] for i in (0, -1) if colors}
    windows: dict[str, Any] = {}
    for name, mask in masks.items():
        if mask.any():
            positions = np.argwhere(mask)
            windows[name] = (*positions.min(0), *np.ptp(positions, axis=0) + 1)
    for kind in ("patch", "blob"):
        _, sizes, boxes, foreground = find_objects(grid, background, kind == "blob")
        areas = boxes[:, 2:].prod(1)
        orders = {
            "size": foreground,
            "area": foreground[np.argsort(-areas[foreground], kind="stable")],
            "solid": np.flatnonzero(sizes == areas),
        }
        for (criterion, order), i in itertools.product(orders.items(), (0, -1)):
            if len(order):
                windows[f"{kind} of rank {i} by {criterion}"] = tuple(boxes[order[i]])
    inner = {f"in {name}": (y + 1, x + 1, h - 2, w - 2) for name, (y, x, h, w) in windows.items()}
    return windows | {name: window for name, window in inner.items() if min(window[2:]) > 0}


def iterate_size_rules(examples: Sequence[Example]) -> Iterator[Callable[[Grid], Any]]:
    """Yield candidate functions from an input to its output's shape, the simplest first."""
    shapes: Any = np.array([[grid.shape for grid in pair] for pair in examples])
    before, after = shapes.swapaxes(0, 1)
    yield lambda g: g.shape * (after[0] // before[0])
    yield lambda g: after[0]
    yield lambda g: g.shape * after[0] / before[0]
    yield lambda g: after[0] - before[0] + g.shape
    yield lambda g: g.shape[::-1]
    yield lambda g: np.square(g.shape)
    yield lambda g: np.multiply(g.shape, len(rank_colors(g)))
    yield lambda g: np.multiply(g.shape, len(rank_colors(g)) - 1)
    if len(np.unique(before, axis=0)) > 2:  # a linear fit for each side
        lines = [np.linalg.lstsq(np.vander(before[:, i], 2), after[:, i])[0] for i in (0, 1)]
        yield lambda g: [np.polyval(lines[i], g.shape[i]) for i in (0, 1)]


def estimate_max_shape(examples: Sequence[Example], query: Grid) -> list[int]:
    """Return a shape that holds query's answer, if it grows no more than the examples do."""
    growth = np.max([np.divide(after.shape, before.shape) for before, after in examples], axis=0)
    return np.ceil(growth.clip(min=1) * query.shape - 1e-9).clip(max=MAX_SIDE).astype(int).tolist()


def fit_window_rule(examples: Sequence[Example]) -> Callable[[Grid], Window]:
    """Return a function from an input to its output's window, which gives every example's shape.
    If there is none, the window is an upper bound, and the model pads its answer with BLANK."""
    if all(after.size < before.size for before, after in examples):
        crops = [(find_candidate_windows(before), before, after) for before, after in examples]
        agreement = {
            name: sum(
                (crop_window(before, box[name]) == after).mean() for box, before, after in crops
            )
            for name in crops[0][0]
            if all(name in box and box[name][2:] == after.shape for box, _, after in crops)
        }
        if agreement:
            best = max(agreement, key=lambda name: agreement[name])
            return lambda g: find_candidate_windows(g).get(best, (0, 0, *g.shape))
    exact_rules = (
        rule
        for rule in iterate_size_rules(examples)
        if all(np.abs(np.subtract(rule(a), b.shape)).max() < 1e-6 for a, b in examples)
    )
    largest = np.max([after.shape for _, after in examples], axis=0)
    size_rule = next(exact_rules, lambda g: np.maximum(estimate_max_shape(examples, g), largest))
    return lambda g: (0, 0, *np.round(size_rule(g)).clip(1, MAX_SIDE).astype(int))
