"""Train arc.py's model on RE-ARC, which generates new examples of ARC's training tasks."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from numpy.random import RandomState

import erd
import figures.grids
from arc_agi import features, tasks
from arc_agi.batches import FeatureConfig
from arc_agi.pointer_model import PointerModel
from data import BLANK, MAX_SIDE, Example
from support import checkpoints, optimizers, parallel, runs
from support.cli import Flags, UserError, flag
from support.device import Batch, select_device
from support.tables import Row

EVAL_BATCH_COUNT = 40
# The recipe of the poster's Transformer, and the flags that only it has.
TRANSFORMER: Flags = dict(
    model="erd",
    decoder_layers=3,
    pairs=4,
    steps=14_000,
    lr=2e-3,
    warmup_steps=50,
    batch_cells=2000,
    generate=200,
    difficulty=0.25,
    verify=True,
)
TRANSFORMER_FLAGS = (*erd.ERD_FLAGS, "n_heads", "encoder_layers")


class Config(erd.TrainingConfig, FeatureConfig):
    script: ClassVar = "arc"
    presets: ClassVar = {"transformer": TRANSFORMER}
    outputs: ClassVar = ["dynamics.png"]
    preset: str = flag("", "transformer: the poster's model and its recipe", choices=tuple(presets))
    model: str = flag(
        "pointer",
        "erd and gpt are erd.py's Transformers; those and their flags imply --preset transformer",
        choices=("pointer", "erd", "gpt"),
    )
    # These keep the help text and the limits of erd.TrainingConfig.
    d_model: int = 96
    n_heads: int = 3
    translation: str = "mean"
    positions: str = "2d"
    patch: int = 3
    pairs: int = 3
    steps: int = 30_000
    lr: float = 3e-3
    weight_decay: float = 0.03
    warmup_steps: int = 200
    loops: int = flag(2, "passes of the pointer model through its blocks", low=1)
    batch_cells: int = flag(1600, "approximate cells per step, including padding", low=1)
    max_side: int = flag(20, "train only on grids up to this side", low=2, high=MAX_SIDE)
    data: str = flag(
        "",
        "a directory of RE-ARC's JSON files (default: generate them, under re_arc/)",
        may_change=True,
    )
    generate: int = flag(500, "pairs to generate for each task", low=2)
    difficulty: float = flag(0.35, "of generated pairs, at most; it sets their size", high=1)
    verify: bool = flag(False, "drop pairs that fail RE-ARC's verifier; several times slower")
    hold_out: float = flag(0.15, "fraction of the training tasks held out for tuning", high=0.9)

    def get_implied_preset(self, flags: Flags) -> str:
        model = flags.get("model", "erd" if flags.keys() & TRANSFORMER_FLAGS else "pointer")
        return "" if model == "pointer" else "transformer"

    def validate(self) -> None:
        super().validate()
        FeatureConfig.validate(self)
        unused_flags = TRANSFORMER_FLAGS if self.model == "pointer" else ["loops"]
        self.reject_flags(f"with --model {self.model}", *unused_flags)
        if self.data:
            self.reject_flags("with --data", "generate", "difficulty", "verify")


def build_model(config: Config) -> Any:
    if config.model != "pointer":
        return erd.build_model(config)
    torch.manual_seed(config.seed)
    model = checkpoints.create_model(
        PointerModel,
        d_model=config.d_model,
        n_layers=config.decoder_layers,
        n_loops=config.loops,
        n_candidates=len(config.candidates.split()),
        n_scalars=len(config.scalars.split()),
        n_group_types=len(features.GROUPS),
    )
    return model.to(select_device(config.device))


def is_held_out(name: str, fraction: float) -> bool:
    return zlib.crc32(name.encode()) < fraction * 2**32


def compute_accuracy(model: Any, batches: list[Batch]) -> tuple[float, float]:
    """Return the exact-match accuracy and the per-cell accuracy. Pair 0 is the query."""
    grid_matches = []
    cell_matches = []
    for inputs, outputs, *cells in batches:
        examples = inputs[:, 1:], outputs[:, 1:]
        answers = outputs[:, 0]
        if cells:
            *query, targets = (x[:, 0] for x in cells)
            predicted = model.apply_translation(query, model.compute_translation(*examples))
            predicted[targets < 0] = BLANK  # outside the window
        else:
            predicted = model.predict(*examples, inputs[:, 0])
        grid_matches.append(erd.match_grids(predicted, answers))
        cell_matches.append((predicted == answers)[answers != BLANK])
    return torch.cat(grid_matches).mean().item(), torch.cat(cell_matches).float().mean().item()


def compute_checksums(pair_lists: list[list[Example]], sample: Batch) -> tuple[int, int]:
    """Return a checksum with the CRC of all grids in its high 32 bits and that of sample in its low
    ones. Also return the low bits alone, which some runs in format 1 saved."""
    grids = b"".join(grid.tobytes() for pairs in pair_lists for pair in pairs for grid in pair)
    low = zlib.crc32(sample[0].cpu().numpy().tobytes(), sum(map(len, pair_lists)))
    return zlib.crc32(grids) << 32 | low, low


def train(config: Config, progress: bool = True) -> tuple[Path, list[Row]]:
    """Train or resume one run. Return its directory and its metrics."""
    model = build_model(config)
    directory = Path(config.data).expanduser() if config.data else None
    if not (directory or parallel.get_rank()):
        directory = tasks.generate_dataset(config.generate, config.difficulty, config.verify)
    splits: Row = {"seen": [], "unseen": []}
    for name, pairs in tasks.read_pairs(parallel.broadcast_object(directory)).items():
        splits["unseen" if is_held_out(name, config.hold_out) else "seen"].append(pairs)

    is_pointer = config.model == "pointer"
    feature_config = config if is_pointer else None
    rng = RandomState(0)
    device = select_device(config.device)
    samplers = {}
    eval_batches = {}
    for split, pair_lists in splits.items():
        pool = tasks.Pool(pair_lists, config.pairs, config.max_side)
        if pool.by_side:
            samplers[split] = partial(pool.draw_batch, config.batch_cells, feature_config)
            eval_batches[split] = [
                tuple(x.to(device) for x in samplers[split](rng)) for _ in range(EVAL_BATCH_COUNT)
            ]
    if "seen" not in samplers:
        raise UserError(
            f"no training task has --pairs {config.pairs} pairs of about one size, "
            f"within --max_side {config.max_side} and outside --hold_out {config.hold_out}"
        )

    sample = eval_batches["seen"][0]
    if is_pointer:  # the checkpoint stores sample, and cell features are large
        sample = tuple(x[:1] for x in min(eval_batches["seen"], key=lambda b: b[0][0].numel()))
    checksums = compute_checksums(splits["seen"], sample)
    optimizer = optimizers.create_optimizer(
        config.optimizer, model, config.weight_decay, config.amp
    )
    eval_steps = runs.get_eval_steps(config.steps, 10, min_interval=200)
    with runs.Run(config, model, optimizer, config.steps, sample, *checksums) as run:
        steps = erd.create_step_iterator(run, samplers["seen"], decay_fraction=0.3)
        for step in run.iterate_eval_steps(steps, eval_steps, "exact_seen", progress):
            row = {}
            for split, batches in eval_batches.items():
                row[f"exact_{split}"], row[f"cells_{split}"] = compute_accuracy(model, batches)
            run.log_metrics(step, row)
        figures.grids.plot_arc_dynamics(run.rows, run.directory / "dynamics.png")
    return run.directory, run.rows
