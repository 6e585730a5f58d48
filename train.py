"""Train a small Transformer on an analogy task, and report when it learned the training facts,
held-out two-hop facts and held-out analogies. The task is the paper's, or ours with
--preset wiring, or yours with --graph.

`fit` is the training loop of every script. `train` is a `for` loop over its steps that evaluates
and saves. Read those two first. Two defaults differ from the authors' released code: the
embeddings are tied, and weight decay is decoupled (AdamW).
"""

import itertools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import support.openmp  # noqa: F401

import torch
from torch.optim import Optimizer

import data
import figures.analogy
import probe
from model import GPT, Bag
from support import checkpoints, cli, graphs, optimizers, parallel, runs, tables
from support.cli import flag
from support.device import Batch, create_autocast, select_device, use_single_thread
from support.tables import Row

# From step 100 on, these are even on a log axis.
EVAL_STEPS = {0, 25, 50, 75} | {round(10 ** (index / 16)) for index in range(32, 160)}
CONVERGED_ACCURACY = 0.99
OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "muon": optimizers.Muon}
# Below this product of parameter count and batch size, threads and bfloat16 do not speed up a CPU.
SMALL_WORKLOAD = 1.7e7

WIRING = data.WIRING | dict(
    d_model=48,
    n_layers=2,
    n_heads=2,
    init_std=0.1,
    batch_size=128,
    epochs=90,
    optimizer="muon",
    lr=1e-2,
    warmup_steps=20,
    cool_down=True,
    beta2=0.98,
    weight_decay=0.1,
    table_decay=10.0,
    eval_facts=1024,
)
PRESETS = {
    "wiring": WIRING,
    "graph": WIRING | dict(inverses=True, d_model=64, batch_size=256, epochs=80, table_decay=3.0),
    "brief": dict(vocab="used", lr=3e-4, epochs=40, epoch_facts=1500),
}


class Config(runs.RunConfig, data.TaskConfig):
    script: ClassVar = "train"
    outputs: ClassVar = ["dynamics.png", "matches.csv", "matches.png"]
    presets: ClassVar = PRESETS
    preset: str = flag(
        "",
        "wiring: our task and its recipe; graph: that of --graph; brief: the paper's task, short",
        choices=tuple(PRESETS),
    )
    model: str = flag("gpt", "bag: a sum of embeddings, as a baseline", choices=("gpt", "bag"))
    d_model: int = flag(128, "width of the residual stream", low=2, high=4096)
    n_layers: int = flag(1, "Transformer blocks", low=1, high=96)
    n_heads: int = flag(1, "attention heads", low=1)
    rope_base: float = flag(100.0, "base of the RoPE frequencies", low=1)
    untied: bool = flag(False, "give the head its own matrix, the unembedding")
    init_std: float = flag(0.02, "standard deviation of the initial weights")
    optimizer: str = flag(
        "adamw",
        "adamw: decoupled weight decay; adam: an L2 penalty, as in the authors' code; "
        "muon: Muon for the blocks' matrices, and adamw for the rest",
        choices=tuple(OPTIMIZERS),
    )
    lr: float = flag(1e-4, "learning rate")
    weight_decay: float = flag(0.0, "weight decay, on every parameter")
    table_decay: float = flag(1.0, "multiplies the weight decay of the embedding and unembedding")
    block_decay: float = flag(1.0, "multiplies the weight decay of all other parameters")
    beta2: float = flag(0.999, "decay rate of Adam's second moment", high=0.999999)
    warmup_steps: int = flag(0, "steps of linear learning rate warmup")
    cool_down: bool = flag(False, "decay the learning rate to 0 over the last 30 percent of steps")
    batch_size: int = flag(64, "facts per step", low=1)
    epochs: int = flag(100, "passes over the facts; --resume may raise it", may_change=True)
    eval_facts: int = flag(4096, "evaluate at most this many facts of each split", low=1)
    eval_interval: int = flag(0, "steps between evaluations (default: 16 per factor of ten)")
    checkpoint_steps: tuple[int, ...] = flag(
        (), "keep these steps as run directories, step_N, for probe.py", may_change=True
    )
    amp: bool = flag(True, "train under bfloat16 autocast on hardware that supports it")
    cpu_amp: bool = flag(
        "AMD" in torch.cpu.get_capabilities().get("cpu_name", ""),
        "let --amp apply on a CPU, unless the model is small (default: on AMD, where it is faster)",
    )

    def validate(self) -> None:
        if self.resume and Path(self.graph).is_file() and Path(self.pairs).exists():
            self.graph_json = ""  # read the files again, to detect an edit
        super().validate()
        if self.model == "bag":
            self.reject_flags("with --model bag", "n_layers", "n_heads", "rope_base")
        if not self.weight_decay:
            self.reject_flags("without --weight_decay", "table_decay", "block_decay")
        cli.check_head_dim(self.d_model, self.n_heads)


