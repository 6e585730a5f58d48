import copy
import itertools

import pytest
import torch

import train
from model import GPT
from support.optimizers import create_optimizer, make_lr_schedule, orthogonalize


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (16, 16)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_values(shape):
    torch.manual_seed(0)
    scales = torch.tensor([1e-4, 1, 1e4])[:, None, None]
    x = scales * torch.randn(3, *shape, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    diagonalized = u.mT @ orthogonalize(x) @ vh.mT
    values = diagonalized.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(diagonalized, torch.diag_embed(values))
    assert (values[s > 0.01 * s[:, :1]] - 1).abs().max() < 0.35


def test_muon_matches_pytorchs():
    torch.manual_seed(0)
    initial = GPT(20, 16, 2, 2, True, 100)
    batch = tuple(torch.randint(20, (2, 32, 9)))
    actual = copy.deepcopy(initial)
    optimizer = create_optimizer("muon", actual, weight_decay=0.5, amp=False)
    list(train.fit(actual, optimizer, [batch] * 4, lambda _: 0.003))

    expected = copy.deepcopy(initial)
    matrices = {param for param in expected.blocks.parameters() if param.ndim == 2}
    others = [param for param in expected.parameters() if param not in matrices]
    muon = torch.optim.Muon(list(matrices), 0.003, 0.5, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, 0.003, (0.9, 0.95), weight_decay=0.5)
    for _ in range(4):
        expected.zero_grad()
        expected.loss(batch).backward()
        muon.step()
        adamw.step()
    for name, param in expected.named_parameters():
        if param.ndim == 2:  # the tolerance is for torch.optim.Muon's bfloat16
            update = param - initial.get_parameter(name)
            assert (actual.get_parameter(name) - param).norm() < 0.1 * update.norm(), name


def test_lr_schedules_have_the_documented_values():
    cosine = make_lr_schedule(6e-4, 100, 1100, cosine=True)
    assert list(map(cosine, (50, 100, 600, 1100))) == pytest.approx([3e-4, 6e-4, 3.3e-4, 6e-5])
    linear = make_lr_schedule(6e-4, 100, 1100)
    assert list(map(linear, (50, 700, 936, 1101))) == pytest.approx([3e-4, 6e-4, 3e-4, 0])
    assert list(map(make_lr_schedule(1, 4), (1, 4, 10**9))) == [0.25, 1, 1]


def test_lr_is_continuous_when_decay_starts_during_warmup():
    rates = map(make_lr_schedule(1, 200, 220), range(1, 222))
    assert max(abs(before - after) for before, after in itertools.pairwise(rates)) < 0.02
