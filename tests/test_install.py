"""The installed package: its command, its modules and its notebook."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from helpers import ROOT, copy_source, make_arc_task, read_json, save_tiny_lm, write_json
from nbclient import NotebookClient
from test_docs import SHRINKING_FLAGS

import probe


def install_package(source):
    """Install a copy of the project under site/, from a "wheel" or a "git" URL."""
    copy_source("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "./source"], check=True)
        (package,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
            subprocess.run([*git, *arguments], check=True)
        package = f"git+{Path('source').resolve().as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target", "site", package], check=True)
    shutil.rmtree("source", ignore_errors=True)
    assert {name.split("-")[0] for name in os.listdir("site")} == {"bin", "nanoanalogy"}


def run_installed(*command):
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


RUN_EVERY_SCRIPT = """
import os, pickle, runpy, sys
import helpers, model, torch
from nanoanalogy import arc, data, erd, llm_probe, probe, relations, sweep, train

assert not os.path.exists("runs"), "importing a script must not run it"
helpers.mock_figures(package="nanoanalogy.figures")
data.IN_CONTEXT = erd.TEST_TASK_COUNT = 10
probe.DRAW_COUNT = 1
for line in sys.argv[1:]:
    sys.argv = ["nanoanalogy", *line.split()]
    runpy.run_module("nanoanalogy", run_name="__main__")
    # The first command has tested real workers, which are slow to start.
    sweep.jobs.run_in_workers = lambda f, jobs, _: ((job, f(job)) for job in jobs)
run_directory, rows = train.train(train.Config(n_entities=6, d_model=8, epochs=1))
gpt, task, _, step = pickle.loads(pickle.dumps(probe.load(run_directory)))
assert step == rows[-1]["step"] > 0 and type(gpt).__module__ == "nanoanalogy.model"
compiled = torch.compile(gpt.loss, backend="eager", fullgraph=True)
torch.testing.assert_close(compiled(task.train), gpt.loss(task.train))
assert model.IS_USERS and not {"data", "support", "train"} & sys.modules.keys()
"""


def test_every_script_runs_from_a_wheel_beside_a_users_modules():
    install_package("wheel")
    Path("model.py").write_text("IS_USERS = True")
    Path("support.py").write_text("raise SystemExit('imported the support.py of the user')")
    Path("data").mkdir()
    Path("data/__init__.py").write_text("raise SystemExit('imported the data package of the user')")
    shutil.copy(ROOT / "tests/helpers.py", ".")
    save_tiny_lm("tiny")
    write_json("task.json", make_arc_task(0))
    write_json("pairs/a.json", make_arc_task(0)["train"] * 2)
    lines = ["sweep --n_entities 6 --d_model 8 --epochs 1 --out_dir swept"]
    for script, flags in {
        "data": "",
        "train": "--epochs 1",
        "probe": "",
        "llm_probe": "",
        "llm_probe words": "",
        "relations": "",
        "erd": "",
        "arc solve": "--tasks task.json",
        "arc train": "--data pairs",
    }.items():
        shrinking_flags = SHRINKING_FLAGS.get(re.sub(r"^\w+", r"\g<0>.py", script), "")
        lines.append(f"{script} {shrinking_flags} {flags}")
    process = run_installed(sys.executable, "-c", RUN_EVERY_SCRIPT, *lines)
    assert process.returncode == 0, process.stderr
    assert not re.search("Warning|leaked|Traceback", process.stderr)
    assert "To score it: nanoanalogy arc solve" in process.stdout
    assert "python " not in process.stdout
    assert "of the shipped weights" in process.stdout
    figures = {path.stem for path in Path().rglob("*.png")}
    assert {"mechanism", "layers", "words", "lens", "arithmetic", "predictions"} <= figures
    assert "curves" in figures


PRINT_LESSON_VALUES = """
import json
print(json.dumps(dict(
    package=train.__file__, aligned=aligned.item(), mismatched=mismatched.item(),
    crossed=crossed, tests=tests, scores={" ".join(key): row for key, row in scores.items()},
)))
"""


def test_lesson_runs_from_a_git_install_and_its_claims_hold(monkeypatch, run_cli):
    install_package("git")
    assert run_installed("site/bin/nanoanalogy", "lesson").returncode == 0
    process = run_installed("site/bin/nanoanalogy", "lesson")
    assert process.returncode == 2 and "already exists" in process.stderr

    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):  # not the developer's kernels or settings
        monkeypatch.setenv(name, os.path.abspath("jupyter"))
    notebook = nbformat.read("lesson.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(PRINT_LESSON_VALUES))
    NotebookClient(notebook, timeout=300, coalesce_streams=True).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    values = json.loads(outputs[-1].text)

    assert Path(values["package"]).is_relative_to(Path("site").resolve())
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert values["aligned"] > 0.9 and values["mismatched"] < 0
    crossed = values["crossed"]
    assert crossed["direction"] > 0.9 and crossed["random"] < 0.1 and crossed["no push"] == 0
    assert list(values["tests"]) == ["swap_offset", "swap_place", "add_offset"]
    assert all(test["moved"] > 0.9 and test["null"] < 0.1 for test in values["tests"].values())
    accuracies = {name: row["analogy_acc"] for name, row in values["scores"].items()}
    assert accuracies == {"wiring gpt": 1, "wiring bag": 0, "brief gpt": 1, "brief bag": 1}
    assert values["scores"]["wiring bag"]["train_acc"] < 0.5
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)  # of interventions that are not checked here
    assert_wiring_mechanism(run_cli, values["scores"]["wiring gpt"])


def assert_wiring_mechanism(run_cli, last_row):
    """Check docs/analogy.md on the lesson's first run, which is `train.py --preset wiring`."""
    assert min(last_row["train_acc"], last_row["comp_acc"]) > 0.9995
    assert run_cli("probe.py runs/001")[0] == 0
    results = read_json("runs/001/parts.json")
    assert results["alignment"]["embedding_held_out"]["cosine"] > 0.9
    assert all(row["moved"] > 0.9 and row["null"] < 0.2 for row in results["parts"].values())
    best = max(results["middle"], key=lambda row: row["moved"] - row["null"] + row["lens"])
    assert (best["layer"], best["position"]) == (1, 1)
    model, task, *_ = probe.load("runs/001")
    assert probe.run_two_hop_control(model, task)[1] < 0.25
    for prompt, answer, last_position in zip(*task.held_out["comp"].take(slice(2)), strict=True):
        words = [task.names[token] for token in prompt[: last_position + 1]]
        assert (
            run_cli(["train.py", "ask", *words, "--run=runs/001"])[1] == task.names[answer] + "\n"
        )
    assert run_cli(["train.py", "ask", "e3 f", "--run=runs/001"])[1] == "e13\n"


def test_saved_notebook_is_one_complete_run_without_paths():
    notebook = nbformat.read(ROOT / "lesson.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and all(output.output_type != "error" for output in outputs)
    assert not re.search(r"/\w+/\w+|Warning", "".join(output.get("text", "") for output in outputs))
