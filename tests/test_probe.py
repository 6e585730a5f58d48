from pathlib import Path

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import read_json, read_metrics
from torch.testing import assert_close

import data
import probe
import train
from model import GPT, gather_positions

N = 4
TASK = data.make_task(data.TaskConfig(n_entities=2 * N, vocab="used", analogy_ood_ratio=0.5))
PROMPTS = torch.tensor([[source, TASK.vocab_size - 1] for source in range(N)])
OTHER_SOURCES = torch.tensor([2, 0, 3, 1])


def create_random_gpt(n_layers=1, tied=True):
    torch.manual_seed(0)
    model = GPT(TASK.vocab_size, 16, n_layers, 2, tied, 100.0).requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.4)
    return model


def run_intervention(model, name, control=False):
    return probe.run_with_intervention(model, TASK, name, OTHER_SOURCES, control)


def test_signals_follow_their_definitions():
    model = create_random_gpt(tied=False)
    embedding = model.embedding.numpy()
    unembedding = model.unembedding.numpy()
    unit = embedding / np.linalg.norm(embedding, axis=1, keepdims=True)
    matched = [(i, i + N) for i in range(N)]
    mismatched = [(i, j + N) for i in range(N) for j in range(N) if i != j]
    held_out = [(target - N, target) for target in TASK.held_out_analogy.answers.tolist()]

    def compute_distances(x, pairs):
        return [np.sum((x[i] - x[j]) ** 2) for i, j in pairs]

    def compute_parallelism(pairs):
        offsets = [unembedding[j] - embedding[i] for i, j in pairs]
        return np.mean([offset @ unit[-1] / np.linalg.norm(offset) for offset in offsets])

    expected = {
        "energy": np.mean(compute_distances(unit, matched)),
        "energy_null": np.mean(compute_distances(unit, mismatched)),
        "energy_raw": np.sum(compute_distances(embedding, matched + [(j, i) for i, j in matched])),
        "parallelism": compute_parallelism(matched),
        "parallelism_null": compute_parallelism(mismatched),
        "parallelism_held_out": compute_parallelism(held_out),
        "parallelism_trained": compute_parallelism(set(matched) - set(held_out)),
    }
    signals = probe.compute_signals(model, TASK)
    assert {name: signals[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_attention_signal_is_from_f_to_the_source():
    model = create_random_gpt()
    model.blocks[0].attention.q_proj.weight.zero_()
    model.blocks[0].attention.q_proj.bias.zero_()
    assert probe.compute_signals(model, TASK)["attention"] == pytest.approx(0.5)  # row 0 has 1


@pytest.mark.parametrize("seed", range(5))
def test_pca_matches_covariance_eigenvectors(seed):
    points = np.random.default_rng(seed).normal(size=(12, 6)) + 5
    components = np.linalg.eigh(np.cov(points.T)).eigenvectors[:, [-1, -2]]
    expected = (points - points.mean(0)) @ components
    assert_close(probe.pca(torch.tensor(points)).numpy(), -expected * np.sign(expected[0]))


@pytest.mark.parametrize("sign", [1, -1])
def test_alignment_ignores_offsets_and_detects_mirror_images(sign):
    torch.manual_seed(0)
    shape = torch.randn(5, 8)
    entities = torch.cat([shape, 3 * sign * shape + 7])
    assert probe.compute_alignment(entities)["cosine"] == pytest.approx(sign)


def test_rank_matches_sorting_and_ties_get_the_worst_rank():
    torch.manual_seed(0)
    logits = torch.randn(3, 5, 9)
    targets = torch.randint(9, (5,))
    expected = 1 + logits.argsort(descending=True).argsort()[:, range(5), targets]
    assert probe.compute_rank(logits, targets).tolist() == expected.tolist()
    tied = torch.tensor([[2.0, 2, 0], [2, 2, 2], [torch.nan, 0, 0]])
    assert probe.compute_rank(tied, torch.zeros(3, dtype=int)).tolist() == [2, 3, 3]


def test_equal_logits_are_incorrect_everywhere(monkeypatch):
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    model = create_random_gpt(tied=False)
    model.unembedding.zero_()
    entity_0 = probe.build_atomic_facts(*PROMPTS.T, torch.zeros(N, dtype=int))  # argmax gives 0
    assert probe.score_facts(model, TASK, entity_0)["accuracy"] == 0
    assert probe.score_steering(model, entity_0, 0, 0, torch.ones(N, 16))["moved"] == 0
    assert (probe.score_targets(model(PROMPTS)[:, 1], entity_0.answers)["rank"] > 1).all()
    model.unembedding[N : 2 * N] = model.norm.bias  # the targets tie for the highest logit
    model.norm.weight.zero_()
    for scores in probe.score_intervention(model, TASK, "intact").values():
        assert scores["accuracy"] == 0


def test_wilson_interval_matches_published_value():
    interval = probe.compute_wilson_interval(torch.arange(100) < 10)
    assert [interval["low"], interval["high"]] == pytest.approx([0.0552, 0.1744], abs=1e-4)


@pytest.mark.parametrize("n_layers", [1, 3])
def test_interventions_match_equivalent_prompts_and_weights(n_layers):
    model = create_random_gpt(n_layers)
    weights = dict(model.named_parameters())
    cases = [
        ("intact", weights, PROMPTS),
        ("cut_attention", weights, PROMPTS[:, 1:]),
        ("swap_source", weights, PROMPTS[OTHER_SOURCES]),
    ]
    if n_layers == 1:  # with more layers, the source's position keeps its MLPs
        without_mlp = {name: weight * ("mlp.3" not in name) for name, weight in weights.items()}
        cases.append(("skip_mlp", without_mlp, PROMPTS))
    for name, case_weights, prompts in cases:
        expected = reference.compute_logits(case_weights, prompts, n_heads=2)[:, -1]
        assert_close(run_intervention(model, name), expected, atol=1e-4, rtol=1e-4)


def test_removed_direction_is_zero_and_control_has_the_same_norm():
    model = create_random_gpt()
    residuals = []
    model.blocks[0].mlp.register_forward_pre_hook(lambda _, args: residuals.append(args[0][:, -1]))
    for name in ("intact", "remove_functor", "remove_offset", "plain_sum"):
        run_intervention(model, name)
    run_intervention(model, "remove_functor", control=True)
    intact, without_f, without_offset, summed, control = residuals[2::3]  # after two clean passes
    table = model.embedding
    assert_close(without_f @ table[-1], torch.zeros(N))
    assert_close(without_offset @ (table[N : 2 * N] - table[:N]).mean(0), torch.zeros(N))
    assert_close(summed, table[:N] + table[-1])
    assert_close((control - intact).norm(dim=1), (without_f - intact).norm(dim=1))
    assert not torch.allclose(control, without_f, atol=1e-2)


def test_steering_the_embedding_equals_changing_the_token():
    model = create_random_gpt(n_layers=2)
    delta = model.embedding[OTHER_SOURCES] - model.embedding[:N]
    steered = probe.run_with_hooks(
        model, [PROMPTS], {"resid.0": F.pad(delta[:, None], (0, 0, 0, 1)).add}
    )
    assert_close(steered, model(PROMPTS[OTHER_SOURCES]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_shared", [False, True])
def test_cached_activations_sum_to_the_residual_stream(is_shared):
    model = create_random_gpt(n_layers=2)
    if is_shared:
        model.blocks[1] = model.blocks[0]
    tokens = TASK.train.prompts[:5]
    logits, cache = probe.run_with_cache(model, [tokens])
    assert_close(logits, model(tokens), atol=1e-4, rtol=1e-4)
    assert len(cache) == 11
    for layer, block in enumerate(model.blocks):
        added = cache[f"attn_out.{layer}"] + cache[f"mlp_out.{layer}"]
        assert_close(cache[f"resid.{layer}"] + added, cache[f"resid.{layer + 1}"])
        assert_close(
            block.attention.out_proj(cache[f"z.{layer}"].flatten(2)), cache[f"attn_out.{layer}"]
        )
        assert_close(cache[f"pattern.{layer}"].tril().sum(-1), torch.ones(5, 2, 3))
    with pytest.raises(probe.UserError, match=r"z\.2"):
        probe.run_with_hooks(model, [tokens], {"z.2": print})


def test_pattern_hook_changes_attention():
    model = create_random_gpt()
    logits = probe.run_with_hooks(
        model, [PROMPTS], {"pattern.0": lambda x: torch.eye(2).expand_as(x)}
    )
    assert_close(logits[:, 1], model(PROMPTS[:, 1:])[:, 0], atol=1e-4, rtol=1e-4)


def test_head_ablation_equals_zeroing_its_output_weights():
    model = create_random_gpt(n_layers=2)
    ablated = probe.ablate_head(model, 1, 0, PROMPTS)
    assert not torch.allclose(ablated, model(PROMPTS))
    model.blocks[1].attention.out_proj.weight[:, :8] = 0
    assert_close(ablated, model(PROMPTS))


@pytest.mark.parametrize("shape", [(7, 7), (4, 9), (9, 4)])
def test_greedy_assignment_equals_a_sorted_loop(shape):
    scores = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    expected = {2: 2}
    for row, column in sorted(np.ndindex(shape), key=lambda index: -scores[index]):
        if row not in expected and column not in expected.values():
            expected[row] = column
    assert probe.assign_greedily(scores, torch.eye(shape[1]), [2]).tolist() == [
        expected.get(row, -1) for row in range(shape[0])
    ]


def test_rotation_is_recovered_from_a_few_pinned_points():
    torch.manual_seed(0)
    right = F.normalize(torch.randn(60, 6))
    rotation = torch.linalg.matrix_exp(0.4 * (torch.ones(6, 6).triu() - torch.ones(6, 6).tril()))
    left = right @ rotation
    assert (probe.assign_greedily(left, right, []) == torch.arange(60)).float().mean() < 0.5
    assert_close(probe.rotate_onto(left, right, list(range(20))), right, atol=0.05, rtol=0)


def test_any_target_of_a_prompt_is_correct():
    task = TASK._replace(targets={(0, 8): [1, 2], (1, 9): [3], (2, 9): [4]})
    facts = data.build_facts(np.array([[0, 8, 1]] * 3), np.array([[0, 8, 9, 3]] * 2))
    logits = torch.eye(10)[[1, 2, 3, 4, 2]]
    assert probe.score_facts(lambda *_: logits, task, facts)["accuracy"] == 3 / 5


def test_large_task_is_probed_on_a_sample_and_a_read_only_run_elsewhere(run_cli, monkeypatch):
    monkeypatch.setattr(probe, "MAX_PAIRS", 6)
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    run_cli("train.py --preset wiring --n_entities 40 --epochs 1 --out_dir run")
    assert len(probe.load("run").history[0][1]) <= 12
    assert run_cli("probe.py run --out_dir figures")[0] == 0
    monkeypatch.setattr("os.access", lambda *_: False)
    exit_code, stdout, _ = run_cli("probe.py run")
    assert exit_code == 0 and "finds no middle entity" in stdout
    assert Path("figures/pca.png").exists() and Path("runs/001/pca.png").exists()
    assert not Path("run/pca.png").exists()


def test_functor_need_not_be_the_last_token():
    task = TASK._replace(names=[*TASK.names, "g"])
    model, _ = train.build(train.Config(d_model=8, device="cpu"), task)
    intact = probe.score_intervention(model, task, "intact")["held_out"]["p_target"]
    assert intact == pytest.approx(train.measure(model, task, 9)["analogy_prob"], rel=1e-5)


def test_mechanism_tests_fail_on_an_untrained_model():
    task = data.make_task(data.TaskConfig(preset="wiring"))
    torch.manual_seed(0)
    results = probe.analyze_mechanism(GPT(task.vocab_size, 64, 2, 2, True, 100.0, 0.2), task)
    assert len(results["parts"]) == 3 and len(results["middle"]) == 6
    assert all(row["moved"] < 0.25 for row in [*results["parts"].values(), *results["middle"]])
    assert abs(results["alignment"]["embedding_held_out"]["cosine"]) < 0.25


@pytest.mark.renders
def test_script_reports_on_a_trained_model(run_cli):
    run_cli("train.py --preset brief --epochs 9")
    assert run_cli("probe.py")[0] == 0
    results = read_json("runs/001/interventions.json")
    logged_prob = read_metrics("runs/001")[-1]["analogy_prob"]
    assert results["intact"]["held_out"]["p_target"] == pytest.approx(logged_prob, 1e-3)
    assert results["swap_source"]["trained"]["p_other_target"] > 0.5
    assert results["swap_source_control"]["trained"]["p_other_target"] < 0.5
    for name in ("mechanism", "pca", "interventions", "parts", "shape", "attention"):
        assert Path(f"runs/001/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_script_detects_a_block_that_skips_its_mlp(run_cli, monkeypatch):
    def forward(self, x, cos, sin, positions, layer_cache):
        attended = self.attention(self.attention_norm(x), cos, sin, positions)
        return gather_positions(x, positions) + attended

    monkeypatch.setattr("model.Block.forward", forward)
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    run_cli("train.py --n_entities 6 --d_model 8 --epochs 1")
    exit_code, _, stderr = run_cli("probe.py")
    assert exit_code == 2 and "never computes the activation mlp_out.0" in stderr


def test_two_hop_control_distinguishes_composition_from_reading_the_last_relation():
    task = data.make_task(data.TaskConfig())
    targets = {(source, relation): target for source, relation, target in task.edges.tolist()}
    by_category = {
        (source // 10, relation): target for (source, relation), target in targets.items()
    }

    def score_rule(rule):
        def model(prompts, last_positions):
            return torch.eye(21)[[rule(*prompt) for prompt in prompts.tolist()]]

        return probe.run_two_hop_control(model, task)

    assert score_rule(lambda s, r1, r2: by_category[s // 10, r2]) == (1, 1)
    accuracy, control = score_rule(lambda s, r1, r2: targets.get((targets.get((s, r1)), r2), 20))
    assert accuracy == 1 and control < 0.1


def test_script_rejects_a_missing_run(assert_rejected):
    assert_rejected("probe.py", "no run")
    assert_rejected("probe.py nowhere", "nowhere")
