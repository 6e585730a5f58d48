"""Train many runs and plot their curves. Give any flag of train.py several values, or name one
of the paper's experiments. --script selects relations.py or erd.py instead.

    python sweep.py --weight_decay 0 0.1 1 --seed 0 1 2
    python sweep.py depth --quick
    python sweep.py --script relations graphs

A run's directory is named by a hash of its config and its source code. So a finished run is
reused, an interrupted one is resumed, and an edit to model.py trains new ones. Figures are plotted
from the CSV files alone, so --redraw needs no runs.
"""

import itertools
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import data
import erd
import figures.sweeps
import probe
import relations
import train
from support import cli, files, jobs, runs, slurm, tables
from support.cli import Flags, UserError
from support.device import DEVICES, select_device
from support.tables import Row, Table, group_rows

type Config = Any  # the Config of one of SCRIPTS
type Grid = dict[str, Sequence[Any]]  # flags that vary together share a key, and have tuple values

SCRIPTS: dict[str, Any] = {"train": train, "relations": relations, "erd": erd}
OUTPUTS = ("results.csv", "curves.csv", "pca.csv", "curves.png", "final.png", "pca.png")

ANALOGY: dict[str, Grid] = {
    "default": {"seed": range(10)},  # Figures 1 (but at 20 entities) and 6
    "entities": {"n_entities": [10, 20, 30, 40]},  # Figure 2
    "relations": {"n_relations": [100, 1000, 10_000]},
    # Fewer facts make shorter epochs, so this sweep and "sparsity" have more epochs.
    "comp_ood": {"comp_ood_ratio": [0.1, 0.5, 0.9], "epochs": [400]},
    "analogy_ood": {"analogy_ood_ratio": [0.1, 0.3, 0.5, 0.9]},
    "weight_decay": {"weight_decay": [0.0, 0.01, 0.1, 1.0], "optimizer": ["adamw", "adam"]},  # 3a
    "batch_size": {"batch_size": [16, 32, 64, 128, 256]},
    "width": {"d_model": [64, 128, 256, 512]},  # Figure 3b
    "depth": {"n_layers": [1, 2, 4]},  # Figures 3b and 13
    "transience": {"n_relations": [1000], "epochs": [1000]},  # Figure 9
    "sparsity": {"atomic_removed": [0.0, 0.3, 0.5, 0.7], "epochs": [400]},  # Figure 10
    "lr": {"lr": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]},  # Figure 11
    # Not in the paper:
    "tying": {"untied": [False, True]},
    "labels": {"n_relations": [20, 100, 1000, 10_000], "min_vocab": [0, 10_021], "vocab": ["used"]},
}
# These are not in the paper, nor in `all`.
WIRING: Grid = {"preset": ["wiring"]}
CONTROLS: dict[str, Grid] = {
    "worlds": {
        "preset": ["brief", "wiring"],
        "control": ["none", "unrelated", "same_in", "same_out"],
        "model": ["gpt", "bag"],
    },
    "wiring": WIRING | {"seed": range(20)},
    "two_decays": WIRING
    | {"table_decay": [0.0, 10.0], "block_decay": [0.0, 1.0], "functor_stays": [True, False]},
    "wiring_decay": WIRING | {"weight_decay": [0.0, 0.01, 0.03, 0.1, 0.3]},
    "wiring_held_out": WIRING | {"analogy_ood_ratio": [0.3, 0.5, 0.7, 0.9]},
    "wiring_entities": WIRING | {"n_entities": [24, 40, 60, 100]},
}
# The second paper's Figures 1, 3 and 4 at laptop scale. Where N or K varies, the epochs keep the
# step count about constant.
SMALL_PAPER: Grid = {"preset": ["small_paper"]}
GRAPHS: Grid = SMALL_PAPER | {"n_graphs epochs": [(500, 20), (2000, 8), (20_000, 1)]}
RECALL: Grid = {
    "preset n_graphs n_eval n_templates d_model finetune_steps": [
        ("memorize", 300, 100, 10, 128, 600)
    ]
}
RELATIONS: dict[str, Grid] = {
    # Figures 1 and 4 on the table corpus
    "paragraphs": {"n_graphs epochs": [(960, 100), (9600, 10), (96_000, 1)], "n_layers": [1, 2, 3]},
    "graphs": GRAPHS,  # Figure 1
    "epochs": RECALL | {"epochs": [2, 6, 20]},  # Figure 3a
    "templates": RECALL | {"n_templates epochs": [(1, 200), (10, 20), (200, 1)]},  # Figure 3b
    "layers": SMALL_PAPER | {"n_layers": [1, 2, 3], "n_graphs": [20_000]},  # Figure 4a
    "shallow": GRAPHS | {"n_layers": [1, 2, 3]},  # Figure 4b-d
}
ERD: dict[str, Grid] = {
    "rules": {"n_rules": [20, 40, 80, 160], "steps": [1500]},
    # The step counts give every model the same FLOPs, and the first four times as many.
    "ablation": {
        "model decoder translation positions steps": [
            ("gpt", "one_pass", "absolute", "edges", 1368),
            ("gpt", "one_pass", "absolute", "edges", 342),
            ("erd", "autoregressive", "tokenwise", "1d", 678),
            ("erd", "autoregressive", "mean", "1d", 678),
            ("erd", "autoregressive", "mean", "2d", 678),
            ("erd", "one_pass", "absolute", "edges", 800),
        ]
    },
}
NAMED = {"train": ANALOGY | CONTROLS, "relations": RELATIONS, "erd": ERD}


