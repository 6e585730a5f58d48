"""Slurm's commands are replaced by shell scripts, or submitit runs the jobs locally."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import submitit

from support import slurm
from support.tables import read_csv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell")
SWEEP = "sweep.py --seed 0 1 2 --out_dir out --slurm partition=cpu"


def mock_slurm(monkeypatch, sbatch):
    scripts = dict(
        sbatch=sbatch,
        sacct='echo "JobID|State|NodeList"; for i in 0 1 2; do echo "7_$i|PREEMPTED|n"; done',
        scancel="echo $1 >> cancelled",
        srun="",
    )
    for name, text in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    submitit.SlurmJob.watcher.clear()


def test_rejected_submission_gives_slurms_message(monkeypatch, assert_rejected):
    mock_slurm(monkeypatch, 'echo "error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1')
    assert_rejected(SWEEP, "QOSMaxSubmitJobPerUserLimit")


def test_runs_are_one_array_and_preempted_jobs_are_reported(monkeypatch, run_cli):
    mock_slurm(monkeypatch, 'cat $1 >> submitted; env > environment; echo "Submitted batch job 7"')
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "9")  # as inside another job
    assert run_cli(SWEEP)[0] == 1
    submitted = Path("submitted").read_text()
    assert submitted.count("#!/bin/bash") == 1
    assert "--array=0-2" in submitted and "--partition=cpu" in submitted
    assert "gpus" not in submitted
    assert "SLURM_CPUS_PER_TASK" not in Path("environment").read_text()
    statuses = [row["status"] for row in read_csv(Path("out/results.csv"))]
    assert len(statuses) == 3 and all("PREEMPTED" in status for status in statuses)


def use_local_cluster():
    module = importlib.import_module("support.slurm")  # as the script process has imported it
    module.CLUSTER = "local"
    module.POLL_SECONDS = 0.1


def test_submitit_runs_the_jobs(start_script):
    flags = "--n_entities 8 --d_model 16 --vocab used --device cpu --epochs 2 --lr 1e-3 1e9"
    script = start_script(f"sweep.py {flags} --out_dir out --slurm", set_up=use_local_cluster)
    assert script.wait()[0] == 1
    finished, diverged = read_csv(Path("out/results.csv"))
    assert finished["status"] == "ok" and finished["step"] == "4"
    assert "diverged" in diverged["status"]
