"""Build a corpus from a seed, and print samples of it. Without a command, this is the analogy task.

The file has four parts: analogy facts for train.py (from a seed or from your own graph), the same
task as text for llm_probe.py, relation words for relations.py, and grid rules for erd.py.
"""

import itertools
import json
import math
import re
import string
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import support.openmp  # noqa: F401

import numpy as np
import torch
from numpy.random import RandomState  # NumPy never changes its streams, so a seed keeps its task
from numpy.typing import NDArray
from torch import Tensor

from support import cli, graphs, table_reader
from support.cli import BaseConfig, Flags, UserError, flag
from support.device import Batch

# Analogy facts. Two categories of n entities share one graph, whose edges have relation labels.
# Entity i of the first is the counterpart of entity i + n of the second. The model predicts the
# last token of three kinds of fact:
#
#     atomic    e3 r71 -> e5        follow one edge
#     two-hop   e3 r71 r9 -> e8     follow two edges
#     analogy   e3 f -> e13         map an entity to its counterpart
#
# Token IDs are entities first, then relations, then any `same` and unused tokens, and last the
# functor f. The paper lists every two-hop fact; the wiring world samples new ones in each epoch.

MAX_FACTS = 20_000_000  # building this many two-hop facts takes about 4 GB
# The facts that follow several edges, by the name of their held-out set
HOP_COUNTS = {"comp": 2}
SAMPLE_SIZE = 4096  # paths that are drawn for each held-out set, if facts are sampled
SHORT_RATIO = 0.5  # atomic facts and analogies drawn per path; at 0.2, learning is slower
MIN_PAIRS_TO_HOLD_OUT = 10  # of a user's graph

# The wiring world, in which only the graph's structure distinguishes entities.
WIRING: Flags = dict(
    world="wiring",
    n_relations=12,
    identity="relation",
    comp_ood_ratio=0.25,
    analogy_ood_ratio=0.3,
    sample=True,
    epoch_facts=1280,
    functor_repeats=10,
    functor_stays=True,
)


