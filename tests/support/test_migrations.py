"""Runs saved by each released format. answers.json has what the version that saved each run, or
the last version of format 3, answered."""

import shutil

import pytest
import torch
from helpers import FIXTURES, read_json, read_metrics
from torch.testing import assert_close

import arc
import erd
import probe
import relations
import train
from support import files, migrations

ANSWERS = read_json(FIXTURES / "answers.json")
RUNS = sorted(f"{path.parent.name}/{path.name}" for path in FIXTURES.glob("format_*/*"))
POINTER_RUNS = ["format_3/arc", "format_4/arc", "shipped"]
RESUME_COMMANDS = {  # script: (command, flags that train it further)
    "train": ("train.py", "--epochs 20"),
    "relations": ("relations.py", "--epochs 3"),
    "erd": ("erd.py", "--steps 11"),
    "arc": ("arc.py train --data run/pairs", "--steps 11"),  # saved with its data elsewhere
}


def get_script(name):
    return name.split("/")[-1].split("_")[0]


def test_every_format_has_a_run_of_every_script():
    versions = range(1, migrations.FORMAT + 1)
    assert {f"format_{n}/{script}" for n in versions for script in RESUME_COMMANDS} <= set(RUNS)


@pytest.mark.parametrize("name", [*RUNS, "shipped"])
def test_saved_run_gives_the_same_answers(run_cli, name):
    run = name if name == "shipped" else str(FIXTURES / name)
    script = get_script(name)
    if script in ("train", "relations"):
        for prompt, expected in ANSWERS[name].items():
            assert run_cli([f"{script}.py", "ask", prompt, "--run", run])[1].strip() == expected
    else:
        flags = ["--tasks", str(FIXTURES / "task.json"), "--run", run]
        flags += [
            "--ttt_steps=0",
            "--trees=0",
            "--votes=2",
            "--amp=false",
            "--device=cpu",
            "--out_dir=out",
        ]
        if name in POINTER_RUNS:
            flags.append("--augment=turns")  # these answers do not depend on a random stream
        assert run_cli(["arc.py", "solve", *flags])[0] == 0
        assert read_json("out/submission.json") == ANSWERS[name]


def write_empty_summary(run, suites):
    files.write_json(run.directory / "summary.json", {})


LAST_VERSIONS = {name: "0.6.0" for name in RUNS if get_script(name) == "erd"}
del LAST_VERSIONS["format_4/erd_compositional"]
LAST_VERSIONS |= {"format_3/relations": "0.5.0", "format_4/relations": "0.5.0"}


@pytest.mark.parametrize("name, version", LAST_VERSIONS.items())
def test_run_of_a_replaced_corpus_names_the_version_that_resumes_it(assert_rejected, name, version):
    script = get_script(name)
    assert_rejected(f"{script}.py --resume --out_dir {FIXTURES / name}", f"version {version}")
    if script == "relations":
        assert relations.load(FIXTURES / name).blocks[0].attention.qk_norm == 1.5
    else:
        assert erd.load(FIXTURES / name)[1] == read_metrics(FIXTURES / name)[-1]["step"]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in LAST_VERSIONS])
def test_saved_run_resumes(run_cli, monkeypatch, name):
    # The reports are independent of the format.
    monkeypatch.setattr("erd.report_run", lambda *_: None)
    monkeypatch.setattr("relations.write_report", write_empty_summary)
    shutil.copytree(FIXTURES / name, "run")
    command, longer = RESUME_COMMANDS[get_script(name)]
    command += " --resume --out_dir run --device cpu"
    *earlier_rows, last_row = read_metrics("run")
    before = torch.load("run/ckpt.pt")

    assert run_cli(command)[0] == 0  # evaluates the saved weights again
    *resumed_rows, evaluated = read_metrics("run")
    assert resumed_rows == earlier_rows
    assert last_row.pop("by_kind", None) == evaluated.get("by_kind")  # not for approx
    assert {key: evaluated[key] for key in last_row} == pytest.approx(last_row, abs=1e-4)
    after = torch.load("run/ckpt.pt")  # has the state as the optimizer held it
    assert after["format"] == read_json("run/config.json")["format"] == migrations.FORMAT
    states = (
        after["optimizer"] if name.startswith("format_4") else list(after["optimizer"].values())
    )
    if name.startswith("format_1"):
        keys = dict(exp_avgs="exp_avg", exp_avg_sqs="exp_avg_sq", state_steps="step")
        states = {old: [state[new] for state in states] for old, new in keys.items()}
    assert_close(states, before["optimizer"], rtol=0, atol=0)
    assert_close(list(after["model"].values()), list(before["model"].values()), rtol=0, atol=0)

    monkeypatch.setattr("erd.TEST_TASK_COUNT", 10)  # the remaining evaluations are not compared
    monkeypatch.setattr("relations.evaluate_suites", lambda *_: {})
    assert run_cli(f"{command} {longer}")[0] == 0
    assert read_metrics("run")[-1]["step"] > last_row["step"]


@pytest.mark.parametrize("name", [name for name in RUNS if get_script(name) == "train"])
def test_saved_analogy_run_is_probed(run_cli, monkeypatch, name):
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    shutil.copytree(FIXTURES / name, "run")
    exit_code, stdout, _ = run_cli("probe.py run")
    assert exit_code == 0
    assert f"energy       {read_metrics('run')[-1]['energy']:.2f}" in stdout


def test_old_analogy_run_resumes_in_float32_on_a_cpu():
    config = train.Config(resume=True, out_dir=FIXTURES / "format_3/train")
    assert config.amp and not config.cpu_amp


def test_shipped_weights_have_optimizer_state_for_every_parameter():
    checkpoint = migrations.migrate_checkpoint(torch.load(arc.SHIPPED / "ckpt.pt"))
    model, _ = arc.solver.load_model(arc.SHIPPED)
    assert checkpoint["model_type"] == "PointerModel"
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert checkpoint["optimizer"][name]["exp_avg"].shape == parameter.shape
