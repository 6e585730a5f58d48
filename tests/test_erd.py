from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import read_json
from numpy.random import RandomState
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import data
import erd
import probe
import sweep
import train
from data import BLANK
from model import init_weights
from support import optimizers, runs

SMALL = dict(d_model=16, n_heads=2, encoder_layers=1, decoder_layers=1, device="cpu")
COMMAND = "erd.py --steps 2 " + " ".join(f"--{k} {v}" for k, v in SMALL.items())
VARIANTS = [
    {},
    {"patch": 3, "translation": "mean", "positions": "2d"},
    {"decoder": "autoregressive"},
    {"decoder": "autoregressive", "translation": "tokenwise", "positions": "1d"},
]
CANVAS_SHAPE = torch.Size(data.CANVAS)
SPLIT = data.split_rules(0)


@pytest.fixture(autouse=True)
def shrink_evaluation(monkeypatch):
    monkeypatch.setattr(erd, "TEST_TASK_COUNT", 12)


def build_model(**flags):
    model = erd.build_model(erd.Config(**SMALL | flags))
    init_weights(model, 0.3)  # large enough for every input to affect the prediction
    return model


def sample_tasks(pair_count=4, seed=0):
    return data.sample_tasks(SPLIT.trained[:6], pair_count, RandomState(seed))


def compute_logits(model, translated, targets):
    """Return an ERD's logits, with teacher forcing if it is autoregressive."""
    if not model.autoregressive:
        return model.decode(translated, CANVAS_SHAPE)
    decode = model.build_autoregressive_decoder(translated, CANVAS_SHAPE)
    return decode(F.pad(targets, (1, -1), value=BLANK), {})


# Rules and augmentations


