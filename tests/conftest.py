import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from helpers import ROOT, mock_figures

from support import cli, jobs, optimizers

os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist fills the cores with processes
torch.set_num_threads(1)
gc.set_threshold(200_000)  # as in cli.run_script
# A shell starts background jobs with SIGINT ignored, and child processes inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Child processes start with the libraries imported, which saves several seconds each.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
PROCESS_CONTEXT.set_forkserver_preload(["torch._dynamo"])


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_install.py")  # the slowest start first
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def mock_axes(request, monkeypatch):
    """Replace every panel by one mock, unless the test has the `renders` marker."""
    if request.node.get_closest_marker("renders"):
        return None
    return mock_figures(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def run_jobs_in_process(request, monkeypatch):
    """Run jobs in the test's process, unless the test has the `workers` marker."""

    def run_in_process(function, job_list, worker_count):
        return ((job, jobs.run_job(function, job)) for job in job_list)

    if request.node.get_closest_marker("workers"):
        monkeypatch.setattr(multiprocessing, "get_context", lambda _=None: PROCESS_CONTEXT)
    else:
        monkeypatch.setattr(jobs, "run_in_workers", run_in_process)


def split_command(command):
    return command.split() if isinstance(command, str) else list(command)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs a script's main in this process, and returns
    (exit code, stdout, stderr). Monkeypatched module attributes apply to it."""

    def run_command(command):
        arguments = split_command(command)
        monkeypatch.setattr(sys, "argv", arguments)
        capsys.readouterr()
        cli.print_once.cache_clear()
        exit_code = 0
        try:
            cli.run_script(importlib.import_module(Path(arguments[0]).stem).main)
        except SystemExit as error:
            exit_code = error.code
        return exit_code, *capsys.readouterr()

    return run_command


@pytest.fixture
def assert_rejected(run_cli):
    """Return a function that asserts that a command exits 2 with one line that contains cause."""

    def check_command(command, cause):
        exit_code, _, stderr = run_cli(command)
        assert exit_code == 2 and len(stderr.splitlines()) == 1 and cause in stderr, stderr

    return check_command


@pytest.fixture
def interrupt_at(monkeypatch):
    """Return a context manager in which SIGINT arrives during a given training step."""
    make_lr_schedule = optimizers.make_lr_schedule

    @contextmanager
    def patch_schedule(interrupt_step):
        def make_interrupting_schedule(*args, **options):
            def get_lr(step):
                if step == interrupt_step:
                    signal.raise_signal(signal.SIGINT)
                return make_lr_schedule(*args, **options)(step)

            return get_lr

        with monkeypatch.context() as patch:
            patch.setattr(optimizers, "make_lr_schedule", make_interrupting_schedule)
            yield

    return patch_schedule


def run_scripts(commands, source_directory, working_directory, log_path, set_up):
    """The body of a ScriptProcess."""
    os.chdir(working_directory)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log_path.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, module in list(sys.modules.items()):  # import them again, from source_directory
        path = Path(vars(module).get("__file__") or "/")
        if ROOT in (path.parent, path.parent.parent):
            del sys.modules[name]
    sys.path.insert(0, str(source_directory))
    if sys.platform == "linux":
        fork_context = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda _=None: fork_context
    mock_figures()
    if set_up:
        set_up()
    for script, *flags in commands:
        sys.argv = [script, *flags]
        runpy.run_path(str(source_directory / script), run_name="__main__")


class ScriptProcess:
    def __init__(self, commands, source_directory, log_path, set_up):
        self.log_path = log_path
        args = (commands, Path(source_directory).resolve(), Path.cwd(), log_path, set_up)
        self.process = PROCESS_CONTEXT.Process(target=run_scripts, args=args)
        self.process.start()
        self.pid = self.process.pid

    def wait_until(self, condition):
        """Return when condition() is true or the process has ended."""
        while self.process.is_alive() and not condition():
            self.process.join(0.005)

    def wait(self, timeout=120):
        """Return (exit code, stdout, stderr)."""
        self.process.join(timeout)
        assert self.process.exitcode is not None, f"still running after {timeout} s"
        paths = [self.log_path.with_suffix(suffix) for suffix in (".out", ".err")]
        return self.process.exitcode, *(path.read_text(errors="replace") for path in paths)


@pytest.fixture
def start_script(tmp_path_factory):
    """Return a function that runs commands, one after another, in a new process.
    set_up is a picklable function to call in it first."""
    scripts = []

    def start_process(*commands, source_directory=ROOT, set_up=None):
        log_path = tmp_path_factory.mktemp("process") / "log"
        commands = [split_command(command) for command in commands]
        scripts.append(ScriptProcess(commands, source_directory, log_path, set_up))
        return scripts[-1]

    yield start_process
    for script in scripts:
        script.process.kill()
        script.process.join()
