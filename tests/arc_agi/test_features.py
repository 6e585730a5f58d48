import zlib

import numpy as np
import pytest
from numpy.random import RandomState

import data
from arc_agi import batches, features, windows
from data import BLANK
from support import migrations


def make_random_grid(rng):
    return rng.randint(-rng.randint(6), 4, rng.randint(1, 12, 2)).clip(min=0)


@pytest.fixture(params=range(10))
def grid_and_cell(request):
    rng = RandomState(request.param)
    grid = make_random_grid(rng)
    return grid, tuple(rng.randint(grid.shape).tolist())


def flood_fill(grid, start, is_connected):
    visited = {start}
    stack = [start]
    while stack:
        a = stack.pop()
        for b in np.ndindex(grid.shape):
            is_adjacent = max(abs(a[0] - b[0]), abs(a[1] - b[1])) == 1
            if b not in visited and is_adjacent and is_connected(a, b):
                visited.add(b)
                stack.append(b)
    return np.array(sorted(visited))


def test_objects_match_flood_fill(grid_and_cell):
    grid, cell = grid_and_cell

    def is_same_patch(a, b):
        return grid[a] == grid[b] and (a[0] == b[0] or a[1] == b[1])

    def is_same_blob(a, b):
        return (grid[a] and grid[b]) or is_same_patch(a, b)

    for blobs, is_connected in ((False, is_same_patch), (True, is_same_blob)):
        labels, sizes, boxes, _ = features.find_objects(grid, 0, blobs)
        label = labels[cell]
        expected = flood_fill(grid, cell, is_connected)
        assert np.array_equal(np.argwhere(labels == label), expected)
        assert sizes[label] == len(expected)
        assert boxes[label].tolist() == [*expected.min(0), *np.ptp(expected, axis=0) + 1]


def test_rays_match_a_loop(grid_and_cell):
    grid, cell = grid_and_cell
    colors, distances = features.cast_rays(grid, 0)
    cells = set(np.ndindex(grid.shape))
    for index, direction in enumerate(features.DIRECTIONS):
        position = cell + direction
        while tuple(position) in cells and grid[*position] in (0, grid[cell]):
            position += direction
        assert colors[index][cell] == (grid[*position] if tuple(position) in cells else BLANK)
        assert distances[index][cell] == abs(position - cell).max()


def test_group_modes_match_a_loop(grid_and_cell):
    grid, cell = grid_and_cell
    mode = features.find_group_mode(np.indices(grid.shape)[0], grid, grid)
    row = sorted(color for color in grid[cell[0]].tolist() if color != grid[cell])
    assert mode[cell] == max(row, key=row.count, default=BLANK)


def test_named_features_match_hand_computed_values():
    grid = np.array([[1, 2, 0, 0, 0, 0], [3, 3, 0, 4, 0, 0], [0] * 6, [5, 5, 0, 0, 0, 0]])
    candidates, scalars, _ = features.compute_features(grid, (0, 0, 4, 6))
    assert candidates["flip.rows"].tolist() == grid[::-1].tolist()
    assert candidates["end.left"][1, 5] == candidates["ray.left"][1, 3] == 3
    assert candidates["nearest.color"][0, 5] == 4
    assert candidates["template.corner"][1:3, 3:5].tolist() == [[1, 2], [3, 3]]
    assert candidates["shape.color"][3, 0] == 3
    assert scalars["shape.log_count"][1, 3] == pytest.approx(np.log(3))
    assert scalars["nearest.distance"][0, 5] == 2 / 4
    assert scalars["blob.largest"][:2, :4].tolist() == [[1, 1, 0, 0], [1, 1, 0, 0]]
    assert scalars["count.foreground_of_8"][2, 1] == 4 / 8
    assert scalars["row.fullest"][:, 0].tolist() == [0, 1, 0, 0]


def test_patches_have_one_shape_only_if_their_cells_coincide(grid_and_cell):
    grid, cell = grid_and_cell
    patches = features.find_objects(grid, 0, blobs=False)
    cells = [np.argwhere(patches.labels == label) for label in range(len(patches.sizes))]
    shapes = [(positions - positions.min(0)).tolist() for positions in cells]
    _, scalars = features.get_patch_features(grid, 0, patches)
    expected = shapes.count(shapes[patches.labels[cell]])
    assert scalars["shape.log_count"][cell] == pytest.approx(np.log(expected))


def test_retired_features_equal_those_of_version_0_6():
    """The CRC is of the arrays that version 0.6.0 extracts from these grids."""
    config = batches.FeatureConfig(candidates=migrations.CANDIDATES, scalars=migrations.SCALARS)
    rng = RandomState(0)
    crc = 0
    for _ in range(20):
        window = (0, 0, *rng.randint(1, 12, 2))
        for array in batches.extract_cell_features(config, make_random_grid(rng), window):
            crc = zlib.crc32((array * 100.0).round().astype(np.int32).tobytes(), crc)
    assert crc == 1721056582


SIZE_RULES = {
    "same": lambda g: g,
    "tiled": lambda g: np.tile(g, (2, 1)),
    "constant": lambda g: np.ones((2, 3), int),
    "padded": lambda g: np.pad(g, 1),
    "transposed": lambda g: g.T,
    "linear": lambda g: np.ones(2 * np.array(g.shape) - 1, int),
    "cropped": lambda g: g[np.ix_((g == 7).sum(1) == 2, (g == 7).sum(0) == 2)],
}


@pytest.mark.parametrize("rule", SIZE_RULES)
def test_window_has_the_shape_of_the_answer(rule):
    rng = RandomState(0)
    pairs = []
    for shape in ((2, 3), (4, 2), (3, 5), (5, 4)):
        framed = np.pad(rng.randint(1, 4, shape), 1, constant_values=7)
        grid = np.pad(framed, rng.randint(1, 3, (2, 2)))
        pairs.append((grid, SIZE_RULES[rule](grid)))
    query, answer = pairs.pop()
    window = windows.fit_window_rule(pairs)(query)
    assert window[2:] == answer.shape
    if rule == "cropped":
        assert np.array_equal(features.crop_window(query, window), answer)


@pytest.mark.parametrize("seed", range(30))
def test_stacked_features_contain_every_input_and_output(seed):
    rng = RandomState(seed)
    examples = [(make_random_grid(rng), make_random_grid(rng)) for _ in range(rng.randint(1, 4))]
    colors = rng.permutation(10)
    pair_features = batches.extract_pair_features(batches.FeatureConfig(), examples)
    inputs, outputs, *cells = batches.stack_cells([pair_features], [colors], 9)
    assert all(x.isfinite().all() for x in cells)
    find_window = windows.fit_window_rule(examples)
    for index, (before, after) in enumerate(examples):
        stacked_input = features.crop_window(inputs[0, index], (0, 0, *before.shape))
        assert np.array_equal(stacked_input, colors[before])
        stacked_output = features.crop_window(outputs[0, index].numpy(), find_window(before))
        assert np.array_equal(data.unpad_grid(stacked_output), colors[after])


def test_free_colors_exclude_those_that_the_rule_may_depend_on():
    examples = [([[0, 1, 2]], [[0, 3, 2]]), ([[1, 4, 5]], [[6, 4, 4]])]
    assert batches.find_free_colors(examples).tolist() == [2, 4, 5, 7, 8, 9]
    with_common = batches.find_free_colors(examples, include_common=True)
    assert with_common.tolist() == [1, 2, 4, 5, 7, 8, 9]
