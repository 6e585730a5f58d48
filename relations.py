"""Train a small GPT on facts about relatives, and watch it learn whose relative someone is, and by
which word. --preset small_paper has the paper's corpus, tests and fine-tuning instead.

The paper's test is "A is the father of B. B is the son of", with new names. Copying the only other
name passes it. Our 2x2 test needs both the person and the word:

    A father B .  C uncle B .  D father E .  F uncle E .  B son    -> A
                                                          E son    -> D
                                                          B niece  -> C
"""

import copy
import functools
import itertools
import math
import re
import sys
from pathlib import Path
from typing import Any, ClassVar

import support.openmp  # noqa: F401

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import RandomState
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

import data
import figures.relations
import probe
from data import FOR_HEAD, FOR_TAIL, PAD, STATED, UNFINISHED
from model import GPT, generate, init_weights
from support import checkpoints, cli, files, optimizers, parallel, runs
from support.cli import Flags, UserError, flag
from support.device import select_device
from support.tables import Row, print_table
from train import fit

type Corpus = data.Corpus | data.TableCorpus
type Suite = tuple[Tensor, Tensor]  # prompts and answers, each (questions, tokens) and padded

EVAL_BATCH_SIZE = 128
TABLE_COUNT = 1000  # in each test of the table corpus
EVAL_COUNT = 100  # questions of each test during training; the last step evaluates all
TABLE_TESTS = {  # (people, words)
    "icl_one_fact": (1, 1),
    "icl_two_words": (1, 2),
    "icl_direction": (1, 2),  # the two words are each other's inverses
    "icl_two_people": (2, 1),
    "icl_2x2": (2, 2),
    "icl_3x3": (3, 3),  # more facts than any training paragraph has
}
MATCH_KINDS = ("both", "person", "word", "neither")  # what a fact shares with the question

# The paper's corpus at laptop scale.
SMALL_PAPER: Flags = dict(
    corpus="paper", n_graphs=30_000, n_heads=4, rope_base=10_000.0, lr=3e-3, warmup_steps=200
)
PRESETS: dict[str, Flags] = {
    "small_paper": SMALL_PAPER,
    # Few graphs, each in many paragraphs: small enough to memorize.
    "memorize": SMALL_PAPER
    | dict(
        n_graphs=1000,
        n_templates=200,
        d_model=192,
        n_layers=2,
        batch_size=64,
        weight_decay=0.02,
        finetune_steps=4000,
        finetune_lr=1.5e-3,
        open_book=0.0,
        replay=True,
        formats="name_first",
        embedding_gain=1.0,
    ),
    # App. B.1. Its batches of 491,520 and 32,768 tokens are about this many rows of ours.
    "paper": SMALL_PAPER
    | dict(
        n_layers=12,
        d_model=768,
        n_heads=12,
        init_std=0.02,
        optimizer="adamw",
        lr=6e-4,
        weight_decay=0.1,
        warmup_steps=500,
        cosine=True,
        epochs=60,
        accumulate=8,
        n_graphs=20_000,
        batch_size=7056,
        finetune_batch=2392,
        finetune_lr=3e-5,
        finetune_steps=1000,
        embedding_gain=1.0,
        open_book=0.0,
        temperature=0.8,
    ),
}


