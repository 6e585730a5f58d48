"""Is a relation between real words, such as country to capital, one vector in a pretrained model?

Two tests look at the words' own states: are the offsets from word to answer parallel, and does
word + offset land on the answer? The third is causal. Examples change the state at the end of a
prompt; add that change to the bare prompt " Peru:", and see whether the model writes " Lima".

A relation's pairs are split into three folds. Each fold is scored with the next fold's vector, at
the layer where that next fold scored best, which it did with the third fold's vector. So no pair
contributes to the vector or the layer with which it is scored.
"""

import itertools
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.random import RandomState
from torch import Tensor
from tqdm import tqdm

import figures.llm
import probe
from llm.generation import Generations, Question, check_cache, generate_answers
from llm.hooked_model import HookedCausalLM, ModelConfig
from llm.lens import EncodedPrompt, run_lens
from support import files, wordlists
from support.cli import flag
from support.device import disable_malloc_trim
from support.tables import Row, Table, print_table, write_csv
from support.wordlists import Relation

FOLD_COUNT = 3
SHOT_COUNT = 5
EVAL_BATCH_SIZE = 32  # prompts per forward pass, without steering
VECTORS = ("steered", "other_vector", "random_vector")
PRINTED_SCORES = ("few_shot", "zero_shot", "other_vector", "random_vector", "offset", "no_offset")
OUTPUTS = ["summary.json", "predictions.csv", "words.png"]

type Scores = dict[str, Tensor]


class Config(ModelConfig):
    shuffled: bool = flag(False, "a control: give each word the answer of another")
    batch_size: int = flag(8, "pairs steered at a time, each at every layer", low=1)
    seed: int = flag(0, "seed of the folds, the examples and the random vectors")


class Pairs(NamedTuple):
    """A relation in a random order."""

    words: list[str]
    answers: list[tuple[str, ...]]  # any is correct; the first is used in examples and offsets
    groups: Tensor  # (pairs,) a pair and its reverse are one group

    @property
    def folds(self) -> Tensor:
        return self.groups % FOLD_COUNT


def split_folds(relation: Relation, config: Config) -> Pairs:
    words = RandomState(config.seed).permutation(sorted(relation)).tolist()
    answers = [relation[word] for word in words]
    keys = list(map(wordlists.get_pair_key, words, answers, strict=True))
    groups = torch.tensor(list(map(list(dict.fromkeys(keys)).index, keys)))
    return Pairs(words, answers[1:] + answers[:1] if config.shuffled else answers, groups)


def average_next_fold(values: Tensor, folds: Tensor) -> Tensor:
    """Return, for each fold, the mean of values (pairs, ...) over the fold after it."""
    means = [values[folds == fold].float().mean(0) for fold in range(FOLD_COUNT)]
    return torch.stack(means).roll(-1, dims=0)


def choose_layers(is_correct: Tensor, folds: Tensor) -> Tensor:
    """From is_correct (pairs, layers), return for each fold the next fold's median best layer."""
    scores = average_next_fold(is_correct, folds)
    return torch.stack([(row == row.max()).nonzero().median() for row in scores])


# The words' own hidden states


def compute_word_states(lm: HookedCausalLM, words: list[str]) -> Tensor:
    """Return (words, layers, d_model): each word alone after the start token, averaged over its
    tokens."""
    encoded = []
    for word in words:
        ids = lm.start + lm.tokenize(f" {word}")
        lm.check_length(len(ids))
        encoded.append(EncodedPrompt(ids, lm.start, {"word": list(range(1, len(ids)))}))
    batches = itertools.batched(encoded, EVAL_BATCH_SIZE, strict=False)
    results = (result for batch in batches for result in run_lens(lm, batch, every_layer=False))
    return torch.stack([result.words["word"] for result in results])


def compute_parallelism(offsets: Tensor) -> Tensor:
    """Return, by layer, the mean cosine between different pairs' offsets (pairs, layers, d)."""
    units = F.normalize(offsets, dim=-1).transpose(0, 1)
    return probe.compute_off_diagonal_mean(units @ units.mT)


