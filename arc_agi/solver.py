"""Answer one ARC task: train copies of the model on its examples, and let each copy vote over
augmentations. Decision trees vote too.

One job is one copy, or all the trees. Nothing here sees a task's answers.
"""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import RandomState

import data
import erd
from arc_agi import batches, features, trees, windows
from arc_agi.pointer_model import PointerModel
from data import Augmentation, Example, Grid
from support import files, jobs, optimizers, runs
from support.cli import UserError, flag
from support.device import Batch, create_autocast, select_device
from support.tables import Row
from train import fit

type VoteCounts = list[tuple[list[list[int]], float]]  # distinct grids, each with its votes
# Each query's predictions with their weights, the fraction of examples fitted, and the rule as text
type Solution = tuple[list[list[tuple[Grid, float]]], float, str]

TREES = 1000  # the copy_index of a task's decision trees
SHOWN_GATE_COUNT = 5
MAX_PAIRS = 4  # per step of test-time training
MAX_AUGMENTATIONS = 8  # per step of test-time training
IDENTITY = np.arange(10)  # the identity permutation of the colors
# Identically trained copies make the same mistakes, so they cycle through these (augment,
# optimizer) styles. Rotation gives eight times the examples, but hides a rule with a direction.
STYLES = [("colours", "adamw"), ("both", "muon"), ("more_colours", "muon"), ("both", "adamw")]


class SolverConfig(batches.FeatureConfig):
    trees: int = flag(64, "decision trees on each task; 0 for none")
    without: str = flag("", "")  # for `ablate`: a group of features that the trees may not use
    ttt_steps: int = flag(150, "steps of test-time training on each task; 0 for none")
    ttt_lr: float = flag(4e-3, "its peak learning rate")
    ttt_cells: int = flag(400, "its approximate cells per step", low=1)
    ttt_optimizer: str = flag("mixed", "its optimizer", choices=("mixed", *optimizers.NAMES))
    amp: bool = flag(True, "use bfloat16 autocast on hardware that supports it")
    gate_cost: float = flag(1.0, "of each feature that the pointer model uses, in nats")
    augment: str = flag(
        "mixed",
        "augmentations of a task: rotated, recolored or both; mixed: each copy has its own style",
        choices=("mixed", "both", "turns", "colours", "more_colours", "none"),
    )
    votes: int = flag(8, "augmentations under which a copy answers each test input", low=1)
    random_weights: bool = flag(False, "a control: reinitialize the weights first")
    no_vector: bool = flag(False, "a control: train and answer with no translation")
    seed: int = flag(0, "seed of the augmentations")

    def apply_style(self, copy_index: int) -> SolverConfig:
        style = zip(("augment", "ttt_optimizer"), STYLES[copy_index % len(STYLES)], strict=True)
        flags: Row = {name: value for name, value in style if getattr(self, name) == "mixed"}
        return replace(self, **flags)

    @property
    def rotates(self) -> bool:
        return self.augment in ("both", "turns")

    @property
    def recolors(self) -> bool:
        return self.augment not in ("turns", "none")


class Job(NamedTuple):
    task_name: str
    copy_index: int  # or TREES
    examples: list[Example]
    queries: list[Grid]
    config: SolverConfig
    device: str
    path: Path  # of the result; ckpt.pt is in the same directory
    source_hash: str  # of the code that planned the job


def load_model(run_directory: Path | str, device: str = "cpu") -> tuple[Any, int]:
    """Return the model of a run of arc.py or erd.py, and its step count."""
    return erd.load(run_directory, device, PointerModel=PointerModel)


def serialize_task(examples: list[Example], queries: list[Grid]) -> bytes:
    return json.dumps([examples, queries], default=np.ndarray.tolist).encode()


def count_votes(votes: Iterable[tuple[Any, float]]) -> VoteCounts:
    """Sum the votes for each grid, and sort by them."""
    totals: Any = Counter()
    for grid, count in votes:
        totals[json.dumps(grid, default=np.ndarray.tolist)] += count
    return [(json.loads(text), count) for text, count in totals.most_common()]


