import copy
import math

import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import probe
from erd import ERD
from model import (
    GPT,
    Attention,
    Bag,
    Block,
    apply_rotary_emb,
    compute_attention,
    generate,
    precompute_rope,
)
from support.device import create_autocast

VOCAB_SIZE = 30


def create_random_gpt(n_layers=2, n_heads=2, tied=True, model_class=GPT, d_model=24):
    """Perturb every parameter: initial ones and zeros would hide a misplaced norm or bias."""
    torch.manual_seed(n_layers)
    model = model_class(VOCAB_SIZE, d_model, n_layers, n_heads, tied, 100.0, init_std=0.4)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def generate_without_cache(compute_logits, tokens, count):
    for _ in range(count):
        tokens = torch.cat([tokens, compute_logits(tokens)[:, -1:].argmax(-1)], dim=1)
    return tokens[:, -count:]


@pytest.mark.parametrize("n_layers, n_heads, tied", [(1, 1, True), (2, 3, False), (3, 2, True)])
@pytest.mark.parametrize("one_position", [False, True])
def test_logits_and_gradients_match_reference(n_layers, n_heads, tied, one_position):
    model = create_random_gpt(n_layers, n_heads, tied)
    weights = reference.copy_weights(model)
    tokens, targets = torch.randint(VOCAB_SIZE, (2, 9, 7))
    expected = reference.compute_logits(weights, tokens, n_heads)
    output_positions = []
    if one_position:
        output_positions = [torch.arange(9) % 7]
        expected = expected[range(9), output_positions[0]]
        targets = targets[:, 0]
    assert_close(model(tokens, *output_positions), expected, atol=1e-4, rtol=1e-4)
    model.loss((tokens, targets, *output_positions)).backward()
    F.cross_entropy(expected.reshape(-1, VOCAB_SIZE), targets.flatten()).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, weights[name].grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fused", "manual"])
