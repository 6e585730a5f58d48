"""Solve ARC tasks with decision trees and an ERD, which is shipped trained; or train your own ERD.

    python arc.py solve --tasks my_task.json --out_dir answers
    python arc.py train --out_dir runs/arc
    python arc.py ablate --tasks held_out

Trees and copies of the model are fitted to a task's own examples. They vote, and the two answers
with the most votes are the attempts.
"""

import shlex
import sys
import textwrap
from collections import defaultdict
from dataclasses import asdict, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import support.openmp  # noqa: F401

import numpy as np
import torch
from tqdm import tqdm

import figures.grids
import probe
from arc_agi import features, pretrain, solver, windows
from arc_agi import tasks as task_files
from arc_agi.pointer_model import PointerModel
from arc_agi.pretrain import Config, train
from arc_agi.solver import Job, SolverConfig
from arc_agi.tasks import Task
from data import MAX_SIDE, Grid
from support import cli, files, jobs, parallel, runs
from support.cli import Flags, UserError, flag
from support.device import DEVICE_HELP, DEVICES, select_device
from support.tables import Row, print_table

type Tasks = dict[str, Task]
type Results = dict[str, list[Row]]  # the result of each job, by task
type Submission = dict[str, list[Row]]  # the two attempts at each test input, by task

UNSOLVED = {"attempt_1": [[0]], "attempt_2": [[0]]}  # Kaggle needs an entry for every test input
MAX_PLOTTED = 24  # test inputs
SHIPPED = Path(__file__).parent / "arc_agi" / "weights"  # a run of `arc.py train`
ABLATE_OUTPUTS = ("summary.json", "ablations.png")
SOLVE_OUTPUTS = ("submission.json", "summary.json", "predictions.png")
TRANSFORMER: Flags = dict(
    trees=0, copies=1, augment="both", votes=32, ttt_lr=2e-3, ttt_cells=600, ttt_optimizer="muon"
)


def find_weights(name: str) -> Path:
    try:
        return SHIPPED if name == "shipped" else runs.find_run(name, Config.script)
    except UserError:  # there is no finished run
        return SHIPPED


class SolveConfig(SolverConfig):
    presets: ClassVar = {"quick": dict(copies=0), "transformer": TRANSFORMER}
    preset: str = flag(
        "", "quick: only the trees; transformer: implied if --run is one", choices=tuple(presets)
    )
    copies: int = flag(2, "of the model, trained separately on each task", high=100)
    run: str = flag(
        "",
        "a directory of arc.py train or erd.py, or `shipped` for the weights that come with arc.py "
        "(default: arc.py's newest finished run, or else shipped)",
    )
    tasks: str = flag(
        "",
        "a task file, a directory of them, Kaggle's challenges file, or held_out for the training "
        "tasks that the run left out (default: ARC-AGI-1's 400 evaluation tasks)",
    )
    solutions: str = flag("", "Kaggle's solutions file, to score its challenges")
    max_side: int = flag(MAX_SIDE, "skip tasks with a larger grid; they are unsolved", 1, MAX_SIDE)
    workers: int = flag(0, "parallel copies; 0 is one per core")
    device: str = flag("auto", DEVICE_HELP, choices=DEVICES)
    out_dir: str = flag("", "for the results; name it again to continue (default: under runs/)")

    def get_defaults(self, flags: Flags) -> Flags:
        """The defaults depend on the run's model."""
        run_directory = find_weights(flags.get("run", ""))
        saved = runs.read_config_json(run_directory)
        if saved["script"] not in ("arc", "erd"):
            raise UserError(
                f"{run_directory} is a run of {saved['script']}.py, not of arc.py or erd.py"
            )
        defaults = super().get_defaults(flags) | {"run": str(run_directory)}
        if saved["model"] == "pointer":
            return defaults | {name: saved[name] for name in ("candidates", "scalars")}
        return defaults | TRANSFORMER

    def validate(self) -> None:
        super().validate()
        if not (self.trees or self.copies):
            raise UserError("--trees and --copies cannot both be 0")