class Config(runs.RunConfig, data.CorpusConfig):
    script: ClassVar = "relations"
    presets: ClassVar = PRESETS
    outputs: ClassVar = [
        "finetuned.pt",
        "summary.json",
        "ladder.png",
        "meaning.png",
        "dynamics.png",
        "lens.png",
    ]
    preset: str = flag("", "a named set of defaults for the paper's corpus", choices=tuple(PRESETS))
    d_model: int = flag(64, "width of the residual stream", low=2, high=4096)
    n_layers: int = flag(3, "L: Transformer blocks", low=1, high=96)
    n_heads: int = flag(2, "attention heads", low=1)
    rope_base: float = flag(1e6, "base of the RoPE frequencies", low=1)
    qk_norm: float = flag(0.0, "root mean square of queries and keys; 0 turns QK-norm off")
    init_std: float = flag(0.05, "standard deviation of the initial weights")
    embedding_gain: float = flag(2.4, "multiplies the initial embedding; at 1, copying is late")
    optimizer: str = flag("muon", "muon, or the paper's adamw", choices=optimizers.NAMES)
    lr: float = flag(1e-3, "peak learning rate")
    weight_decay: float = flag(0.03, "weight decay, on every parameter")
    warmup_steps: int = flag(50, "steps of linear learning rate warmup")
    falling: float = flag(0.3, "fraction of the steps over which it decays to 0", low=0.01, high=1)
    cosine: bool = flag(False, "the paper's cosine schedule, instead of that decay")
    batch_size: int = flag(32, "paragraphs per step, over all processes", low=1)
    accumulate: int = flag(1, "gradient accumulation steps per process", low=1)
    epochs: int = flag(1, "E: passes over the paragraphs; --resume may raise it", may_change=True)
    finetune_steps: int = flag(600, "steps of fine-tuning on the paper's questions")
    finetune_lr: float = flag(1e-3, "its peak learning rate")
    finetune_batch: int = flag(64, "its questions per step", low=1)
    finetune_points: int = flag(1, "fine-tune a copy at this many stages of pre-training", low=1)
    open_book: float = flag(0.5, "fraction of questions that follow their facts; paper: 0", high=1)
    replay: bool = flag(False, "make every other step of fine-tuning one of pre-training")
    temperature: float = flag(0.0, "of answers; 0 is greedy, and the paper has 0.8")
    top_k: int = flag(100, "with a temperature, sample among this many tokens", low=1)
    amp: bool = flag(True, "train under bfloat16 autocast on hardware that supports it")

    def get_implied_preset(self, flags: Flags) -> str:
        return "small_paper" if flags.get("corpus") == "paper" else ""

    def validate(self) -> None:
        super().validate()
        if self.corpus == "table":
            names = [name for name in vars(self) if name.startswith("finetune")]
            self.reject_flags("with --corpus table", "open_book", "replay", *names)
        if not self.temperature:
            self.reject_flags("without --temperature", "top_k")
        if self.cosine:
            self.reject_flags("with --cosine", "falling")
        cli.check_head_dim(self.d_model, self.n_heads)


# Tests


def build_table_suite(name: str, seed: int) -> Suite:
    """State a whole table, and ask for one reverse. A later one could be found by elimination."""
    shape = TABLE_TESTS[name]
    rng = RandomState([seed, 0, 1])  # no training step uses this stream
    opposed = name == "icl_direction"
    stated, reverses = data.sample_tables(TABLE_COUNT, shape, math.prod(shape), rng, opposed)
    return torch.hstack([stated.flatten(1), reverses[:, 0, :2]]), reverses[:, 0, 2:3]


def score_baselines(suite: Suite) -> Row:
    """Return the expected accuracy of guessing among the names that each shortcut allows."""
    prompts, answers = suite
    relatives, words, hubs, _ = prompts[:, :-2].unflatten(1, (-1, 4)).unbind(2)
    person, word = prompts[:, -2:].split(1, dim=1)
    counts = F.one_hot(prompts, data.TableCorpus.vocab_size).sum(1)  # (questions, vocab_size)
    counts[:, : data.FIRST_NAME] = 0
    masks = {
        "copy another name": counts.scatter(1, person, 0) > 0,
        "eliminate used names": counts == 1,
    }
    matches = {
        "match only the word": words == data.INVERSE_TOKEN[word],
        "match only the person": hubs == person,
    }
    for name, is_match in matches.items():
        masks[name] = torch.zeros_like(counts).scatter(1, relatives, is_match.long())
    return {
        name: (mask.gather(1, answers)[:, 0] / mask.sum(1)).mean().item()
        for name, mask in masks.items()
    }


def build_paper_suite(corpus: data.Corpus, facts: NDArray, form: int, stated: Any = None) -> Suite:
    """Ask for facts (graphs, inverse or symmetric, fact), in one form of data.PROMPTS. Each prompt
    starts with its stated facts (graphs, 2, ..., fact), if any."""
    prompts = data.render_templates(facts, data.PROMPT_TEMPLATES, form)
    if stated is not None:
        context = data.render_templates(stated, data.STATEMENT_TEMPLATES)
        prompts = np.dstack([context.reshape(*facts.shape[:2], -1), prompts])
    answers = facts[..., data.HEAD if form == FOR_HEAD else data.TAIL]
    return corpus.encode(np.concatenate(prompts)), corpus.encode(
        np.concatenate(answers), start=False
    )


