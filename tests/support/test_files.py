"""Ownership of output directories, stale results, and the choice of the newest run."""

import errno
import os
import random
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import FIXTURES, make_arc_task, read_json, read_metrics, save_tiny_lm, write_json

import data
import probe
from support import files, runs
from support.cli import UserError

SMALL = "--n_entities 6 --d_model 8 --vocab used --device cpu"  # one step per epoch
TRAIN = f"train.py {SMALL} --epochs 2"
SWEEP = f"sweep.py {SMALL} --epochs 2"
RELATIONS = "relations.py --corpus paper --n_eval 2 --n_graphs 9 --n_templates 1"
RELATIONS += " --d_model 8 --n_layers 1 --finetune_steps 3"
SOLVE = "arc.py solve --tasks task.json --ttt_steps 0 --votes 1 --copies 1 --device cpu"
SOLVE_WITH_FIXTURE = f"{SOLVE} --run {FIXTURES}/format_1/arc"


@pytest.fixture(autouse=True)
def use_small_inputs(monkeypatch):
    monkeypatch.setattr(data, "IN_CONTEXT", 10)
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    write_json("task.json", make_arc_task(0))


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_step(run_directory):
    return torch.load(Path(run_directory, "ckpt.pt"))["step"]


def list_visible_files(directory):
    return {path.name for path in Path(directory).glob("[!.]*")}


@pytest.mark.parametrize(
    "command, name",
    [
        (SWEEP, "results.csv"),
        (SWEEP, "final.png"),
        (TRAIN, "metrics.jsonl"),
        (TRAIN, "config.json"),
        (TRAIN, "dynamics.png"),
        (RELATIONS, "summary.json"),
        ("erd.py", "geometry.png"),
        (SOLVE_WITH_FIXTURE, "submission.json"),
        ("llm_probe.py --model tiny", "layers.png"),
    ],
    ids=lambda text: text.split()[0],
)
def test_users_file_is_never_replaced(assert_rejected, command, name):
    if "tiny" in command:
        save_tiny_lm("tiny")
    write_json(f"mine/{name}", {"lr": 1})
    before = read_all_files()
    assert_rejected(f"{command} --out_dir mine", name)
    assert read_all_files() == before


def test_directory_has_one_owner(run_cli, assert_rejected):
    run_cli(f"{TRAIN} --out_dir run")
    Path("run/pca.png").write_text("mine")
    before = read_all_files()
    assert_rejected("probe.py run", "pca.png")
    assert_rejected(f"{SWEEP} --out_dir run", "results of `train`")
    with pytest.raises(UserError, match="not in the manifest"):  # as for a fork's new figure
        files.write_result(Path("run/pca.png"), b"")
    assert read_all_files() == before
    assert run_cli("train.py --resume --out_dir run --epochs 3")[0] == 0
    assert Path("run/pca.png").read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_second_writer_is_rejected_and_kill_releases_the_lock(
    run_cli, assert_rejected, start_script
):
    script = start_script(f"train.py {SMALL} --epochs 1000000 --out_dir run")
    script.wait_until(Path("run/ckpt.pt").exists)
    os.kill(script.pid, signal.SIGSTOP)
    before = read_all_files()
    for command in ("train.py --resume --out_dir run", "probe.py run"):
        assert_rejected(command, "another command")
    assert read_all_files() == before
    os.kill(script.pid, signal.SIGKILL)
    script.wait()
    assert run_cli("train.py --resume --out_dir run --epochs 5")[0] == 0
    assert [row["step"] for row in read_metrics("run")] == [0, 5]
    with files.lock_output_directory("swept", "sweep", ()):
        assert "another command" in run_cli(f"{SWEEP} --out_dir swept")[2]