class TaskConfig(BaseConfig):
    presets: ClassVar = {"wiring": WIRING, "graph": WIRING | {"inverses": True}}
    preset: str = flag("", "a named set of defaults", choices=tuple(presets))
    world: str = flag(
        "paper",
        "paper: a complete graph with random labels; wiring: each relation permutes the entities",
        choices=("paper", "wiring"),
    )
    control: str = flag(
        "none",
        "permute the second category's edges: both ends, the sources only, or the targets only",
        choices=("none", "unrelated", "same_in", "same_out"),
    )
    identity: str = flag(
        "none",
        "facts: add `e same -> e`; relation: also use `same` in two-hop facts",
        choices=("none", "facts", "relation"),
    )
    sample: bool = flag(
        False, "sample --epoch_facts new facts in each epoch, instead of listing all"
    )
    inverses: bool = flag(False, "add each edge in reverse, under a relation of its own")
    self_loops: bool = flag(False, "let a wiring relation fix an entity, which identifies it")
    n_entities: int = flag(20, "entities in both categories together; even")
    n_relations: int = flag(10_000, "relation labels that edges sample from", low=1, high=10**6)
    comp_ood_ratio: float = flag(0.1, "fraction of two-hop facts held out", high=1)
    analogy_ood_ratio: float = flag(0.1, "fraction of analogies held out", high=1)
    atomic_removed: float = flag(0.0, "fraction of edges removed from both categories", high=1)
    vocab: str = flag(
        "full",
        "full: the paper's softmax; used: only tokens that occur, a quick variant",
        choices=("full", "used"),
    )
    min_vocab: int = flag(0, "pad the vocabulary to this size with unused tokens", high=10**6)
    functor_repeats: int = flag(1, "copies of each training analogy in an epoch", high=1000)
    functor_stays: bool = flag(False, "also train f as the identity on the second category")
    epoch_facts: int = flag(
        0, "facts per epoch; a listed corpus repeats to about this many", high=MAX_FACTS
    )
    graph: str = flag("", "your own file of: source, relation, target", may_change=True)
    pairs: str = flag("", "with --graph, a file of any known counterparts", may_change=True)
    graph_json: str = flag("", "", may_change=True)  # not a flag: the content of those two files
    seed: int = flag(0, "seed of the graph, the split, the weights and the batches")
    data_seed: int = flag(-1, "seed of all but the weights (default: --seed)", low=-1)

    def get_implied_preset(self, flags: Flags) -> str:
        if flags.get("graph"):
            return "graph"
        return "wiring" if flags.get("world") == "wiring" else ""

    def get_defaults(self, flags: Flags) -> Flags:
        defaults = super().get_defaults(flags)
        if flags.get("graph"):
            facts, pairs = graphs.read_graph(flags["graph"], flags.get("pairs", ""))
            defaults["epoch_facts"] = max(2560, len(facts) // 2)
            if len(pairs) < MIN_PAIRS_TO_HOLD_OUT:
                defaults["analogy_ood_ratio"] = 0.0
        return defaults

    def validate(self) -> None:
        if self.graph:
            generator_flags = ("world", "n_entities", "n_relations", "atomic_removed", "vocab")
            self.reject_flags("with --graph", "self_loops", *generator_flags)
            if not self.pairs:
                self.reject_flags("without --pairs", "control", "analogy_ood_ratio")
            filenames = [self.graph, self.pairs]
            if not self.graph_json or json.loads(self.graph_json)["from"] != filenames:
                facts, pairs = graphs.read_graph(*filenames)
                self.graph_json = json.dumps({"from": filenames, "facts": facts, "pairs": pairs})
            self.n_entities = 2 * len(json.loads(self.graph_json)["pairs"])
            self.world = "wiring"
        else:
            self.reject_flags("without --graph", "pairs")
            if self.n_entities % 2 or self.n_entities < 6:
                raise UserError(f"--n_entities must be even and at least 6, not {self.n_entities}")
            degree = self.n_entities // 2 - 1 if self.world == "paper" else self.n_relations
            check_fact_count(self.n_entities * degree ** (1 if self.sample else 2))
            if self.n_relations < degree:
                raise UserError(f"--n_relations must be at least {degree}, an entity's out-degree")
        if self.sample and not self.epoch_facts:
            raise UserError("--sample needs --epoch_facts")

    def get_data_seed(self) -> int:
        return self.seed if self.data_seed < 0 else self.data_seed

    @property
    def chance(self) -> float:
        """The probability of guessing a counterpart, given its category."""
        return 2 / max(2, self.n_entities)


class Facts(NamedTuple):
    prompts: Tensor  # (n_facts, max_length), padded on the right, which causal attention ignores
    answers: Tensor  # (n_facts,)
    last_positions: Tensor  # (n_facts,) the position of each prompt's last token before padding

    def take(self, index: Tensor | slice) -> Facts:
        return Facts(*(column[index] for column in self))

    def to(self, device: torch.device) -> Facts:
        return Facts(*(column.to(device) for column in self))

    def split(self, batch_size: int) -> Iterator[Facts]:
        return map(Facts, *(column.split(batch_size) for column in self), strict=True)

    def contains_prompt(self, prompt: list[int]) -> bool:
        return (
            prompt in self.prompts[self.last_positions == len(prompt) - 1, : len(prompt)].tolist()
        )


class Task(NamedTuple):
    n_entities: int  # counts only entities that have a counterpart
    functor: int  # the token ID of f
    names: list[str]  # by token ID
    edges: Tensor  # (n_edges, 3): source, relation, target
    targets: dict[tuple[int, int], list[int]]  # by source and relation
    train: Facts  # each split is shuffled, so any prefix is a uniform sample
    held_out: dict[str, Facts]  # "analogy", and each name in HOP_COUNTS
    sampler: FactSampler | None  # if there is one, `train` is only a sample

    @property
    def vocab_size(self) -> int:
        return len(self.names)

    @property
    def n_pairs(self) -> int:
        return self.n_entities // 2

    @property
    def held_out_analogy(self) -> Facts:
        return self.held_out["analogy"]

    def find_answers(self, prompt: list[int]) -> set[int]:
        """Return every entity that the prompt's relations lead to from its source."""
        entities = {prompt[0]}
        for relation in prompt[1:]:
            entities = {t for entity in entities for t in self.targets.get((entity, relation), [])}
        return entities

    def describe_prompt(self, prompt: list[int]) -> str:
        is_held_out = any(facts.contains_prompt(prompt) for facts in self.held_out.values())
        is_trained = self.train.contains_prompt(prompt)
        if self.sampler:
            is_trained = self.sampler.short_facts.contains_prompt(prompt)
            if len(prompt) - 1 in HOP_COUNTS.values() and self.find_answers(prompt):
                is_held_out = self.sampler.is_held_out(np.array([prompt])).item()
                is_trained = True
        if is_held_out:
            return "a held-out fact"
        return "a training fact" if is_trained else "a prompt in no split"

    def draw_epoch(self, rng: RandomState) -> Facts:
        if self.sampler:
            return self.sampler.draw_epoch(rng)
        return self.train.take(torch.from_numpy(rng.permutation(len(self.train.answers))))

    def compute_checksum(self) -> int:
        return zlib.crc32(torch.column_stack(self.train).numpy(), self.vocab_size)


def check_fact_count(count: int) -> None:
    if count > MAX_FACTS:
        raise UserError(
            f"the graph has {count:,} facts, and the limit is {MAX_FACTS:,}; "
            "use fewer entities or relations"
        )


def sample_paper_graph(config: TaskConfig, rng: RandomState) -> NDArray:
    """Return a complete graph's edges (source, relation, target). Few edges share a label."""
    n = config.n_entities // 2
    sources, targets = (~np.eye(n, dtype=bool)).nonzero()
    relations = [rng.choice(config.n_relations, n - 1, replace=False) for _ in range(n)]
    return np.column_stack([sources, np.concatenate(relations), targets])


def sample_wiring_graph(config: TaskConfig, rng: RandomState) -> NDArray:
    """Return edges in which each relation is a permutation, so labels identify no entity."""
    n = config.n_entities // 2
    relations, sources = np.indices((config.n_relations, n)).reshape(2, -1)
    permutations = (rng.permutation(n) for _ in itertools.count())
    allowed = (p for p in permutations if config.self_loops or all(p != np.arange(n)))
    targets = list(itertools.islice(allowed, config.n_relations))
    return np.column_stack([sources, relations, np.concatenate(targets)])


class World(NamedTuple):
    edges: NDArray  # (n_edges, 3): source, index of the relation, target
    entity_names: list[str]
    relation_names: list[str]
    functors: dict[str, int]  # by name, what it adds to an entity ID of the first category


def generate_world(config: TaskConfig, rng: RandomState) -> World:
    n = config.n_entities // 2
    sample_graph = sample_paper_graph if config.world == "paper" else sample_wiring_graph
    edges = sample_graph(config, rng)
    removed, _ = split_held_out(np.arange(len(edges)), config.atomic_removed, rng)
    edges = np.delete(edges, removed, axis=0)
    n_relations = config.n_relations
    if config.vocab == "used":
        used_relations, edges[:, 1] = np.unique(edges[:, 1], return_inverse=True)
        n_relations = len(used_relations)
    both = np.concatenate([edges, edges + np.array([n, 0, n])])
    entity_names = [f"e{i}" for i in range(2 * n)]
    return World(both, entity_names, [f"r{i}" for i in range(n_relations)], {"f": n})


def parse_world(graph_json: str) -> World:
    """Number a user's graph. Entities without a counterpart get the last entity IDs."""
    graph = json.loads(graph_json)
    sources, relations, targets = zip(*graph["facts"], strict=True)
    entity_names = [name for category in zip(*graph["pairs"], strict=True) for name in category]
    entity_names += sorted({*sources, *targets} - set(entity_names))
    relation_names = sorted(set(relations))
    entity_to_id = {name: index for index, name in enumerate(entity_names)}
    relation_to_id = {name: index for index, name in enumerate(relation_names)}
    edges = [
        (entity_to_id[source], relation_to_id[relation], entity_to_id[target])
        for source, relation, target in graph["facts"]
    ]
    return World(np.array(edges), entity_names, relation_names, {"f": len(graph["pairs"])})


def permute_second_category(edges: NDArray, control: str, n: int, rng: RandomState) -> None:
    """Permute the second category's entity IDs in `edges`, independently for each relation."""
    columns = np.array({"unrelated": [0, 2], "same_in": [0], "same_out": [2]}[control])
    for relation in np.unique(edges[:, 1]):
        new_ids = np.arange(max(edges.max() + 1, 2 * n))
        rng.shuffle(new_ids[n : 2 * n])
        index = np.ix_(edges[:, 1] == relation, columns)
        edges[index] = new_ids[edges[index]]


def extend_paths(paths: NDArray, edges: NDArray, rng: RandomState | None = None) -> NDArray:
    """Extend each of paths (source, *relations, target) by every edge that leaves its target, or
    with rng by a random one. edges must be sorted by source."""
    starts = edges[:, 0].searchsorted(paths[:, -1], side="left")
    degrees = edges[:, 0].searchsorted(paths[:, -1], side="right") - starts
    counts = degrees.clip(max=1) if rng else degrees
    check_fact_count(counts.sum())
    if rng:
        offsets = rng.randint(degrees[degrees > 0])
    else:  # 0 to degree - 1, for each path
        offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    next_edges = edges[starts.repeat(counts) + offsets]
    return np.column_stack([paths[:, :-1].repeat(counts, axis=0), next_edges[:, 1:]])


def find_paths(edges: NDArray, hop_count: int, count: int = 0, rng: Any = None) -> NDArray:
    """Return every path of hop_count edges, or with rng at most count random ones."""
    paths = edges[rng.randint(len(edges), size=count)] if rng else edges
    for _ in range(hop_count - 1):
        paths = extend_paths(paths, edges, rng)
    return paths


def build_facts(*groups: NDArray) -> Facts:
    """Concatenate groups of facts. Each group is (n_facts, length) tokens, with the answer last."""
    length = max(group.shape[1] for group in groups)
    prompts = [np.pad(group[:, :-1], [(0, 0), (0, length - group.shape[1])]) for group in groups]
    answers = [group[:, -1] for group in groups]
    last_positions = [np.full(len(group), group.shape[1] - 2) for group in groups]
    columns = map(np.concatenate, (prompts, answers, last_positions))
    return Facts(*map(torch.from_numpy, columns))


class FactSampler:
    """Draws paths without listing them, so memory does not grow with their number."""

    def __init__(
        self, config: TaskConfig, edges: NDArray, short: NDArray, rng: RandomState
    ) -> None:
        """Paths follow edges. short (n_facts, 3) has the atomic facts and training analogies."""
        self.config = config
        self.edges = edges
        self.short = short
        self.short_facts = build_facts(short)
        self.hash_table = rng.rand(edges.max() + 1, max(HOP_COUNTS.values()) + 1)

    def is_held_out(self, prompts: NDArray) -> NDArray:
        """A prompt's hash is uniform in [0, 1), and the same whenever the prompt is drawn."""
        hashes = self.hash_table[prompts, np.arange(prompts.shape[1])].sum(1) % 1
        return hashes < self.config.comp_ood_ratio

    def draw_paths(self, hop_count: int, count: int, held_out: bool, rng: RandomState) -> NDArray:
        paths = find_paths(self.edges, hop_count, count, rng)
        return paths[self.is_held_out(paths[:, :-1]) == held_out]

    def draw_epoch(self, rng: RandomState) -> Facts:
        count = self.config.epoch_facts
        short = self.short[rng.randint(len(self.short), size=math.ceil(count * SHORT_RATIO))]
        paths = [self.draw_paths(hops, count, False, rng) for hops in HOP_COUNTS.values()]
        facts = build_facts(short, *paths)
        return facts.take(torch.from_numpy(np.resize(rng.permutation(len(facts.answers)), count)))


def make_unique_name(name: str, existing: list[str]) -> str:
    return make_unique_name(name + "'", existing) if name in existing else name


def split_held_out(rows: NDArray, ratio: float, rng: RandomState) -> tuple[NDArray, NDArray]:
    """Split rows at random into (held out, rest). A ratio above 0 holds out at least one row."""
    count = max(1, round(ratio * len(rows))) if ratio else 0
    rows = rows[rng.permutation(len(rows))]
    return rows[:count], rows[count:]


def make_task(config: TaskConfig) -> Task:
    n = config.n_entities // 2
    rng = RandomState(config.get_data_seed())
    world = parse_world(config.graph_json) if config.graph else generate_world(config, rng)
    edges, entity_names, relation_names, functors = world
    too_sparse = UserError(f"--atomic_removed {config.atomic_removed} leaves too few facts")
    if not len(edges):
        raise too_sparse
    if config.control != "none":
        permute_second_category(edges, config.control, n, rng)
    if config.inverses:
        edges = np.vstack([edges, edges[:, ::-1] + [0, len(relation_names), 0]])
        relation_names += [
            make_unique_name(f"{name}^-1", relation_names) for name in relation_names
        ]

    # The vocabulary
    names = entity_names + relation_names
    edges[:, 1] += len(entity_names)  # relation indices become token IDs
    path_edges = edges  # the edges that facts of several hops follow
    if config.identity != "none":
        self_loops = [(entity, len(names), entity) for entity in range(len(entity_names))]
        edges = np.vstack([edges, self_loops])
        names.append(make_unique_name("same", relation_names))
    if config.identity == "relation":
        path_edges = edges
    path_edges = path_edges[path_edges[:, 0].argsort(kind="stable")]
    names += [f"unused{i}" for i in range(config.min_vocab - 1 - len(names))]
    functor = len(names)
    names += [make_unique_name(name, relation_names) for name in functors]

    # Analogies
    entities = np.arange(n)[:, None]
    analogies = np.vstack(
        [
            entities * [1, 0, 1] + [0, token, shift]
            for token, shift in enumerate(functors.values(), start=functor)
        ]
    )
    test_analogy, train_analogy = split_held_out(analogies, config.analogy_ood_ratio, rng)
    held_out = {"analogy": test_analogy if config.functor_repeats else analogies}
    if config.functor_stays:  # `e13 f -> e13` reveals no pair, but penalizes a mirror image
        train_analogy = np.vstack([train_analogy, entities * [1, 0, 1] + [n, functor, n]])
    train_analogy = np.tile(train_analogy, (config.functor_repeats, 1))

    # Facts of several hops
    sampler = None
    if config.sample:
        sampler = FactSampler(config, path_edges, np.vstack([edges, train_analogy]), rng)
        train = sampler.draw_epoch(rng)
        for name, hop_count in HOP_COUNTS.items():
            paths = sampler.draw_paths(hop_count, SAMPLE_SIZE, True, rng)
            held_out[name] = rng.permutation(np.unique(paths, axis=0))
    else:
        train_paths = {}
        for name, hop_count in HOP_COUNTS.items():
            paths = find_paths(path_edges, hop_count)
            if config.world == "paper":  # as in the authors' code
                is_round_trip = paths[:, 0] == paths[:, -1]
                paths = paths[~is_round_trip]
            held_out[name], train_paths[name] = split_held_out(paths, config.comp_ood_ratio, rng)
        train = build_facts(edges, *train_paths.values(), train_analogy)
        fact_count = len(train.answers)
        repeat_count = max(1, round(config.epoch_facts / fact_count))
        train = train.take(torch.tensor(rng.permutation(repeat_count * fact_count) % fact_count))
    if config.atomic_removed and config.comp_ood_ratio and not len(held_out["comp"]):
        raise too_sparse

    targets = defaultdict(list)
    for source, relation, target in edges.tolist():
        targets[source, relation].append(target)
    splits = {name: build_facts(held_out[name]) for name in [*HOP_COUNTS, "analogy"]}
    return Task(2 * n, functor, names, torch.tensor(edges), dict(targets), train, splits, sampler)


def iterate_batches(
    task: Task, batch_size: int, seed: int, epochs: int, start_step: int = 0
) -> Iterator[Facts]:
    first_epoch, skipped = divmod(start_step, math.ceil(len(task.train.answers) / batch_size))
    for epoch in range(first_epoch, epochs):
        facts = task.draw_epoch(RandomState([seed, epoch]))
        yield from itertools.islice(facts.split(batch_size), skipped, None)
        skipped = 0


def encode_question(text: str, task: Task) -> list[int]:
    """Return the token IDs of an entity and its relations. A name may have several words."""
    relation_ids = [*task.edges[:, 1].unique().tolist(), *range(task.functor, task.vocab_size)]
    entity_to_id = {name: index for index, name in enumerate(task.names[: relation_ids[0]])}
    relation_to_id = {task.names[index]: index for index in relation_ids}

    def split_names(words: list[str], name_to_id: dict[str, int]) -> Iterator[list[int]]:
        for length in range(len(words), 0, -1):
            token = name_to_id.get(" ".join(words[:length]))
            if token is not None:
                rests = split_names(words[length:], relation_to_id) if words[length:] else [[]]
                yield from ([token, *rest] for rest in rests)

    for tokens in split_names(table_reader.normalize_name(text).split(), entity_to_id):
        if len(tokens) > 1:
            return tokens
    examples = ", ".join([*entity_to_id][:12] + [*relation_to_id][:12])
    raise UserError(
        f"{text!r} is not an entity followed by relations or {task.names[task.functor]}. "
        f"Names include {examples}"
    )


# The same task as text, for pretrained models. `<e1>a<e2>` says that relation a leads from entity 1
# to entity 2, and `<e1>~<e6>` that 6 is the counterpart of 1. A category is a hub with spokes.

Pair = tuple[str, str]


class Prompt(NamedTuple):
    text: str
    target: str  # the expected continuation
    pairs: list[Pair]  # counterparts, as they are spelled in the text
    stated: list[Pair]  # those that the text joins with ~
    distractor: str = ""  # in a control, the other spoke: the only plausible wrong answer

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.pairs, *self.stated)))


