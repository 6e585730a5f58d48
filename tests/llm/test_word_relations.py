"""Relations between words, on tiny random models, against plain transformers and NumPy."""

import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import read_json, save_tiny_lm
from llm_helpers import ARCHITECTURES, get_model_directory, load_hooked_model, load_reference_model
from torch.testing import assert_close

import probe
from llm import word_relations
from llm.generation import Question, check_cache
from llm.word_relations import (
    Config,
    build_questions,
    choose_layers,
    choose_other_relation,
    compute_task_vectors,
    split_folds,
)
from support.tables import read_csv

ROWS = [(word * (1 + i % 3), "mnopqrstuvwx"[i]) for i, word in enumerate("abcdefghijkl")]
RELATION = {word: (answer,) for word, answer in ROWS}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def lm(model_directory):
    return load_hooked_model(model_directory)


@pytest.fixture(scope="module")
def compute_reference_states(model_directory, lm):
    """Return a function from a text to its states (layers, seq_len, d_model) after the start
    token, with no final norm."""
    model = load_reference_model(model_directory).requires_grad_(False)
    model.model.norm = torch.nn.Identity()

    def compute_states(text):
        ids = torch.tensor([[0, *lm.tokenize(text)]])
        return torch.cat(model(ids, output_hidden_states=True).hidden_states)[:, 1:].numpy()

    return compute_states


@torch.no_grad()
def generate_reference(model, blocks, prompt_ids, layer, vectors):
    """Generate 4 tokens for each of vectors, which is added at the prompt's last position, with no
    cache or padding."""
    ids = torch.tensor([prompt_ids] * len(vectors))

    def add_vectors(output):
        states = output[0] if isinstance(output, tuple) else output
        states[:, len(prompt_ids) - 1] += vectors

    if layer:
        hook = blocks[layer - 1].register_forward_hook(lambda _, __, output: add_vectors(output))
    else:
        hook = blocks[0].register_forward_pre_hook(lambda _, args: add_vectors(args))
    with hook:
        for _ in range(4):
            next_tokens = model(ids, use_cache=False).logits[:, -1].argmax(-1)
            ids = torch.column_stack([ids, next_tokens])
    return ids[:, len(prompt_ids) :]


def match_exactly(text, question):
    """Replaces match_answer, which has its own test, because a random model generates no words."""
    answers = question.answers
    if text in answers:
        return True
    return None if any(answer.startswith(text) for answer in answers) else False


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_steering_equals_uncached_greedy_decoding(name, device, monkeypatch):
    lm = load_hooked_model(get_model_directory(name), device)
    model = load_reference_model(get_model_directory(name))
    blocks = model.get_submodule(ARCHITECTURES[name].blocks)
    vectors = 3 * torch.randn(3, 2, 4, 32, generator=torch.Generator().manual_seed(0))
    questions = []
    expected = []
    for index, prompt in enumerate([" a:", " a longer one:", " bcd:"]):
        ids = [0, *lm.tokenize(prompt)]
        texts = np.empty((2, 4), object)  # (kinds, layers)
        for layer in range(4):
            generated = generate_reference(model, blocks, ids, layer, vectors[index, :, layer])
            texts[:, layer] = lm.tokenizer.batch_decode(generated)
        answers = (*texts.flat[::3], texts[1, 0][:2])
        questions.append(Question(prompt, "", answers))
        expected.append([text.startswith(answers) for text in texts.flat])

    monkeypatch.setattr("llm.generation.match_answer", match_exactly)
    check_cache(lm)
    is_correct = word_relations.check_steering(lm, questions, vectors)
    assert is_correct.flatten(1).tolist() == expected
    assert 0 < is_correct.sum() < is_correct.numel()


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_model_without_usable_cache_is_rejected(run_cli, name):
    exit_code, _, stderr = run_cli(f"llm_probe.py words --model {save_tiny_lm(name, name)}")
    assert exit_code == 2
    assert "cannot steer" in stderr.splitlines()[-1]