def fit(
    model: Any,
    optimizer: Optimizer,
    batches: Iterable[Batch],
    schedule: Callable[[int], float],
    start: int = 0,
    amp: bool = False,
    compile: bool = False,
    cuda_graph: bool = False,
    accumulate: int = 1,
) -> Iterator[int]:
    """Minimize model.loss(batch). Yield the step count: first `start`, then after each step."""
    device = next(model.parameters()).device
    autocast = create_autocast(device, amp)
    # With the default options, compute_loss is model.loss.
    compute_loss = parallel.wrap_loss(model, compile, cuda_graph, accumulate)

    yield start
    for step, batch in enumerate(batches, start + 1):
        batch = tuple(tensor.to(device, non_blocking=True) for tensor in batch)
        for group in optimizer.param_groups:
            group["lr"] = schedule(step)
        with autocast:
            loss = compute_loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


def build(config: Config, task: data.Task) -> tuple[GPT, Optimizer]:
    """Return the untrained model, on its device, and its optimizer."""
    torch.manual_seed(config.seed)
    model = checkpoints.create_model(
        Bag if config.model == "bag" else GPT,
        vocab_size=task.vocab_size,
        d_model=config.d_model,
        n_layers=0 if config.model == "bag" else config.n_layers,
        n_heads=config.n_heads,
        tied=not config.untied,
        rope_base=config.rope_base,
        init_std=config.init_std,
    ).to(select_device(config.device))

    params_by_group = defaultdict(list)
    for name, parameter in model.named_parameters():
        is_embedding = parameter is model.embedding or parameter is model.unembedding
        multiplier = config.table_decay if is_embedding else config.block_decay
        is_block_matrix = name.startswith("blocks.") and parameter.ndim == 2
        params_by_group[multiplier * config.weight_decay, is_block_matrix].append(parameter)
    groups = [
        dict(params=params, weight_decay=decay, use_muon=use_muon)  # Adam ignores use_muon
        for (decay, use_muon), params in params_by_group.items()
    ]
    return model, OPTIMIZERS[config.optimizer](groups, betas=(0.9, config.beta2), fused=True)


def is_small_workload(config: Config, model: GPT) -> bool:
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return parameter_count * config.batch_size < SMALL_WORKLOAD


