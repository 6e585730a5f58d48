"""A run directory: config.json, metrics.jsonl and ckpt.pt.

ckpt.pt holds the run's whole state. The three files are replaced only when all are written, so a
run that is killed at any moment can be resumed.
"""

import json
import math
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from tqdm import tqdm

from support import checkpoints, files, migrations, parallel
from support.cli import BaseConfig, Flags, UserError, flag
from support.device import DEVICE_HELP, DEVICES, Batch, require_compiler, select_device
from support.migrations import FORMAT
from support.tables import Row

SAVE_INTERVAL = 5.0  # seconds, per 10 MB of parameters
MAX_LOSS = 1e4  # a uniform prediction has a loss of about 9
STATE_FILES = ("config.json", "metrics.jsonl", "ckpt.pt")  # all other files are derived from these
RESUMABLE_STATES = ("finished", "unfinished")  # the third state is "diverged"


class RunConfig(BaseConfig):
    """The flags that say where and how a run executes. They are not saved in config.json."""

    script: ClassVar[str]
    outputs: ClassVar[Sequence[str]]  # the files that the script writes besides STATE_FILES
    device: str = flag("auto", DEVICE_HELP, choices=DEVICES)
    cuda_graph: bool = flag(
        False,
        "on CUDA, --compile with CUDA graphs; untested, and ignored with torchrun or --accumulate",
    )
    compile: bool = flag(False, "pass the loss through torch.compile; untested on CUDA")
    out_dir: str = flag("", "the run directory (default: a new one under runs/)")
    resume: bool = flag(False, "continue the run in --out_dir, or else the newest")

    def get_defaults(self, flags: Flags) -> Flags:
        """With resume, the defaults are the saved run's flags."""
        if not flags.get("resume"):
            return super().get_defaults(flags)
        run_directory = find_run(flags.get("out_dir", ""), self.script, RESUMABLE_STATES)
        saved = read_flags(run_directory, self.script, self)
        version = read_config_json(run_directory).get("last_version")
        if version:
            raise UserError(
                f"the corpus of {run_directory} was replaced; version {version} can resume it"
            )
        if flags.get("preset") != saved.get("preset"):
            # Apply this other preset, so that lock_run_directory rejects any value that it changes.
            preset = self.presets.get(flags.get("preset", ""), {})
            saved |= {name: preset[name] for name in preset if not self.may_change(name)}
        return saved | {"out_dir": str(run_directory)}

    def may_change(self, name: str) -> bool:
        return name == "preset" or self.__dataclass_fields__[name].metadata["may_change"]

    def get_fit_options(self) -> Flags:
        """Return the keyword arguments of train.fit that this config sets."""
        names = ("amp", "cuda_graph", "compile", "accumulate")
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def get_saved_flags(self) -> Flags:
        unsaved = RunConfig.__dataclass_fields__
        return {name: value for name, value in asdict(self).items() if name not in unsaved}

    def to_json(self) -> bytes:
        content = {"format": FORMAT, "script": self.script} | self.get_saved_flags()
        return (json.dumps(content, indent=2) + "\n").encode()


class DivergenceError(UserError):
    pass


def read_config_json(run_directory: Path) -> Flags:
    with files.report_corruption(run_directory / "config.json") as path:
        saved = migrations.migrate_config(json.loads(path.read_bytes()))
        if saved["format"] not in range(1, FORMAT + 1):
            raise UserError(f"{path} has format {saved['format']}; this code reads 1 to {FORMAT}")
        return saved


def read_flags(run_directory: Path, script: str, config_class: Any) -> Flags:
    """Return the values that a run of script saved for the fields of config_class."""
    saved = read_config_json(run_directory)
    if saved["script"] != script:
        raise UserError(f"{run_directory} is a run of {saved['script']}.py, not of {script}.py")
    return {field.name: saved[field.name] for field in fields(config_class) if field.name in saved}


def load_config(run_directory: Path, script: str, config_class: Any) -> Any:
    """Return a saved run's config. Every field is passed, so no preset applies."""
    flags = asdict(config_class()) | read_flags(run_directory, script, config_class)
    return config_class(**flags | {"preset": ""})


def read_metrics(run_directory: Path) -> list[Row]:
    with files.report_corruption(run_directory / "metrics.jsonl") as path:
        return [json.loads(line) for line in path.read_bytes().splitlines()]


