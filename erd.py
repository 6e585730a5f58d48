"""Train an encoder-reasoner-decoder (ERD) that represents each grid rule as one vector, and test
whether b - a + c of three rules' vectors performs a fourth rule that it never trained on.

A task is a few pairs of grids that follow one rule. ERD encodes each grid alone, pools the pairs'
differences into a translation, adds it to a new grid's encoding, and decodes.

The models take grids of shape (tasks, pairs, height, width). In a test, pair 0 is the query.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import support.openmp  # noqa: F401

import torch
import torch.nn.functional as F
from numpy.random import RandomState
from torch import Tensor, nn

import data
import figures.grids
import probe
from data import BLANK, IGNORE, MAX_SIDE, SHUFFLES, PaintRule, Rule
from model import GPT, Block, KVCache, generate, get_cache_length, init_weights, precompute_rope
from support import checkpoints, cli, files, optimizers, parallel, runs
from support.cli import UserError, flag
from support.device import Batch, select_device
from support.tables import Row, print_table
from train import fit

N_COLORS = BLANK + 1  # a model predicts BLANK to mark where its output ends
ROPE_BASE = 30.0
SHUFFLE_FRACTION = 0.3  # of the training tasks; flips and cycles are the slowest rules to learn
TEST_TASK_COUNT = 300  # for each final metric; a sixth during training, and a third for details
PLOTTED_TASK_COUNT = 20  # for each rule


# The models


def compute_leave_one_out_mean(deltas: Tensor) -> Tensor:
    """For each pair in (tasks, pairs, ...), return the mean of the others, or its own if alone."""
    pairs = deltas.shape[1]
    return (deltas.sum(dim=1, keepdim=True) - deltas) / (pairs - 1) if pairs > 1 else deltas


class ERD(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_heads: int,
        encoder_layers: int,
        decoder_layers: int,
        patch: int,
        flat: bool,
        tokenwise: bool,
        autoregressive: bool,
        absolute: bool = False,
        edges: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim = d_model // n_heads
        self.flat = flat
        self.tokenwise = tokenwise
        self.autoregressive = autoregressive
        self.embed = nn.Conv2d(N_COLORS, d_model, patch, padding="same", bias=False)
        n_positions = MAX_SIDE**2 if flat else 2 * MAX_SIDE
        self.position_embedding = nn.Parameter(torch.empty(n_positions, d_model))
        self.edge_embedding = nn.Embedding(2 * MAX_SIDE + 2, d_model) if edges else None
        self.encoder = nn.ModuleList(Block(d_model, n_heads, False) for _ in range(encoder_layers))
        self.reasoner = nn.ModuleList()  # so that Muon updates its matrices
        if absolute:
            self.reasoner += [nn.LayerNorm(2 * d_model), nn.Linear(2 * d_model, 4 * d_model)]
            self.reasoner += [nn.GELU(), nn.Linear(4 * d_model, d_model)]
        self.decoder: Any = nn.ModuleList(
            Block(d_model, n_heads, causal=autoregressive, cross_attention=autoregressive)
            for _ in range(decoder_layers)
        )
        if autoregressive:
            self.color_embedding = nn.Embedding(N_COLORS, d_model)
            self.encoder_norm = nn.LayerNorm(d_model)
        self.head = nn.Sequential(nn.LayerNorm(d_model), nn.Linear(d_model, N_COLORS))
        init_weights(self, std=0.05)

    def encode_positions(self, height: int, width: int) -> tuple[Tensor, ...]:
        """Return the learned position embeddings (cells, d_model), and RoPE's cos and sin."""
        table = self.position_embedding
        cells = torch.arange(height * width, device=table.device)
        if self.flat:  # the ablation: 1D positions in reading order
            return table[: len(cells)], *precompute_rope(cells, self.head_dim, ROPE_BASE**2)
        # 2D RoPE: half of the channels rotate with the row, and half with the column.
        coordinates = torch.stack([cells // width, cells % width], dim=1).flatten()
        cos, sin = precompute_rope(coordinates, self.head_dim // 2, ROPE_BASE)
        embeddings = table[:height, None] + table[MAX_SIDE : MAX_SIDE + width]
        return embeddings.flatten(0, 1), cos.view(len(cells), -1), sin.view(len(cells), -1)

    def encode(self, grids: Tensor) -> Tensor:
        """(..., height, width) -> (..., cells, d_model)"""
        embeddings, cos, sin = self.encode_positions(*grids.shape[-2:])
        canvases = grids.flatten(0, -3)
        colors = F.one_hot(canvases, N_COLORS).float().movedim(3, 1)
        x = self.embed(colors).flatten(2).mT + embeddings
        if self.edge_embedding:  # a flip depends on the grid's size, which these distances give
            is_inside = canvases != BLANK
            to_bottom = is_inside.flip(1).cumsum(1).flip(1).flatten(1)
            to_right = is_inside.flip(2).cumsum(2).flip(2).flatten(1)
            x = x + self.edge_embedding(2 * to_bottom) + self.edge_embedding(2 * to_right + 1)
        for block in self.encoder:
            x = block(x, cos, sin)
        return x.unflatten(0, grids.shape[:-2])

    def compute_deltas(self, before: Tensor, after: Tensor) -> Tensor:
        """Pool each pair's differences (tasks, pairs, cells, d_model) over its cells."""
        differences = after - before
        if self.tokenwise:
            return differences
        if self.reasoner:  # a flip's mean difference is near 0, but its mean absolute one is not
            differences = torch.cat([differences, differences.abs()], dim=-1)
        deltas = differences.mean(dim=2, keepdim=True)
        for layer in self.reasoner:
            deltas = layer(deltas)
        return deltas  # (tasks, pairs, 1, d_model)

    def compute_translation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the rule's vector, which is the mean delta of its examples."""
        return self.compute_deltas(self.encode(inputs), self.encode(outputs)).mean(dim=1)

    def decode(self, x: Tensor, size: torch.Size) -> Tensor:
        """Map translated queries to logits (grids, cells, N_COLORS), in one pass."""
        _, cos, sin = self.encode_positions(*size)
        for block in self.decoder:
            x = block(x, cos, sin)
        return self.head(x)

    def build_autoregressive_decoder(
        self, translated: Tensor, size: torch.Size
    ) -> Callable[..., Tensor]:
        """Return the poster's decoder, which maps each cell's previous color to its logits and
        cross-attends to the translated queries."""
        embeddings, cos, sin = self.encode_positions(*size)
        memory = self.encoder_norm(translated)
        encoder_kvs = [block.cross_attention.compute_kv(memory, cos, sin) for block in self.decoder]

        def decode(previous: Tensor, kv_cache: KVCache) -> Tensor:
            start = get_cache_length(kv_cache)
            cells = slice(start, start + previous.shape[1])
            x = self.color_embedding(previous) + embeddings[cells]
            for layer, block in enumerate(self.decoder):
                layer_cache = kv_cache.setdefault(layer, {})
                x = block(x, cos[cells], sin[cells], None, layer_cache, encoder_kvs[layer])
            return self.head(x)

        return decode

    def loss(self, batch: Batch) -> Tensor:
        """Each pair in turn is the query, and is decoded with the translation of the others."""
        inputs, outputs = batch
        size = inputs.shape[2:]
        before, after = self.encode(torch.stack(batch))
        translations = compute_leave_one_out_mean(self.compute_deltas(before, after))
        translated = (before + translations).flatten(0, 1)  # (grids, cells, d_model)
        targets = outputs.flatten(0, 1).flatten(1)  # (grids, cells)
        if self.autoregressive:
            previous = F.pad(targets, (1, -1), value=BLANK)
            logits = self.build_autoregressive_decoder(translated, size)(previous, {})
        else:
            logits = self.decode(translated, size)
        return F.cross_entropy(logits.float().mT, targets)

    @torch.no_grad()
    def apply_translation(self, queries: Tensor, translation: Tensor) -> Tensor:
        """Return the grids (tasks, height, width) that queries become under translation."""
        translated = self.encode(queries) + translation
        size = queries.shape[1:]
        if self.autoregressive:
            start = torch.full_like(queries[:, 0, :1], BLANK)
            decoder = self.build_autoregressive_decoder(translated, size)
            return generate(decoder, start, size.numel()).view_as(queries)
        return self.decode(translated, size).argmax(-1).view_as(queries)

    @torch.no_grad()
    def predict(self, inputs: Tensor, outputs: Tensor, queries: Tensor) -> Tensor:
        return self.apply_translation(queries, self.compute_translation(inputs, outputs))


class Baseline(nn.Module):
    """A GPT that reads input, output, input, output... as one sequence, so the cost of attention
    is quadratic in the number of examples."""

    def __init__(self, d_model: int, n_heads: int, n_layers: int) -> None:
        super().__init__()
        self.gpt = GPT(N_COLORS + 2, d_model, n_layers, n_heads, tied=False, rope_base=10_000)
        init_weights(self, std=0.05)

    def tokenize_grids(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return (tasks, pairs, 2, 1 + cells). A separator token precedes each grid."""
        grids = enumerate((inputs, outputs), start=N_COLORS)
        return torch.stack([F.pad(g.flatten(2), (1, 0), value=token) for token, g in grids], dim=2)

    def loss(self, batch: Batch) -> Tensor:
        tokens = self.tokenize_grids(*batch)
        targets = torch.full_like(tokens, IGNORE)
        targets[:, :, 1, :-1] = tokens[:, :, 1, 1:]  # only the outputs are scored
        return self.gpt.loss((tokens.flatten(1), targets.flatten(1)))

    def predict(self, inputs: Tensor, outputs: Tensor, queries: Tensor) -> Tensor:
        cell_count = queries[0].numel()
        grids = [torch.cat([examples, queries[:, None]], 1) for examples in (inputs, outputs)]
        prompts = self.tokenize_grids(*grids).flatten(1)[:, :-cell_count]

        def compute_color_logits(tokens: Tensor, kv_cache: KVCache) -> Tensor:
            return self.gpt(tokens, kv_cache=kv_cache)[..., :N_COLORS]

        return generate(compute_color_logits, prompts, cell_count).view_as(queries)


# Training

ERD_FLAGS = ("decoder", "translation", "positions", "patch")


class TrainingConfig(runs.RunConfig):
    """The flags that erd.py and arc.py share."""

    model: str = flag("erd", "gpt: the baseline", choices=("erd", "gpt"))
    decoder: str = flag(
        "one_pass",
        "one_pass: all cells at once; autoregressive: the poster's",
        choices=("one_pass", "autoregressive"),
    )
    translation: str = flag(
        "absolute",
        "absolute: an MLP of the mean signed and absolute differences; mean: the poster's signed "
        "mean; tokenwise: a vector for each cell",
        choices=("absolute", "mean", "tokenwise"),
    )
    positions: str = flag(
        "edges",
        "2d: row and column; edges: also the distances to the bottom and right; 1d: reading order",
        choices=("edges", "2d", "1d"),
    )
    patch: int = flag(1, "side of the square that a cell's embedding sees; odd", low=1, high=9)
    d_model: int = flag(64, "width of the residual stream", low=4, high=4096)
    n_heads: int = flag(4, "attention heads", low=1)
    encoder_layers: int = flag(1, "blocks in the encoder; the baseline has these too", 1, 96)
    decoder_layers: int = flag(2, "blocks in the decoder", low=1, high=96)
    pairs: int = flag(4, "examples in a task; each is decoded from the others", low=2)
    steps: int = flag(4000, "training steps; --resume may raise it", may_change=True)
    optimizer: str = flag("muon", "muon, or the authors' adamw", choices=optimizers.NAMES)
    lr: float = flag(1e-2, "peak learning rate")
    weight_decay: float = flag(0.1, "weight decay, on every parameter")
    warmup_steps: int = flag(50, "steps of linear learning rate warmup")
    amp: bool = flag(True, "train under bfloat16 autocast on hardware that supports it")
    seed: int = flag(0, "seed of the data and the weights")

    def validate(self) -> None:
        if self.model != "erd":
            self.reject_flags(f"with --model {self.model}", *ERD_FLAGS)
        if self.model != "pointer":
            cli.check_head_dim(self.d_model, self.n_heads, multiple=4)  # for rows and columns
        if self.patch % 2 == 0:
            raise UserError(f"--patch must be odd, not {self.patch}")


class Config(TrainingConfig):
    script: ClassVar = "erd"
    outputs: ClassVar = ["summary.json", "dynamics.png", "arithmetic.png", "geometry.png"]
    batch_size: int = flag(8, "tasks per step", low=1)
    n_rules: int = flag(
        0,
        "train on only this many rules (a, b and c may then be untrained); 0 for all",
    )


def build_model(config: TrainingConfig) -> Any:
    torch.manual_seed(config.seed)
    model_args: Row = dict(d_model=config.d_model, n_heads=config.n_heads)
    if config.model == "gpt":
        model_args["n_layers"] = config.encoder_layers + config.decoder_layers
    else:
        model_args |= dict(
            encoder_layers=config.encoder_layers,
            decoder_layers=config.decoder_layers,
            patch=config.patch,
            flat=config.positions == "1d",
            tokenwise=config.translation == "tokenwise",
            autoregressive=config.decoder == "autoregressive",
            absolute=config.translation == "absolute",
            edges=config.positions == "edges",
        )
    model = checkpoints.create_model(Baseline if config.model == "gpt" else ERD, **model_args)
    return model.to(select_device(config.device))


def load(run_directory: Path | str, device: str = "cpu", **model_classes: Any) -> tuple[Any, int]:
    """Return a run's model and its step count. Its class is in this file or model_classes."""
    with checkpoints.open_checkpoint(Path(run_directory, "ckpt.pt")) as checkpoint:
        model = checkpoints.load_model(checkpoint, globals() | model_classes)
    return model.to(select_device(device)), checkpoint["step"]


def create_step_iterator(
    run: runs.Run, draw_batch: Callable[[RandomState], Batch], decay_fraction: float
) -> Iterator[int]:
    """Return train.fit's iterator. The seed and the step determine each batch, so a run resumes
    exactly."""
    config = run.config
    steps = range(run.start_step, config.steps)
    batches = (draw_batch(RandomState([config.seed, step])) for step in steps)
    schedule = optimizers.make_lr_schedule(
        config.lr, config.warmup_steps, config.steps, decay_fraction=decay_fraction
    )
    return fit(
        run.model, run.optimizer, batches, schedule, run.start_step, **config.get_fit_options()
    )


def train(config: Config, progress: bool = True) -> tuple[Path, list[Row]]:
    """Train or resume one run, and with progress report on it. Return its directory and metrics."""
    model = build_model(config)
    split = data.split_rules(config.seed)
    if config.n_rules > len(split.trained):
        raise UserError(f"--n_rules must be at most {len(split.trained)}, not {config.n_rules}")
    rules: list[Rule] = [*split.trained[: config.n_rules or None]]
    shuffles = list(SHUFFLES.values())

    def draw_rule(rng: RandomState) -> Rule:
        group = shuffles if rng.rand() < SHUFFLE_FRACTION else rules
        return group[rng.randint(len(group))]

    def draw_batch(rng: RandomState) -> Batch:
        batch_rules = [draw_rule(rng) for _ in range(config.batch_size)]
        return data.sample_tasks(batch_rules, config.pairs, rng)

    _, outputs = data.sample_tasks(rules + shuffles, config.pairs, RandomState(0))
    checksum = zlib.crc32(outputs.numpy().tobytes())
    sample = draw_batch(RandomState(0))
    optimizer = optimizers.create_optimizer(
        config.optimizer, model, config.weight_decay, config.amp
    )
    eval_steps = runs.get_eval_steps(config.steps, 10, min_interval=150)
    with runs.Run(config, model, optimizer, config.steps, sample, checksum) as run:
        steps = create_step_iterator(run, draw_batch, decay_fraction=0.5)
        for step in run.iterate_eval_steps(steps, eval_steps, "exact_match", progress):
            task_count = TEST_TASK_COUNT // (1 if step == config.steps else 6)
            evaluator = Evaluator(model, config, task_count)
            run.log_metrics(step, evaluator.compute_metrics(rules))
        if progress and not parallel.get_rank():
            report_run(run, rules)
    return run.directory, run.rows


# Evaluation


def match_grids(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return 1 for each grid that equals the expected one, including its padding, and else 0."""
    return (predicted.cpu() == expected.cpu()).flatten(1).all(1).float()


class Evaluator:
    """Scores a model by exact match on new grids. Each score is over task_count tasks."""

    def __init__(self, model: Any, config: Config, task_count: int) -> None:
        self.model = model
        self.config = config
        self.task_count = task_count
        self.split = data.split_rules(config.seed)

    def sample_tasks(self, rules: Sequence[Rule], stream: int = 0) -> Batch:
        """Return tasks that cycle through rules. Their grids depend only on the seed and stream."""
        rng = RandomState([self.config.seed, 0, stream])  # no training step has three seed words
        tasks = data.sample_tasks([*islice(cycle(rules), self.task_count)], self.config.pairs, rng)
        device = select_device(self.config.device)
        return tuple(grids.to(device) for grids in tasks)

    def score_rules(self, rules: Sequence[Rule], shift: int = 0) -> float:
        """Answer each query from its own examples or, with shift=1, from the next rule's."""
        inputs, outputs = self.sample_tasks(rules)
        examples = inputs[shift:, 1:], outputs[shift:, 1:]
        count = self.task_count - shift
        predicted = self.model.predict(*examples, inputs[:count, 0])
        return match_grids(predicted, outputs[:count, 0]).mean().item()

    @torch.no_grad()
    def compute_vectors(self, rules: Sequence[Rule], stream: int) -> Tensor:
        inputs, outputs = self.sample_tasks(rules, stream)
        return self.model.compute_translation(inputs[:, 1:], outputs[:, 1:])

    def score_held_out(self, rules: Sequence[PaintRule]) -> Row:
        """Answer held-out rules from their own examples, and from those of rules not held out."""
        scores = {"exact_match_unseen_rules": self.score_rules(rules)}
        if isinstance(self.model, ERD):
            inputs, outputs = self.sample_tasks(rules)

            def score_vectors(vectors: Tensor) -> float:
                predicted = self.model.apply_translation(inputs[:, 0], vectors)
                return match_grids(predicted, outputs[:, 0]).mean().item()

            abc_rules = zip(*map(self.split.find_analogy, rules), strict=True)
            a, b, c = map(self.compute_vectors, abc_rules, (1, 2, 3), strict=True)
            controls = [b, c, (b + c) / 2]
            scores["exact_match_vector_arithmetic"] = score_vectors(b - a + c)
            scores["exact_match_vector_arithmetic_control"] = max(map(score_vectors, controls))
        return scores

    def compute_metrics(self, trained_rules: Sequence[Rule]) -> Row:
        """Return the scores of metrics.jsonl. Each kind of held-out rule has the same weight."""
        by_kind = {kind: self.score_held_out(rules) for kind, rules in self.split.held_out.items()}
        metrics: Row = {"exact_match": self.score_rules(trained_rules)}
        metrics["exact_match_shuffles"] = self.score_rules(list(SHUFFLES.values()))
        for name in by_kind["region, color"]:
            metrics[name] = fmean(scores[name] for scores in by_kind.values())
        return metrics | {"by_kind": by_kind}


@torch.no_grad()
def analyze_geometry(evaluator: Evaluator, rules: Sequence[PaintRule]) -> Row:
    """Return the cosines and the figures' data for rules, whose first four are a, b, c and d."""
    model = evaluator.model
    vectors = torch.stack([evaluator.compute_vectors([rule], i) for i, rule in enumerate(rules, 1)])
    points = vectors.flatten(2).cpu()  # (rules, tasks, d_model)
    result: Row = {"cosines": probe.compute_group_cosines(points)}
    result["corners"] = probe.pca(points[:4].flatten(0, 1)).view(4, -1, 2).numpy()
    a, b, c = points[:3]
    nearest = torch.cdist(b - a + c, points[:4].mean(1)).argmin(1)
    result["nearest_is_d"] = (nearest == 3).float().mean().item()

    inputs, outputs = evaluator.sample_tasks(rules[3:4])
    largest = (inputs[:, 0] != BLANK).sum((1, 2)).argmax()
    query = inputs[largest, :1]
    a, b, c = vectors[:3, 0]
    decoded = model.apply_translation(query.expand(4, -1, -1), torch.stack([a, b, c, b - a + c]))
    result["grids"] = torch.cat([query, decoded, outputs[largest, :1]]).cpu().numpy()

    # The poster's two pictures
    means = model.encode(torch.cat(evaluator.sample_tasks(rules[:1]), dim=1)[0]).mean(1)
    directions = probe.pca(F.normalize(points.flatten(0, 1))).view(len(rules), -1, 2)
    result["projections"] = probe.pca(means.cpu()).numpy(), directions.numpy()
    return result


def report_geometry(model: ERD, config: Config, run_directory: Path) -> Row:
    """Plot the rules' vectors, and return their cosines. The null is the untrained model."""
    split = data.split_rules(config.seed)
    target = split.held_out["region, color"][0]
    rules = [*split.find_analogy(target), target, *split.trained[-6:]]
    results = {
        name: analyze_geometry(Evaluator(erd, config, PLOTTED_TASK_COUNT), rules)
        for name, erd in [("Trained", model), ("Untrained", build_model(config))]
    }
    names = ["{}, color {}, {}".format(*rule) for rule in rules]
    figures.grids.plot_arithmetic(names[:4], results, run_directory / "arithmetic.png")
    projections = {name: result["projections"] for name, result in results.items()}
    figures.grids.plot_geometry(names, projections, run_directory / "geometry.png")
    keys = ["cos_same", "cos_diff", "cos_same_untrained", "cos_diff_untrained"]
    cosines = results["Trained"]["cosines"] + results["Untrained"]["cosines"]
    return dict(zip(keys, cosines, strict=True))


def report_run(run: runs.Run, trained_rules: Sequence[Rule]) -> None:
    """Print a finished run's scores, and save its summary and figures."""
    model = run.model.eval()
    evaluator = Evaluator(model, run.config, TEST_TASK_COUNT // 3)
    summary = dict(run.rows[-1])
    summary["exact_match_wrong_rule"] = evaluator.score_rules(trained_rules, shift=1)
    rules_by_move = defaultdict(list)
    for rule in evaluator.split.held_out["region, move"]:
        rules_by_move[rule.move].append(rule)
    summary["by_move"] = {move: evaluator.score_held_out(r) for move, r in rules_by_move.items()}
    summary["by_shuffle"] = {name: evaluator.score_rules([r]) for name, r in SHUFFLES.items()}
    if isinstance(model, ERD):
        summary |= report_geometry(model, run.config, run.directory)

    for name, value in summary.items():
        if isinstance(value, float):
            print(f"{name:38} {value:5.2f}")
    print()
    columns = ["own examples", "b - a + c", "control"]
    by_move = {f"region, {move}": scores for move, scores in summary["by_move"].items()}
    held_out = summary["by_kind"] | by_move
    table = {name: dict(zip(columns, row.values(), strict=False)) for name, row in held_out.items()}
    print_table("held out", table)
    figures.grids.plot_erd_dynamics(run.rows, table, run.directory / "dynamics.png")
    files.write_json(run.directory / "summary.json", summary)
    print(f"Saved the figures and summary.json in {run.directory}")


def main() -> None:
    parallel.init_distributed()
    train(Config(**vars(cli.Parser(__doc__, Config).parse_args())))


if __name__ == "__main__":
    cli.run_script(main)
