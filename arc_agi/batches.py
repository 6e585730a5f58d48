"""Stack the cell features into the pointer model's input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from arc_agi.features import CANDIDATES, SCALARS, Features, Window, compute_features, crop_window
from arc_agi.retired_features import compute_retired_features
from arc_agi.windows import fit_window_rule
from data import BLANK, IGNORE, Example, Grid
from support.cli import BaseConfig, UserError, flag
from support.device import Batch


class FeatureConfig(BaseConfig):
    """The names of the features that a model reads. A - is one of retired_features.py."""

    candidates: str = flag(" ".join(CANDIDATES), "")
    scalars: str = flag(" ".join(SCALARS), "")

    def validate(self) -> None:
        known_names = {"-", *CANDIDATES, *SCALARS}
        for name in f"{self.candidates} {self.scalars}".split():
            if name not in known_names:
                raise UserError(f"the run reads {name}, which features.py lacks; train again")


class CellFeatures(NamedTuple):
    """The features of one input. Each array is (h, w, ...)."""

    candidate_colors: NDArray  # the cell's own, the background, eight rays, and then the others
    scalar_features: NDArray  # invariant under a permutation of the colors
    groups: NDArray  # the cell's row, column, color, patch, blob and grid; -1 in the padding
    targets: NDArray  # the answer in its window, and IGNORE outside


def select_features(names: str, features: Features, retired: Iterator[NDArray]) -> NDArray:
    return np.array([next(retired) if name == "-" else features[name] for name in names.split()])


def extract_cell_features(
    config: FeatureConfig, source: Grid, window: Window, answer: Grid | None = None
) -> CellFeatures:
    candidates, scalars, groups = compute_features(source, window)
    targets = np.full_like(groups[0], IGNORE)
    crop_window(targets, window)[:] = BLANK
    if answer is not None:
        crop_window(targets, window)[: len(answer), : answer.shape[1]] = answer
    retired: Any = (), ()
    if "-" in config.candidates.split():
        retired = compute_retired_features(source, candidates["cell.color"])
    layers = (
        select_features(config.candidates, candidates, iter(retired[0])).astype(np.int8),
        select_features(config.scalars, scalars, iter(retired[1])).astype(np.float32),
        groups.astype(np.int8),
    )
    return CellFeatures(*(layer.transpose(1, 2, 0) for layer in layers), targets)  # type: ignore


def extract_pair_features(config: FeatureConfig, examples: Sequence[Example]) -> list[CellFeatures]:
    find_window = fit_window_rule(examples)
    return [extract_cell_features(config, a, find_window(a), b) for a, b in examples]


def stack_cells(
    tasks: Sequence[Sequence[CellFeatures]], permutations: Sequence[Any], query_count: int
) -> Batch:
    """Pad tasks to (tasks, pairs, h, w, ...), and permute each one's colors. Return all inputs,
    all outputs, and then the CellFeatures of each task's first query_count pairs."""
    size: Any = np.max([cells.targets.shape for task in tasks for cells in task], axis=0)
    shape = (len(tasks), len(tasks[0]), *size)
    padding = zip(tasks[0][0], (BLANK, 0, -1, IGNORE), strict=True)
    batch = CellFeatures(*(np.full(shape + x.shape[2:], value, x.dtype) for x, value in padding))
    for task_index, task in enumerate(tasks):
        colors = np.append(permutations[task_index], BLANK).astype(np.int8)
        for pair_index, (candidates, scalars, groups, targets) in enumerate(task):
            index = np.s_[task_index, pair_index, : len(targets), : targets.shape[1]]
            batch.candidate_colors[index] = colors.take(candidates)
            batch.scalar_features[index] = scalars
            batch.groups[index] = groups
            batch.targets[index] = np.where(targets == IGNORE, IGNORE, colors[targets.clip(0)])
    grids = batch.candidate_colors[..., 0], np.where(batch.targets == IGNORE, BLANK, batch.targets)
    return tuple(map(torch.from_numpy, (*grids, *(x[:, :query_count] for x in batch))))


def find_free_colors(examples: Sequence[Example], include_common: bool = False) -> NDArray:
    """Return the colors that augmentation may permute. The rule may depend on the others: 0, a
    color that an output adds and, unless include_common, one in every input or every output."""
    has_color = np.array([[np.isin(range(BLANK), grid) for grid in pair] for pair in examples])
    before, after = has_color.swapaxes(0, 1)  # each (examples, colors)
    is_fixed = (after & ~before).any(0) | (before.all(0) | after.all(0)) & (not include_common)
    return 1 + np.flatnonzero(~is_fixed[1:])