def test_one_alibi_edit_changes_loss_generation_and_probed_attention(dtype):
    source = (ROOT / "model.py").read_text()
    old_line = "bias = q.new_zeros(1, n_keys)"
    new_line = "bias = (-2.0 * (query_positions - key_positions).abs()).to(q.dtype)"
    assert source.count(old_line) == 1
    namespace = {"__name__": "forked_model"}
    exec(source.replace(old_line, new_line), namespace)
    original = create_random_gpt()
    forked = create_random_gpt(model_class=namespace["GPT"])
    tokens, targets = torch.randint(VOCAB_SIZE, (2, 9, 7))
    last_batch = (tokens, targets[:, 0], torch.arange(9) % 7)

    def observe_model(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            losses = [model.loss((tokens, targets)), model.loss(last_batch)]
            return [*losses, generate(model, tokens, 6), probe.get_attention_weights(model, tokens)]

    for before, after in zip(observe_model(original), observe_model(forked), strict=True):
        assert not torch.allclose(before.float(), after.float(), rtol=1e-3)

    def compute_expected(tokens):
        return reference.compute_logits(reference.copy_weights(forked), tokens, 2, alibi_slope=2)

    expected = compute_expected(tokens)
    assert_close(forked(tokens), expected, atol=1e-4, rtol=1e-4)
    assert_close(
        forked(tokens, last_batch[2]), expected[range(9), last_batch[2]], atol=1e-4, rtol=1e-4
    )
    assert torch.equal(
        generate(forked, tokens, 6), generate_without_cache(compute_expected, tokens, 6)
    )


class LossWrapper(torch.nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model = model
        self.batch = batch

    def forward(self):
        return self.model.loss(self.batch)


def test_func_grad_matches_backward():
    model = create_random_gpt()
    wrapper = LossWrapper(model, tuple(torch.randint(VOCAB_SIZE, (2, 9, 7))))
    parameters = dict(wrapper.named_parameters())
    gradients = torch.func.grad(lambda x: torch.func.functional_call(wrapper, x, ()))(parameters)
    wrapper().backward()
    assert_close(gradients, {name: parameter.grad for name, parameter in parameters.items()})


def test_second_derivative_matches_finite_differences():
    """The vocabulary has the default task's size."""
    torch.manual_seed(0)
    model = GPT(10_021, 16, 2, 2, True, 100.0, init_std=0.3).double()
    batch = (torch.randint(20, (16, 3)), torch.randint(20, (16,)), torch.randint(3, (16,)))
    parameters = list(model.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]

    def compute_gradient(distance):
        shifted = copy.deepcopy(model)
        for parameter, delta in zip(shifted.parameters(), direction, strict=True):
            parameter.data += distance * delta
        gradients = torch.autograd.grad(shifted.loss(batch), list(shifted.parameters()))
        return torch.nn.utils.parameters_to_vector(gradients)

    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused kernels have no second derivative
        gradients = torch.autograd.grad(model.loss(batch), parameters, create_graph=True)
        products = torch.autograd.grad(gradients, parameters, direction)
    expected = (compute_gradient(1e-6) - compute_gradient(-1e-6)) / 2e-6
    error = torch.cat([product.flatten() for product in products]) - expected
    assert error.norm() < 1e-6 * expected.norm()


def test_shared_block_matches_separate_copies():
    shared = create_random_gpt()
    shared.blocks[0] = shared.blocks[1]
    separate = copy.deepcopy(shared)
    separate.blocks[0] = copy.deepcopy(separate.blocks[1])
    tokens = torch.randint(VOCAB_SIZE, (9, 7))
    positions = torch.arange(9) % 7
    delta = torch.randn(9, 7, 24)
    expected = reference.compute_logits(separate.state_dict(), tokens, 2)[range(9), positions]
    assert_close(shared(tokens, positions), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(generate(shared, tokens, 6), generate_without_cache(separate, tokens, 6))
    for observe in (
        lambda model: probe.get_attention_weights(model, tokens),
        lambda model: probe.compute_logit_lens(model, tokens, positions),
        lambda model: probe.run_with_hooks(model, [tokens], {"resid.0": delta.add}),
    ):
        assert_close(observe(shared), observe(separate))


@pytest.mark.parametrize("causal", [True, False])
def test_returned_weights_reproduce_attention_output(causal):
    torch.manual_seed(0)
    attention = Attention(16, 2, causal)
    x = torch.randn(3, 5, 16)
    rope = precompute_rope(torch.arange(5), 8, 100)
    weights = attention(x, *rope, return_weights=True)
    _, v = attention.compute_kv(x, *rope)
    expected = attention.out_proj((weights @ v).transpose(1, 2).flatten(2))
    assert_close(attention(x, *rope), expected)
    assert_close(weights.sum(-1), torch.ones(3, 2, 5))
    assert weights.triu(1).any() != causal
    positions = torch.tensor([4, 0, 2])
    assert_close(attention(x, *rope, positions)[:, 0], expected[range(3), positions])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.03), (torch.float32, 1e-5)])
def test_both_attention_forms_match_pytorch(causal, dtype, tolerance):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 5, 2, 90, 8).to(dtype)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    actual = compute_attention(q, k, v, torch.arange(90)[:, None], causal)
    assert_close(actual.float(), expected, atol=tolerance, rtol=0)


def test_rope_matches_complex_rotation_and_depends_only_on_distance():
    torch.manual_seed(0)
    rope = precompute_rope(torch.arange(6), 8, 100)
    q, k = torch.randn(2, 1, 8).repeat(1, 6, 1)
    angles = torch.outer(torch.arange(6), 100 ** -(torch.arange(4) / 4))
    expected = torch.view_as_complex(q.view(6, 4, 2)) * (1j * angles).exp()
    assert_close(apply_rotary_emb(q, *rope), torch.view_as_real(expected).flatten(1))
    scores = apply_rotary_emb(q, *rope) @ apply_rotary_emb(k, *rope).T
    assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert len(scores[0].unique()) == 6