def test_results_are_removed_only_when_a_longer_run_finishes(run_cli, interrupt_at, monkeypatch):
    run_cli(f"{TRAIN} --out_dir run")
    run_cli("probe.py run")
    run_cli("train.py --resume --out_dir run")
    assert Path("run/interventions.json").exists()
    run_cli("train.py --resume --out_dir run --epochs 3")
    assert list_visible_files("run") == {*runs.STATE_FILES, "dynamics.png"}

    monkeypatch.setattr(data, "IN_CONTEXT", 900)  # the fixture's checksum depends on it
    shutil.copytree(FIXTURES / "format_1/relations", "old")
    Path("old/pca.png").write_text("mine")
    before = list_visible_files("old")
    with interrupt_at(5):
        assert run_cli("relations.py --resume --out_dir old --epochs 9")[0] == 130
    assert list_visible_files("old") == before
    assert run_cli("relations.py ask --run old Who?")[0] == 0
    files.write_result(Path("old/ladder.png"), b"as an earlier version drew it")
    monkeypatch.setattr("relations.check_answers", lambda _, prompts, *__: torch.ones(len(prompts)))
    assert run_cli("relations.py --resume --out_dir old --epochs 9")[0] == 0
    assert "ladder.png" not in list_visible_files("old")


def test_copy_without_hidden_files_resumes_like_the_original(run_cli):
    run_cli(f"{TRAIN} --out_dir run")
    run_cli("probe.py run")
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    assert run_cli("probe.py copy")[0] == 0
    assert run_cli("train.py --resume --out_dir copy --epochs 3")[0] == 0
    assert list_visible_files("copy") == {*runs.STATE_FILES, "dynamics.png"}


def test_replace_waits_for_a_viewer_to_close_the_file(monkeypatch):
    replace = mock.Mock(wraps=os.replace, side_effect=[PermissionError] * 3 + [mock.DEFAULT])
    monkeypatch.setattr(os, "replace", replace)
    files.write_result(Path("a.png"), b"new")
    assert Path("a.png").read_bytes() == b"new"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
def test_lock_works_without_flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    for _ in range(2):
        with (
            files.lock_output_directory("out", "sweep", ()),
            pytest.raises(UserError, match="another"),
        ):
            files.acquire_lock(Path("out", files.LOCK), blocking=False)


def test_interrupt_stops_fine_tuning(run_cli, interrupt_at):
    with interrupt_at(2):  # pre-training has one step
        exit_code, stdout, _ = run_cli(f"{RELATIONS} --finetune_steps 1000000 --out_dir run")
    assert exit_code == 130 and "Saved at step 1." in stdout


def test_newest_run_is_finished_intact_and_of_the_same_script(run_cli, interrupt_at):
    shutil.copytree(FIXTURES / "format_1/train", "runs/old")
    assert run_cli("probe.py")[1].startswith(str(Path("runs/old")))
    run_cli(TRAIN)
    run_cli(TRAIN)
    Path("runs/002/ckpt.pt").write_text("x")
    with interrupt_at(1):
        run_cli(TRAIN)
    assert run_cli(f"{TRAIN} --lr 1e9")[0] == 2
    Path("runs/cut").mkdir()
    Path("runs/cut/config.json").write_text('{"for')
    exit_code, stdout, stderr = run_cli("probe.py")
    assert exit_code == 0 and stdout.startswith(str(Path("runs/001")))
    assert "cut" in stderr and "002" in stderr and len(stderr.splitlines()) == 2
    assert "(diverged)" in run_cli("probe.py runs/004")[1]
    assert f"Resuming {Path('runs/003')}" in run_cli("train.py --resume")[1]

    shutil.copytree(FIXTURES / "format_3/arc", "runs/arc", copy_function=shutil.copy)
    shutil.copytree(FIXTURES / "format_1/erd", "runs/erd", copy_function=shutil.copy)
    assert f"of {Path('runs/arc')}" in run_cli(SOLVE)[1]
    shutil.rmtree("runs/arc")
    assert "of the shipped weights" in run_cli(SOLVE)[1]
    run_cli(f"{RELATIONS} --out_dir runs/words")
    assert "words" in run_cli("relations.py ask Bade")[2]


