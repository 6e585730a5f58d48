"""Resuming, interruptions and corrupt run directories."""

import functools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import read_metrics
from torch.testing import assert_close

import model
import probe
import train
from support import runs

# 71 training facts, so 2 steps per epoch
TINY = "train.py --n_entities 8 --d_model 16 --n_relations 50 --device cpu"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def use_one_draw(monkeypatch):
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def assert_same_run(first, second):
    checkpoints = [torch.load(Path(name, "ckpt.pt"), weights_only=True) for name in (first, second)]
    for key in ("model", "optimizer"):
        assert_close(checkpoints[0][key], checkpoints[1][key], rtol=0, atol=0)
    for name in ("metrics.jsonl", "config.json"):
        assert read_files(first)[name] == read_files(second)[name]


@pytest.mark.parametrize("epochs", [0, 5, 10])
def test_resumed_run_is_bit_identical(run_cli, epochs):
    run_cli(f"{TINY} --warmup_steps 30 --epochs 20 --out_dir whole")
    run_cli(f"{TINY} --warmup_steps 30 --epochs {epochs} --out_dir parts")
    assert read_metrics("parts")[-1]["step"] == 2 * epochs == torch.load("parts/ckpt.pt")["step"]
    for _ in range(2):  # the second time, no steps remain
        assert run_cli("train.py --resume --out_dir parts --epochs 20 --device cpu")[0] == 0
        assert_same_run("whole", "parts")


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_run_resumes_to_the_same_result(run_cli, start_script, signal_name):
    command = f"{TINY} --epochs 100 --out_dir"
    script = start_script(f"{command} parts")
    script.wait_until(Path("parts/metrics.jsonl").exists)
    os.kill(script.pid, getattr(signal, signal_name))
    exit_code, stdout, stderr = script.wait()
    assert exit_code != 0 and "Traceback" not in stderr
    if signal_name != "SIGKILL":
        assert "--resume" in stdout
        assert f"step {torch.load('parts/ckpt.pt')['step']}." in stdout
    assert run_cli(f"{command} parts --resume")[0] == run_cli(f"{command} whole")[0] == 0
    assert_same_run("whole", "parts")


def test_resume_hint_quotes_the_directory(run_cli, interrupt_at):
    with interrupt_at(1):
        _, stdout, _ = run_cli([*TINY.split(), "--out_dir", "my run; echo hi"])
    assert "--resume --out_dir 'my run; echo hi'" in stdout


def test_kill_during_a_save_leaves_a_resumable_run(run_cli, monkeypatch):
    run_cli(f"{TINY} --epochs 10 --out_dir whole")
    original_replace = os.replace
    saved_names = []

    def fail_at_eighth_checkpoint(temporary_path, path):
        saved_names.append(path.name)
        if saved_names.count("ckpt.pt") == 15:  # each save has two moves
            temporary_path.write_bytes(temporary_path.read_bytes()[:1000])
            shutil.copytree(path.parent.parent, "parts")  # the directory as SIGKILL would leave it
            raise KeyboardInterrupt
        return original_replace(temporary_path, path)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "SAVE_INTERVAL", -1)
        patch.setattr(os, "replace", fail_at_eighth_checkpoint)
        assert run_cli(f"{TINY} --epochs 10")[0] == 130
    assert torch.load("parts/ckpt.pt")["step"] == 6
    assert run_cli(f"{TINY} --resume --out_dir parts")[0] == 0
    assert_same_run("whole", "parts")


@posix_only
def test_full_disk_keeps_the_finished_run(run_cli, start_script):
    import resource

    run_cli(f"{TINY} --epochs 1 --out_dir run")
    before = read_files("run")
    limit_size = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    script = start_script(f"{TINY} --epochs 2 --out_dir run --resume", set_up=limit_size)
    exit_code, _, stderr = script.wait()
    assert exit_code == 1 and "could not save" in stderr and "Traceback" not in stderr
    assert read_files("run") == before