@pytest.mark.parametrize(
    "parts, expected",
    [
        (("shadow", 8, "stay"), [[1, 0, 3], [8, 2, 8], [4, 8, 0]]),
        (("frame", 5, "crop right"), [[5, 5], [5, 2], [5, 5]]),
        (("diagonal", 6, "crop top"), [[6, 2, 0], [4, 6, 0]]),
        (("3s and 4s", 7, "shift down"), [[0, 0, 7], [1, 0, 3], [7, 2, 0]]),
        (("column 0", 9, "pad bottom"), [[9, 0, 3], [9, 2, 0], [9, 0, 0], [0, 0, 0]]),
    ],
)
def test_rules_match_hand_computed_outputs(parts, expected):
    grid = np.array([[1, 0, 3], [0, 2, 0], [4, 0, 0]])
    assert data.PaintRule(*parts)(grid).tolist() == expected
    assert grid.tolist() == [[1, 0, 3], [0, 2, 0], [4, 0, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_a_fifth_of_each_kind_is_held_out_and_has_a_trained_analogy(seed):
    split = data.split_rules(seed)
    assert len(set(split.trained)) == 160
    for kind, part in [("region, color", "color"), ("region, move", "move")]:
        trained = {(rule.region, getattr(rule, part)) for rule in split.trained}
        held_out = {(rule.region, getattr(rule, part)) for rule in split.held_out[kind]}
        assert (len(trained), len(held_out), len(trained | held_out)) == (40, 10, 50)
        for d in split.held_out[kind]:
            a, b, c = split.find_analogy(d)
            assert {a, b, c} <= set(split.trained)
            assert (b.region, c.region, c[1:], b[1:]) == (a.region, d.region, a[1:], d[1:])
    assert {rule.move for rule in split.held_out["region, move"]} == data.MOVES.keys() - {"stay"}


@pytest.mark.parametrize("seed", range(2))
def test_no_trained_rule_gives_the_outputs_of_a_held_out_rule(seed):
    evaluator = erd.Evaluator(None, erd.Config(seed=seed, device="cpu"), 300)
    trained = [*evaluator.split.trained, *data.SHUFFLES.values()]
    for rules in evaluator.split.held_out.values():
        inputs, outputs = evaluator.sample_tasks(rules)
        queries = [data.unpad_grid(canvas) for canvas in inputs[:, 0].numpy()]
        predicted = [data.pad_grids(list(map(rule, queries)), *CANVAS_SHAPE) for rule in trained]
        is_equal = (torch.stack(predicted) == outputs[:, 0]).flatten(2).all(2)
        assert not is_equal.view(len(trained), -1, len(rules)).all(1).any()
        # Even a choice of the best trained rule for each query gets few right.
        assert is_equal.any(0).float().mean() < 0.1


def test_augmentations_are_invertible_and_cover_the_eight_symmetries():
    rng = RandomState(0)
    grid = np.arange(10).reshape(2, 5)
    for _ in range(50):
        augmentation = data.Augmentation.sample(rng)
        assert np.array_equal(augmentation.restore_grid(augmentation.transform_grid(grid)), grid)
        assert augmentation.colors[0] == 0
    rotated = {
        str(data.Augmentation.sample(rng, recolor=False).transform_grid(grid)) for _ in range(200)
    }
    assert len(rotated) == 8


# The models


def test_2d_rope_depends_only_on_the_offset():
    _, cos, sin = build_model().encode_positions(4, 5)
    rotations = torch.complex(cos, sin).view(4, 5, -1)
    assert_close(rotations[3, 4] / rotations[2, 2], rotations[1, 2] / rotations[0, 0])
    assert not torch.allclose(rotations[1, 0], rotations[0, 1])


def test_translation_is_the_least_squares_fit_of_separately_encoded_grids():
    model = build_model(translation="mean")
    inputs, outputs = sample_tasks()
    deltas = [
        model.encode(after[None])[0] - model.encode(before[None])[0]
        for before, after in zip(inputs[0], outputs[0], strict=True)
    ]
    expected = torch.linalg.lstsq(torch.ones(4 * 30, 1), torch.cat(deltas)).solution
    assert_close(model.compute_translation(inputs, outputs)[0], expected, atol=1e-4, rtol=1e-4)


def test_only_absolute_pooling_distinguishes_a_permutation_of_cells_from_no_change():
    before = torch.randn(1, 1, 30, 16, generator=torch.manual_seed(0))
    for translation in ("mean", "absolute"):
        model = build_model(translation=translation)
        deltas = [model.compute_deltas(before, after) for after in (before, before.flip(2))]
        assert torch.allclose(*deltas, atol=1e-5) == (translation == "mean")


def test_edge_embeddings_are_indexed_by_the_distances_to_the_bottom_and_right():
    model = build_model()
    indices = []
    model.edge_embedding.register_forward_pre_hook(lambda _, args: indices.append(args[0] // 2))
    model.encode(data.pad_grids([np.zeros((2, 2))], 2, 3))
    assert torch.cat(indices).tolist() == [[2, 2, 0, 1, 1, 0], [2, 1, 0, 2, 1, 0]]


@pytest.mark.parametrize("flags", VARIANTS)
@pytest.mark.parametrize("example_count", [1, 2, 8])
def test_prediction_depends_on_the_examples_but_not_on_their_order(flags, example_count):
    model = build_model(**flags)
    inputs, outputs = sample_tasks(example_count)
    queries = sample_tasks(1, seed=1)[0][:, 0]
    order = torch.randperm(example_count)
    predicted = model.predict(inputs, outputs, queries)
    assert torch.equal(predicted, model.predict(inputs[:, order], outputs[:, order], queries))
    assert not torch.equal(predicted, model.predict(inputs, outputs.roll(1, 0), queries))


@pytest.mark.parametrize("flags", VARIANTS)
def test_loss_leaves_each_query_out_of_its_translation(flags):
    model = build_model(**flags)
    inputs, outputs = sample_tasks()
    losses = []
    for query in range(4):
        others = [index for index in range(4) if index != query]
        targets = outputs[:, query].flatten(1)
        translation = model.compute_translation(inputs[:, others], outputs[:, others])
        logits = compute_logits(model, model.encode(inputs[:, query]) + translation, targets)
        losses.append(F.cross_entropy(logits.mT, targets))
    assert_close(model.loss((inputs, outputs)), torch.stack(losses).mean())


def test_autoregressive_prediction_is_the_argmax_under_teacher_forcing():
    model = build_model(decoder="autoregressive", decoder_layers=2, translation="mean")
    examples = sample_tasks()
    queries = sample_tasks(1, seed=1)[0][:, 0]
    predicted = model.predict(*examples, queries).flatten(1)
    translated = model.encode(queries) + model.compute_translation(*examples)
    assert torch.equal(compute_logits(model, translated, predicted).argmax(-1), predicted)
    assert len(predicted.unique()) > 2


def test_baseline_prediction_is_the_argmax_under_teacher_forcing():
    model = build_model(model="gpt")
    inputs, outputs = sample_tasks()
    predicted = model.predict(inputs[:, :-1], outputs[:, :-1], inputs[:, -1])
    outputs[:, -1] = predicted
    logits = model.gpt(model.tokenize_grids(inputs, outputs).flatten(1))
    assert torch.equal(logits[:, -31:-1, : BLANK + 1].argmax(-1), predicted.flatten(1))


# Training


@pytest.mark.parametrize("flags", [*VARIANTS, {"model": "gpt"}])
def test_fit_matches_a_step_of_pytorch_adamw(flags):
    """A convolution's gradient has another memory layout than its weight."""
    model = build_model(**flags)
    reference = build_model(**flags)
    batch = sample_tasks()
    optimizer = optimizers.create_optimizer("adamw", model, weight_decay=0, amp=False)
    list(train.fit(model, optimizer, [batch], lambda _: 0.01, amp=False))
    reference.loss(batch).backward()
    torch.optim.AdamW(reference.parameters(), 0.01, weight_decay=0).step()
    assert_close(model.state_dict(), reference.state_dict())


def test_ablations_have_equal_flops():
    batch = tuple(grids[:1] for grids in sample_tasks())
    flop_counts = []
    for flags in sweep.expand_grid(sweep.ERD["ablation"]):
        config = erd.Config(device="cpu", **flags)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            erd.build_model(config).loss(batch).backward()
        flop_counts.append(config.steps * counter.get_total_flops())
    assert len(flop_counts) == 6
    flop_counts[0] /= 4  # the poster gives its GPT four times the compute
    assert max(flop_counts) < 1.01 * min(flop_counts), flop_counts


def test_model_learns_three_rules():
    rules = [("background", 5, "stay"), ("foreground", 7, "stay"), ("row 1", 5, "crop right")]
    rules = [data.PaintRule(*parts) for parts in rules]
    config = erd.Config(**SMALL | dict(d_model=32, steps=150))
    model = erd.build_model(config)
    optimizer = optimizers.create_optimizer("muon", model, 0, config.amp)
    with runs.Run(config, model, optimizer, config.steps, sample_tasks(), 0) as run:
        steps = erd.create_step_iterator(run, lambda rng: data.sample_tasks(rules, 3, rng), 0.5)
        assert list(steps)[-1] == config.steps
    evaluator = erd.Evaluator(model, config, 60)
    assert evaluator.score_rules(rules) > 0.9
    assert evaluator.score_rules(rules, shift=1) == 0


def test_training_draws_only_the_first_n_rules_and_the_shuffles(monkeypatch):
    drawn = set()
    sample_tasks = data.sample_tasks

    def record_rules(rules, *args):
        drawn.update(rules)
        return sample_tasks(rules, *args)

    monkeypatch.setattr(data, "sample_tasks", record_rules)
    monkeypatch.setattr(erd.Evaluator, "compute_metrics", lambda *_: {})
    erd.train(erd.Config(**SMALL, n_rules=3, steps=5), progress=False)
    assert drawn == {*SPLIT.trained[:3], *data.SHUFFLES.values()}


def test_resumed_run_equals_uninterrupted_run(interrupt_at):
    flags = SMALL | dict(steps=8, batch_size=4)
    _, expected = erd.train(erd.Config(**flags, out_dir="uninterrupted"), progress=False)
    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        erd.train(erd.Config(**flags, out_dir="resumed"))
    _, rows = erd.train(erd.Config(**flags, out_dir="resumed", resume=True), progress=False)
    assert rows == expected


# Evaluation


def test_group_cosines_match_a_loop():
    torch.manual_seed(0)
    vectors = torch.randn(3, 4, 5) + torch.randn(3, 1, 5)
    flat = vectors.flatten(0, 1)
    within = []
    across = []
    for i, j in torch.combinations(torch.arange(12)).tolist():
        cosine = F.cosine_similarity(flat[i], flat[j], dim=0).item()
        (within if i // 4 == j // 4 else across).append(cosine)
    expected = pytest.approx((np.mean(within), np.mean(across)), abs=1e-6)
    assert probe.compute_group_cosines(vectors) == expected


def test_arithmetic_is_exact_and_its_control_fails_for_additive_vectors():
    """The model here encodes a rule as the one-hot vectors of its three parts."""
    parts = [*data.REGIONS, *data.COLORS, *data.MOVES]

    class OneHotModel(erd.ERD):
        def __init__(self):
            pass

        def apply_translation(self, queries, vectors):
            outputs = []
            for query, vector in zip(queries.numpy(), vectors, strict=True):
                indices = vector.topk(3).indices.sort().values
                is_rule = (vector == 1).sum() == 3
                rule = data.PaintRule(*(parts[i] for i in indices)) if is_rule else np.copy
                outputs.append(rule(data.unpad_grid(query)))
            return data.pad_grids(outputs, *CANVAS_SHAPE)

    def compute_vectors(rules, stream):
        assert set(rules) <= set(SPLIT.trained)
        return torch.tensor([[float(part in rule) for part in parts] for rule in rules])

    evaluator = erd.Evaluator(OneHotModel(), erd.Config(device="cpu"), 50)
    evaluator.compute_vectors = compute_vectors
    evaluator.score_rules = lambda rules: 0
    for rules in SPLIT.held_out.values():
        scores = evaluator.score_held_out(rules)
        assert scores["exact_match_vector_arithmetic"] == 1
        assert scores["exact_match_vector_arithmetic_control"] < 0.1


# The script

HELD_OUT_KEYS = [
    "exact_match_unseen_rules",
    "exact_match_vector_arithmetic",
    "exact_match_vector_arithmetic_control",
]
SUMMARY_KEYS = {"exact_match", "exact_match_shuffles", "exact_match_wrong_rule", HELD_OUT_KEYS[0]}


@pytest.mark.renders
def test_cli_writes_summary_and_renders_figures(run_cli):
    assert run_cli(f"{COMMAND} --out_dir run")[0] == 0
    summary = read_json("run/summary.json")
    assert summary.keys() >= {*SUMMARY_KEYS, *HELD_OUT_KEYS, "cos_same", "cos_same_untrained"}
    assert summary["by_kind"].keys() == {"region, color", "region, move"}
    assert len(summary["by_move"]) == len(summary["by_shuffle"]) == 4
    assert all(list(scores) == HELD_OUT_KEYS for scores in summary["by_kind"].values())
    figure_paths = list(Path("run").glob("*.png"))
    assert len(figure_paths) == 3
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in figure_paths)


def test_cli_omits_vectors_for_the_baseline(run_cli):
    assert run_cli(f"{COMMAND} --model gpt --pairs 2 --out_dir run")[0] == 0
    summary = read_json("run/summary.json")
    assert summary.keys() >= SUMMARY_KEYS
    assert not summary.keys() & {"cos_same", "exact_match_vector_arithmetic"}
    assert len(list(Path("run").glob("*.png"))) == 1


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--patch 2", "odd"),
        ("--n_heads 32", "of 4"),
        ("--pairs 1", "--pairs"),
        ("--n_rules 161", "--n_rules must be at most 160"),
        ("--model gpt --patch 3", "--patch has no effect with --model gpt"),
        ("--model gpt --decoder autoregressive", "--decoder has no effect with --model gpt"),
        ("--model gpt --translation tokenwise", "--translation has no effect with --model gpt"),
        ("--model gpt --positions 1d", "--positions has no effect with --model gpt"),
    ],
)
def test_cli_rejects_invalid_flags(assert_rejected, flags, cause):
    assert_rejected(f"erd.py {flags}", cause)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "flags", ["", "--cuda_graph", "--compile", "--decoder autoregressive", "--model gpt"]
)
def test_cuda_loss_matches_cpu_loss(run_cli, flags):
    losses = {}
    for device in ("cpu", "cuda"):
        command = f"{COMMAND} --steps 60 {flags} --device {device} --out_dir {device}"
        assert run_cli(command)[0] == 0
        losses[device] = read_json(f"{device}/summary.json")["loss"]
    assert losses["cpu"] == pytest.approx(losses["cuda"], rel=0.05)