def weigh_equally(predictions: list[list[Grid]]) -> list[list[tuple[Grid, float]]]:
    return [[(grid, 1 / len(grids)) for grid in grids] for grids in predictions]


def adapt_model(model: Any, draw_batch: Callable[[], Batch], config: SolverConfig) -> None:
    """Test-time training, in place."""
    optimizer = optimizers.create_optimizer(config.ttt_optimizer, model.train(), 0, config.amp)
    schedule = optimizers.make_lr_schedule(config.ttt_lr, config.ttt_steps // 10, config.ttt_steps)
    drawn = (draw_batch() for _ in range(config.ttt_steps))
    list(fit(model, optimizer, drawn, schedule, amp=config.amp))
    model.eval()


# The pointer model


class AugmentedTask:
    """A task under its symmetries. Feature extraction is slow, so it runs once for each."""

    def __init__(self, examples: list[Example], config: SolverConfig, rng: RandomState) -> None:
        self.config = config
        self.rng = rng
        free_colors = batches.find_free_colors(examples, config.augment == "more_colours")
        self.free_colors = free_colors if config.recolors else free_colors[:0]
        symmetries = range(8 if config.rotates else 1)
        rotated = [
            Augmentation(symmetry, IDENTITY).transform_pairs(examples) for symmetry in symmetries
        ]
        self.window_rules = [windows.fit_window_rule(pairs) for pairs in rotated]
        self.cells = [batches.extract_pair_features(config, pairs) for pairs in rotated]

    def permute_colors(self) -> np.ndarray:
        colors = IDENTITY.copy()
        colors[self.free_colors] = self.rng.permutation(self.free_colors)
        return colors

    def draw_batch(self, cell_count: int) -> Batch:
        """Large grids are decoded one at a time, with a second pair for the translation."""
        grid_count = max(1, cell_count // max(pair.targets.size for pair in self.cells[0]))
        chosen = self.rng.permutation(len(self.cells[0]))[: np.clip(grid_count, 2, MAX_PAIRS)]
        count = np.clip(grid_count // len(chosen), 1, MAX_AUGMENTATIONS)
        symmetries = [0]
        if self.config.rotates:  # four that give the same shape, so that no padding is added
            symmetries = [[0, 2, 5, 7], [1, 3, 4, 6]][self.rng.randint(2)]
        tasks = [[self.cells[s][i] for i in chosen] for s in self.rng.choice(symmetries, count)]
        return batches.stack_cells(tasks, [self.permute_colors() for _ in tasks], grid_count)

    def predict_grids(self, model: PointerModel, query: Grid, count: int) -> list[Grid]:
        """Answer query under count augmentations."""
        device = model.gate_offset.device
        grids = []
        for symmetry, examples in enumerate(self.cells[:count]):
            rotated = Augmentation(symmetry, IDENTITY).transform_grid(query)
            window = self.window_rules[symmetry](rotated)
            query_cells = batches.extract_cell_features(self.config, rotated, window)
            for _ in range(symmetry, count, len(self.cells)):
                colors = self.permute_colors()
                inputs, outputs, *_ = batches.stack_cells([examples[: 2 * MAX_PAIRS]], [colors], 0)
                translation = model.compute_translation(inputs.to(device), outputs.to(device))
                _, _, *cells, _ = batches.stack_cells([[query_cells]], [colors], 1)
                cells = [x[0].to(device) for x in cells]
                canvas = model.apply_translation(cells, translation)
                grid = data.unpad_grid(features.crop_window(canvas[0].cpu().numpy(), window))
                grids.append(Augmentation(symmetry, colors).restore_grid(grid))
        return grids


def solve_with_pointer(model: PointerModel, job: Job, rng: RandomState) -> Solution:
    config = job.config
    device = model.gate_offset.device
    task = AugmentedTask(job.examples, config, rng)
    if config.no_vector:
        model.vector_length = 0
    if config.gate_cost:  # the loss is a mean over cells, so they share a gate's cost
        model.gate_cost = config.gate_cost / sum(after.size for _, after in job.examples)
        model.gate_offset.requires_grad_()
    adapt_model(model, partial(task.draw_batch, config.ttt_cells), config)
    runs.check_loss(model, task.draw_batch(1), "test time", "--ttt_lr")

    with torch.no_grad(), create_autocast(device, config.amp):
        grids = [task.predict_grids(model, query, config.votes) for query in job.queries]
        is_fitted = [
            np.array_equal(task.predict_grids(model, before, 1), [after])
            for before, after in job.examples[:MAX_PAIRS]
        ]
    names = config.scalars.split() + config.candidates.split()
    names = ["(retired)" if name == "-" else name for name in names]
    kept = model.get_gates().abs().topk(SHOWN_GATE_COUNT).indices.tolist()
    rule = "largest gates: " + ", ".join(names[index] for index in kept)
    return weigh_equally(grids), np.mean(is_fitted), rule


# The Transformers of erd.py


def predict_grid(
    model: Any, examples: list[Example], query: Grid, augmentation: Augmentation
) -> Grid:
    examples = augmentation.transform_pairs(examples)
    query = augmentation.transform_grid(query)
    device = next(model.parameters()).device
    pairs = data.stack_pairs([examples], windows.estimate_max_shape(examples, query))
    inputs, outputs = (grids.to(device) for grids in pairs)
    canvas = model.predict(inputs, outputs, data.pad_grids([query], *inputs.shape[2:]).to(device))
    return augmentation.restore_grid(data.unpad_grid(canvas[0].cpu().numpy()))


def solve_with_transformer(model: Any, job: Job, rng: RandomState) -> Solution:
    config = job.config
    augment = partial(Augmentation.sample, rng, config.rotates, config.recolors)

    def draw_batch() -> Batch:
        chosen = [job.examples[index] for index in rng.permutation(len(job.examples))[:MAX_PAIRS]]
        area = max(grid.size for pair in chosen for grid in pair)
        count = np.clip(config.ttt_cells // (len(chosen) * area), 1, MAX_AUGMENTATIONS)
        return data.stack_pairs([augment().transform_pairs(chosen) for _ in range(count)])

    adapt_model(model, draw_batch, config)
    runs.check_loss(model, data.stack_pairs([job.examples[:1]]), "test time", "--ttt_lr")
    with create_autocast(select_device(job.device), config.amp):
        grids = [
            [predict_grid(model, job.examples, query, augment()) for _ in range(config.votes)]
            for query in job.queries
        ]
    return weigh_equally(grids), 0, ""


def solve_with_model(job: Job, rng: RandomState) -> Solution:
    model, _ = load_model(job.path.parent, job.device)
    if job.config.random_weights:
        torch.manual_seed(job.config.seed + job.copy_index)
        model = type(model)(**model.model_args).to(select_device(job.device))
    torch.set_flush_denormal(True)  # closed gates produce denormal numbers, which are slow
    solve = solve_with_pointer if isinstance(model, PointerModel) else solve_with_transformer
    return solve(model, job, rng)


def run_job(job: Job) -> None:
    """Solve job's task, and save the Solution."""
    if job.source_hash != jobs.hash_source("arc_agi.solver"):
        raise UserError("the code has changed since solving began")
    config = job.config
    start_time = time.perf_counter()
    task_seed = zlib.crc32(serialize_task(job.examples, job.queries))
    rng = RandomState([config.seed, job.copy_index, task_seed])
    if job.copy_index == TREES:
        solution = trees.solve_with_trees(
            job.examples, job.queries, config.trees, config.without, rng
        )
    else:
        solution = solve_with_model(job, rng)
    predictions, fitted, rule = solution
    result = dict(votes=list(map(count_votes, predictions)), fit=fitted, rule=rule)
    files.write_json(job.path, result | {"seconds": time.perf_counter() - start_time}, indent=None)
