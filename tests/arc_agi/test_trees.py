import numpy as np
import pytest
from numpy.random import RandomState

from arc_agi import solver, trees


def solve(rule, seed=0, without=""):
    """Return the top answer to a new grid, the expected answer, the fit and the tree's text."""
    rng = RandomState(seed)
    grids = [rng.randint(-6, 10, rng.randint(5, 9, 2)).clip(min=0) for _ in range(4)]
    query = grids.pop()
    examples = [(grid, rule(grid)) for grid in grids]
    (predictions,), fit, text = trees.solve_with_trees(examples, [query], 8, without, rng)
    assert sum(weight for _, weight in predictions) == pytest.approx(1)
    return solver.count_votes(predictions)[0][0], rule(query).tolist(), fit, text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "rule",
    [
        np.transpose,
        lambda g: g.repeat(2, 0).repeat(2, 1),
        lambda g: np.where(g == 0, g[:, ::-1], g),
        lambda g: np.hstack([g, g[:, ::-1]]),
    ],
)
def test_trees_generalize_to_a_new_grid(rule, seed):
    answer, expected, fit, _ = solve(rule, seed)
    assert (answer, fit) == (expected, 1)


def test_text_names_the_rule_and_an_omitted_group_is_not_used():
    assert solve(np.flipud)[3] == "flip.rows"
    assert "flip.rows" not in solve(np.flipud, without="flip")[3].replace("box.flip", "")
    text = solve(lambda g: np.where(np.indices(g.shape)[0] == 1, 4, g))[3]
    assert text == "(if row.is_1 >= 1 then 4 else cell.color)"


def test_random_outputs_are_not_fitted():
    assert solve(lambda g: RandomState(g.sum()).randint(10, size=g.shape))[2] == 0


def test_code_length_matches_the_entropy():
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    lengths = trees.compute_code_length(np.array([8, 8]), np.array([6, 8]))
    assert lengths == pytest.approx([8 * entropy + 2, 0], abs=1e-6)