def parse_prompt(text: str, target: str, pairs: Sequence[Pair] = ()) -> Prompt:
    """Without `pairs`, infer them: those joined by ~, and those that equal relations lead to."""
    names = sorted(itertools.chain(*pairs), key=len, reverse=True)  # which may have several words
    known = "".join(rf"{re.escape(name)}(?!\w)|" for name in names)
    word = rf"({known}<\w+>|\w+)"
    entity = r"(<e\d+>|\d+)"
    stated = [(s, t) for s, t in re.findall(f"{word} ?(?:~|<f>) ?{word}", text) if s != t]
    facts = re.findall(rf"{entity}([a-z]+|<r\d+>){entity}", text)
    implied = [
        (x, y) for s, r, x in facts for t, same, y in facts if r == same and (s, t) in stated
    ]
    return Prompt(text, target, list(dict.fromkeys(pairs or stated + implied)), stated)


def format_facts(entities: Iterable[int], relations: Sequence[str], order: Iterable[int]) -> str:
    """State, for each i in order, that relations[i] leads from the hub to spoke i."""
    hub, *spokes = entities
    return ", ".join(f"<e{hub}>{relations[i]}<e{spokes[i]}>" for i in order)


def paper_prompt(n: int) -> Prompt:
    """Return the prompt of App. I with n entities per category. With 3 it is Prompt 1."""
    if n == 3:
        return parse_prompt(*VARIANTS[1])
    first = range(1, n + 1)
    second = [n + 2, n + 1, *range(n + 3, 2 * n + 1)]
    relations = [
        "".join(letters)
        for length in (1, 2, 3)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    ]
    facts = ". ".join(format_facts(side, relations, range(n - 1)) for side in (first, second))
    examples = "".join(f"<e{first[i]}>~<e{second[i]}>, " for i in range(n - 1))
    return parse_prompt(f"{facts}. {examples}<e{n}>~<e", str(2 * n))