def test_non_causal_block_is_permutation_equivariant():
    torch.manual_seed(0)
    cos, sin = precompute_rope(torch.arange(12), 16, 100)
    block = Block(16, 1, causal=False)
    x = torch.randn(2, 12, 16)
    order = torch.randperm(12)
    assert_close(block(x[:, order], cos[order], sin[order]), block(x, cos, sin)[:, order])
    assert not torch.allclose(block(x, cos[order], sin[order]), block(x, cos, sin), atol=1e-3)


def test_cached_generation_matches_uncached():
    model = create_random_gpt(tied=False)
    tokens = torch.randint(VOCAB_SIZE, (4, 5))
    expected = generate_without_cache(model, tokens, 6)
    assert len(expected.unique()) > 5
    assert torch.equal(generate(model, tokens, 6), expected)
    assert torch.equal(generate(model, tokens, 6, temperature=5, top_k=1), expected)


def test_sampling_follows_temperature_and_top_k():
    torch.manual_seed(0)
    logits = torch.tensor([1.0, 3, 2, 0]).expand(20_000, 1, 4)
    prompts = torch.zeros(20_000, 1)
    tokens = generate(lambda _, kv_cache: logits, prompts, 1, temperature=0.5, top_k=2)
    frequencies = tokens.flatten().bincount(minlength=4) / 20_000
    expected = [0, 1 / (1 + math.exp(-2)), 1 / (1 + math.exp(2)), 0]
    assert frequencies.tolist() == pytest.approx(expected, abs=0.01)


def test_ignored_targets_count_as_zero_loss():
    model = create_random_gpt()
    tokens, targets = torch.randint(VOCAB_SIZE, (2, 9, 7))
    targets[::3] = -100
    expected = F.cross_entropy(model(tokens).mT, targets, reduction="sum") / 63
    assert_close(model.loss((tokens, targets)), expected)


def test_bag_is_an_unordered_sum():
    torch.manual_seed(0)
    bag = Bag(9, 4, 0, 1, True, 100.0)
    tokens = torch.tensor([[1, 2, 3], [3, 1, 2], [4, 5, 0]])
    table = bag.embedding
    sums = torch.stack([table[1:4].sum(0), table[1:4].sum(0), table[4:6].sum(0)])
    assert_close(bag(tokens, torch.tensor([2, 2, 1])), F.layer_norm(sums, [4]) @ table.T)


@pytest.mark.parametrize("is_erd", [False, True])
def test_loss_compiles_to_one_graph_for_any_batch_shape(is_erd):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = ERD(8, 1, 1, 1, 3, False, False, False) if is_erd else create_random_gpt(1)
    compiled = torch.compile(model.loss, backend=record_graph, fullgraph=True)
    for n in (5, 6, 9, 17):
        batch = tuple(torch.randint(10, (2, n, 2, n + 1, n + 2) if is_erd else (2, n, n + 1)))
        assert_close(compiled(batch), model.loss(batch))
    assert len(graphs) == 2  # one for the first shape, and one with dynamic shapes


def test_script_prints_shapes_and_parameter_count(run_cli):
    _, stdout, _ = run_cli("model.py")
    block_size = 12 * 128**2 + 13 * 128
    assert "(10021, 128)" in stdout
    assert f"{10_021 * 128 + block_size + 2 * 128:,} parameters" in stdout


@pytest.mark.cuda
@pytest.mark.parametrize("one_position", [False, True])
def test_cuda_attention_uses_a_fused_kernel(one_position):
    model = create_random_gpt(d_model=64).cuda()
    tokens, targets = torch.randint(VOCAB_SIZE, (2, 9, 7)).cuda()
    batch = (tokens, targets[:, 0], targets[:, 1] % 7) if one_position else (tokens, targets)
    expected = model.loss(batch)
    # A T4 has no bfloat16 kernels, so create_autocast leaves it in float32.
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), create_autocast(tokens.device, True):
        loss = model.loss(batch)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.05)
    assert model.embedding.grad.isfinite().all()