def test_divergence_in_fine_tuning_saves_no_model(run_cli):
    exit_code, _, stderr = run_cli(f"{RELATIONS} --finetune_lr 1e6 --out_dir run")
    assert exit_code == 2 and "diverged" in stderr and "--finetune_lr" in stderr
    assert not Path("run/finetuned.pt").exists()


def test_empty_prompt_and_deeply_nested_json_are_rejected(assert_rejected, monkeypatch):
    monkeypatch.setattr(data, "IN_CONTEXT", 900)
    assert_rejected(["relations.py", "ask", "--run", f"{FIXTURES}/format_1/relations", ""], "empty")
    Path("task.json").write_text("[" * 100_000)
    assert_rejected(SOLVE_WITH_FIXTURE, "task.json")


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_invariants_hold_for_any_sequence_of_commands(run_cli, monkeypatch, seed):
    """Users' files are unchanged, a failed command removes nothing, a finished run has no figure of
    other weights, and the newest run is complete. A kill or a full disk stops some write."""
    rng = random.Random(seed)
    names = ["notes.txt", "pca.png", "summary.json", "results.csv", "ckpt.pt.partial", "lens.png"]
    user_files = {}
    figure_steps = {}
    writes_until_failure = 0
    original_write = files.write_atomically

    def write_atomically(path, content):
        nonlocal writes_until_failure
        writes_until_failure -= 1
        if writes_until_failure == 0:
            raise rng.choice([SimulatedKill(), OSError(errno.ENOSPC, "No space left on device")])
        original_write(path, content)

    monkeypatch.setattr(files, "write_atomically", write_atomically)
    for index in range(30):
        directory = Path("runs", rng.choice("abcde"))
        directory.mkdir(parents=True, exist_ok=True)
        user_path = directory / rng.choice(names)
        if rng.random() < 0.3 and not user_path.exists():
            user_files[user_path] = f"mine {index}"
            user_path.write_text(user_files[user_path])
        commands = [f"{TRAIN} --out_dir"] * 4
        commands += [f"train.py --resume --epochs {3 + index // 3} --out_dir", "probe.py"] * 3
        commands += [f"{SWEEP} --seed {index % 2} --out_dir", f"{SOLVE_WITH_FIXTURE} --out_dir"] * 2
        command = f"{rng.choice(commands)} {directory}"
        writes_until_failure = rng.randint(1, 16) if rng.random() < 0.4 else 0
        before = {path: path.stat().st_ino for path in directory.glob("[!.]*")}
        try:
            exit_code = run_cli(command)[0]
        except SimulatedKill:
            exit_code = 1
        writes_until_failure = 0
        assert exit_code in (0, 1, 2), command
        assert {path: path.read_text() for path in user_files} == user_files

        manifest = files.read_manifest(directory)
        if exit_code and command.startswith(("sweep", "arc")):  # their files change together
            is_unchanged = [
                path.stat().st_ino == before[path]
                for path in before
                if path.name in manifest["files"]
            ]
            assert len(set(is_unchanged)) <= 1, command
        elif exit_code:  # only the last write, which sets the state, follows a removal
            assert (
                all(map(Path.exists, before))
                or read_step(directory)
                == read_metrics(directory)[-1]["step"]
                == read_json(directory / "config.json")["epochs"]
            ), command
        for path in directory.glob("*.png") if manifest["owner"] == "train" else []:
            if path not in user_files and path.stat().st_ino != before.get(path):
                figure_steps[path] = read_step(directory)
            if path not in user_files and manifest["state"] == "finished":
                assert figure_steps[path] == read_step(directory), path
        with suppress(UserError):
            newest = runs.find_run("", "train")
            epochs = read_json(newest / "config.json")["epochs"]
            assert read_step(newest) == read_metrics(newest)[-1]["step"] == epochs
        if command.startswith("train") and not exit_code:
            assert newest == directory
    assert figure_steps and user_files
