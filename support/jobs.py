"""Run jobs in worker processes, and compute the hashes under which their results are cached."""

import functools
import hashlib
import io
import multiprocessing
import os
import signal
import threading
import tokenize
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import torch

from support import files, runs
from support.cli import UserError
from support.device import get_core_count, get_memory_bytes

PROJECT_ROOT = Path(__file__).resolve().parent.parent
WORKER_BYTES = 1.2e9  # the peak memory of an ARC worker, the largest under default flags


def compute_hash(*parts: bytes | str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def strip_comments(source: str) -> str:
    """Return source without comments and blank lines. Unlike an AST dump, this text is the same
    in every Python version."""
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line_number, column = token.start
            lines[line_number - 1] = lines[line_number - 1][:column]
    return "\n".join(line.rstrip() for line in lines if line.strip())


@functools.cache
def hash_source(module_name: str) -> str:
    """Hash a module and the project modules that it imports, except comments and figures/."""
    finder: Any = ModuleFinder([str(PROJECT_ROOT)], excludes=["figures"])
    finder.import_hook(module_name)
    paths = [Path(module.__file__) for module in finder.modules.values() if module.__file__]
    return compute_hash(*sorted(strip_comments(path.read_text("utf-8-sig")) for path in paths))


def matches_directory(config: Any, run_directory: Path) -> bool:
    path = run_directory / "config.json"
    return not path.exists() or path.read_bytes() == config.to_json()


def assign_directory(config: Any, root: Path) -> Any:
    name = compute_hash(config.to_json(), hash_source(config.script))
    while not matches_directory(config, root / name):  # the user has trained that run further
        name += "+"
    return replace(config, out_dir=str(root / name))


def is_finished(config: Any) -> bool:
    run_directory = Path(config.out_dir)
    with suppress(UserError):  # a corrupt run is unfinished, and its worker reports the cause
        has_finished = files.read_manifest(run_directory)["state"] == "finished"
        if has_finished and matches_directory(config, run_directory):
            return bool(runs.read_metrics(run_directory))
    return False


def finish_run(train: Callable[..., Any], config: Any) -> None:
    """Train one run, or resume it. This is a worker's job."""
    run_directory = Path(config.out_dir)
    # Wait for any other sweep that is training this run.
    with files.acquire_lock(run_directory.parent.with_name(".locks") / run_directory.name):
        if assign_directory(config, run_directory.parent) != config:
            raise UserError("the code, the data or the run has changed since the sweep began")
        if not is_finished(config):
            resume = (run_directory / "ckpt.pt").exists()
            train(replace(config, resume=resume), progress=False)


def run_job[Job](function: Callable[[Job], None], job: Job) -> str:
    """Call function(job) on one thread. Return its error message, or an empty string."""
    torch.set_num_threads(1)  # parallel jobs use the cores better than parallel threads
    try:
        function(job)
    except Exception as error:  # one failed job must not stop the others
        return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return ""


def init_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent process dies."""

    def exit_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def get_default_worker_count(device: torch.device) -> int:
    memory_bytes = min(get_memory_bytes(device), get_memory_bytes(torch.device("cpu")))
    return max(1, int(min(get_core_count(), memory_bytes / WORKER_BYTES)))


def run_in_workers[Job](
    function: Callable[[Job], None], jobs: list[Job], worker_count: int
) -> Iterator[tuple[Job, str]]:
    """Yield each job as it ends, with its error message or an empty string.

    Each worker has its own pool, because a killed worker breaks the pool that it belongs to.
    """
    context = multiprocessing.get_context("spawn")
    create_pool = functools.partial(ProcessPoolExecutor, 1, context, init_worker)
    pending_jobs = jobs[::-1]
    idle_pools = [create_pool() for _ in jobs[:worker_count]]
    running: dict[Future[str], tuple[Job, ProcessPoolExecutor]] = {}
    try:
        while pending_jobs or running:
            while pending_jobs and idle_pools:
                job = pending_jobs.pop()
                pool = idle_pools.pop()
                running[pool.submit(run_job, function, job)] = job, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, pool = running.pop(future)
                idle_pools.append(create_pool() if future.exception() else pool)
                yield job, "the worker was killed" if future.exception() else future.result()
    finally:
        if running:  # interrupted; on SIGTERM each run saves a checkpoint and stops
            for process in multiprocessing.active_children():
                process.terminate()
        for pool in idle_pools + [pool for _, pool in running.values()]:
            pool.shutdown()
