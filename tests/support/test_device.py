"""Containers, old GPUs and missing compilers, each mocked as its documentation describes it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from support import device, jobs

CPU = torch.device("cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    "groups, limits",
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "900000000"}),
        (
            "0::/pod/box",  # a parent's limit applies to its children
            {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}
            | {"pod/memory.max": "900000000", "pod/box/memory.max": "max"},
        ),
        (
            "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a\n0::/",  # v1, with the group as the root
            {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}
            | {"memory/memory.limit_in_bytes": "900000000"},
        ),
    ],
)
def test_container_limits_bound_cores_memory_and_workers(monkeypatch, groups, limits):
    for name, text in (limits | {"groups": groups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(device, "PROCESS_CGROUPS", Path("groups"))
    monkeypatch.setattr(device, "CGROUP_ROOT", Path())
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert device.get_core_count.__wrapped__() == 2
    assert device.get_memory_bytes(CPU) == 9e8
    assert jobs.get_default_worker_count(CPU) == 1


def mock_accelerator(monkeypatch, name):
    def current_accelerator(check_available):
        assert check_available
        return name and torch.device(name)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: name == "cuda")


def test_apple_gpu_is_used_on_request(monkeypatch, assert_rejected):
    mock_accelerator(monkeypatch, "mps")
    assert device.select_device("mps").type == "mps"
    assert device.select_device("auto") == CPU
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert_rejected("train.py --device mps", "exceeds the number of GPUs")


@pytest.mark.parametrize("script", ["train", "relations", "erd", "llm_probe", "arc", "probe"])
def test_wait_policy_is_set_before_torch_loads(script):
    code = f"""import os, sys
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            sys.exit(os.environ["OMP_WAIT_POLICY"])
sys.meta_path.insert(0, Finder())
import {script}"""
    environment = {name: os.environ[name] for name in os.environ if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", code]
    assert (
        subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).stderr.strip()
        == b"PASSIVE"
    )


def test_unsupported_gpu_is_rejected_or_skipped(monkeypatch, capsys, assert_rejected):
    mock_accelerator(monkeypatch, "cuda")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert device.select_device("auto").type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (6, 1))
    assert_rejected("train.py --device cuda", "capability 6.1")
    assert device.select_device("auto") == device.select_device("auto") == CPU
    assert capsys.readouterr().err.count("Using the CPU") == 1


@pytest.mark.parametrize("command", ["train.py", "sweep.py --seed 0"])
def test_missing_gpu_is_rejected(monkeypatch, assert_rejected, command):
    mock_accelerator(monkeypatch, None)
    assert_rejected(f"{command} --device cuda", "no CUDA GPU")
    assert not os.listdir()


def test_missing_compiler_is_rejected(monkeypatch, assert_rejected):
    monkeypatch.setenv("CXX", "none")
    assert_rejected("train.py --compile --device cpu", "C++ compiler")
    assert not os.listdir()
