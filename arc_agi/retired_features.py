"""Features that earn nothing, but that pointer models saved before version 0.7.0 read.

Each list is in the order of the `-` entries in support/migrations.py.
"""

from typing import Any

import numpy as np

from arc_agi import features
from data import BLANK, Grid


def compute_retired_features(source: Grid, grid: Grid) -> tuple[list[Any], list[Any]]:
    """Return candidate colors and scalar features. grid is source, tiled to cover its window."""
    y, x = np.indices(grid.shape)
    h, w = source.shape
    background = features.rank_colors(source)[0]
    patches, blobs = (features.find_objects(grid, background, is_blob) for is_blob in (False, True))
    rays, distances = features.cast_rays(grid, background)
    is_hit = rays != BLANK

    positions = [(y + dy, x + dx) for dy, dx in 2 * features.DIRECTIONS]
    positions += [(0 * y + i, 0 * x + j) for i in (0, y.max()) for j in (0, x.max())]
    positions += [(j, i) for i in (y % h, h - 1 - y % h) for j in (x % w, w - 1 - x % w)]
    foreground = np.where(grid == background, BLANK, grid)
    candidates = [
        np.where(is_hit, distances, 99).argmin(0).choose(rays),
        *features.gather_colors(grid, positions),
        *list(features.get_symmetry_candidates(grid, background, foreground).values())[9:],
        features.get_blob_features(grid, -1, blobs)[0]["box.mode"],
        features.get_patch_features(grid, -1, patches)[0]["touching.color"],
    ]
    scalars = [
        *is_hit & (distances % 2 == 0),
        *np.sign(distances - distances[::-1])[:4],
        *(kind.sizes[kind.labels] == n for kind in (patches, blobs) for n in range(1, 7)),
        *list(features.get_patch_features(grid, background, blobs)[1].values())[1:],
        *(tiles.clip(max=3) == n for tiles in (y // h, x // w) for n in (1, 2, 3)),
    ]
    return candidates, scalars