def build_eval_suites(corpus: Corpus) -> dict[str, Suite]:
    """Return sentences for the pre-trained model to complete."""
    if isinstance(corpus, data.TableCorpus):
        return {name: build_table_suite(name, corpus.seed) for name in TABLE_TESTS}
    stated = corpus.in_context[:, :2]
    implied = corpus.in_context[:, STATED:]
    both = np.stack([stated, stated], axis=1)
    both[1::2] = both[1::2, :, ::-1]  # every other graph states its symmetric fact first
    return {
        "icl_completion": build_paper_suite(corpus, implied, UNFINISHED, stated),
        "icl_controlled": build_paper_suite(corpus, implied, UNFINISHED, both),
        "memorize_completion": build_paper_suite(corpus, corpus.evaluation[:, :2], UNFINISHED),
    }


def build_question_suites(corpus: data.Corpus) -> dict[str, Suite]:
    """Return questions for the fine-tuned model. It has read "A is the father of B", so a question
    is forward if it gives A and asks for B."""
    build = functools.partial(build_paper_suite, corpus)
    stated = corpus.evaluation[:, :2]
    implied = corpus.evaluation[:, STATED:]
    return {
        "memorize_qa": build(stated, FOR_TAIL),  # A is the father of whom?
        "memorize_qa_reverse": build(stated, FOR_HEAD),  # Who is the father of B?
        "logic_qa": build(implied, FOR_HEAD),  # Who is the son of A?
        "logic_qa_reverse": build(implied, FOR_TAIL),  # B is the son of whom?
        "icl_qa": build(corpus.in_context[:, STATED:], FOR_HEAD, corpus.in_context[:, :2]),
    }


def check_answers(model: GPT, prompts: Tensor, answers: Tensor, config: Config) -> Tensor:
    """Return whether the model generates each whole answer."""
    lengths = (prompts != PAD).sum(1)
    is_correct = torch.zeros(len(prompts), dtype=torch.bool)
    for length in lengths.unique():
        for rows in torch.where(lengths == length)[0].split(EVAL_BATCH_SIZE):
            tokens = prompts[rows, :length].to(model.embedding.device)
            generated = generate(model, tokens, answers.shape[1], config.temperature, config.top_k)
            is_correct[rows] = ((generated.cpu() == answers[rows]) | (answers[rows] == PAD)).all(1)
    return is_correct


def evaluate_suites(model: GPT, suites: dict[str, Suite], config: Config, limit: int | None) -> Row:
    row = {}
    for name, (prompts, answers) in tqdm(suites.items(), "testing", leave=False, delay=5):
        is_correct = check_answers(model, prompts[:limit], answers[:limit], config).double()
        row[name] = is_correct.mean().item()
        if config.corpus == "paper":  # a graph has one question of each relation type
            by_graph = is_correct.view(-1, 2)
            row[f"{name}_inverse"], row[f"{name}_symmetric"] = by_graph.mean(0).tolist()
            if name == "icl_controlled":  # copying one name is right for one of the two
                row[name] = by_graph.prod(1).mean().item()
    return row


def score_layers(model: GPT, suite: Suite) -> list[Row]:
    """Return the paper's Figure 5: each layer's mean scores of the answer's first token."""
    prompts, answers = [
        tokens[: 2 * EVAL_BATCH_SIZE].to(model.embedding.device) for tokens in suite
    ]
    logits = probe.compute_logit_lens(model, prompts, (prompts != PAD).sum(1) - 1)
    scores = probe.score_targets(logits, answers[:, 0])
    return figures.style.get_layer_rows({key: x.mean(1).tolist() for key, x in scores.items()})


# The mechanism. Each test adds a change to one activation, and counts the answers that become those
# that its claim predicts.