def load_inputs(config: SolveConfig, needs_pointer: bool) -> tuple[Tasks, bytes]:
    """Return the tasks, and the bytes of the model's checkpoint."""
    select_device(config.device)
    run_directory = find_weights(config.run)
    model, step = solver.load_model(run_directory)
    if needs_pointer and not isinstance(model, PointerModel):
        raise UserError(f"{run_directory} has a Transformer, and controls need the pointer model")

    if config.tasks == "held_out":
        fraction = runs.read_flags(run_directory, Config.script, Config)["hold_out"]
        tasks = task_files.load_public_tasks("train")
        tasks = {name: tasks[name] for name in tasks if pretrain.is_held_out(name, fraction)}
        if not tasks:
            raise UserError(f"{run_directory} held out no tasks")
    elif config.tasks:
        path = Path(config.tasks).expanduser()
        if config.out_dir and path.resolve() == Path(config.out_dir).expanduser().resolve():
            raise UserError(f"{config.out_dir} holds the tasks; choose another --out_dir")
        tasks = task_files.read_tasks(path)
    else:
        tasks = task_files.load_public_tasks("eval")
    if config.solutions:
        task_files.add_solutions(tasks, Path(config.solutions).expanduser())

    source = "the shipped weights" if run_directory == SHIPPED else run_directory
    print(f"Read {len(tasks)} tasks, starting with {next(iter(tasks))}")
    copies = f"{config.copies} copies of {source}, trained for {step:,} steps"
    models = copies if config.copies else "no model"
    print(f"Solving with {config.trees} trees and {models}", flush=True)
    skipped = [name for name, task in tasks.items() if task.side > config.max_side]
    if skipped:
        print(
            f"Skipping {len(skipped)} tasks over --max_side {config.max_side}, such as {skipped[0]}"
        )
    return tasks, (run_directory / "ckpt.pt").read_bytes()


def plan_jobs(tasks: Tasks, config: SolveConfig, checkpoint: bytes, directory: Path) -> list[Job]:
    """Return the jobs of each task within max_side. A result's path is a hash of the
    weights, the code, the config and the task, so a change to any of them solves it again."""
    solver_config = SolverConfig(**{f.name: getattr(config, f.name) for f in fields(SolverConfig)})
    cache = directory / "solved" / jobs.compute_hash(checkpoint)
    cache.mkdir(parents=True, exist_ok=True)
    files.write_atomically(cache / "ckpt.pt", checkpoint)  # a copy, in case the run trains on
    source_hash = jobs.hash_source("arc_agi.solver")
    indices = [solver.TREES] if config.trees else []
    indices += range(config.copies)
    planned = []
    for name, task in sorted(tasks.items(), key=lambda item: item[1].side):
        key = jobs.compute_hash(solver.serialize_task(*task[:2]), repr(solver_config), source_hash)
        for index in indices if task.side <= config.max_side else []:
            style = solver_config.apply_style(index)
            path = cache / f"{key}_{index}.json"
            planned.append(Job(name, index, *task[:2], style, config.device, path, source_hash))
    return planned


