import itertools
import random

import numpy as np
import pytest
import torch
from numpy.random import RandomState

import data
from data import TaskConfig, make_task


def list_facts(facts):
    rows = zip(*(column.tolist() for column in facts), strict=True)
    return [(*prompt[: last_position + 1], answer) for prompt, answer, last_position in rows]


def list_splits(task):
    return map(list_facts, (task.train, task.held_out["comp"], task.held_out_analogy))


def test_default_task_has_the_papers_counts():
    task = make_task(TaskConfig())
    assert task.vocab_size == 10_021
    assert len(task.train.answers) == 180 + 1296 + 9
    assert len(task.held_out["comp"].answers) == 144
    assert len(task.held_out_analogy.answers) == 1


@pytest.mark.parametrize("seed", range(25))
def test_paper_task_contains_exactly_the_facts_of_its_graph(seed):
    rng = random.Random(seed)
    n = rng.randint(4, 8)
    config = TaskConfig(
        n_entities=2 * n,
        n_relations=rng.choice([n - 1, 30, 10_000]),
        comp_ood_ratio=rng.choice([0, 0.001, 0.3, 1]),
        analogy_ood_ratio=rng.choice([0, 0.001, 0.5, 1]),
        atomic_removed=rng.choice([0, 0.3]),
        vocab=rng.choice(["full", "used"]),
        seed=seed,
    )
    task = make_task(config)
    f = task.vocab_size - 1
    train, comp, analogy = list_splits(task)
    all_facts = train + comp + analogy
    assert len({fact[:-1] for fact in all_facts}) == len(all_facts)  # no leak and no ambiguity

    atomic = {fact for fact in train if len(fact) == 3 and fact[1] != f}
    first_category = {(s, r, t) for s, r, t in atomic if s < n}
    assert all(t < n and t != s and 2 * n <= r < f for s, r, t in first_category)
    assert atomic == first_category | {(s + n, r, t + n) for s, r, t in first_category}
    assert len(first_category) == n * (n - 1) - round(config.atomic_removed * n * (n - 1))
    two_hop = {
        (s, r1, r2, t)
        for (s, r1, middle), (start, r2, t) in itertools.product(atomic, atomic)
        if middle == start and s != t
    }
    analogies = {(entity, f, entity + n) for entity in range(n)}
    assert set(all_facts) == atomic | two_hop | analogies
    for held_out, candidates, ratio in (
        (comp, two_hop, config.comp_ood_ratio),
        (analogy, analogies, config.analogy_ood_ratio),
    ):
        assert set(held_out) <= candidates
        assert bool(held_out) == (ratio > 0)
        assert abs(len(held_out) - ratio * len(candidates)) < 1
    if config.vocab == "used":
        assert {token for fact in all_facts for token in fact} == set(range(task.vocab_size))


@pytest.mark.parametrize("seed", range(12))
def test_wiring_task_follows_its_permutations_without_leaks(seed):
    rng = random.Random(seed)
    n = rng.randint(6, 9)
    n_relations = rng.randint(3, 6)
    control = rng.choice(["none", "unrelated"])
    flags = dict(n_entities=2 * n, n_relations=n_relations, control=control, seed=seed)
    task = make_task(TaskConfig(preset="wiring", sample=seed % 2 == 0, **flags))
    _, comp, analogy = list_splits(task)
    epochs = data.iterate_batches(task, 10**6, seed, epochs=40)
    train = list({fact for facts in epochs for fact in list_facts(facts)})
    atomic = [fact for fact in train if len(fact) == 3 and fact[1] != task.functor]
    targets = {(s, r): t for s, r, t in atomic}
    relations = range(2 * n, 2 * n + n_relations + 1)  # the last is `same`
    for r, category in itertools.product(relations, (range(n), range(n, 2 * n))):
        assert sorted(targets[s, r] for s in category) == list(category)
    assert all(targets[entity, relations[-1]] == entity for entity in range(2 * n))
    assert all(targets[s, r] != s for s, r in targets if r != relations[-1])
    is_isomorphic = all(targets[s + n, r] == targets[s, r] + n for s in range(n) for r in relations)
    assert is_isomorphic == (control == "none")

    two_hop = {(s, r1, r2, targets[targets[s, r1], r2]) for s, r1 in targets for r2 in relations}
    assert set(comp) <= two_hop >= {fact for fact in train if len(fact) == 4}
    assert len(two_hop - set(train + comp)) <= 0.02 * len(two_hop)  # not in the held-out sample
    assert len(two_hop - set(train)) / len(two_hop) == pytest.approx(0.25, abs=0.1)
    assert {task.describe_prompt(list(fact[:-1])) for fact in train[:50]} == {"a training fact"}
    assert {task.describe_prompt(list(fact[:-1])) for fact in comp[:50]} == {"a held-out fact"}
    assert not set(comp) & set(train)
    trained_analogies = [fact for fact in train if fact[1] == task.functor and fact[0] != fact[2]]
    paired_entities = set(itertools.chain(*trained_analogies))
    assert analogy
    assert all(t == s + n and not {s, t} & paired_entities for s, _, t in analogy)