def train(config: Config, progress: bool = True) -> tuple[Path, list[Row]]:
    """Train or resume one run. Return its directory and its metrics."""
    task = data.make_task(config)
    model, optimizer = build(config, task)
    steps_per_epoch = math.ceil(len(task.train.answers) / config.batch_size)
    total_steps = config.epochs * steps_per_epoch
    if not all(0 <= step <= total_steps for step in config.checkpoint_steps):
        raise cli.UserError(f"--checkpoint_steps must be between 0 and {total_steps}")
    eval_steps = range(0, total_steps, config.eval_interval) if config.eval_interval else EVAL_STEPS
    decay_end = total_steps if config.cool_down else None
    schedule = optimizers.make_lr_schedule(config.lr, config.warmup_steps, decay_end)
    is_small = is_small_workload(config, model)
    options = config.get_fit_options()
    if model.embedding.is_cpu and (is_small or not config.cpu_amp):
        options["amp"] = False

    loss_sample = task.train.take(slice(64))
    run = runs.Run(config, model, optimizer, total_steps, loss_sample, task.compute_checksum())
    with run, use_single_thread(is_small):
        start = run.start_step  # 0, unless the run resumes
        seed = config.get_data_seed()
        batches = data.iterate_batches(task, config.batch_size, seed, config.epochs, start)
        steps = fit(model, optimizer, batches, schedule, start, **options)
        for step in run.track_progress(steps, "train_acc", progress):
            if step in eval_steps or step in (total_steps, *config.checkpoint_steps):
                model.eval()
                row = {"epoch": step / steps_per_epoch}
                row |= measure(model, task, config.eval_facts)
                run.log_metrics(step, row, model.embedding[probe.select_pairs(task).flatten()])
                model.train()
            if run.should_save_checkpoint(step):
                run.save_checkpoint(step)
            if step in config.checkpoint_steps:
                run.save_snapshot(step)
        title = format_title(config)
        figures.analogy.plot_dynamics(run.rows, title, run.directory / "dynamics.png")
        if config.graph:
            write_matches(model, task, config, run.directory)
    return run.directory, run.rows


@torch.no_grad()
def measure(model: GPT, task: data.Task, max_facts: int) -> Row:
    """Return one row of metrics. An empty split has no metrics."""
    row = {}
    for name, facts in ({"train": task.train} | task.held_out).items():
        facts = facts.take(slice(max_facts)).to(model.embedding.device)
        if len(facts.answers):
            scores = probe.score_facts(model, task, facts)
            row[f"{name}_acc"] = scores["accuracy"]
            if name == "analogy":
                row["analogy_prob"] = scores["prob"]
    return row | probe.compute_signals(model, task)


def write_matches(model: GPT, task: data.Task, config: Config, run_directory: Path) -> None:
    """Write each first-category entity's match in a user's graph, and plot both graphs."""
    graph = json.loads(config.graph_json)
    categories = graphs.find_categories(graph["facts"], graph["pairs"])
    rows = probe.match_entities(model, task, categories)
    tables.write_csv(run_directory / "matches.csv", rows)
    figures.analogy.plot_matches(rows, graph["facts"], run_directory / "matches.png")


def format_title(config: Config) -> str:
    model = "A bag of tokens" if config.model == "bag" else "A Transformer"
    world = Path(config.graph).name if config.graph else f"the {config.world} world"
    control = f", control {config.control}" if config.control != "none" else ""
    variant = " (quick variant: only the tokens that occur)" if config.vocab == "used" else ""
    size = "" if config.graph else f"{config.n_entities} entities, "
    return f"{model} on {world}{control}: {size}seed {config.seed}{variant}"


def find_convergence_row(rows: list[Row], metric: str, chance: float) -> Row | None:
    """Return the first row of the longest streak in which metric >= CONVERGED_ACCURACY.

    To exclude lucky guesses, a row counts only if train_acc > 0.5, and a streak of analogy_acc
    only if analogy_prob reaches 2 * chance in it.
    """
    streaks = []
    groups = itertools.groupby(rows, lambda row: row.get(metric, 0) >= CONVERGED_ACCURACY)
    for is_converged, group in groups:
        streak = [row for row in group if is_converged and row["train_acc"] > 0.5]
        if any(metric != "analogy_acc" or row["analogy_prob"] >= 2 * chance for row in streak):
            streaks.append(streak)
    if not streaks:
        return None
    return max(streaks, key=lambda streak: streak[-1]["step"] - streak[0]["step"])[0]


def describe_convergence(rows: list[Row], metric: str, chance: float) -> str:
    if metric not in rows[0]:
        return "nothing held out"
    first = find_convergence_row(rows, metric, chance)
    final = f"final accuracy {rows[-1][metric]:.3f}"
    if not first:
        return f"not reached; {final}"
    is_converged = [row[metric] >= CONVERGED_ACCURACY for row in rows[rows.index(first) :]]
    note = ""
    if not all(is_converged):
        note = ", with later drops" if is_converged[-1] else ", then lost"
    return f"by step {first['step']} (epoch {first['epoch']:.1f}){note}; {final}"