def test_task_vector_is_effect_of_examples_on_next_fold(lm, compute_reference_states, monkeypatch):
    monkeypatch.setattr(word_relations, "EVAL_BATCH_SIZE", 5)
    pairs = split_folds(RELATION, Config())
    after = [compute_reference_states(prompt)[:, -1] for prompt, *_ in build_questions(pairs, 5)]
    before = [compute_reference_states(f" {word}:")[:, -1] for word in pairs.words]
    changes = np.subtract(after, before)
    expected = [changes[fold::3].mean(0) for fold in (1, 2, 0)]
    _, vectors = compute_task_vectors(lm, pairs, 0)
    np.testing.assert_allclose(vectors, expected, atol=1e-3)


def test_pair_does_not_affect_its_own_examples_vector_or_layer(lm):
    rng = np.random.RandomState(0)
    for seed in range(6):
        relation = dict(itertools.islice(RELATION.items(), 9 + seed % 4))
        pairs = split_folds(relation, Config(seed=seed))
        index = rng.randint(len(pairs.words))
        edited = pairs._replace(answers=pairs.answers.copy())
        edited.answers[index] = ("ZZ",)
        prompt, *_ = build_questions(edited, 5, seed)[index]
        assert "ZZ" not in prompt
        _, vectors = compute_task_vectors(lm, pairs, seed)
        _, edited_vectors = compute_task_vectors(lm, edited, seed)
        is_unchanged = torch.isclose(vectors, edited_vectors, atol=1e-3).flatten(1).all(1)
        # The fold whose vector changes is neither the pair's, nor the one that selects its layer.
        assert np.flatnonzero(~is_unchanged).tolist() == [(index - 1) % 3]

        is_correct = torch.tensor(rng.rand(len(pairs.words), 7) < 0.5)
        in_next_fold = torch.arange(len(is_correct))[:, None] % 3 == (index + 1) % 3
        layer = choose_layers(is_correct, pairs.folds)[index % 3]
        assert (
            layer
            == choose_layers(is_correct.where(in_next_fold, ~is_correct), pairs.folds)[index % 3]
        )
        correct_counts = (is_correct & in_next_fold).sum(0)
        assert correct_counts[layer] == correct_counts.max()


def test_controls_are_other_vector_and_noise_of_equal_norm(lm, monkeypatch):
    spy = mock.Mock(wraps=word_relations.check_steering)
    monkeypatch.setattr(word_relations, "check_steering", spy)
    config = Config(batch_size=5)
    other_relation = {word: (digit,) for word, digit in zip("ABCDEFGHI", "123456789", strict=True)}
    word_relations.evaluate_relations(lm, {"first": RELATION}, {"second": other_relation}, config)
    own, other, random = torch.cat([call.args[2] for call in spy.call_args_list])[:12].unbind(1)
    for used, relation in ((own, RELATION), (other, other_relation)):
        _, vectors = compute_task_vectors(lm, split_folds(relation, config), 0)
        assert_close(used, vectors.repeat(4, 1, 1))
    assert_close(random.norm(dim=-1), own.norm(dim=-1))
    assert torch.cosine_similarity(own, random, dim=-1).mean().abs() < 0.1


def compute_cosine(x, y):
    return x @ y / np.linalg.norm(x) / np.linalg.norm(y)


def compute_parallelism(offsets):
    return np.mean([compute_cosine(x, y) for x, y in itertools.combinations(offsets, 2)])


def find_nearest(point, candidates):
    return np.argmax([compute_cosine(point, candidate) for candidate in candidates])


def test_geometry_equals_numpy(lm, compute_reference_states):
    relation = {f"{a}{b}": (f"{a}{b}s", f"{a}{b}z") for a, b in ROWS}
    pairs = split_folds(relation, Config())
    curves, tests = word_relations.measure_geometry(lm, pairs)
    queries = np.array([compute_reference_states(f" {word}").mean(1) for word in pairs.words])
    answers = np.array([compute_reference_states(f" {row[0]}").mean(1) for row in pairs.answers])
    for layer in range(4):
        x = queries[:, layer]
        y = answers[:, layer]
        null = np.mean([compute_parallelism(np.roll(y, shift, 0) - x) for shift in range(1, 9)])
        assert curves["parallelism"][layer] == pytest.approx(compute_parallelism(y - x), abs=1e-4)
        assert curves["parallelism_null"][layer] == pytest.approx(null, abs=1e-4)
        for i in range(len(x)):
            shifted = x[i] + (y - x)[(i + 1) % 3 :: 3].mean(0)
            assert tests["offset"][i, layer] == (find_nearest(shifted, y) == i)
            assert tests["no_offset"][i, layer] == (find_nearest(x[i], y) == i)
            assert tests["queries_allowed"][i, layer] == (find_nearest(shifted, [*y, *x]) == i)