@pytest.mark.parametrize(
    "control, kept_columns", [("same_in", [1, 2]), ("same_out", [0, 1]), ("unrelated", [1])]
)
def test_control_keeps_only_the_stated_columns(control, kept_columns):
    first, second = make_task(TaskConfig(control=control)).edges.chunk(2)
    agreement = (first + torch.tensor([10, 0, 10]) == second).float().mean(0)
    assert [column for column in range(3) if agreement[column] == 1] == kept_columns
    assert [column for column in range(3) if agreement[column] > 0.3] == kept_columns


def test_each_seed_has_its_own_graph_and_split():
    tasks = [make_task(TaskConfig(seed=seed)) for seed in range(6)]
    assert len({frozenset(task.train.prompts[:, 1].tolist()) for task in tasks}) == 6
    assert len({task.held_out_analogy.answers.item() for task in tasks}) > 1


def test_used_vocabulary_only_renumbers_relations():
    full = make_task(TaskConfig(vocab="full"))
    used = make_task(TaskConfig(vocab="used"))
    assert torch.equal(full.train.answers, used.train.answers)
    assert torch.equal(full.train.prompts[:, 0], used.train.prompts[:, 0])


def test_200_entities_give_all_facts():
    task = make_task(TaskConfig(n_entities=200))
    splits = (task.train, task.held_out["comp"], task.held_out_analogy)
    assert sum(len(facts.answers) for facts in splits) == 2 * 100 * 99 + 2 * 100 * 99 * 98 + 100


def test_batches_cover_each_epoch_and_start_at_any_step():
    task = make_task(TaskConfig(n_entities=8))
    facts = task.train

    def list_batches(start_step):
        return list(map(list_facts, data.iterate_batches(task, 16, 1, 3, start_step)))

    batches = list_batches(0)
    steps_per_epoch = len(batches) // 3
    assert sorted(itertools.chain(*batches[:steps_per_epoch])) == sorted(list_facts(facts))
    assert batches[:steps_per_epoch] != batches[steps_per_epoch : 2 * steps_per_epoch]
    for start_step in range(len(batches) + 1):
        assert list_batches(start_step) == batches[start_step:]


def test_describe_prompt_names_its_split():
    task = make_task(TaskConfig(preset="wiring"))
    assert task.describe_prompt(task.held_out_analogy.prompts[0, :2].tolist()) == "a held-out fact"
    assert task.describe_prompt([0, 20]) == "a training fact"
    assert task.describe_prompt([0, task.functor, 20]) == "a prompt in no split"


def test_script_prints_counts_and_facts(run_cli):
    exit_code, stdout, _ = run_cli("data.py --n_entities 10")
    assert exit_code == 0
    assert "held out, analogy: 1" in stdout and " f -> e" in stdout


@pytest.mark.parametrize("seed", range(5))
def test_paths_equal_a_nested_loop_with_several_targets_and_dead_ends(seed):
    rng = RandomState(seed)
    edges = np.unique(rng.randint([5, 2, 7], size=(14, 3)), axis=0)
    expected = {
        (a[0], a[1], b[1], c[1], c[2])
        for a, b, c in itertools.product(edges.tolist(), repeat=3)
        if a[2] == b[0] and b[2] == c[0]
    }
    assert set(map(tuple, data.find_paths(edges, 3).tolist())) == expected
    assert set(map(tuple, data.find_paths(edges, 3, 20_000, rng).tolist())) == expected


def test_pairs_that_are_never_trained_are_held_out():
    task = make_task(TaskConfig(functor_repeats=0))
    assert len(task.held_out_analogy.answers) == 10
    assert not (task.train.prompts == task.functor).any()
