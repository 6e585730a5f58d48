import numpy as np
import torch
from numpy.random import RandomState

import data
import erd
from arc_agi import solver


def test_votes_are_summed_and_distinguish_shapes():
    grids = [np.array(grid) for grid in ([[1, 1]], [[1], [1]], [[1], [1]])]
    assert solver.count_votes((grid, 1) for grid in grids) == [([[1], [1]], 2), ([[1, 1]], 1)]


def test_test_time_training_lowers_the_loss():
    model = erd.build_model(erd.Config(d_model=16, decoder_layers=1, device="cpu"))
    batch = data.sample_tasks([np.flipud], 3, RandomState(0))
    initial_loss = model.loss(batch)
    config = solver.SolverConfig(ttt_steps=40, ttt_lr=0.02, ttt_optimizer="muon")
    solver.adapt_model(model, lambda: batch, config)
    assert model.loss(batch) < 0.2 * initial_loss


def test_transformer_prediction_inverts_the_augmentation():
    class UpscalingModel(torch.nn.Linear):
        def predict(self, inputs, outputs, queries):
            grid = data.unpad_grid(queries[0].numpy()).repeat(2, 0).repeat(2, 1)
            return data.pad_grids([grid], *queries.shape[1:])

    rng = RandomState(0)
    query = np.arange(10).reshape(2, 5)
    examples = [(np.ones((1, 2), int), np.ones((2, 4), int))]
    for _ in range(20):
        augmentation = data.Augmentation.sample(rng)
        predicted = solver.predict_grid(UpscalingModel(1, 1), examples, query, augmentation)
        assert np.array_equal(predicted, query.repeat(2, 0).repeat(2, 1))


def test_pointer_prediction_inverts_the_augmentation():
    class CopyingModel:
        gate_offset = torch.zeros(1)

        def compute_translation(self, inputs, outputs):
            return torch.zeros(1, 1)

        def apply_translation(self, cells, translations):
            return cells[0][..., 0]

    query = np.arange(10).reshape(2, 5)
    examples = [(np.eye(1, 2, dtype=int), np.eye(2, 4, dtype=int))]
    task = solver.AugmentedTask(examples, solver.SolverConfig(augment="both"), RandomState(0))
    predicted = task.predict_grids(CopyingModel(), query, 20)
    assert np.array_equal(predicted, [np.tile(query, (2, 2))] * 20)
