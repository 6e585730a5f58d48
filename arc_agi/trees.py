"""Answer an ARC task with decision trees on the cell features. They need no pretraining.

A tree maps a cell to its output color. Each leaf copies one candidate color or names a constant:

    if between.row >= 1 then ray.left else cell.color

Many trees fit a few examples, and the smallest is the most likely to be right. So each tree is
grown from random subsets of the tests, and its vote shrinks with its size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

import data
from arc_agi.features import CANDIDATES, SCALARS, Features, Window, compute_features, crop_window
from arc_agi.windows import fit_window_rule
from data import BLANK, Example, Grid

MAX_SPLITS = 16
MAX_THRESHOLDS = 8  # for each scalar feature
MAX_ERRORS = 10  # cells; if the first tree makes more, the features do not explain the task
TEST_FRACTION = 0.3  # of the tests, at each split
NOISE = 0.3  # added to scores, so that trees choose differently among near ties
SPLIT_PENALTY = 0.7  # nats


class Split(NamedTuple):
    test: int  # an index into the table's tests
    if_true: Tree
    if_false: Tree


type Tree = Split | int  # a leaf is an index into the table's outputs


def build_table(
    grids: Sequence[Grid], windows: Sequence[Window], without: str
) -> tuple[Features, Features]:
    """Return the tests, and the outputs that a leaf may have. Each has a value for every cell of
    every grid's window. The feature group `without` is omitted."""
    crops = defaultdict(list)
    for grid, window in zip(grids, windows, strict=True):
        candidates, scalars, _ = compute_features(grid, window)
        for name, values in (candidates | scalars).items():
            if name.split(".")[0] != without:
                crops[name].append(crop_window(values, window))
    columns = {name: np.concatenate(arrays, axis=None) for name, arrays in crops.items()}
    candidates = {name: columns[name] for name in CANDIDATES if name in columns}
    scalars = {name: columns[name] for name in SCALARS if name in columns}

    own_colors = candidates["cell.color"]
    constants = {str(color): np.full_like(own_colors, color) for color in range(BLANK + 1)}
    tests = {f"cell.color = {name}": own_colors == colors for name, colors in constants.items()}
    tests |= {
        f"{name} >= {threshold:.2g}": values >= threshold
        for name, values in scalars.items()
        for threshold in np.unique(values)[1 : 1 + MAX_THRESHOLDS].astype(float)
    }
    references = {name: candidates[name] for name in ("cell.color", "cell.background")}
    for reference, colors in (references | constants).items():
        tests |= {f"{name} = {reference}": values == colors for name, values in candidates.items()}
    return {name: test for name, test in tests.items() if test.any()}, constants | candidates


def compute_code_length(count: NDArray, correct_count: NDArray) -> NDArray:
    """Return the nats that say which of count cells a leaf gets wrong, and 1 to correct each."""
    counts = np.array([count, correct_count, count - correct_count])
    total, correct, wrong = counts * np.log(counts + 1e-9)
    return total - correct - wrong + counts[2]


def count_splits(tree: Tree) -> int:
    return 0 if isinstance(tree, int) else 1 + sum(map(count_splits, tree[1:]))


def grow_tree(
    tests: NDArray, is_correct: NDArray, max_splits: int, noise: float, rng: RandomState
) -> Tree:
    """Split cells until one output is correct for all, or no sampled test divides them.
    tests is (cells, n_tests), and is_correct is (cells, n_outputs)."""
    cell_count = len(tests)
    totals = is_correct.sum(0)
    true_counts = tests.sum(0)
    is_sampled = rng.rand(len(true_counts)) < (TEST_FRACTION if noise else 1)
    usable = np.flatnonzero(is_sampled & (true_counts > 0) & (true_counts < cell_count))
    if totals.max() == cell_count or not (max_splits and len(usable)):
        order = np.linspace(0, 0.1, len(totals))  # without noise, ties favor the first output
        return int((totals - order + noise * rng.rand(len(totals))).argmax())
    correct_counts = tests[:, usable].T.astype(np.float32) @ is_correct  # (tests, outputs)
    costs = compute_code_length(true_counts[usable], correct_counts.max(1))
    costs += compute_code_length(cell_count - true_counts[usable], (totals - correct_counts).max(1))
    best = usable[((costs + 0.01) * (1 + noise * rng.rand(len(costs)))).argmin()]
    passes = tests[:, best]
    if_true = grow_tree(tests[passes], is_correct[passes], max_splits - 1, noise, rng)
    remaining = max_splits - 1 - count_splits(if_true)
    if_false = grow_tree(tests[~passes], is_correct[~passes], remaining, noise, rng)
    return Split(best, if_true, if_false)


def apply_tree(tree: Tree, tests: NDArray, outputs: NDArray) -> NDArray:
    if isinstance(tree, int):
        return outputs[:, tree]
    return np.where(tests[:, tree.test], *(apply_tree(child, tests, outputs) for child in tree[1:]))


def format_tree(tree: Tree, test_names: list[str], output_names: list[str]) -> str:
    if isinstance(tree, int):
        return output_names[tree]
    if_true, if_false = (format_tree(child, test_names, output_names) for child in tree[1:])
    return f"(if {test_names[tree.test]} then {if_true} else {if_false})"


def solve_with_trees(
    examples: list[Example], queries: list[Grid], tree_count: int, without: str, rng: RandomState
) -> tuple[list[list[tuple[Grid, float]]], float, str]:
    """Return each query's predictions with weights that sum to 1; whether the best tree fits the
    examples; and that tree as text."""
    grids = [grid for grid, _ in examples] + queries
    windows = list(map(fit_window_rule(examples), grids))
    table = build_table(grids, windows, without)
    tests, outputs = (np.stack(list(columns.values()), axis=1) for columns in table)
    pairs = zip(examples, windows, strict=False)  # the examples' cells come first
    padded = [data.pad_grids([output], *window[2:]) for (_, output), window in pairs]
    targets = np.concatenate(padded, axis=None)
    cell_count = len(targets)
    is_correct = (outputs[:cell_count] == targets[:, None]).astype(np.float32)

    trees = []
    colors = []  # by tree, of every cell
    error_counts = []
    for index in range(tree_count):
        noise = NOISE if index else 0  # the first tree is greedy
        trees.append(grow_tree(tests[:cell_count], is_correct, MAX_SPLITS, noise, rng))
        colors.append(apply_tree(trees[-1], tests, outputs))
        error_counts.append((colors[-1][:cell_count] != targets).sum())
        if error_counts[0] > MAX_ERRORS:
            break
    sizes = np.array(list(map(count_splits, trees)))
    weights = np.exp(-SPLIT_PENALTY * sizes) / np.add(error_counts, 1)
    weights /= weights.sum()

    predictions = []
    start = cell_count
    for _, _, h, w in windows[len(examples) :]:
        answers = [data.unpad_grid(row[start : start + h * w].reshape(h, w)) for row in colors]
        predictions.append(list(zip(answers, weights, strict=True)))
        start += h * w
    best = weights.argmax()
    return predictions, float(error_counts[best] == 0), format_tree(trees[best], *map(list, table))