def test_run_is_never_overwritten(run_cli, assert_rejected):
    for _ in range(2):
        run_cli(f"{TINY} --epochs 2")
    assert sorted(os.listdir("runs")) == ["001", "002"]
    assert run_cli("probe.py")[1].startswith(str(Path("runs/002")))
    before = read_files("runs/001")
    assert_rejected(f"{TINY} --out_dir runs/001", "--resume")
    assert_rejected(f"{TINY} --out_dir runs/001 --resume --lr 0.5", "--lr")
    assert_rejected(f"{TINY} --out_dir runs/001 --resume --epochs 1", "cannot shorten")
    assert read_files("runs/001") == before


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "name, corrupt, cause",
    [
        ("ckpt.pt", lambda b: b[: len(b) // 2], "ckpt.pt is corrupt"),
        ("ckpt.pt", lambda b: b"", "ckpt.pt is corrupt"),
        ("ckpt.pt", flip_middle_bit, "ckpt.pt is corrupt"),
        ("config.json", lambda b: b[:40], "config.json is corrupt"),
        ("config.json", lambda b: b"[]", "config.json is corrupt"),
        ("config.json", lambda b: b.replace(b'"format": 4', b'"format": 99'), "format 99"),
        ("config.json", lambda b: b.replace(b'"seed": 0', b'"seed": 1'), "other data"),
        ("config.json", lambda b: b.replace(b'"seed": 0', b'"seed": "x"'), "seed"),
    ],
)
def test_corrupt_run_is_rejected_and_unchanged(run_cli, assert_rejected, name, corrupt, cause):
    run_cli(f"{TINY} --epochs 1 --n_relations 1000 --out_dir run")
    path = Path("run", name)
    path.write_bytes(corrupt(path.read_bytes()))
    before = read_files("run")
    assert_rejected("probe.py run", cause)
    assert_rejected("train.py --resume --out_dir run", cause)
    assert read_files("run") == before


def test_run_without_its_checkpoint_is_not_restarted(run_cli, assert_rejected):
    run_cli(f"{TINY} --epochs 1 --out_dir run")
    Path("run/ckpt.pt").unlink()
    assert_rejected("train.py --resume --out_dir run", "ckpt.pt is missing")


def test_config_edited_to_another_model_is_rejected(run_cli, assert_rejected):
    run_cli(f"{TINY} --epochs 1 --out_dir run")
    path = Path("run/config.json")
    path.write_text(path.read_text().replace('"n_heads": 1', '"n_heads": 2'))
    assert_rejected("train.py --resume --out_dir run", "n_heads was 1")


def extend_blocks(monkeypatch, modify_block):
    original_init = model.Block.__init__

    def init_block(self, *args, **options):
        original_init(self, *args, **options)
        modify_block(self)

    monkeypatch.setattr(model.Block, "__init__", init_block)


@pytest.mark.parametrize(
    "layer", [torch.nn.Linear(16, 16), torch.nn.Tanh()], ids=["shape", "function"]
)
def test_changed_model_is_rejected(run_cli, assert_rejected, monkeypatch, layer):
    run_cli(f"{TINY} --lr 0.1 --epochs 9 --out_dir run")
    extend_blocks(monkeypatch, lambda block: block.mlp.append(layer))
    for command in ("probe.py run", "train.py --resume --out_dir run"):
        assert_rejected(command, "the model has changed")


def test_fork_with_dropout_and_an_unused_parameter_resumes_exactly(run_cli, monkeypatch):
    def modify_block(block):
        block.mlp.append(torch.nn.Dropout(0.3))
        block.unused = torch.nn.Linear(2, 2)

    extend_blocks(monkeypatch, modify_block)
    run_cli(f"{TINY} --epochs 8 --out_dir whole")
    run_cli(f"{TINY} --epochs 4 --out_dir parts")
    run_cli(f"{TINY} --epochs 8 --out_dir parts --resume")
    assert_same_run("whole", "parts")


def test_fork_with_another_optimizer_resumes_exactly(run_cli, assert_rejected, monkeypatch):
    original_build = train.build

    def build(config, task):
        gpt, _ = original_build(config, task)
        return gpt, torch.optim.SGD(gpt.parameters(), momentum=0.9)

    with monkeypatch.context() as patch:
        patch.setattr(train, "build", build)
        run_cli(f"{TINY} --lr 0.1 --epochs 6 --out_dir whole")
        run_cli(f"{TINY} --lr 0.1 --epochs 3 --out_dir parts")
        run_cli("train.py --epochs 6 --out_dir parts --resume --device cpu")
    assert_same_run("whole", "parts")
    assert_rejected("train.py --resume --out_dir parts", "the optimizer was SGD")


def test_optimizer_state_follows_parameter_names_not_their_order(run_cli, monkeypatch):
    run_cli(f"{TINY} --epochs 6 --out_dir whole")
    run_cli(f"{TINY} --epochs 3 --out_dir parts")

    def reverse_modules(block):
        block._modules = dict(reversed(block._modules.items()))

    extend_blocks(monkeypatch, reverse_modules)
    assert run_cli(f"{TINY} --epochs 6 --out_dir parts --resume")[0] == 0
    assert_same_run("whole", "parts")


def test_model_type_selects_the_class(run_cli, assert_rejected, monkeypatch):
    forked_class = type("ForkedGPT", (model.GPT,), {})
    monkeypatch.setattr(train, "GPT", forked_class)
    run_cli(f"{TINY} --epochs 1 --out_dir run")
    assert_rejected("probe.py run", "model_type ForkedGPT")
    monkeypatch.setattr(model, "ForkedGPT", forked_class, raising=False)
    assert type(probe.load("run").model) is forked_class


def test_config_saved_by_a_windows_editor_opens(run_cli):
    run_cli(f"{TINY} --epochs 1 --out_dir run")
    expected = run_cli("probe.py run")
    path = Path("run/config.json")
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run_cli("probe.py run") == expected


@pytest.mark.cuda
def test_run_moves_between_cuda_and_cpu(run_cli):
    for index, device in enumerate(["cuda", "cpu --resume", "cuda --resume"], start=1):
        assert run_cli(f"{TINY} --out_dir run --epochs {3 * index} --device {device}")[0] == 0
        checkpoint = torch.load("run/ckpt.pt", weights_only=True)
        state = checkpoint["optimizer"]["embedding"]
        assert checkpoint["model"]["embedding"].is_cpu and state["exp_avg"].is_cpu
        assert state["step"] == checkpoint["step"] == 6 * index
    assert run_cli("probe.py run")[0] == 0