def test_other_relation_is_not_the_same_relation_under_another_name():
    generator = torch.Generator().manual_seed(0)
    capital, plural, noise = torch.randn(3, 3, 4, 32, generator=generator)
    vectors = {"A-G": capital, "H-Z": capital + 0.3 * noise, "plural": plural}
    assert [choose_other_relation(name, vectors) for name in ("A-G", "H-Z")] == ["plural"] * 2


def test_pair_and_its_reverse_share_a_fold_and_no_prompt():
    both_ways = RELATION | {answer: (word,) for word, answer in ROWS}
    for seed in range(5):
        pairs = split_folds(both_ways, Config(seed=seed))
        folds = dict(zip(pairs.words, pairs.folds.tolist(), strict=True))
        assert all(folds[word] == folds[answer] for word, answer in ROWS)
        for question in build_questions(pairs, 5, seed):
            assert question.prompt.count("\n") == 5
            assert f" {question.answers[0]}:" not in question.prompt


def test_shuffled_is_a_derangement():
    pairs = split_folds(RELATION, Config(shuffled=True))
    assert sorted(pairs.answers) == sorted(RELATION.values())
    assert all(RELATION[word] != answers for word, answers in zip(*pairs[:2], strict=True))


@pytest.mark.parametrize(
    "correct_counts, expected",
    [
        (dict(steered=22, few_shot=24), True),
        (dict(steered=12, few_shot=24), True),
        (dict(steered=3, few_shot=24), False),
        (dict(steered=22, few_shot=24, other_vector=14), False),
        (dict(steered=22, few_shot=24, random_vector=14), False),
        (dict(steered=22, few_shot=24, zero_shot=14), False),
        (dict(steered=20, few_shot=20, commonest_answer=20), False),
    ],
)
def test_beats_controls(correct_counts, expected):
    scores = {
        name: probe.compute_wilson_interval(torch.arange(24) < correct_counts.get(name, 0))
        for name in [*word_relations.VECTORS, "few_shot", "zero_shot", "commonest_answer"]
    }
    assert word_relations.beats_controls(scores) is expected


@pytest.mark.renders
@pytest.mark.filterwarnings("error:Glyph")
def test_words_command_writes_results(model_directory, run_cli, assert_rejected):
    Path("list.txt").write_text("\n".join([": $x^_$", *map(" ".join, ROWS)]))
    command = f"llm_probe.py words list.txt --model {model_directory} --out_dir out"
    exit_code, stdout, _ = run_cli(command)
    assert exit_code == 0
    ((name, result),) = read_json("out/summary.json")["relations"].items()
    assert name == "$x^_$"
    assert len(result["steered"]) == 4
    assert result["other_relation"].startswith("our ")
    header, row = map(str.split, stdout.splitlines()[2:4])
    assert [header[0], header[-1]] == ["relation", "beats_controls"]
    assert [row[0], row[-1]] == [name, "False"]
    predictions = read_csv(Path("out/predictions.csv"))
    assert [(row["word"], row["answer"]) for row in predictions] == sorted(ROWS)
    conditions = ["few_shot", "zero_shot", "steered", "other_vector", "random_vector"]
    assert list(predictions[0]) == ["relation", "word", "answer", *conditions, "is_steered_correct"]
    model = load_reference_model(model_directory)
    tokenizer = load_hooked_model(model_directory).tokenizer
    for row in predictions:
        ids = tokenizer(f"<bos> {row['word']}:", return_tensors="pt").input_ids
        first_token = tokenizer.decode(model(ids).logits[0, -1].argmax())
        assert row["zero_shot"].lstrip("'").startswith(first_token.strip(" '"))
    assert Path("out/words.png").read_bytes().startswith(b"\x89PNG")
    assert_rejected(command, "already holds")