def run_pending_jobs(planned: list[Job], config: SolveConfig, directory: Path) -> bool:
    """Run the jobs that have no result yet. Return whether all succeeded."""
    pending = list(
        {job.path: job for job in planned if not files.read_cached_json(job.path)}.values()
    )
    worker_count = config.workers or jobs.get_default_worker_count(select_device(config.device))
    outcomes = jobs.run_in_workers(solver.run_job, pending, worker_count)
    failed = set()
    try:
        for job, error in tqdm(outcomes, total=len(pending), unit="job"):
            if error and job.task_name not in failed:
                failed.add(job.task_name)
                tqdm.write(f"failed: task {job.task_name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"Interrupted. To continue, add: --out_dir {shlex.quote(str(directory))}")
        raise
    return not failed


def read_results(planned: list[Job]) -> Results:
    results = defaultdict(list)
    for job in planned:
        result = files.read_cached_json(job.path)
        if result:
            results[job.task_name].append(result)
    return dict(results)


def select_attempts(copies: list[Row], query_index: int) -> Row:
    """Return the two grids with the most votes. A job weighs more if it fits the examples."""
    votes = solver.count_votes(
        (grid, count * (1 + 3 * result["fit"]))
        for result in copies
        for grid, count in result["votes"][query_index]
    )
    return {"attempt_1": votes[0][0], "attempt_2": votes[:2][-1][0]} if votes else UNSOLVED


def build_submission(tasks: Tasks, results: Results) -> Submission:
    return {
        name: [select_attempts(results.get(name, []), index) for index in range(len(task.queries))]
        for name, task in tasks.items()
    }


def score_official(task: Task, attempts: list[Row]) -> float:
    """Return the fraction of a task's test inputs whose answer is one of the two attempts."""
    pairs = zip(task.answers or [], attempts, strict=True)
    return fmean(answer.tolist() in attempt.values() for answer, attempt in pairs)


def score_single_guesses(task: Task, copies: list[Row]) -> float:
    """Return the poster's measure: the accuracy of single guesses at the first test input."""
    votes = [vote for result in copies for vote in result["votes"][0]]
    if not (votes and task.answers):
        return 0
    return fmean([grid == task.answers[0].tolist() for grid, _ in votes], [n for _, n in votes])


def compute_interval(scores: Any) -> Row:
    return probe.compute_wilson_interval(torch.tensor(list(scores)))


def write_report(tasks: Tasks, results: Results, config: SolveConfig, directory: Path) -> None:
    submission = build_submission(tasks, results)
    files.write_json(directory / "submission.json", submission, indent=None)
    summary: Row = dict.fromkeys(
        ["score", "interval", "poster_metric", "poster_interval", "by_task"]
    )
    scores = {
        name: score_official(task, submission[name]) if name in results else 0
        for name, task in tasks.items()
        if task.answers
    }
    if len(scores) == len(tasks):
        official = compute_interval(scores.values())
        single = compute_interval(score_single_guesses(tasks[n], results.get(n, [])) for n in tasks)
        summary["score"], *summary["interval"] = official.values()
        summary["poster_metric"], *summary["poster_interval"] = single.values()
        summary["by_task"] = scores
        print_table("", {"score (95% interval)": {"official": official, "poster's": single}}, ".1%")
    else:
        print("Not scored: some test inputs have no outputs.")
    seconds = sum(result["seconds"] for copies in results.values() for result in copies)
    summary |= dict(tasks=len(tasks), attempted=len(results), worker_seconds=seconds)
    summary["rules"] = {name: [result["rule"] for result in results[name]] for name in results}
    files.write_json(directory / "summary.json", summary | {"config": asdict(config)})

    panels = []
    for name in sorted(results, key=lambda name: -scores.get(name, 0)):
        task = tasks[name]
        for index, attempts in enumerate(submission[name]):
            grids = dict(zip(["example", "its output"], task.examples[0], strict=True))
            grids["test input"] = task.queries[index]
            grids |= {key: np.array(grid) for key, grid in attempts.items()}
            title = name
            if task.answers:
                grids["answer"] = task.answers[index]
                title += ": correct" if grids["answer"].tolist() in attempts.values() else ": wrong"
            rules = [textwrap.shorten(result["rule"], 180) for result in results[name][:2]]
            lines = [title, *(textwrap.fill(rule, 90) for rule in rules if rule)]
            panels.append(("\n".join(lines), grids))
    title = (
        f"Attempts at {len(panels[:MAX_PLOTTED])} of {len(panels)} test inputs, correct ones first"
    )
    figures.grids.plot_grids(title, panels[:MAX_PLOTTED], directory / "predictions.png")
    print(f"Attempted {len(results)} of {len(tasks)} tasks, in {seconds:.0f} s over all workers.")


def solve(config: SolveConfig) -> None:
    """Answer ARC tasks, and score the answers."""
    tasks, checkpoint = load_inputs(config, needs_pointer=config.no_vector)
    with files.lock_output_directory(config.out_dir, "arc solve", SOLVE_OUTPUTS) as directory:
        planned = plan_jobs(tasks, config, checkpoint, directory)
        try:
            succeeded = run_pending_jobs(planned, config, directory)
        except KeyboardInterrupt:
            if not (directory / "summary.json").exists():  # never replace a finished result
                submission = build_submission(tasks, read_results(planned))
                files.write_json(directory / "submission.json", submission, indent=None)
            raise
        results = read_results(planned)
        earlier = files.read_cached_json(directory / "summary.json")
        if earlier and len(results) < min(earlier["attempted"], len(tasks)):
            print(f"Kept the earlier results in {directory}, which attempt more tasks.")
            sys.exit(1)
        with files.replace_results(directory) as staging:
            write_report(tasks, results, config, staging)
    print(f"Saved submission.json, summary.json and predictions.png in {directory}")
    if not succeeded:
        sys.exit(1)


# Ablations

FEATURE_GROUPS = {name.split(".")[0] for name in features.CANDIDATES | features.SCALARS} - {"cell"}
ABLATIONS: dict[str, Flags] = {
    "model alone": dict(trees=0),
    "model with no vector": dict(trees=0, no_vector=True),
    "model from random weights": dict(trees=0, random_weights=True),
    "model with every gate open": dict(trees=0, gate_cost=0.0),
    "model with no test-time training": dict(trees=0, ttt_steps=0),
    "trees alone": dict(copies=0),
    **{f"trees without {name}": dict(copies=0, without=name) for name in sorted(FEATURE_GROUPS)},
}


def copy_window(task: Task, query: Grid) -> Row:
    """The baseline without a model: return the part of query in the answer's window."""
    window = windows.fit_window_rule(task.examples)(query)
    candidates, _, _ = features.compute_features(query, window)
    return {"attempt_1": features.crop_window(candidates["cell.color"], window).tolist()}


def ablate(config: SolveConfig) -> None:
    """Solve tasks again with each component removed."""
    tasks, checkpoint = load_inputs(config, needs_pointer=True)
    tasks = {name: task for name, task in tasks.items() if task.side <= config.max_side}
    if not (tasks and all(task.answers for task in tasks.values())):
        raise UserError("ablate needs tasks within --max_side, and all of their answers")
    with files.lock_output_directory(config.out_dir, "arc ablate", ABLATE_OUTPUTS) as directory:
        submissions = {}
        for ablation, flags in ABLATIONS.items():
            if not (flags.get("trees", config.trees) or flags.get("copies", config.copies)):
                continue  # the flags leave out the solver that it ablates
            planned = plan_jobs(tasks, replace(config, **flags), checkpoint, directory)
            if not run_pending_jobs(planned, config, directory):
                sys.exit(1)
            submissions[ablation] = build_submission(tasks, read_results(planned))
        submissions["no model: copy the window"] = {
            name: [copy_window(task, query) for query in task.queries]
            for name, task in tasks.items()
        }
        scores = {
            ablation: compute_interval(score_official(tasks[n], submission[n]) for n in tasks)
            for ablation, submission in submissions.items()
        }
        print_table("", {name: {"score (95% interval)": scores[name]} for name in scores}, ".1%")
        with files.replace_results(directory) as staging:
            figures.grids.plot_ablations(scores, len(tasks), staging / "ablations.png")
            summary = dict(tasks=len(tasks), scores=scores, config=asdict(config))
            files.write_json(staging / "summary.json", summary)
        print(f"Saved ablations.png and summary.json in {directory}")


def main() -> None:
    command, flags = cli.Parser(__doc__).parse_command(
        required=True,
        solve=cli.Parser(solve.__doc__, SolveConfig),
        train=cli.Parser(pretrain.__doc__, Config),
        ablate=cli.Parser(ablate.__doc__, SolveConfig),
    )
    if command != "train":
        return (solve if command == "solve" else ablate)(SolveConfig(**flags))
    parallel.init_distributed()
    run_directory, _ = train(Config(**flags))
    script = "nanoanalogy arc" if cli.IS_INSTALLED else "python arc.py"
    print(f"To score it: {script} solve --trees 0 --run {shlex.quote(str(run_directory))}")


if __name__ == "__main__":
    cli.run_script(main)