VARIANTS = {  # App. H
    1: ("<e1>a<e2>, <e1>b<e3>. <e6>a<e4>, <e6>b<e7>. <e1>~<e6>, <e3>~<e", "7"),
    2: ("<e1>a<e2>, <e1>b<e3>. <e4>a<e5>, <e4>b<e6>. <e1>~<e4>, <e3>~<e", "6"),
    3: ("<e1><r12><e2>, <e1><r23><e3>. <e6><r12><e4>, <e6><r23><e7>. <e1><f><e6>, <e3><f><e", "7"),
    4: ("1a2, 1b3. 6a4, 6b7. 1~6, 3~", "7"),
}


def make_control_prompts(seed: int, index: int) -> dict[str, Prompt]:
    """Return Prompt 1 with random numbers, order of facts and query, and two corrupted copies.

    broken: the second category has other relations, so its spokes are indistinguishable.
    wrong_pair: the ~ joins the hub to a spoke, which are adjacent but are not counterparts.

    Prompts 2k and 2k + 1 differ in that the second category's relations are swapped, and so is the
    answer. A heuristic that ignores relations, such as copying, scores exactly 0.5.
    """
    rng = RandomState([seed, index // 2])
    first, second = (rng.permutation(9)[:6] + 1).reshape(2, 3)  # hub, spoke a, spoke b
    first_facts = format_facts(first, "ab", rng.permutation(2))
    order = rng.permutation(2)
    query, wrong = rng.randint(1, 3, size=2)
    if index % 2:
        second = second[[0, 2, 1]]
        order = 1 - order
    pairs = [(f"<e{s}>", f"<e{t}>") for s, t in zip(first, second, strict=True)]

    def build_prompt(relations: str, joined_index: int) -> Prompt:
        text = f"{first_facts}. {format_facts(second, relations, order)}. "
        text += f"<e{first[0]}>~<e{second[joined_index]}>, <e{first[query]}>~<e"
        prompt = parse_prompt(text, str(second[query]), pairs)
        return prompt._replace(distractor=str(second[3 - query]))

    return {
        "intact": build_prompt("ab", 0),
        "broken": build_prompt("cd", 0),
        "wrong_pair": build_prompt("ab", wrong),
    }


# Relation words. In the paper's corpus a graph is three people. One, the hub, has a relative by an
# inverse pair of words and another by a symmetric word, and each has a job. That makes seven facts:
#
#     0  A is the father of B      2, 3, 4  the jobs      5  B is the son of A
#     1  C is the friend of B                             6  B is the friend of C
#
# Training graphs are written out whole, evaluation graphs without the reverse facts 5 and 6, and
# in-context graphs never. In the first two kinds, a fact and its reverse are swapped with
# probability 0.5. No two people share a name.
#
# There, "inverse word or symmetric word?" is enough to tell A from C. In the default corpus,
# TableCorpus below, only the word and the person together are.

INVERSE = [("father", "son"), ("husband", "wife"), ("uncle", "niece")]
SYMMETRIC = ["brother", "friend", "spouse"]

# In a template, H is a fact's head, R its relation and T its tail. Each has a form for relations
# and one for jobs. Every statement names its head first, so "forward" is from head to tail.
NAME_FIRST = [
    ("H is the R of T .", "H is a T ."),
    ("H is R to T .", "H works as a T ."),
    ("H serves as R of T .", "H serves as a T ."),
    ("H is known as R of T .", "H is employed as T ."),
]
MIXED = [
    ("H is the R of T .", "H is a T ."),
    ("H serves as R of T .", "H works as a T ."),
    ("as R H is known to T .", "H serves as a T ."),
    ("the R H is known to T .", "H is employed as T ."),
]
FORMATS = {"mixed": MIXED, "name_first": NAME_FIRST}
PROMPTS = [
    ("Q: Who is the R of T ? A:", "Q: Who works as a T ? A:"),
    ("Q: H is the R of whom ? A:", "Q: H works as what ? A:"),
    ("H is the R of", "H is a"),
]
FOR_HEAD, FOR_TAIL, UNFINISHED = range(3)

SYLLABLES = ["ba", "de", "fi", "go", "ju", "ka", "le", "mi", "no", "ru"]
POOLS = [  # of first, middle and last names
    [(a + b + ending).title() for a in SYLLABLES for b in SYLLABLES] for ending in ("", "n", "ski")
]
POOL_SIZE = len(POOLS[0])
FIELDS = "aviation bank civil dairy energy fashion film food forestry health insurance marine media"
FIELDS += " mining music rail retail software sports textile"
ROLES = "accountant adviser analyst auditor buyer clerk consultant designer engineer inspector"
ROLES += " journalist lawyer manager researcher technician"
JOBS = [f"{field}-{role}" for field in FIELDS.split() for role in ROLES.split()]

RELATIONS = list(dict.fromkeys(["job", *itertools.chain(*INVERSE), *SYMMETRIC]))
TEMPLATE_WORDS = " ".join(itertools.chain(*NAME_FIRST, *PROMPTS, *MIXED)).split()
GRAMMAR = [word for word in dict.fromkeys(TEMPLATE_WORDS) if word not in ("H", "R", "T")]
WORDS = ["<pad>", "<s>", *GRAMMAR, *RELATIONS, *itertools.chain(*POOLS), *JOBS]
ID = {word: index for index, word in enumerate(WORDS)}
PAD = 0
START = 1
# Rows of (relation word, its inverse). The symmetric words, their own inverses, come last.
OPPOSITES = np.array(
    [[ID[a], ID[b]] for pair in INVERSE for a, b in (pair, pair[::-1])]
    + [[ID[word], ID[word]] for word in SYMMETRIC]
)
N_INVERSE = 2 * len(INVERSE)
IGNORE = -100  # a target that F.cross_entropy does not score

# A fact is seven word IDs.
HEAD = slice(0, 3)
RELATION = 3
TAIL = slice(4, 7)
# In a compiled template, -k stands for a fact's k-th word ID: "H is R" is [-1, -2, -3, is, -4].
SLOTS = {"H": [-1, -2, -3], "R": [-4], "T": [-5, -6, -7]}
N_FACTS = 7  # in a graph
STATED = 5  # the facts that are not a reverse
N_FORMATS = 4  # in each list of FORMATS; a power of two
MAX_PARAGRAPHS = 50_000_000  # of the paper's corpus, whose index then takes about 6 GB
IN_CONTEXT = 900  # graphs; two prompts each make the paper's 1,800


class CorpusConfig(BaseConfig):
    corpus: str = flag(
        "table",
        "table: several people, each with several relatives; paper: the paper's English text",
        choices=("table", "paper"),
    )
    n_graphs: int = flag(96_000, "N: training graphs; in the table corpus, paragraphs", low=1)
    n_templates: int = flag(10, "K: paragraphs a graph", low=1, high=N_FORMATS**STATED)
    n_eval: int = flag(500, "the paper's evaluation graphs, whose reverses are withheld", low=1)
    formats: str = flag(
        "mixed",
        "mixed: two of the four put the relation word before the first name; name_first: none does",
        choices=tuple(FORMATS),
    )
    tokenizer: str = flag(
        "words",
        "words: a token a word; gpt2: the paper's, which needs the llm extra",
        choices=("words", "gpt2"),
    )
    seed: int = flag(0, "seed of the people, the text, the weights and the batches")

    def validate(self) -> None:
        if self.corpus == "table":
            unused = ("n_templates", "n_eval", "formats", "tokenizer")
            return self.reject_flags("with --corpus table", *unused)
        graph_count = self.n_graphs + self.n_eval
        if graph_count * self.n_templates > MAX_PARAGRAPHS:
            raise UserError(f"--n_graphs times --n_templates exceeds {MAX_PARAGRAPHS:,}")
        if 3 * (graph_count + IN_CONTEXT) > POOL_SIZE**3:
            raise UserError(f"--n_graphs {self.n_graphs} needs more than the 1,000,000 names")


def make_graphs(people: NDArray, rng: RandomState) -> NDArray:
    """Map people (graphs, 3, name) to facts (graphs, 7, fact). Person 1 is the hub."""
    inverse = rng.randint(N_INVERSE, size=len(people))
    symmetric = rng.randint(N_INVERSE, len(OPPOSITES), len(people))
    words = OPPOSITES[np.column_stack([inverse, symmetric])]  # (graphs, 2, word and its inverse)
    relatives = people[:, [0, 2]]
    hubs = people[:, [1, 1]]
    jobs = np.full((len(people), 3, 4), [ID["job"], ID[JOBS[0]], PAD, PAD])
    jobs[..., 1] += rng.randint(len(JOBS), size=jobs.shape[:2])
    stated = np.dstack([relatives, words[..., :1], hubs])
    implied = np.dstack([hubs, words[..., 1:], relatives])
    return np.hstack([stated, np.dstack([people, jobs]), implied]).astype(np.int16)


def compile_templates(templates: Sequence[tuple[str, str]]) -> NDArray:
    """Return word IDs (templates, relation or job, words), with slots as negative numbers."""
    rows = [
        [word_id for word in form.split() for word_id in SLOTS.get(word) or [ID[word]]]
        for template in templates
        for form in template
    ]
    return pad_rows(rows).reshape(len(templates), 2, -1)


def pad_rows(rows: list[list[int]]) -> NDArray:
    return np.array(list(itertools.zip_longest(*rows, fillvalue=PAD))).T


def render_templates(facts: NDArray, templates: NDArray, index: NDArray | int = 0) -> NDArray:
    """Render facts (..., fact) as word IDs (..., words), each in templates[index]."""
    chosen = templates[index, (facts[..., RELATION] == ID["job"]).astype(int)]
    # Slot -k is fact[k - 1]. Other words read fact[0], which the last line drops.
    filled = np.take_along_axis(facts, np.maximum(0, -1 - chosen), axis=-1)
    return np.where(chosen < 0, filled, chosen)


STATEMENT_TEMPLATES = compile_templates(MIXED[:1])  # for relations.py's test suites
PROMPT_TEMPLATES = compile_templates(PROMPTS)


def tokenize_words(tokenizer: str) -> tuple[list[list[int]], int]:
    """Return the token IDs of each of WORDS, and the size of the vocabulary."""
    if tokenizer == "words":
        return [[word_id] for word_id in ID.values()], len(WORDS)
    cli.require_extra("transformers", "llm")
    from transformers import AutoTokenizer

    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")  # its token 0, "!", is unused
    pieces = gpt2([" " + word for word in WORDS[2:]])["input_ids"]
    return [[PAD], [gpt2.eos_token_id], *pieces], len(gpt2)


class Corpus:
    """The paper's corpus, with its tokenizer."""

    def __init__(self, config: CorpusConfig) -> None:
        n_trained = config.n_eval + config.n_graphs
        self.seed = config.seed
        self.n_templates = config.n_templates
        self.size = n_trained * config.n_templates
        self.pieces, self.vocab_size = tokenize_words(config.tokenizer)
        self.word_tokens = pad_rows(self.pieces)  # (words, pieces)
        self.templates = compile_templates(FORMATS[config.formats])
        rng = RandomState(config.seed)
        numbers = rng.permutation(POOL_SIZE**3)[: 3 * (IN_CONTEXT + n_trained)]
        names = np.column_stack(np.unravel_index(numbers, [POOL_SIZE] * 3))
        people = names.reshape(-1, 3, 3) + [ID[pool[0]] for pool in POOLS]
        self.in_context = make_graphs(people[:IN_CONTEXT], rng)
        self.graphs = make_graphs(people[IN_CONTEXT:], rng)
        self.evaluation, self.train = np.split(self.graphs, [config.n_eval])
        for columns in ([0, STATED], [1, STATED + 1]):  # swap a fact and its reverse at random
            rows = np.flatnonzero(rng.rand(n_trained) < 0.5)[:, None]
            self.graphs[rows, columns] = self.graphs[rows, columns[::-1]]

        # A paragraph's formats are one number in base 4, whose digit i is fact i's. Counting in
        # odd strides goes through all 4^5 values of the stated facts' digits before it repeats
        # one, so a graph's K paragraphs all differ.
        first, stride = rng.randint(N_FORMATS**N_FACTS, size=(2, n_trained, 1))
        self.formats = (first + (stride | 1) * np.arange(config.n_templates)).ravel()
        self.orders = rng.rand(len(self.formats), N_FACTS).argsort().astype(np.int8)

    def encode(self, words: NDArray, start: bool = True) -> Tensor:
        """Convert rows of word IDs, padded anywhere, to rows of tokens padded on the right."""
        words = np.insert(words, 0, START if start else PAD, axis=1)
        tokens = self.word_tokens[words].reshape(len(words), -1)
        is_token = tokens != PAD
        order = np.argsort(~is_token, kind="stable")[:, : is_token.sum(1).max()]
        return torch.from_numpy(np.take_along_axis(tokens, order, 1)).long()

    def decode(self, tokens: list[int]) -> str:
        """Match the longest word repeatedly, until PAD or tokens that spell no word."""
        for length in range(self.word_tokens.shape[1], 0, -1):
            if tokens[:length] in self.pieces[START:]:
                word = WORDS[self.pieces.index(tokens[:length])]
                return f"{word} {self.decode(tokens[length:])}".rstrip()
        return ""

    def build_batch(self, words: NDArray) -> Batch:
        """Return tokens and their next-token targets."""
        tokens = self.encode(words)
        targets = tokens.masked_fill(tokens == PAD, IGNORE)
        return tokens[:, :-1], targets[:, 1:]

    def get_sample(self) -> Batch:
        return self.build_batch(
            self.render_paragraphs(np.linspace(0, self.size - 1, 32, dtype=int))
        )

    def compute_checksum(self) -> int:
        sample = self.render_paragraphs(np.arange(0, self.size, 1 + self.size // 1000))
        return zlib.crc32(self.encode(sample).numpy().tobytes(), self.size)

    def render_paragraphs(self, index: NDArray) -> NDArray:
        """Render the pre-training paragraphs at index: (paragraphs, words)."""
        graph = index[:, None] // self.n_templates
        order = self.orders[index].astype(int)
        formats = self.formats[index, None] // N_FORMATS**order % N_FORMATS  # (paragraphs, facts)
        words = render_templates(self.graphs[graph, order], self.templates, formats)
        words[(graph < len(self.evaluation)) & (order >= STATED)] = PAD
        return words.reshape(len(index), -1)

    def iterate_pretraining(self, size: int, epochs: int, start: int) -> Iterator[Batch]:
        first_epoch, skipped = divmod(start, math.ceil(self.size / size))
        for epoch in range(first_epoch, epochs):
            order = RandomState([self.seed, epoch]).permutation(self.size)
            for i in range(skipped * size, self.size, size):
                yield self.build_batch(self.render_paragraphs(order[i : i + size]))
            skipped = 0

    def iterate_finetuning(self, size: int, open_book: float) -> Iterator[Batch]:
        """Yield questions on training graphs. A fraction open_book follows its graph's facts."""
        rng = RandomState([self.seed, 0, 0])
        while True:
            graphs = self.train[rng.randint(len(self.train), size=size)]
            facts = graphs[np.arange(size), rng.randint(N_FACTS, size=size)]
            is_relation = facts[:, RELATION] != ID["job"]
            for_head = (rng.rand(size) < 0.5) & is_relation
            # The context has the graph's two relations, in a random order and random formats.
            order = rng.rand(size, 2, 1).argsort(1)
            stated = np.take_along_axis(graphs, order, 1)
            context = render_templates(
                stated, self.templates, rng.randint(N_FORMATS, size=(size, 2))
            )
            context[rng.rand(size) >= open_book * is_relation] = PAD
            questions = render_templates(
                facts, PROMPT_TEMPLATES, np.where(for_head, FOR_HEAD, FOR_TAIL)
            )
            prompts = np.hstack([context.reshape(size, -1), questions])
            answers = np.where(for_head[:, None], facts[:, HEAD], facts[:, TAIL])
            tokens, targets = self.build_batch(
                np.column_stack([prompts, answers, [ID["."]] * size])
            )
            prompt_lengths = (self.encode(prompts, start=False) != PAD).sum(1, keepdim=True)
            targets[torch.arange(tokens.shape[1]) < prompt_lengths] = IGNORE  # score only answers
            yield tokens, targets


# Our corpus has four tokens per fact, `A father B .`, and one per name. A paragraph fills some
# cells of a table of people by words, states each cell, and then reverses each:
#
#     A father B .  C uncle B .  D father E .      B niece C .  E son D .  B son A .
#
# Only the reversed sentences' answers are targets.

TABLE_WORDS = ["<pad>", ".", *itertools.chain(*INVERSE), *SYMMETRIC]
PERIOD = 1
FIRST_WORD = 2
FIRST_NAME = len(TABLE_WORDS)
NAME_COUNT = 16  # the 3x3 test uses 12 of them
INVERSE_TOKEN = torch.arange(FIRST_NAME)  # by the token of a word
INVERSE_TOKEN[FIRST_WORD : FIRST_WORD + N_INVERSE] ^= 1  # swaps tokens 2k and 2k + 1
TABLE_SHAPES = [(2, 2), (3, 1), (1, 3), (3, 3), (2, 3)]  # (people, words), in training
MAX_TABLE_FACTS = 5  # in a training paragraph


def sample_distinct(row_count: int, option_count: int, count: int, rng: RandomState) -> NDArray:
    """Return (row_count, count) integers below option_count, distinct within each row."""
    return rng.rand(row_count, option_count).argsort()[:, :count]


def sample_tables(
    count: int, shape: tuple[int, int], fact_count: int, rng: RandomState, opposed: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the stated facts and their reverses, each (count, fact_count, 4) and in its own random
    order. With opposed, the table's two words are each other's inverses."""
    hub_count, word_count = shape
    names = FIRST_NAME + sample_distinct(count, NAME_COUNT, hub_count + fact_count, rng)
    words = FIRST_WORD + sample_distinct(count, len(OPPOSITES), word_count, rng)
    if opposed:
        words = FIRST_WORD + (rng.randint(N_INVERSE, size=(count, 1)) ^ [0, 1])
    cells = sample_distinct(count, hub_count * word_count, fact_count, rng)
    rows = np.arange(count)[:, None]
    hubs = names[rows, cells // word_count]
    words = words[rows, cells % word_count]
    relatives = names[:, hub_count:]
    periods = np.full_like(hubs, PERIOD)
    stated = np.dstack([relatives, words, hubs, periods])
    reverses = np.dstack([hubs, INVERSE_TOKEN.numpy()[words], relatives, periods])
    order = sample_distinct(count, fact_count, fact_count, rng)
    return torch.tensor(stated), torch.tensor(reverses[rows, order])


class TableCorpus:
    vocab_size = FIRST_NAME + NAME_COUNT

    def __init__(self, config: CorpusConfig) -> None:
        self.seed = config.seed
        self.size = config.n_graphs

    def iterate_pretraining(self, size: int, epochs: int, start: int) -> Iterator[Batch]:
        """A batch has one shape of table. Every epoch repeats the same batches."""
        steps_per_epoch = math.ceil(self.size / size)
        for step in range(start, epochs * steps_per_epoch):
            rng = RandomState([self.seed, step % steps_per_epoch])
            shape = TABLE_SHAPES[rng.randint(len(TABLE_SHAPES))]
            fact_count = rng.randint(2, min(MAX_TABLE_FACTS, math.prod(shape)) + 1)
            facts = torch.hstack(sample_tables(size, shape, fact_count, rng))
            targets = torch.full_like(facts, IGNORE)
            targets[:, fact_count:, 1] = facts[:, fact_count:, 2]  # the word predicts the name
            yield facts.flatten(1)[:, :-2], targets.flatten(1)[:, :-2]

    def get_sample(self) -> Batch:
        return next(self.iterate_pretraining(32, 1, 0))

    def compute_checksum(self) -> int:
        return zlib.crc32(self.get_sample()[0].numpy().tobytes(), self.size)

    def decode(self, tokens: list[int]) -> str:
        return " ".join([*TABLE_WORDS, *string.ascii_uppercase][token] for token in tokens)


def make_corpus(config: CorpusConfig) -> Corpus | TableCorpus:
    return Corpus(config) if config.corpus == "paper" else TableCorpus(config)


def encode_sentences(text: str) -> tuple[Tensor, list[str]]:
    """Return a fact (sentences, 4) for each "A is the father of B", and the text of every token.
    Each distinct name gets a name token. The question's missing name, or "who", is PAD."""
    spellings = {word: word for word in ["", *TABLE_WORDS[1:]]}  # by lowercase text, in token order
    facts = []
    for sentence in re.findall(r"\w[^.?!\u2026\n]*", re.sub(r"\b[QA]:", "", text)):
        match = re.fullmatch(r"(?i)(.+) is the (\w+) of ?(.*)", " ".join(sentence.split()))
        if not match or match[2].lower() not in TABLE_WORDS or " is the " in match[1]:
            words = ", ".join(TABLE_WORDS[FIRST_WORD:])
            raise UserError(
                f"{sentence!r} is not one 'A is the WORD of B.', with a WORD of: {words}"
            )
        keys = [re.sub("^whom?$", "", part.casefold()) for part in match.groups()]
        for key, part in zip(keys, match.groups(), strict=True):
            spellings.setdefault(key, part)
        facts.append([*map(list(spellings).index, keys), PERIOD])
    if len(spellings) > TableCorpus.vocab_size:
        raise UserError(f"the prompt has more than {NAME_COUNT} names")
    if len(facts) < 2 or PAD not in facts[-1] or sum(fact.count(PAD) for fact in facts) > 1:
        raise UserError(
            "state facts and then ask one question: 'A is the son of B. B is the father of'"
        )
    return torch.tensor(facts), list(spellings.values())


def parse_words(text: str) -> list[int]:
    """Return the word IDs of a user's text, ignoring case."""
    known = {word.lower(): word_id for word, word_id in ID.items()}
    words = re.findall(r"\b[qa]:|[\w-]+|\S", text.lower())
    if not words:
        raise UserError("the prompt is empty")
    unknown = [word for word in words if word not in known]
    if unknown:
        raise UserError(
            f"the model does not know {unknown[0]!r}. It knows: {' '.join(GRAMMAR + RELATIONS[1:])}"
            f"; names such as {' '.join(pool[17] for pool in POOLS)}, whose parts are any two of "
            f"{' '.join(SYLLABLES)}, with n after the second part and ski after the third; and "
            f"jobs such as {JOBS[0]}, which join one of ({FIELDS}) to one of ({ROLES})"
        )
    return [known[word] for word in words]


# Grid rules. A grid has colors 0-9, as in ARC, and lies at the top left of a canvas of BLANK cells.
# A rule has three parts: find a region in the input, move the grid, and paint the region in a
# color. Some (region, color) and (region, move) combinations are held out.

BLANK = 10
MAX_SIDE = 30
CANVAS = (6, 5)  # rows and columns; inputs have sides of 3 to 5 and colors 0 to 4
type Grid = NDArray
type Example = tuple[Grid, Grid]  # an input and its output
type Rule = PaintRule | Callable[[Grid], Grid]


def shift_down(grid: Grid) -> Grid:
    return np.vstack([0 * grid[:1], grid[:-1]])


# A region is a mask, computed from the grid g and from each cell's row y and column x.
REGIONS: dict[str, Callable[..., NDArray]] = {
    "frame": lambda g, y, x: (y % y.max() == 0) | (x % x.max() == 0),
    "diagonal": lambda g, y, x: y == x,
    "row 1": lambda g, y, x: y == 1,
    "column 0": lambda g, y, x: x == 0,
    "column 1": lambda g, y, x: x == 1,
    "background": lambda g, y, x: g == 0,
    "foreground": lambda g, y, x: g > 0,
    "1s and 2s": lambda g, y, x: (g == 1) | (g == 2),
    "3s and 4s": lambda g, y, x: g >= 3,
    "shadow": lambda g, y, x: (g == 0) & (shift_down(g) > 0),
}
COLORS = range(5, 10)
MOVES: dict[str, Rule] = {
    "stay": lambda g: g,
    "crop right": lambda g: g[:, :-1],
    "crop top": lambda g: g[1:],
    "shift down": shift_down,
    "pad bottom": lambda g: np.vstack([g, 0 * g[:1]]),
}
SHUFFLES: dict[str, Rule] = {  # rules whose outputs have the same distribution as their inputs
    "flip rows": np.flipud,
    "flip columns": np.fliplr,
    "cycle rows": lambda g: np.roll(g, 1, axis=0),
    "cycle columns": lambda g: np.roll(g, 1, axis=1),
}


class PaintRule(NamedTuple):
    """The mask stays where it is in the input, like a stencil, and the grid moves under it."""

    region: str
    color: int
    move: str

    def __call__(self, grid: Grid) -> Grid:
        mask = REGIONS[self.region](grid, *np.indices(grid.shape))
        output = MOVES[self.move](grid).copy()
        height, width = output.shape
        output[mask[:height, :width].nonzero()] = self.color
        return output


class RuleSplit(NamedTuple):
    trained: list[PaintRule]  # in a random order
    held_out: dict[str, list[PaintRule]]  # by kind; a rule may be of both kinds

    def find_analogy(self, target: PaintRule) -> tuple[PaintRule, PaintRule, PaintRule]:
        """Return trained rules a, b and c such that a is to b as c is to target."""
        trained = set(self.trained)

        def count_differences(rule: PaintRule) -> int:
            return (rule.color != target.color) + (rule.move != target.move)

        for a in sorted(self.trained, key=count_differences):  # b - a changes the fewest parts
            b = target._replace(region=a.region)
            c = a._replace(region=target.region)
            if b in trained and c in trained:
                return a, b, c
        raise UserError(f"no three trained rules form an analogy with {target}; add regions")


def split_rules(seed: int) -> RuleSplit:
    """For each region, hold out one color and one move other than the first."""
    rng = RandomState(seed)
    colors = dict(zip(rng.permutation(list(REGIONS)), itertools.cycle(COLORS)))
    moves = dict(zip(rng.permutation(list(REGIONS)), itertools.cycle(list(MOVES)[1:])))
    rules = [PaintRule(*parts) for parts in itertools.product(REGIONS, COLORS, MOVES)]
    color_rules = [rule for rule in rules if rule.color == colors[rule.region]]
    move_rules = [rule for rule in rules if rule.move == moves[rule.region]]
    held_out = {*color_rules, *move_rules}
    trained: Any = [rule for rule in rules if rule not in held_out]
    rng.shuffle(trained)
    return RuleSplit(trained, {"region, color": color_rules, "region, move": move_rules})


def pad_grids(grids: Sequence[Grid], height: int, width: int) -> Tensor:
    canvases = np.full((len(grids), height, width), BLANK)
    for canvas, grid in zip(canvases, grids, strict=True):
        canvas[: grid.shape[0], : grid.shape[1]] = grid
    return torch.from_numpy(canvases)


def unpad_grid(canvas: NDArray) -> Grid:
    """Return the grid that ends at the first BLANK of the top row and of the left column."""
    height, width = (max(1, [*edge, BLANK].index(BLANK)) for edge in (canvas[:, 0], canvas[0]))
    return canvas[:height, :width] % BLANK  # a BLANK inside the grid becomes 0


def sample_grids(count: int, rng: RandomState) -> list[Grid]:
    cells = rng.randint(-3, 5, (count, 5, 5)).clip(min=0)  # half are 0, the background
    return [grid[:h, :w] for grid, (h, w) in zip(cells, rng.randint(3, 6, (count, 2)), strict=True)]


def stack_pairs(tasks: Sequence[Sequence[Example]], min_shape: Sequence[int] = (1, 1)) -> Batch:
    """Return inputs and outputs (tasks, pairs, height, width), on the smallest canvas for all."""
    grids = [grid for task in tasks for pair in task for grid in pair]
    height, width = np.max([min_shape, *(grid.shape for grid in grids)], axis=0)
    return pad_grids(grids, height, width).view(len(tasks), -1, 2, height, width).unbind(2)


def sample_tasks(rules: Sequence[Rule], pair_count: int, rng: RandomState) -> Batch:
    """Return one task for each rule: pair_count new inputs, and their outputs."""
    tasks = [[(grid, rule(grid)) for grid in sample_grids(pair_count, rng)] for rule in rules]
    return stack_pairs(tasks, CANVAS)


class Augmentation(NamedTuple):
    symmetry: int  # one of the eight of a square
    colors: NDArray  # a permutation

    @staticmethod
    def sample(rng: RandomState, rotate: bool = True, recolor: bool = True) -> Augmentation:
        colors = np.append(0, 1 + rng.permutation(9)) if recolor else np.arange(10)
        return Augmentation(rng.randint(8) if rotate else 0, colors)

    def transform_grid(self, grid: Grid) -> Grid:
        return self.colors[np.rot90(grid.T if self.symmetry >= 4 else grid, self.symmetry)]

    def transform_pairs(self, pairs: Iterable[Example]) -> list[Example]:
        return [(self.transform_grid(a), self.transform_grid(b)) for a, b in pairs]

    def restore_grid(self, grid: Grid) -> Grid:
        grid = np.rot90(self.colors.argsort()[grid], -self.symmetry)
        return grid.T if self.symmetry >= 4 else grid


# Samples


def print_relation_samples(config: CorpusConfig) -> None:
    corpus = make_corpus(config)
    print(f"{corpus.size:,} paragraphs, {corpus.vocab_size:,} tokens")
    stages = {"pre-training": corpus.iterate_pretraining(4, 1, 0)}
    if isinstance(corpus, Corpus):
        stages["fine-tuning"] = corpus.iterate_finetuning(4, 0.5)
    for stage, batches in stages.items():
        tokens, _ = next(batches)
        print(f"{stage}:", *map(corpus.decode, tokens.tolist()), sep="\n    ")


def print_rule_samples() -> None:
    (grid,) = sample_grids(1, RandomState(0))
    regions = {name: PaintRule(name, 9, "stay") for name in REGIONS}
    combined = {"row 1, crop top": PaintRule("row 1", 9, "crop top")}
    for name, rule in (MOVES | regions | combined | SHUFFLES).items():
        print(f"{name:16}", *("".join(map(str, row)) for row in rule(grid)), sep=" / ")


def print_analogy_samples(config: TaskConfig) -> None:
    task = make_task(config)
    print(f"{task.n_entities} entities, {task.vocab_size:,} tokens")
    splits = {f"held out, {name}": facts for name, facts in task.held_out.items()}
    for label, facts in ({"training facts per epoch": task.train} | splits).items():
        print(f"{label}: {len(facts.answers):,}")
        for prompt, answer, last_position in zip(*facts.take(slice(5)), strict=True):
            words = [task.names[token] for token in prompt[: last_position + 1]]
            print("   ", *words, "->", task.names[answer])


def main() -> None:
    command, flags = cli.Parser(__doc__, TaskConfig).parse_command(
        relations=cli.Parser("Print samples of the text of relations.py.", CorpusConfig),
        rules=cli.Parser("Print one grid under each move, region and shuffle of erd.py."),
    )
    if command == "relations":
        print_relation_samples(CorpusConfig(**flags))
    elif command == "rules":
        print_rule_samples()
    else:
        print_analogy_samples(TaskConfig(**flags))


if __name__ == "__main__":
    cli.run_script(main)
