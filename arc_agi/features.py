"""The built-in features of each cell of an ARC input.

A few examples are too few to learn what an object, a ray or a mirror axis is. So each cell has
*candidate colors*, such as that of its mirror image or of the first cell to its left, and *scalar
features*, such as its object's size. A solver learns which of them matter.

A feature's name is `group.detail`. To add one, add an entry to one of the dicts here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data import BLANK, MAX_SIDE, Grid

type Window = tuple[int, ...]  # top, left, height, width
type Features = dict[str, Any]  # by name, an array (h, w) with a value for every cell

MAX_GROUPS = 30  # of one type; any smaller objects share the last group
DIRECTIONS = np.array([(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)])
DIRECTION_NAMES = "up_left up up_right left right down_left down down_right"


def crop_window(grid: Grid, window: Window) -> Grid:
    top, left, height, width = window
    return grid[top : top + height, left : left + width]


def gather_colors(grid: Grid, positions: Sequence[tuple[Any, Any]]) -> NDArray:
    """Return the colors at each (rows, columns) of positions, with BLANK outside the grid."""
    h, w = grid.shape
    rows, columns = np.array(positions).swapaxes(0, 1)
    is_inside = (rows >= 0) & (rows < h) & (columns >= 0) & (columns < w)
    return np.where(is_inside, grid.take(rows * w + columns, mode="clip"), BLANK)


def gather_candidates(grid: Grid, positions: Features) -> Features:
    return dict(zip(positions, gather_colors(grid, list(positions.values())), strict=True))


def name_features(group: str, names: str, arrays: Any) -> Features:
    return {f"{group}.{name}": array for name, array in zip(names.split(), arrays, strict=True)}


# Objects


def rank_colors(grid: Grid) -> NDArray:
    """Return grid's colors by descending count; the first is its background. 0 counts double."""
    counts = np.bincount(grid.ravel())
    counts[0] *= 2
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]


class Objects(NamedTuple):
    labels: Grid  # each cell's object index; objects are sorted by descending size
    sizes: NDArray  # (objects,)
    boxes: NDArray  # (objects, 4): each bounding box, as a Window
    foreground: NDArray  # the indices of the objects that are not background


def find_objects(grid: Grid, background: int, blobs: bool) -> Objects:
    """Return the connected components. A patch is 4-connected and has one color. With blobs, all
    foreground colors count as one, and foreground cells are 8-connected."""
    y, x = np.indices(grid.shape)
    width = grid.shape[1]
    key = grid != background if blobs else grid
    offsets = DIRECTIONS[4:]  # right, down-left, down, down-right
    is_edge = gather_colors(key, [(y + dy, x + dx) for dy, dx in offsets]) == key
    is_edge[1::2] &= key if blobs else False  # the diagonals
    direction, a = is_edge.reshape(4, -1).nonzero()  # each edge joins cells a and b
    b = a + offsets[direction] @ (width, 1)
    root = np.arange(grid.size)
    while (root[a] != root[b]).any():  # union-find, on all edges at once
        np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
        while (root[root] != root).any():
            root = root[root]

    counts = np.bincount(root)
    order = np.argsort(-counts, kind="stable")
    labels = order.argsort()[root]
    roots = order[: np.count_nonzero(counts)]
    sizes = counts[roots]
    positions = np.column_stack(np.divmod(labels.argsort(), width))  # sorted by object
    starts = sizes.cumsum() - sizes
    first = np.minimum.reduceat(positions, starts)
    last = np.maximum.reduceat(positions, starts)
    foreground = np.flatnonzero(grid.flat[roots] != background)
    return Objects(
        labels.reshape(-1, width), sizes, np.hstack([first, last + 1 - first]), foreground
    )


# Features


def cast_rays(grid: Grid, background: int) -> tuple[NDArray, NDArray]:
    """Return the first other foreground color in each direction, and its distance: (8, h, w)."""
    reach = max(grid.shape)
    padded = np.pad(grid.astype(np.int8), reach, constant_values=BLANK)
    dy, dx = reach + DIRECTIONS.T[:, None] * np.arange(1, reach + 1)[:, None]
    rays = np.lib.stride_tricks.sliding_window_view(padded, grid.shape)[dy, dx]  # (reach, 8, h, w)
    first = ((rays != background) & (rays != grid)).argmax(0)
    return first.choose(rays), first + 1