def analyze_matching(model: GPT, seed: int) -> dict[str, Row]:
    """Ask all four questions about 2x2 tables, and move activations between the questions."""
    stated, reverses = data.sample_tables(EVAL_BATCH_SIZE, (2, 2), 4, RandomState([seed, 0, 2]))
    order = (reverses[..., 0] * data.FIRST_NAME + reverses[..., 1]).argsort()
    questions = reverses.take_along_dim(order[..., None], 1).flatten(0, 1)  # by person, then word
    tokens = torch.hstack([stated.flatten(1).repeat_interleave(4, 0), questions[:, :2]])
    # Row 4 * table + 2 * person + word. So XOR with 1 changes the word, 2 the person and 3 both.
    rows = torch.arange(len(tokens))
    other_rows = {"person": rows ^ 2, "word": rows ^ 1}
    _, cache = probe.run_with_cache(model, [tokens])

    results: dict[str, Row] = {"person": {}, "word": {}, "sum": {}, "attention": {}}
    for layer, block in enumerate(model.blocks):
        z = cache[f"z.{layer}"]
        weights = cache[f"pattern.{layer}"][:, :, -1, :-2].unflatten(2, (4, 4)).sum(3)  # by fact
        for head in range(block.attention.n_heads):
            label = f"layer {layer}, head {head}"
            for kind, other in other_rows.items():  # the head outputs what it does for the other
                delta = torch.zeros_like(z)
                delta[:, -1, head] = (z[other] - z)[:, -1, head]
                results[kind][label] = probe.score_change(
                    model, tokens, f"z.{layer}", delta, questions[other, 2]
                )
            # Each question's fact, then those with another word, another person, or both
            targets = [tokens[:, :-2:4] == questions[rows ^ k, 2:3] for k in range(4)]
            means = [weights[:, head][mask].clamp(1e-30).log().mean().item() for mask in targets]
            results["attention"][label] = dict(zip(MATCH_KINDS, means, strict=True))
        # If the matches add, the two single changes of the question sum to the double change.
        x = cache[f"resid.{layer}"]
        delta = x[rows ^ 1] + x[rows ^ 2] - 2 * x
        delta[:, :-1] = 0
        results["sum"][f"layer {layer}"] = probe.score_change(
            model, tokens, f"resid.{layer}", delta, questions[rows ^ 3, 2]
        )
    return results


def analyze_binding(model: GPT, seed: int) -> Row:
    """In "A father B . C father D . B son", exchange whose father each fact is about, by adding
    a difference of mean activations at its last two tokens. The means are by the person's name, or
    by the fact's index as in Feng and Steinhardt's binding IDs, and are from other prompts."""
    tokens, answers = build_table_suite("icl_two_people", seed)
    tokens, others = tokens.chunk(2)
    expected = tokens[:, 0] + tokens[:, 4] - answers[: len(tokens), 0]  # the other relative
    results = {}
    for layer, x in enumerate(probe.get_residual_stream(model, others)[1:-1], start=1):
        ends = x[:, :8].unflatten(1, (2, 4))[:, :, 2:]  # (prompts, facts, 2, d_model)
        by_name = [
            ends[others[:, [2, 6]] == name].mean(0) for name in range(data.TableCorpus.vocab_size)
        ]
        means = {
            "name": torch.stack(by_name).nan_to_num()[tokens[:, [2, 6]]],
            "index": ends.mean(0, keepdim=True),
        }
        for kind, mean in means.items():
            delta = torch.zeros_like(x)
            delta[:, [2, 3, 6, 7]] = (mean.flip(1) - mean).flatten(1, 2)
            results[f"by {kind}, layer {layer}"] = probe.score_change(
                model, tokens, f"resid.{layer}", delta, expected
            )
    return results


def analyze_inverse(model: GPT, seed: int) -> Row:
    """Is father to son as uncle is to niece? Add an offset from a word to its inverse to the
    question's word. An offset has no natural sign, so another pair's is oriented like its own."""
    tokens, answers = build_table_suite("icl_direction", seed)
    expected = tokens[:, 0] + tokens[:, 4] - answers[:, 0]
    words = tokens[:, -1]
    next_pair = data.FIRST_WORD + (words - data.FIRST_WORD + 2) % data.N_INVERSE
    own, other = [
        model.embedding[data.INVERSE_TOKEN[w]] - model.embedding[w] for w in (words, next_pair)
    ]
    other *= (other * own).sum(1, keepdim=True).sign()
    results = {}
    for name, offset in {
        "its own offset (positive control)": own,
        "another pair's offset": other,
    }.items():
        delta = F.pad(offset[:, None], (0, 0, tokens.shape[1] - 1, 0))
        results[name] = probe.score_change(model, tokens, "resid.0", delta, expected)
    return results


# Training


def build_model(config: Config, corpus: Corpus) -> GPT:
    torch.manual_seed(config.seed)
    model = checkpoints.create_model(
        GPT,
        vocab_size=corpus.vocab_size,
        d_model=config.d_model,
        n_layers=config.n_layers,
        n_heads=config.n_heads,
        tied=True,
        rope_base=config.rope_base,
        qk_norm=config.qk_norm,
    )
    init_weights(model, config.init_std)
    model.embedding.data *= config.embedding_gain
    return model.to(select_device(config.device))