def find_run(name: str, script: str, states: Sequence[str] = ("finished",)) -> Path:
    """Return the named directory, or else script's newest run under runs/ in one of states."""
    if name:
        return Path(name).expanduser()
    config_paths = filter(Path.exists, files.RUNS_ROOT.glob("*/config.json"))
    for config_path in sorted(config_paths, key=os.path.getmtime, reverse=True):
        run_directory = config_path.parent
        try:
            is_script = read_config_json(run_directory)["script"] == script
            if is_script and files.read_manifest(run_directory)["state"] in states:
                checkpoints.verify_archive(run_directory / "ckpt.pt")
                return run_directory
        except (UserError, OSError) as error:
            print(f"Skipped a run: {error}", file=sys.stderr)
    raise UserError(
        f"there is no run of {script}.py under runs/ that is {' or '.join(states)}; "
        "train one, or name its directory"
    )


def lock_run_directory(config: RunConfig) -> AbstractContextManager[Path]:
    if config.compile:
        require_compiler(select_device(config.device))
    outputs = (*STATE_FILES, *config.outputs)
    if not config.resume:
        advice = "add --resume or choose another --out_dir"
        return files.lock_output_directory(config.out_dir, config.script, outputs, advice)

    run_directory = find_run(config.out_dir, config.script, RESUMABLE_STATES)
    for name, saved in read_flags(run_directory, config.script, config).items():
        if getattr(config, name) != saved and not config.may_change(name):
            raise UserError(f"{run_directory} has --{name} {saved!r}, which --resume cannot change")
    return files.lock_output_directory(run_directory, config.script, outputs)


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Make SIGINT and SIGTERM set an event, so that a loop can finish its step and save."""
    interrupted = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, lambda *_: interrupted.set())
                stack.callback(signal.signal, number, previous_handler)
        yield interrupted


def check_loss(model: Any, batch: Batch, when: str, lr_flag: str = "--lr") -> float:
    """Return the model's loss on batch, or raise DivergenceError."""
    loss = checkpoints.evaluate_loss(model, batch)
    if not loss < MAX_LOSS:  # or NaN
        raise DivergenceError(f"training diverged: loss={loss:.3g} at {when}; reduce {lr_flag}")
    return loss