def find_mirror_and_period(grid: Grid, background: int) -> tuple[int, int]:
    """Return the m and p for which row y is most similar to row m - y and to row y + p."""
    if len(grid) < 3:
        return len(grid) - 1, 1
    a, b = np.triu_indices(len(grid), 1)
    is_foreground = grid != background
    both = is_foreground[a] & is_foreground[b]
    either = is_foreground[a] | is_foreground[b]
    # Two cells score 1 if they are equal, -1 if they differ, and -0.2 if only one is background.
    scores = (2 * (both & (grid[a] == grid[b])) - 0.8 * both - 0.2 * either).sum(1)
    mirror_scores = np.bincount(a + b, scores)
    period_scores = np.bincount(b - a, scores)
    return 1 + int(mirror_scores[1:].argmax()), 2 + int(period_scores[2:].argmax())


def find_group_mode(groups: NDArray, colors: NDArray, grid: Grid) -> Grid:
    """Return the most frequent of colors in each cell's group, excluding the cell's own color."""
    counts = np.zeros((groups.max() + 1, BLANK + 1), int)
    np.add.at(counts, (groups, colors), 2)
    counts[:, BLANK] = 1  # between absent and present, so it is the mode only if no color is left
    return (counts[groups] * (grid[..., None] != np.arange(BLANK + 1))).argmax(-1)


def get_symmetry_candidates(grid: Grid, background: int, colors: Grid) -> Features:
    """Return candidates from grid's mirror axes, periods, rows, columns and diagonals."""
    y, x = np.indices(grid.shape)
    my, py = find_mirror_and_period(grid, background)
    mx, px = find_mirror_and_period(grid.T, background)
    shift = (my - mx) // 2
    positions = {
        "mirror.rows": (my - y, x),
        "mirror.columns": (y, mx - x),
        "mirror.both": (my - y, mx - x),
        "mirror.diagonal": (x + shift, y - shift),
        "period.first": (y % py, x % px),
        "period.up": (y - py, x),
        "period.down": (y + py, x),
        "period.left": (y, x - px),
        "period.right": (y, x + px),
    }
    w = grid.shape[1]
    dy = abs(2 * y - my) // 2
    dx = abs(2 * x - mx) // 2
    groupings = {
        "mode.row": y,
        "mode.column": x,
        "mode.antidiagonal": y + x,
        "mode.diagonal": y - x + w,
        "mode.period": y % py * w + x % px,
        "mode.row_period": y % py * w + x,
        "mode.column_period": y * w + x % px,
        "mode.mirror": dy * w + dx,
        "mode.rotation": np.maximum(dy, dx) * min(grid.shape) + np.minimum(dy, dx),
    }
    modes = {name: find_group_mode(groups, colors, grid) for name, groups in groupings.items()}
    return gather_candidates(grid, positions) | modes