def finetune_copy(run: runs.Run, step: int, corpus: data.Corpus, progress: bool) -> GPT:
    """Return a copy of run.model, trained on the answers to questions about training graphs."""
    config = run.config
    model = copy.deepcopy(run.model).train()
    total = config.finetune_steps
    streams = [corpus.iterate_finetuning(config.finetune_batch, config.open_book)]
    if config.replay:  # against forgetting
        streams.append(corpus.iterate_pretraining(config.batch_size, epochs=total, start=0))
    batches = map(next, itertools.islice(itertools.cycle(streams), total))
    optimizer = optimizers.create_optimizer(
        config.optimizer, model, config.weight_decay, config.amp
    )
    schedule = optimizers.make_lr_schedule(config.finetune_lr, total // 10, total, config.cosine)
    steps = fit(model, optimizer, batches, schedule, **config.get_fit_options())
    is_hidden = not progress or parallel.get_rank() > 0
    for _ in tqdm(steps, "fine-tuning", total, leave=False, disable=is_hidden):
        run.stop_if_interrupted(step)
    sample = next(corpus.iterate_finetuning(32, config.open_book))
    runs.check_loss(model, sample, "the end of fine-tuning", "--finetune_lr")
    return model.eval()


@torch.no_grad()
def write_report(run: runs.Run, suites: dict[str, Suite]) -> None:
    config = run.config
    model = run.model.eval()
    title = f"N = {config.n_graphs:,}, L = {config.n_layers}, seed {config.seed}"
    lens = {name: score_layers(model, suite) for name, suite in suites.items()}
    figures.relations.plot_logit_lens(lens, run.directory / "lens.png")
    summary: Row = run.rows[-1] | {"lens": lens}
    if config.corpus == "paper":
        figures.relations.plot_dynamics(run.rows, title, run.directory / "dynamics.png")
    else:
        summary["baselines"] = {name: score_baselines(suite) for name, suite in suites.items()}
        figures.relations.plot_suites(
            run.rows, summary["baselines"], title, run.directory / "ladder.png"
        )
        torch.manual_seed(0)
        model = copy.deepcopy(model).cpu()
        mechanism = analyze_matching(model, config.seed)
        mechanism["whose"] = analyze_binding(model, config.seed)
        mechanism["inverse"] = analyze_inverse(model, config.seed)
        summary["mechanism"] = mechanism
        figures.relations.plot_mechanism(mechanism, run.directory / "meaning.png")
    files.write_json(run.directory / "summary.json", summary)


def train(config: Config, progress: bool = True) -> tuple[Path, list[Row]]:
    """Train or resume one run. Return its directory and its metrics."""
    corpus = data.make_corpus(config)
    model = build_model(config, corpus)
    optimizer = optimizers.create_optimizer(
        config.optimizer, model, config.weight_decay, config.amp
    )
    steps_per_epoch = math.ceil(corpus.size / config.batch_size)
    total = config.epochs * steps_per_epoch
    sample = corpus.get_sample()
    checksum = corpus.compute_checksum()
    schedule = optimizers.make_lr_schedule(
        config.lr, config.warmup_steps, total, config.cosine, config.falling
    )
    finetune_steps = runs.get_eval_steps(total, config.finetune_points) - {0} | {total}
    eval_steps = runs.get_eval_steps(total, 20, min_interval=40) | finetune_steps
    suites = build_eval_suites(corpus)

    with runs.Run(config, model, optimizer, total, sample, checksum) as run:
        batches = corpus.iterate_pretraining(config.batch_size, config.epochs, run.start_step)
        steps = fit(model, optimizer, batches, schedule, run.start_step, **config.get_fit_options())
        for step in run.iterate_eval_steps(steps, eval_steps, "loss", progress):
            limit = None if step == total else EVAL_COUNT
            row = {"epoch": step / steps_per_epoch} | evaluate_suites(model, suites, config, limit)
            if step in finetune_steps and isinstance(corpus, data.Corpus):
                runs.check_loss(model, sample, f"step {step}")
                tuned = finetune_copy(run, step, corpus, progress)
                row |= evaluate_suites(tuned, build_question_suites(corpus), config, limit)
            run.log_metrics(step, row)
        if config.corpus == "paper":
            path = run.directory / "finetuned.pt"
            checkpoints.save_checkpoint(path, tuned, sample, checksum=checksum)
        write_report(run, suites)
    return run.directory, run.rows


def load(run_directory: Path | str, name: str = "ckpt.pt", *checksums: int) -> GPT:
    with checkpoints.open_checkpoint(
        Path(run_directory, name).expanduser(), checksums
    ) as checkpoint:
        return checkpoints.load_model(checkpoint, globals())


# The command line


@torch.no_grad()
def answer_with_table(model: GPT, text: str) -> str:
    facts, names = data.encode_sentences(text)
    person, word, relative, _ = facts[-1].tolist()
    stated = facts[:-1].tolist()
    reverses = [(tail, data.INVERSE_TOKEN[w], head) for head, w, tail, _ in stated]
    if not any(w == word and (x == person or y == relative) for x, w, y in reverses):
        raise UserError("the model answers only questions that reverse a stated fact")
    # For "Who is the son of A?", ask about everyone who ends a fact, and see who best predicts A.
    people = [person] if person else facts[:-1, 2].tolist()
    prompts = torch.tensor([[*itertools.chain(*stated), token, word] for token in people])
    probs = model(prompts)[:, -1, : len(names)].softmax(-1)
    return names[probs[0].argmax() if person else people[probs[:, relative].argmax()]]


def answer_prompts(words: list[str], run: str) -> None:
    """Prompt a trained model, once or with each line of standard input, as in "Ann is the uncle of
    Bo. Bo is the niece of". On the paper's corpus, a question goes to the fine-tuned model."""
    run_directory = runs.find_run(run, Config.script)
    flags = runs.read_flags(run_directory, Config.script, data.CorpusConfig)
    is_replaced = flags["corpus"] == "families"  # that corpus had the paper's tokens
    corpus = data.make_corpus(
        data.CorpusConfig(**flags | {"corpus": "paper"} if is_replaced else flags)
    )
    checksums = [] if is_replaced else [corpus.compute_checksum()]
    load_cached = functools.cache(lambda name: load(run_directory, name, *checksums))
    if not run:
        print(f"Answered by {run_directory}", file=sys.stderr)

    def generate_reply(text: str) -> str:
        if isinstance(corpus, data.TableCorpus):
            return answer_with_table(load_cached("ckpt.pt"), text)
        text = re.sub(r"(\.{3}|…)\s*$", "", text)  # "is the son of ..."
        if "?" in text:  # add Q: and A:, which users omit
            facts, period, question = re.sub(r"(?i)\b[qa]:", "", text).rpartition(".")
            text = f"{facts}{period} Q: {question} A:"
        prompt = corpus.encode(np.array([data.parse_words(text)]))
        model = load_cached("finetuned.pt" if "?" in text else "ckpt.pt")
        tokens = generate(model, prompt, max_new_tokens=24)
        return corpus.decode(tokens[0].tolist()).partition(".")[0].strip() or "."

    if words:
        return print(generate_reply(" ".join(words)))
    print("Type a prompt, or Ctrl-D to stop. For example:")
    print(
        "Bade Kalen Migoski is the father of Fiju Ruban Nokaski. Fiju Ruban Nokaski is the son of"
    )
    for line in filter(str.strip, sys.stdin):
        try:
            print(generate_reply(line), flush=True)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)


def main() -> None:
    ask_parser = cli.create_ask_parser(answer_prompts.__doc__)
    command, flags = cli.Parser(__doc__, Config).parse_command(ask=ask_parser)
    if command == "ask":
        return answer_prompts(**flags)
    parallel.init_distributed()
    run_directory, _ = train(Config(**flags))
    if parallel.get_rank():
        return
    summary = files.read_json(run_directory / "summary.json")
    table: dict[str, Row] = {}
    for key, value in summary.items():
        match = re.fullmatch("((?:icl|memorize|logic)_.*?)(?:_(inverse|symmetric))?", key)
        if match:
            table.setdefault(match[1], {})[match[2] or "the model"] = value
            table[match[1]] |= summary.get("baselines", {}).get(key, {})
    print_table("correct", table, ".1%")
    print(f"Saved the figures and summary.json in {run_directory}")


if __name__ == "__main__":
    cli.run_script(main)