def measure_geometry(lm: HookedCausalLM, pairs: Pairs) -> tuple[Scores, Scores]:
    """Return parallelism and its null by layer, and each offset test's results (pairs, layers)."""
    first_answers = [answers[0] for answers in pairs.answers]
    names = list(dict.fromkeys(pairs.words + first_answers))
    states = compute_word_states(lm, names)
    queries = states[: len(pairs.words)]  # the words are distinct, and come first in names
    answers = states[list(map(names.index, first_answers))]
    shifts = range(wordlists.MIN_PAIRS)  # any shift but 0 mismatches the pairs
    cosines = torch.stack([compute_parallelism(answers.roll(k, 0) - queries) for k in shifts])
    curves = {"parallelism": cosines[0], "parallelism_null": cosines[1:].mean(0)}

    is_correct = torch.tensor([[name in row for name in names] for row in pairs.answers])
    is_query = torch.eye(*is_correct.shape, dtype=torch.bool)
    is_answer = torch.tensor([name in first_answers for name in names]) & (is_correct | ~is_query)

    def check_nearest(points: Tensor, is_allowed: Tensor) -> Tensor:
        scores = torch.einsum("pld,nld->pln", points, F.normalize(states, dim=-1))
        return is_correct.gather(1, scores.where(is_allowed[:, None], -torch.inf).argmax(-1))

    shifted = queries + average_next_fold(answers - queries, pairs.folds)[pairs.folds]
    return curves, {
        "offset": check_nearest(shifted, is_answer),
        "no_offset": check_nearest(queries, is_answer),
        "queries_allowed": check_nearest(shifted, torch.ones_like(is_correct)),
    }


# Steering


def build_questions(pairs: Pairs, shot_count: int = 0, seed: int = 0) -> list[Question]:
    """Return a question for each pair, after examples from the other groups of its fold."""
    rng = RandomState(seed)
    questions = []
    for word, answers, group in zip(*pairs, strict=True):
        others = torch.where((pairs.folds == group % FOLD_COUNT) & (pairs.groups != group))[0]
        shots = rng.permutation(others.numpy())[:shot_count]
        examples = "".join(f" {pairs.words[i]}: {pairs.answers[i][0]}\n" for i in shots)
        questions.append(Question(f"{examples} {word}:", word, answers))
    return questions


def run_questions(lm: HookedCausalLM, questions: list[Question]) -> Generations:
    batches = itertools.batched(questions, EVAL_BATCH_SIZE, strict=False)
    results = [generate_answers(lm, batch, whole_words=True) for batch in batches]
    is_correct, states, texts = zip(*results, strict=True)
    return Generations(torch.cat(is_correct), torch.cat(states), list(itertools.chain(*texts)))


def compute_task_vectors(
    lm: HookedCausalLM, pairs: Pairs, seed: int
) -> tuple[dict[str, Generations], Tensor]:
    """Return the model's answers with examples and without, and the change that examples make to
    its hidden state, as one vector for each fold to use: (folds, layers, d_model)."""
    few_shot = run_questions(lm, build_questions(pairs, SHOT_COUNT, seed))
    zero_shot = run_questions(lm, build_questions(pairs))
    vectors = average_next_fold(few_shot.states - zero_shot.states, pairs.folds)
    return {"few_shot": few_shot, "zero_shot": zero_shot}, vectors


def check_steering(lm: HookedCausalLM, questions: list[Question], vectors: Tensor) -> Tensor:
    """Add each of vectors (questions, kinds, layers, d_model) to its question, at its own layer and
    in a row of its own. Return which rows generate the answer: (questions, kinds, layers)."""
    rows = [
        question._replace(steering=steering)
        for question, by_kind in zip(questions, vectors, strict=True)
        for by_layer in by_kind
        for steering in enumerate(by_layer)
    ]
    return generate_answers(lm, rows).is_correct.view(vectors.shape[:3])


def steer_relation(
    lm: HookedCausalLM, pairs: Pairs, vectors: Tensor, batch_size: int, bar: tqdm
) -> tuple[Scores, dict[str, Generations]]:
    """For each kind of vectors (folds, kinds, layers, d_model), return which pairs it steers to the
    answer (pairs, layers), and the answers at the layer that each pair is scored at."""
    questions = build_questions(pairs)
    batches = []
    for indices in torch.arange(len(questions)).split(batch_size):
        batch = [questions[i] for i in indices]
        batches.append(check_steering(lm, batch, vectors[pairs.folds[indices]]))
        bar.update(len(indices))
    scores = dict(zip(VECTORS, torch.cat(batches).unbind(1), strict=True))
    layers = choose_layers(scores["steered"], pairs.folds).tolist()
    generations = {}
    for kind, name in enumerate(VECTORS):
        rows = [
            question._replace(steering=(layers[fold], vectors[fold, kind, layers[fold]]))
            for question, fold in zip(questions, pairs.folds, strict=True)
        ]
        generations[name] = run_questions(lm, rows)
    return scores, generations


def choose_other_relation(name: str, vectors: Scores) -> str:
    """Return the relation with the least similar task vectors, because a file may list one relation
    under two names."""
    return min(
        vectors, key=lambda other: F.cosine_similarity(vectors[name], vectors[other], -1).sum()
    )


