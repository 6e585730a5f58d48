"""Run jobs as one Slurm job array. submitit requeues a job that is preempted."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from support.cli import UserError, require_extra
from support.jobs import PROJECT_ROOT, run_job

CLUSTER = "slurm"  # submitit's name for the executor
TIMEOUT_MINUTES = 240  # the sbatch option time=MINUTES overrides this
POLL_SECONDS = 1.0


def has_ended(job: Any) -> bool:
    """submitit reports a suspended job as done, and a job cancelled by preemption as running."""
    if job.state == "SUSPENDED":
        time.sleep(30 * POLL_SECONDS)
        job.watcher.clear()  # otherwise submitit never polls this job again
        return False
    return job.done() or job.state == "PREEMPTED"


def run_on_slurm(
    function: Callable[[Any], None], configs: list[Any], log_directory: Path, options: list[str]
) -> Iterator[tuple[Any, str]]:
    """Like jobs.run_in_workers. options are sbatch options, as key=value."""
    require_extra("submitit", "slurm")
    import submitit

    executor = submitit.AutoExecutor(log_directory, cluster=CLUSTER)
    executor.update_parameters(
        timeout_min=TIMEOUT_MINUTES,
        slurm_additional_parameters=dict(option.split("=", 1) for option in options),
        **{f"{CLUSTER}_setup": [f'export PYTHONPATH="{PROJECT_ROOT}:$PYTHONPATH"']},
    )
    if configs[0].device == "cuda":
        executor.update_parameters(gpus_per_node=1)
    try:
        # sbatch prints its error, which the exception repeats.
        with redirect_stderr(io.StringIO()), submitit.helpers.clean_env():
            array = executor.map_array(run_job, [function] * len(configs), configs)
    except RuntimeError as error:
        raise UserError(f"could not submit to Slurm: {' '.join(str(error).split())}") from error
    try:
        for config, job in zip(configs, array, strict=True):
            while not has_ended(job):
                time.sleep(POLL_SECONDS)
            if job.state == "PREEMPTED" or job.exception():
                yield config, f"the job ended in state {job.state}; see {job.paths.stderr}"
            else:
                yield config, job.result()
    finally:
        for job in array:
            if not job.done():
                job.cancel(check=False)
