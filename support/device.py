"""Device selection, mixed precision, and the machine's core and memory limits."""

import ctypes
import functools
import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from support.cli import UserError, print_once

type Batch = tuple[Tensor, ...]

DEVICES = ("auto", "cpu", "cuda", "mps")
DEVICE_HELP = "auto: CUDA if available; mps: an Apple GPU, which is untested"
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_gpu_error(name: str) -> str:
    """Return why the device type `name` is unusable, or an empty string."""
    if str(torch.accelerator.current_accelerator(check_available=True)) != name:
        return f"PyTorch finds no {name.upper()} GPU"
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count():
        return "torchrun's --nproc_per_node exceeds the number of GPUs"
    if name == "cuda":
        architectures = re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))  # as in sm_90a
        minimum = min(map(int, architectures), default=0) / 10
        capability = float("{}.{}".format(*torch.cuda.get_device_capability()))
        if capability < minimum:
            return f"the GPU has compute capability {capability}, and PyTorch needs {minimum}"
    return ""


def select_device(name: str) -> torch.device:
    if torch.get_num_threads() > get_core_count():  # PyTorch ignores a container's CPU quota
        torch.set_num_threads(get_core_count())
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans again for each sequence length
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu_type = name.replace("auto", "cuda")
    error = get_gpu_error(gpu_type)
    if error and name != "auto":
        raise UserError(f"--device {name}: {error}; use --device cpu")
    if error:
        print_once(f"Using the CPU: {error}.", file=sys.stderr)
    return torch.device("cpu" if error else gpu_type)


def read_cgroup_limit(controller: str, *filenames: str) -> float:
    """Return the lowest limit of this process's control group and its ancestors.

    cgroup v2 has one hierarchy, and v1 has one per controller. Two numbers are quota and period.
    """
    limits = [math.inf]
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        hierarchy = CGROUP_ROOT / (controller if controllers else "")
        for ancestor in (Path(group), *Path(group).parents):
            paths = [hierarchy / ancestor.relative_to("/") / name for name in filenames]
            values = " ".join(path.read_text() for path in paths if path.exists()).split()
            if values and values[0].isdigit():  # "max" and -1 mean no limit
                quota, period, *_ = [*values, "1"]
                limits.append(int(quota) / int(period))
    return min(limits)


@functools.cache
def get_core_count() -> int:
    quota = read_cgroup_limit("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return math.ceil(min(os.process_cpu_count() or 1, quota))


def get_memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":  # no os.sysconf
        return math.inf
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(installed, read_cgroup_limit("memory", "memory.max", "memory.limit_in_bytes"))


def require_compiler(device: torch.device) -> None:
    """torch.compile needs a C++ compiler on a CPU, and Triton needs a C compiler on a GPU."""
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    name = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", default)
    if not shutil.which(name):
        raise UserError(f"--compile cannot find {name}; install a C++ compiler, or omit --compile")


def disable_malloc_trim() -> None:
    """Stop glibc from returning large freed blocks to the OS. Faulting them in again at every
    training step costs up to a third of the step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


def create_autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only if the device has bfloat16 instructions."""
    if device.type == "cuda":
        enabled = enabled and torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # an Apple CPU lacks these too, so its GPU trains in float32
        enabled = enabled and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


@contextmanager
def use_single_thread(enabled: bool) -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if enabled else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