# The experiment


def score_held_out(name: str, tests: Scores, folds: Tensor) -> Row:
    """Score tests[name] and its controls, the other tests, at the layers chosen for tests[name]."""
    layers = choose_layers(tests[name], folds)
    scores = {
        key: probe.compute_wilson_interval(is_correct.gather(1, layers[folds, None]))
        for key, is_correct in tests.items()
    }
    return scores | {f"{name}_layers": layers.tolist()}


def evaluate_relations(
    lm: HookedCausalLM,
    relations: dict[str, Relation],
    controls: dict[str, Relation],
    config: Config,
) -> tuple[Row, Table]:
    """Return each relation's scores, and the rows of predictions.csv. The relations in `controls`
    only supply vectors."""
    torch.manual_seed(config.seed)
    splits = {name: split_folds(pairs, config) for name, pairs in (controls | relations).items()}
    unsteered = {}
    vectors = {}
    for name in tqdm(splits, "examples", unit="relation"):
        unsteered[name], vectors[name] = compute_task_vectors(lm, splits[name], config.seed)
    results: Row = {}
    predictions = []
    with tqdm(total=sum(map(len, relations.values())), desc="steering", unit="pair") as bar:
        for name in relations:
            pairs = splits[name]
            other = choose_other_relation(name, vectors)
            kinds = [vectors[name], vectors[other], probe.sample_random_like(vectors[name])]
            steering, steered = steer_relation(
                lm, pairs, torch.stack(kinds, dim=1), config.batch_size, bar
            )
            curves, offsets = measure_geometry(lm, pairs)
            baselines = {key: answers.is_correct for key, answers in unsteered[name].items()}
            mode = statistics.mode(itertools.chain(*pairs.answers))
            baselines["commonest_answer"] = torch.tensor([mode in row for row in pairs.answers])
            curves |= {k: x.double().mean(0) for k, x in (offsets | steering | baselines).items()}
            held_out = score_held_out("steered", steering, pairs.folds)
            held_out |= score_held_out("offset", offsets, pairs.folds)
            held_out |= {key: probe.compute_wilson_interval(x) for key, x in baselines.items()}
            results[name] = {key: x.tolist() for key, x in curves.items()}
            results[name] |= dict(pairs=len(pairs.words), other_relation=other, held_out=held_out)
            for i, word in sorted(enumerate(pairs.words), key=lambda item: item[1]):
                row = {"relation": name, "word": word, "answer": " | ".join(pairs.answers[i])}
                for key, answers in (unsteered[name] | steered).items():
                    row[key] = answers.texts[i].partition("\n")[0].strip()
                predictions.append(
                    row | {"is_steered_correct": steered["steered"].is_correct[i].item()}
                )
    return results, predictions


def beats_controls(scores: Row) -> bool:
    """Return whether the interval of steering lies above that of every control."""
    controls = ("zero_shot", "other_vector", "random_vector", "commonest_answer")
    return all(scores["steered"]["low"] > scores[name]["high"] for name in controls)


def main(file: str | None, **flags: Any) -> None:
    config = Config(**flags)
    relations = wordlists.read_relations(Path(file or wordlists.DEFAULT_PATH).expanduser())
    defaults = wordlists.read_file(wordlists.DEFAULT_PATH) if file else {}
    controls = {f"our {name}": relation for name, relation in defaults.items()}
    lm = HookedCausalLM(config)
    with files.lock_output_directory(
        config.out_dir, "llm_probe words", OUTPUTS, "choose another --out_dir"
    ) as directory:
        lm.load_weights()
        check_cache(lm)
        disable_malloc_trim()
        results, predictions = evaluate_relations(lm, relations, controls, config)
        write_csv(directory / "predictions.csv", predictions)
        source = file or "our own lists, which are model-labelled"
        summary = dict(config=asdict(config), source=source, relations=results)
        files.write_json(directory / "summary.json", summary)
        print(f"{config.model} on {source}{', with answers shuffled' * config.shuffled}")
        table = {}
        for name, result in results.items():
            scores = result["held_out"]
            table[name] = {"pairs": result["pairs"], "steered": scores["steered"]}
            table[name] |= {column: scores[column]["mean"] for column in PRINTED_SCORES}
            table[name]["beats_controls"] = beats_controls(scores)
        print_table("relation", table, ".0%")
        figures.llm.plot_word_relations(results, config.model, directory / "words.png")
    print(f"Saved words.png, predictions.csv and summary.json in {directory}")