def get_eval_steps(total_steps: int, interval_count: int, min_interval: int = 1) -> set[int]:
    """Return evenly spaced steps from 0 to total_steps, at least min_interval apart."""
    interval_count = max(1, min(interval_count, total_steps // min_interval))
    return {total_steps * index // interval_count for index in range(interval_count + 1)}


class Run:
    """A context manager that locks a run directory and, with config.resume, loads its checkpoint.

    sample is the batch whose loss is logged. checksums[0] identifies the training data in the
    checkpoint; a resumed run must have saved one of checksums.
    """

    def __init__(
        self,
        config: Any,
        model: Any,
        optimizer: Any,
        total_steps: int,
        sample: Batch,
        *checksums: int,
    ) -> None:
        self.config = config
        self.model = model
        self.optimizer = optimizer
        self.total_steps = total_steps
        self.sample = sample
        self.checksums = checksums
        self.start_step = 0
        self.has_saved = False
        self.history: list[tuple[Any, ...]] = []  # each row, and any tensors logged with it

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            is_writer = parallel.get_rank() == 0
            directory = stack.enter_context(lock_run_directory(self.config)) if is_writer else None
            self.directory: Path = parallel.broadcast_object(directory)
            if self.config.resume:
                self.load_checkpoint()
            was_finished = files.read_manifest(self.directory)["state"] == "finished"
            is_current = was_finished and self.start_step == self.total_steps
            self.stale_results = set() if is_current else self.list_result_versions()
            self.schedule_save()
            self.lock = stack.pop_all()
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        with self.lock:
            if self.has_saved and error_type is DivergenceError:
                files.update_manifest(self.directory, state="diverged")
            if self.has_saved and not error_type:
                # Remove what describes earlier weights, such as probe.py's figures.
                current = self.list_result_versions() - self.stale_results
                files.remove_results(
                    self.directory, keep=[*STATE_FILES, *(name for name, *_ in current)]
                )
                files.update_manifest(self.directory, state="finished")

    def list_result_versions(self) -> set[tuple[str, int, int]]:
        paths = [self.directory / name for name in files.read_manifest(self.directory)["files"]]
        return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    def load_checkpoint(self) -> None:
        with checkpoints.open_checkpoint(self.directory / "ckpt.pt", self.checksums) as checkpoint:
            checkpoints.load_weights(self.model, checkpoint)
            checkpoints.load_optimizer_state(self.optimizer, self.model, checkpoint)
            checkpoints.load_rng_state(self.model, checkpoint)
            self.start_step = checkpoint["step"]
            history = checkpoint["history"]  # start_step is evaluated again
            self.history = [entry for entry in history if entry[0]["step"] < self.start_step]
        if parallel.broadcast_object(self.start_step) != self.start_step:
            raise UserError(f"to resume, every machine must see the same {self.directory}")
        if self.start_step > self.total_steps:
            raise UserError(
                f"{self.directory} has already trained for {self.start_step} steps, and "
                f"these flags ask for {self.total_steps}; --resume cannot shorten a run"
            )

    @property
    def rows(self) -> list[Row]:
        return [entry[0] for entry in self.history]

    def log_metrics(self, step: int, metrics: Row, *tensors: torch.Tensor) -> None:
        """Record step, loss and metrics for metrics.jsonl, and tensors for the checkpoint."""
        loss = check_loss(self.model, self.sample, f"step {step}")
        row = {"step": step, "loss": loss} | metrics
        line = json.dumps(row, default=lambda value: value.tolist())  # for tensors and arrays
        copies = [tensor.detach().cpu().clone() for tensor in tensors]
        self.history.append((json.loads(line), *copies))

    def schedule_save(self) -> None:
        byte_count = sum(parameter.nbytes for parameter in self.model.parameters())
        self.next_save_time = time.monotonic() + SAVE_INTERVAL * math.ceil(byte_count / 1e7)

    def should_save_checkpoint(self, step: int) -> bool:
        is_due = time.monotonic() > self.next_save_time
        return step in (0, self.total_steps) or is_due

    def save_checkpoint(self, step: int, directory: Path | None = None) -> None:
        check_loss(self.model, self.sample, f"step {step}")  # never save a diverged model
        if parallel.get_rank():
            return
        state = checkpoints.get_optimizer_state(self.optimizer, self.model)
        state |= dict(step=step, history=self.history, checksum=self.checksums[0])
        lines = [json.dumps(row) + "\n" for row in self.rows]
        with files.stage_results(directory or self.directory, state="unfinished") as staging:
            checkpoints.save_checkpoint(staging / "ckpt.pt", self.model, self.sample, **state)
            files.write_result(staging / "config.json", self.config.to_json())
            files.write_result(staging / "metrics.jsonl", "".join(lines).encode())
        self.has_saved = True
        self.schedule_save()

    def save_snapshot(self, step: int) -> None:
        """Keep the present state as a run directory of its own, inside this one."""
        if not parallel.get_rank():
            path = self.directory / f"step_{step}"
            with files.lock_output_directory(path, self.config.script, STATE_FILES):
                self.save_checkpoint(step, path)

    def stop_if_interrupted(self, step: int) -> None:
        """After SIGINT or SIGTERM, save a checkpoint and raise KeyboardInterrupt."""
        if parallel.broadcast_object(self.interrupted.is_set()):
            self.save_checkpoint(step)
            parallel.broadcast_object(None)  # the other ranks wait for the save
            out_dir = shlex.quote(str(self.directory))
            tqdm.write(f"Saved at step {step}. To continue, add: --resume --out_dir {out_dir}")
            raise KeyboardInterrupt

    def track_progress(self, steps: Iterable[int], metric: str, visible: bool) -> Iterator[int]:
        """Yield steps, with a progress bar that shows metric. Stop between two if interrupted."""
        visible = visible and not parallel.get_rank()
        if self.config.resume and visible:
            print(f"Resuming {self.directory} from step {self.start_step:,}")
        bar = tqdm(
            initial=self.start_step, total=self.total_steps, unit="step", disable=not visible
        )
        with defer_interrupts() as self.interrupted, bar:
            for step in steps:
                bar.update(step - bar.n)
                yield step
                self.stop_if_interrupted(step)
                if self.history:
                    bar.set_postfix({metric: self.history[-1][0].get(metric)}, refresh=False)

    def iterate_eval_steps(
        self, steps: Iterable[int], eval_steps: Container[int], metric: str, visible: bool
    ) -> Iterator[int]:
        """The loop of train.train, for the other scripts: run all steps and save checkpoints, but
        yield only eval_steps, with the model in eval mode."""
        for step in self.track_progress(steps, metric, visible):
            if step in eval_steps:
                self.model.eval()
                yield step
                self.model.train()
            if self.should_save_checkpoint(step):
                self.save_checkpoint(step)