def print_matches(config: Config, run_directory: Path) -> None:
    """Print the first matches in a user's graph, and whether a bag of tokens finds the same."""
    matches = tables.read_csv(run_directory / "matches.csv")
    print()
    tables.print_table("entity", {row["entity"]: row for row in matches[:10]}, skip=["entity"])
    if config.model == "gpt":
        with TemporaryDirectory() as directory:
            bag = replace(config, model="bag", out_dir=directory, resume=False)
            bag_matches = tables.read_csv(train(bag)[0] / "matches.csv")
        given = {source for source, _ in json.loads(config.graph_json)["pairs"]}
        pairs = zip(matches, bag_matches, strict=True)
        agrees = [own["match"] == bag["match"] for own, bag in pairs if own["entity"] not in given]
        if agrees:
            print(
                f"bag        a bag of tokens finds {sum(agrees)} of these {len(agrees)} new matches"
            )
    print(f"matches    {run_directory / 'matches.csv'}, and matches.png")


def print_summary(config: Config, rows: list[Row]) -> None:
    last = rows[-1]
    if config.vocab == "used":
        print("Quick variant: the softmax has only the tokens that occur, unlike the paper's.")
    probability = f", probability {last['analogy_prob']:.2f}" if "analogy_prob" in last else ""
    print(f"memorised  {describe_convergence(rows, 'train_acc', config.chance)}")
    print(f"composed   {describe_convergence(rows, 'comp_acc', config.chance)}")
    print(f"analogy    {describe_convergence(rows, 'analogy_acc', config.chance)}{probability}")
    for metric, label in [("energy", "energy"), ("energy_null", "its null")] * ("energy" in last):
        values = [row[metric] for row in rows]
        extremes = f"{values[0]:.2f} at first, {min(values):.2f} at lowest"
        print(f"{label:10} {extremes}, {values[-1]:.2f} now")
    if "alignment" in last:
        mirrored = "; the categories are mirror images" if last["alignment"] < -0.5 else ""
        print(f"alignment  {last['alignment']:.2f} between held-out counterparts{mirrored}")


@torch.no_grad()
def answer_question(words: list[str], run: str) -> None:
    """Ask a trained model for a counterpart, as in "e3 f", or to follow relations, as in
    "e3 r1 r7". A question that is longer than any training fact is asked in parts."""
    run_directory = runs.find_run(run, Config.script)
    model, task, _, step = probe.load(run_directory)
    answer, *relations = data.encode_question(" ".join(words), task)
    if task.functor in relations and not task.n_pairs:
        raise cli.UserError(f"this run was given no pairs; see {run_directory / 'matches.csv'}")
    print(f"From the {type(model).__name__} in {run_directory} at step {step:,}:", file=sys.stderr)
    for is_functor, group in itertools.groupby(relations, lambda token: token >= task.functor):
        max_hops = 1 if is_functor else max(data.HOP_COUNTS.values())
        for hops in itertools.batched(group, max_hops, strict=False):
            prompt = [answer, *hops]
            probs = model(torch.tensor([prompt]))[0, -1].softmax(-1)  # (vocab_size,)
            answer = int(probs.argmax())
            fact = [task.names[token] for token in prompt] + ["->", task.names[answer]]
            note = f"has probability {probs.max():.2f}, and is {task.describe_prompt(prompt)}"
            print(*fact, note, file=sys.stderr)
    print(task.names[answer])


def main() -> None:
    ask_parser = cli.create_ask_parser(answer_question.__doc__)
    command, flags = cli.Parser(__doc__, Config).parse_command(ask=ask_parser)
    if command == "ask":
        return answer_question(**flags)
    parallel.init_distributed()
    config = Config(**flags)
    run_directory, rows = train(config)
    if parallel.get_rank():
        return
    print_summary(config, rows)
    print(f"figure     {run_directory / 'dynamics.png'}")
    if config.graph:
        print_matches(config, run_directory)


if __name__ == "__main__":
    cli.run_script(main)
