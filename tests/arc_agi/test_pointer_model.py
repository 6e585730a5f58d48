import numpy as np
import torch
from numpy.random import RandomState
from torch.testing import assert_close

from arc_agi import batches, pretrain
from arc_agi.pointer_model import PointerBlock
from model import init_weights


def test_block_reads_only_the_groups_and_neighbors_of_a_cell():
    torch.manual_seed(0)
    block = PointerBlock(12, n_group_types=1)
    x = torch.randn(1, 1, 9, 12, requires_grad=True)
    init_weights(block, 0.3)
    members = torch.eye(4)[[0, 1, 2, 2, 1, 2, 3, 3, 0]][None]
    block(x, members)[0, 0, 0].sum().backward()
    assert x.grad[0, 0].any(1).nonzero().flatten().tolist() == [0, 1, 4, 8]


def test_query_depends_on_other_pairs_only_through_the_translation():
    model = pretrain.build_model(pretrain.Config(d_model=8, device="cpu"))
    a, b, c = [(grid, grid[::-1]) for grid in RandomState(0).randint(10, size=(3, 4, 4))]

    def compute_loss(*pairs):
        pair_features = batches.extract_pair_features(batches.FeatureConfig(), pairs)
        return model.loss(batches.stack_cells([pair_features], [np.arange(10)], query_count=1))

    assert compute_loss(a, b) != compute_loss(a, c)
    assert_close(compute_loss(a, b, c), compute_loss(a, c, b))
    model.vector_length = 0
    assert compute_loss(a, b) == compute_loss(a, c)