# Grids


def expand_grid(grid: Grid) -> list[Flags]:
    """Return the flags of each point of the grid. A later key overrides an earlier one."""
    points: list[Flags] = [{}]
    for key, values in grid.items():
        names = key.split()
        axis = [
            dict(zip(names, value if len(names) > 1 else [value], strict=True)) for value in values
        ]
        points = [point | flags for point, flags in itertools.product(points, axis)]
    return points


def shrink_point(point: Flags, cli_grid: Grid) -> Flags:
    """Apply --quick: a third of the epochs and, unless n_relations is set, the small vocabulary.
    A preset needs all of its epochs, and the flags given on the command line are kept."""
    config = train.Config(**point)
    if config.preset:
        return point
    quick_flags = {"epochs": config.epochs // 3, "vocab": "used"}
    if "n_relations" in point:
        del quick_flags["vocab"]
    return point | {name: value for name, value in quick_flags.items() if name not in cli_grid}


# Results


def round_values(row: Row, digits: int) -> Row:
    return {name: round(x, digits) if isinstance(x, float) else x for name, x in row.items()}


def summarize_analogy_run(rows: list[Row], config: Config) -> Row:
    summary = {}
    for split in ("train", *data.HOP_COUNTS, "analogy"):
        first = train.find_convergence_row(rows, f"{split}_acc", config.chance)
        summary[f"{split}_step"] = first and first["step"]
    if "analogy_prob" in rows[-1]:
        summary["analogy_prob_peak"] = max(row["analogy_prob"] for row in rows)
    if "energy" in rows[-1]:
        summary["energy_min"] = min(row["energy"] for row in rows)
    return summary


def project_depths(configs: list[Config]) -> Table:
    """Return the points of the paper's Figure 13: the entities of each depth's
    first run, at step 1,000 or its last step."""
    depth_to_config = {
        config.n_layers: config for config in configs[::-1] if jobs.is_finished(config)
    }
    table = []
    for depth, config in sorted(depth_to_config.items()):
        _, task, history, _ = probe.load(config.out_dir)
        row, entities = [entry for entry in history if entry[0]["step"] <= 1000][-1]
        title = (
            f"depth {depth}, seed {config.seed}, step {row['step']:,}: energy {row['energy']:.2f}"
        )
        is_held_out = probe.get_held_out_mask(task).int().tolist() * 2
        for (x, y), held_out in zip(probe.pca(entities).tolist(), is_held_out, strict=True):
            table.append({"run": title, "x": x, "y": y, "held_out": held_out})
    return table


def write_results(directory: Path, configs: list[Config], errors: dict[str, str]) -> None:
    """Write results.csv, with a row per run, and curves.csv, with a row per evaluation."""
    results: Table = []
    curves: Table = []
    for index, config in enumerate(configs):
        result = {"index": index, "script": config.script} | config.get_saved_flags()
        result.pop("graph_json", None)
        result |= {"run": Path(config.out_dir).name, "status": errors.get(config.out_dir, "ok")}
        results.append(result)
        if config.out_dir in errors:
            continue
        rows = runs.read_metrics(Path(config.out_dir))
        summary = summarize_analogy_run(rows, config) if config.script == "train" else {}
        result |= round_values(rows[-1] | summary, 4)
        for row in rows:
            numbers = {name: x for name, x in row.items() if isinstance(x, int | float)}
            curves.append({"index": index} | round_values(numbers, 3))
    tables.write_csv(directory / "results.csv", results)
    tables.write_csv(directory / "curves.csv", curves)
    if configs[0].script == "train" and len({config.n_layers for config in configs}) > 1:
        tables.write_csv(directory / "pca.csv", project_depths(configs))


def format_flags(row: Row, names: Sequence[str], omit_defaults: bool) -> str:
    """Return "name value, ..." for a row of results.csv. The defaults are those of its preset."""
    if omit_defaults:
        config_class = SCRIPTS[row["script"]].Config
        defaults = asdict(config_class()) | config_class.presets.get(row.get("preset"), {})
        names = [name for name in names if row[name] != str(defaults.get(name))]
    return ", ".join(f"{name} {row[name]}" for name in names) or "defaults"


def find_varied_flags(results: Table, flags: list[str]) -> list[str]:
    """Return the flags that vary, omitting any whose value the earlier ones determine."""
    varied: list[str] = []
    for name in flags:
        if len(group_rows(results, *varied, name)) > len(group_rows(results, *varied)):
            varied.append(name)
    return varied


def plot_sweep(directory: Path, name: str) -> None:
    """Print a sweep's means and plot its figures, from its CSV files."""
    results = tables.read_csv(directory / "results.csv")
    evaluations = tables.read_csv(directory / "curves.csv")
    columns = list(results[0])  # index, script, the flags, run, status and the metrics
    seed_flags = [name for name in ("seed", "data_seed") if name in columns]
    flags = [name for name in columns[2 : columns.index("run")] if name not in seed_flags]
    fixed = [name for name in flags if len(group_rows(results, name)) == 1]
    varied = find_varied_flags(results, flags)
    bar_flags = [name for name in varied if name != "model"]  # each model has its own bar style
    metrics = [
        name for row in evaluations[:1] for name in row if name not in ("index", "step", "epoch")
    ]

    curves: dict[str, Table] = {}  # by condition, the evaluations of all of its seeds
    means: dict[str, Row] = {}  # by condition and metric
    scores: dict[str, Row] = {name: defaultdict(dict) for name in metrics}
    for group in group_rows(results, *varied).values():
        seeds = [row for row in group if row["status"] == "ok"]
        note = f" ({len(group) - len(seeds)} of {len(group)} runs failed)" * (seeds != group)
        label = format_flags(group[0], varied, len(varied) > 2) + note
        bar_label = format_flags(group[0], bar_flags, len(varied) > 2) + note
        indices = {row["index"] for row in seeds}
        curves[label] = [row for row in evaluations if row["index"] in indices]
        means[label] = {}
        for metric in metrics:
            if seeds and seeds[0].get(metric):
                score = figures.sweeps.summarize_seeds(seeds, metric)
                if re.fullmatch(figures.sweeps.ACCURACY, metric):
                    means[label][metric] = score["mean"]
                scores[metric][group[0].get("model", "gpt")][bar_label] = score

    seed_count = len(group_rows(results, *seed_flags))
    title = f"Sweep {name}, {format_flags(results[0], fixed, True)}"
    title += f": mean and range over {seed_count} seed(s)"
    print(title)
    tables.print_table("mean", means)
    if not metrics:
        return print(f"No run of {name} has finished, so there is nothing to plot.")
    figures.sweeps.plot_curves(title, curves, metrics, directory / "curves.png")
    if varied:
        figures.sweeps.plot_final_values(title, scores, directory / "final.png")
    if (directory / "pca.csv").exists():
        figures.sweeps.plot_pca(tables.read_csv(directory / "pca.csv"), directory / "pca.png")


def save_sweep(directory: Path, configs: list[Config], errors: dict[str, str]) -> None:
    path = directory / "results.csv"
    earlier = tables.read_csv(path) if path.exists() else []
    earlier_count = sum(row["status"] == "ok" for row in earlier)
    success_count = sum(config.out_dir not in errors for config in configs)
    if success_count < min(earlier_count, len(configs)):
        return print(f"Kept the earlier results in {directory}, which have more finished runs.")
    with files.replace_results(directory) as staging:
        write_results(staging, configs, errors)
        plot_sweep(staging, directory.name)
    print(f"Saved the results in {directory}")


# The command line


def parse_arguments() -> tuple[Namespace, Grid]:
    """Return the sweep's own options, and the values given for the script's flags."""
    script_parser = cli.Parser(add_help=False)
    script_parser.add_argument("--script", default="train", choices=NAMED, help="(default: train)")
    script = script_parser.parse_known_args()[0].script
    config_class = SCRIPTS[script].Config
    parser = cli.Parser(__doc__, parents=[script_parser])
    add = parser.add_argument
    add("names", nargs="*", choices=["all", *NAMED[script]], metavar="name", help="%(choices)s")
    add("--quick", action="store_true", help="2 seeds, fewer epochs, small softmax (default: off)")
    add("--estimate", action="store_true", help="count the runs and stop (default: off)")
    add("--redraw", action="store_true", help="only plot --out_dir's CSV files (default: off)")
    add("--out_dir", default="", help="for results and runs (default: sweeps)")
    add("--device", default="auto", choices=DEVICES, help="for all runs (default: auto)")
    add("--workers", type=int, help="parallel runs (default: one per core)")
    add("--slurm", nargs="*", help="use Slurm, with sbatch options as key=value (default: off)")
    own_flags = ("out_dir", "resume", "device")
    parser.add_flags(config_class, multiple=True, skip=own_flags)
    args = parser.parse_args()
    script_flags = asdict(config_class()).keys() - own_flags
    cli_grid = {name: values for name, values in vars(args).items() if name in script_flags}

    if args.redraw == bool(args.names or cli_grid):
        raise UserError("name a sweep, give a flag several values, or use --redraw alone")
    if args.quick and script != "train":
        raise UserError("--quick is for train.py's sweeps; to shorten this one, add --seed 0")
    if args.workers is not None and args.workers < 1:
        raise UserError("--workers must be at least 1")
    if args.slurm is None:
        select_device(args.device)  # raises for a missing GPU
    if not all("=" in option for option in args.slurm or []):
        raise UserError("--slurm takes sbatch options as key=value, such as partition=cpu")
    for name in ("compile", "cuda_graph"):
        if len(set(cli_grid.get(name, []))) > 1:
            raise UserError(f"--{name} has no effect on a sweep's results; give it one value")
    return args, cli_grid


def plan_sweeps(args: Namespace, cli_grid: Grid, root: Path) -> dict[Path, list[Config]]:
    """Return the distinct configs of each sweep, by its output directory."""
    named = NAMED[args.script]
    names = [name for name in named if name not in CONTROLS and "all" in args.names]
    names += [name for name in args.names if name != "all"]
    seeds: Grid = {"seed": range(5 if args.script == "train" else 3)}
    grids = {root / (name + "-quick" * args.quick): seeds | named[name] for name in names}
    if not names:
        prefix = "_".join([*cli_grid.get("preset", []), args.script, "by_"]).replace("train_", "")
        default_name = prefix + "+".join(name for name in cli_grid if name != "preset")
        grids = {root if args.out_dir else root / default_name: {}}
    sweeps = {}
    for directory, grid in grids.items():
        points = expand_grid((grid | {"seed": range(2)} if args.quick else grid) | cli_grid)
        if args.quick:
            points = [shrink_point(point, cli_grid) for point in points]
        configs = [SCRIPTS[args.script].Config(device=args.device, **point) for point in points]
        configs = [jobs.assign_directory(config, root / "runs") for config in configs]
        sweeps[directory] = list({config.out_dir: config for config in configs}.values())
        files.check_output_directory(directory, "sweep", OUTPUTS)
    return sweeps


def train_runs(configs: list[Config], args: Namespace, root: Path) -> dict[str, str]:
    """Train configs. Return the error message of each failed run, by its out_dir."""
    finish_run = partial(jobs.finish_run, SCRIPTS[args.script].train)
    if args.slurm is not None and configs:
        outcomes = slurm.run_on_slurm(finish_run, configs, root / "slurm", args.slurm)
    else:
        worker_count = args.workers or jobs.get_default_worker_count(select_device(args.device))
        outcomes = jobs.run_in_workers(finish_run, configs, worker_count)
    try:
        delay = args.slurm is not None or not configs  # no bar before an immediate result
        bar = tqdm(outcomes, total=len(configs), unit="run", smoothing=0, delay=delay)
        return {config.out_dir: error for config, error in bar if error}
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from here.")
        raise


def main() -> None:
    args, cli_grid = parse_arguments()
    root = Path(args.out_dir or "sweeps").expanduser().absolute()
    if args.redraw:
        paths = sorted([*root.glob("results.csv"), *root.glob("*/results.csv")])
        for path in paths or [root / "results.csv"]:
            with (
                files.report_corruption(path),
                files.lock_output_directory(path.parent, "sweep", OUTPUTS),
            ):
                plot_sweep(path.parent, path.parent.name)
        return

    sweeps = plan_sweeps(args, cli_grid, root)
    configs = {config.out_dir: config for sweep in sweeps.values() for config in sweep}
    pending = [config for config in configs.values() if not jobs.is_finished(config)]
    for config in pending if args.script == "train" else []:
        data.make_task(config)  # raises for an invalid task, before any training
    print(f"{len(configs)} runs, {len(pending)} still to train", flush=True)
    if args.estimate:
        return
    with ExitStack() as locks:
        for directory in sweeps:
            locks.enter_context(files.lock_output_directory(directory, "sweep", OUTPUTS))
        errors = train_runs(pending, args, root)
        for out_dir, config in configs.items():
            if not jobs.is_finished(config):
                errors.setdefault(out_dir, "another command has changed the run directory")
        for directory, sweep in sweeps.items():
            save_sweep(directory, sweep, errors)
    for out_dir, error in errors.items():
        flags = [f"--{name} {getattr(configs[out_dir], name)}" for name in {"seed": 0} | cli_grid]
        print(f"failed: {' '.join(flags)} ({out_dir}): {error}", file=sys.stderr)
    if errors:
        sys.exit(1)


if __name__ == "__main__":
    cli.run_script(main)
