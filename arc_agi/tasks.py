"""Read ARC task files, and generate and sample RE-ARC's examples of the training tasks."""

import inspect
import json
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from tqdm import tqdm

import data
from arc_agi import batches
from data import MAX_SIDE, Augmentation, Example, Grid
from support import cli, files, jobs
from support.cli import UserError
from support.device import Batch, select_device

CACHE = Path("re_arc")
TASK_FORMAT = '{"train": [{"input": grid, "output": grid}, ...], "test": [{"input": grid}, ...]}'
MAX_EPISODES = 8  # per batch, because on small grids feature extraction costs more than the step


def get_max_side(*grids: Grid) -> int:
    return max(max(grid.shape) for grid in grids)


class Task(NamedTuple):
    examples: list[Example]
    queries: list[Grid]
    answers: list[Grid] | None  # for scoring only

    @property
    def side(self) -> int:
        """The longest side of any grid that the solver receives."""
        return get_max_side(*chain(*self.examples), *self.queries)


# Parsing. Each error message starts with `location`.


def parse_grid(rows: Any, location: str) -> Grid:
    if not (isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise UserError(f"{location}: a grid must be a list of rows")
    if len(set(map(len, rows))) > 1:
        raise UserError(f"{location}: the grid has ragged rows")
    if not (rows and rows[0]):
        raise UserError(f"{location}: the grid is empty")
    with suppress(TypeError):  # an unhashable cell
        if set(chain(*rows)) <= set(range(10)):
            return np.array(rows, dtype=np.int8)
    invalid = next(cell for cell in chain(*rows) if cell not in range(10))
    raise UserError(f"{location}: color {json.dumps(invalid)[:20]} is not an integer from 0 to 9")


def parse_grids(pairs: Any, key: str, location: str) -> list[Grid]:
    """Return pair[key] of each pair."""
    if not (isinstance(pairs, list) and pairs and all(isinstance(pair, dict) for pair in pairs)):
        raise UserError(f"{location}: expected a list of one or more pairs, each with an {key!r}")
    return [parse_grid(pair.get(key), f"{location}, {key} {i}") for i, pair in enumerate(pairs, 1)]


def parse_examples(pairs: Any, location: str) -> list[Example]:
    inputs = parse_grids(pairs, "input", location)
    return list(zip(inputs, parse_grids(pairs, "output", location), strict=True))


def parse_task(raw: Any, location: str) -> Task:
    if not (isinstance(raw, dict) and "train" in raw and "test" in raw):
        raise UserError(f"{location}: a task must be {TASK_FORMAT}, with lowercase keys")
    queries = parse_grids(raw["test"], "input", f"{location}, test")
    has_answers = all(pair.get("output") is not None for pair in raw["test"])
    answers = parse_grids(raw["test"], "output", f"{location}, test") if has_answers else None
    return Task(parse_examples(raw["train"], f"{location}, train"), queries, answers)


def find_json_files(path: Path) -> list[Path]:
    """Return path, or the JSON files under it, except hidden ones and our output directories."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    paths = []
    visited = set()  # links may form a cycle
    for directory, subdirectories, names in path.walk(follow_symlinks=True):
        is_ours = directory != path and files.read_manifest(directory)["owner"]
        if is_ours or directory.resolve() in visited:
            print(f"{directory}: skipped, as it holds results or was already read")
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths += [directory / name for name in names if re.fullmatch(r"(?i)[^.].*\.jsonl?", name)]
    return sorted(paths)


def read_tasks(path: Path) -> dict[str, Task]:
    """Read a task file, Kaggle's challenges file, or a directory of either. A name that occurs in
    several subdirectories is prefixed with the subdirectory."""
    entries = []
    for file in find_json_files(path):
        raw = files.read_json(file)
        is_collection = isinstance(raw, dict) and not {"train", "test"} & set(map(str.lower, raw))
        if is_collection and all(isinstance(value, list) for value in raw.values()):
            print(f"{file}: skipped, as it holds answers or other lists, and no task")
            continue
        for name, raw_task in (raw if is_collection else {file.stem: raw}).items():
            entries.append((name, file, parse_task(raw_task, f"{file}, task {name}")))
    if not entries:
        raise UserError(f"{path} has no .json file of tasks; answers go to --solutions")
    tasks = {}
    counts = Counter(name for name, _, _ in entries)
    for name, file, parsed in entries:
        if counts[name] > 1 and file.parent != path:
            name = f"{file.parent.relative_to(path).as_posix()}/{name}"
        if name in tasks:
            raise UserError(f"{file}, task {name}: another file has a task of that name")
        tasks[name] = parsed
    return tasks


def add_solutions(tasks: dict[str, Task], path: Path) -> None:
    """Set the answers of tasks from Kaggle's solutions file: {task: [grid, ...]}."""
    solutions = files.read_json(path)
    for name, (examples, queries, _) in tasks.items():
        answers = solutions.get(name) if isinstance(solutions, dict) else None
        location = f"{path}, task {name}"
        if not isinstance(answers, list) or len(answers) != len(queries):
            raise UserError(f"{location}: expected a grid for each of {len(queries)} test inputs")
        tasks[name] = Task(examples, queries, [parse_grid(answer, location) for answer in answers])


def load_public_tasks(split: str) -> dict[str, Task]:
    """Return ARC-AGI-1's "train" or "eval" tasks. Newer versions of arckit default to ARC-AGI-2."""
    cli.require_extra("arckit", "arc")
    from arckit.data import get_data_json

    return {
        name: parse_task(raw, name) for name, raw in sorted(get_data_json("arcagi")[split].items())
    }


# RE-ARC (Michael Hodel) has a generator and a verifier for each of the 400 training tasks.


def generate_task(count: int, difficulty: float, verify: bool, path: Path) -> None:
    """Save up to count distinct pairs that change their input and, with verify, are verified."""
    from reasoning_gym.arc.rearc_utils import generators, verifiers

    generator = getattr(generators, f"generate_{path.stem}")
    verifier = getattr(verifiers, f"verify_{path.stem}")
    rng = random.Random(path.stem)
    pairs = {}
    for _ in range(3 * count):  # some generators rarely succeed
        with suppress(Exception):  # and they raise exceptions of any type
            pair = generator(rng, 0, difficulty)
            before = pair["input"]
            after = pair["output"]
            if before != after and (not verify or verifier(before) == after):
                grids = [parse_grid(list(map(list, rows)), "") for rows in (before, after)]
                if get_max_side(*grids) <= MAX_SIDE:
                    pairs[before] = pair
        if len(pairs) == count:
            break
    files.write_result(path, json.dumps(list(pairs.values()), separators=(",", ":")).encode())


def generate_dataset(count: int, difficulty: float, verify: bool) -> Path:
    """Return a directory of RE-ARC files, and generate those that are missing or corrupt. Its name
    depends on the arguments and on the code of generate_task."""
    cli.require_extra("reasoning_gym", "rearc")
    code = jobs.strip_comments(inspect.getsource(generate_task))
    directory = (
        CACHE / f"{count}_pairs_difficulty_{difficulty}_{jobs.compute_hash(code, str(verify))}"
    )
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{name}.json" for name in load_public_tasks("train")]
    with files.acquire_lock(directory / files.LOCK):  # another command may be generating them
        missing = [path for path in paths if files.read_cached_json(path) is None]
        generate = partial(generate_task, count, difficulty, verify)
        worker_count = jobs.get_default_worker_count(select_device("cpu"))
        outcomes = jobs.run_in_workers(generate, missing, worker_count)
        for path, error in tqdm(outcomes, "generating RE-ARC", len(missing), unit="task", delay=1):
            if error:
                raise UserError(f"could not generate {path}: {error}")
    return directory


def read_pairs(directory: Path) -> dict[str, list[Example]]:
    """Read RE-ARC's files, each a list of pairs. Its download has them under tasks/."""
    paths = find_json_files(directory / "tasks" if (directory / "tasks").is_dir() else directory)
    pairs: dict[str, list[Example]] = defaultdict(list)
    for file in tqdm(paths, "reading", unit="task", delay=2):
        raw = files.read_json(file)
        examples = parse_examples(raw, f"{file}, task {file.stem}") if raw != [] else []
        pairs[file.stem] += [pair for pair in examples if get_max_side(*pair) <= MAX_SIDE]
    return pairs


class Pool:
    """Training pairs, grouped by task and by size, so that a batch needs little padding."""

    def __init__(self, tasks: list[list[Example]], pairs: int, max_side: int) -> None:
        self.pairs = pairs
        self.by_side = defaultdict(list)
        for examples in tasks:
            groups = defaultdict(list)
            for pair in examples:
                side = get_max_side(*pair)
                if side <= max_side:
                    groups[side + side % 2].append(pair)
            for side, group in groups.items():
                if len(group) >= pairs:
                    self.by_side[side].append(group)

    def draw_batch(self, cell_count: int, feature_config: Any, rng: RandomState) -> Batch:
        """Return augmented episodes of one size, with about cell_count cells in total. The pointer
        model needs a feature_config, and a Transformer None."""
        sides = sorted(self.by_side)
        weights = np.array([len(self.by_side[side]) * side for side in sides])
        side = rng.choice(sides, p=weights / weights.sum())
        groups = self.by_side[side]
        episodes = []
        for i in rng.randint(len(groups), size=max(1, cell_count // (self.pairs * side**2))):
            augmentation = Augmentation.sample(rng)
            chosen = rng.choice(len(groups[i]), self.pairs, replace=False)
            episodes.append(augmentation.transform_pairs(groups[i][j] for j in chosen))
        if not feature_config:
            return data.stack_pairs(episodes, (side, side))
        tasks = [batches.extract_pair_features(feature_config, x) for x in episodes[:MAX_EPISODES]]
        return batches.stack_cells(tasks, [np.arange(10)] * len(tasks), self.pairs)