def get_layout_candidates(grid: Grid, tile_shape: tuple[int, ...], window: Window) -> Features:
    """Return candidates whose positions depend only on shapes."""
    y, x = np.indices(grid.shape)
    h, w = grid.shape
    tile_h, tile_w = tile_shape
    out_h, out_w = window[2:]
    i = y % tile_h
    j = x % tile_w
    u = tile_h - 1 - i
    v = tile_w - 1 - j
    p = x % tile_h  # a transposed tile has the other shape
    q = y % tile_w
    spare_y = h - out_h  # for answers that overlay parts of the input
    spare_x = w - out_w
    positions = {
        "end.top": (0 * y, x),
        "end.bottom": (0 * y + h - 1, x),
        "end.left": (y, 0 * x),
        "end.right": (y, 0 * x + w - 1),
        "flip.rows": (u, j),
        "flip.columns": (i, v),
        "flip.180": (u, v),
        "flip.diagonal": (p, q),
        "flip.clockwise": (tile_h - 1 - p, q),
        "flip.counterclockwise": (p, tile_w - 1 - q),
        "flip.antidiagonal": (tile_h - 1 - p, tile_w - 1 - q),
        "zoom.center": ((2 * y + 1) * tile_h // (2 * out_h), (2 * x + 1) * tile_w // (2 * out_w)),
        **{f"overlay.{k}/6": (y + spare_y * k // 6, x + spare_x * k // 6) for k in (2, 3, 4, 6)},
        "overlay.bottom": (y + spare_y, x),
        "overlay.right": (y, x + spare_x),
    }
    return gather_candidates(grid, positions)


def get_blob_features(grid: Grid, background: int, blobs: Objects) -> tuple[Features, Features]:
    """Return candidates and scalars from the blob whose box contains a cell, and the nearest."""
    y, x = np.indices(grid.shape)
    owner = blobs.labels.copy()
    for index in blobs.foreground[:MAX_GROUPS]:
        crop_window(owner, blobs.boxes[index])[:] = index
    top, left, h, w = blobs.boxes.T[:, owner]
    positions = {
        "box.flip_rows": (2 * top + h - 1 - y, x),
        "box.flip_columns": (y, 2 * left + w - 1 - x),
        "box.center": (top + h // 2, left + w // 2),
    }
    rows, columns = np.nonzero((grid != background) | (grid == background).all())
    nearest = np.hypot(np.subtract.outer(y, rows), np.subtract.outer(x, columns)).argmin(-1)
    near_y = rows[nearest]
    near_x = columns[nearest]
    positions["nearest.color"] = (near_y, near_x)
    # The largest blob is the template. It is aligned with the nearest blob's corner, or center.
    template = blobs.boxes[blobs.labels[rows, columns].min()]
    dy, dx, dh, dw = np.moveaxis(template - blobs.boxes[blobs.labels[near_y, near_x]], 2, 0)
    positions["template.corner"] = (y + dy, x + dx)
    positions["template.center"] = (y + dy + dh // 2, x + dx + dw // 2)
    candidates = gather_candidates(grid, positions)
    candidates["box.mode"] = find_group_mode(owner, np.where(grid == background, BLANK, grid), grid)
    distance = np.maximum(abs(near_y - y), abs(near_x - x))
    return candidates, {"nearest.distance": distance / 4, "nearest.odd": distance % 2}


def get_patch_features(grid: Grid, background: int, patches: Objects) -> tuple[Features, Features]:
    """Return candidates and scalars from a cell's patch, and from patches of the same shape."""
    y, x = np.indices(grid.shape)
    labels = patches.labels
    top, left, h, w = patches.boxes.T[:, labels]
    # A shape's hash is the sum of a pseudorandom number for each cell's position in its box.
    cell_hashes = np.sin((y - top) * MAX_SIDE + x - left + 1) ** 3
    shape_hashes = np.bincount(labels.ravel(), cell_hashes.ravel())
    _, shapes, shape_counts = np.unique(shape_hashes, return_inverse=True, return_counts=True)
    foreground = np.where(grid == background, BLANK, grid)
    touching = gather_colors(foreground, [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)])
    candidates = {
        "touching.color": find_group_mode(labels, touching, grid),
        "shape.color": find_group_mode(shapes[labels], foreground, grid),
    }
    scalars = {"shape.log_count": np.log(shape_counts[shapes[labels]])}
    for axis, before, length in (("row", y - top, h), ("column", x - left, w)):
        after = length - 1 - before
        values = [before == 0, after == 0, before == after, np.sign(before - after), before % 2]
        scalars |= name_features(f"patch_{axis}", "first last middle half odd", values)
    return candidates, scalars


def get_object_scalars(group: str, objects: Objects) -> Features:
    labels, sizes, boxes, foreground = objects
    top, left, h, w = boxes.T
    distinct = np.unique(sizes[foreground]) if len(foreground) else np.zeros(1)
    is_at_end = (top + h == len(labels)) | (left + w == labels.shape[1])
    by_object = {
        "log_size": np.log(sizes) / 3,
        "log_height": np.log(h) / 2,
        "log_width": np.log(w) / 2,
        "tall": h > w,
        "wide": h < w,
        "line": np.minimum(h, w) == 1,
        "smallest": sizes == distinct[0],
        "largest": sizes == distinct[-1],
        "second_largest": sizes == distinct[-2:][0],
        "odd_size": sizes % 2,
        "solid": sizes == h * w,
        "unique_size": np.bincount(sizes)[sizes] == 1,
        "at_edge": (top == 0) | (left == 0) | is_at_end,
    }
    return {f"{group}.{name}": values[labels] for name, values in by_object.items()}


def get_row_scalars(grid: Grid, background: int) -> Features:
    """Return features of each row, as arrays (h,). For the columns, pass the transposed grid."""
    before = np.arange(len(grid))
    after = before[::-1]
    counts = (grid != background).sum(1)
    return {
        **{f"is_{n}": before == n for n in (0, 1, 2)},
        **{f"is_-{n + 1}": after == n for n in (0, 1, 2)},
        "middle": before == after,
        "half": np.sign(before - after),
        "position": (before - after) / len(grid),
        "odd": before % 2,
        "odd_from_end": after % 2,
        "mod_3_is_0": before % 3 == 0,
        "mod_3_is_1": before % 3 == 1,
        "uniform": (grid == grid[:, :1]).all(1),
        "foreground": counts / 4,
        "fullest": counts == counts.max(),
    }


def get_neighbor_features(grid: Grid, background: int) -> tuple[Features, Features]:
    """Return candidates and scalars from the eight adjacent cells, and from rays through them."""
    y, x = np.indices(grid.shape)
    neighbors = gather_colors(grid, [(y + dy, x + dx) for dy, dx in DIRECTIONS])
    rays, distances = cast_rays(grid, background)
    candidates = name_features("ray", DIRECTION_NAMES, rays)
    candidates |= name_features("neighbor", DIRECTION_NAMES, neighbors)
    is_hit = rays != BLANK
    is_between = is_hit & (rays == rays[::-1])  # [::-1] is the opposite direction
    is_same = neighbors == grid
    is_foreground = (neighbors != background) & (neighbors != BLANK)
    sides = [1, 3, 4, 6]  # indices into DIRECTIONS
    # A 2x2 square of one color has a diagonal neighbor, and the two neighbors beside it.
    is_in_square = is_same[[0, 2, 5, 7]] & is_same[[1, 4, 3, 6]] & is_same[[3, 1, 6, 4]]
    scalars = name_features("closeness", DIRECTION_NAMES, is_hit / distances)
    scalars |= name_features("between", "diagonal column antidiagonal row", is_between[:4])
    scalars |= {
        "count.same_of_8": is_same.mean(0),
        "count.same_of_4": is_same[sides].mean(0),
        "count.foreground_of_8": is_foreground.mean(0),
        "count.foreground_of_4": is_foreground[sides].mean(0),
        "count.squares": is_in_square.mean(0),
    }
    return candidates, scalars


def compute_features(source: Grid, window: Window) -> tuple[Features, Features, NDArray]:
    """Return the candidate colors, the scalar features, and the groups of CellFeatures.
    If source is smaller than window, it is tiled until it covers it."""
    h, w = source.shape
    y, x = np.indices(np.maximum(source.shape, np.add(window[:2], window[2:])).tolist())
    grid = source[y % h, x % w]
    ranked = rank_colors(source)
    background = ranked[0]
    patches = find_objects(grid, background, blobs=False)
    blobs = find_objects(grid, background, blobs=True)
    in_window = np.zeros(grid.shape, bool)
    crop_window(in_window, window)[:] = True

    # Decision trees break ties by this order, so simple features come first.
    ray_candidates, ray_scalars = get_neighbor_features(grid, background)
    patch_candidates, patch_scalars = get_patch_features(grid, background, patches)
    blob_candidates, blob_scalars = get_blob_features(grid, background, blobs)
    by_rank = ranked.take([1, 2, len(ranked) - 2, len(ranked) - 1], mode="clip")
    candidates = {"cell.color": grid, "cell.background": 0 * y + background} | ray_candidates
    candidates |= name_features("frequency", "1 2 -2 -1", np.add.outer(by_rank, 0 * y))
    candidates |= get_layout_candidates(grid, source.shape, window)
    candidates |= get_symmetry_candidates(grid, background, grid)
    candidates |= patch_candidates | blob_candidates

    scalars = {"cell.in_window": in_window, "diagonal.main": y == x}
    scalars |= {"diagonal.anti": y == x[:, ::-1], "diagonal.odd": (y + x) % 2}
    scalars |= ray_scalars | patch_scalars | blob_scalars
    scalars |= get_object_scalars("patch", patches) | get_object_scalars("blob", blobs)
    for group, rows, index in (("row", grid, y), ("column", grid.T, x)):
        by_row = get_row_scalars(rows, background)
        scalars |= {f"{group}.{name}": values[index] for name, values in by_row.items()}

    color_indices = np.sort(ranked).searchsorted(grid)
    groups = np.minimum([y, x, color_indices, patches.labels, blobs.labels, 0 * y], MAX_GROUPS - 1)
    return candidates, scalars, groups


CANDIDATES, SCALARS, GROUPS = compute_features(np.zeros((1, 1), int), (0, 0, 1, 1))
