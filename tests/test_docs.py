"""The docs' commands run, their names and links exist, and their forks work."""

import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    copy_source,
    make_arc_task,
    read_json,
    read_metrics,
    save_tiny_lm,
    write_json,
)

from arc_agi import pretrain, tasks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY_SOLVE = "--trees 1 --ttt_steps 1 --votes 1 --copies 1 --workers 1 --device cpu"
SHRINKING_FLAGS = {  # by the start of a command; a later flag overrides an earlier one
    "train.py ask": "",
    "train.py --preset": "--d_model 8 --epochs 1 --batch_size 1024 --eval_facts 256",
    "train.py --graph": "--d_model 8 --epochs 1 --batch_size 1024 --eval_facts 256",
    "train.py": "--n_entities 6 --n_relations 100 --d_model 8 --batch_size 512",
    "relations.py ask": "",
    "relations.py --preset": "--n_graphs 9 --n_eval 3 --n_templates 1 --d_model 8 --n_heads 2"
    " --n_layers 1 --epochs 1 --finetune_steps 2 --finetune_batch 8 --device cpu",
    "relations.py": "--n_graphs 9 --d_model 8 --n_heads 2 --n_layers 1 --device cpu",
    "erd.py": "--d_model 8 --n_heads 1 --encoder_layers 1 --decoder_layers 1 --pairs 2 --steps 2"
    " --device cpu",
    "arc.py train": "--d_model 48 --decoder_layers 1 --steps 2 --device cpu --batch_cells 100",
    "arc.py ablate": TINY_SOLVE,
    "arc.py solve": TINY_SOLVE,
    "llm_probe.py words": "--model tiny",
    "llm_probe.py": "--model tiny --n_controls 0",
    "sweep.py --redraw": "--out_dir stored",
    "sweep.py --preset wiring --seed 0 1 --out_dir": "--d_model 8 --epochs 1 --workers 1",
    "sweep.py": "--estimate",
}


def find_commands(text):
    """Yield the arguments of each `python script.py ...`, with flags that make it small.
    A torchrun command runs in one process here; test_relations.py tests torchrun."""
    for line in re.findall(r"(?:python|torchrun [^\n`]*?) (\w+\.py[^\n`#]*)", text):
        line = re.sub(r"\$\(seq [\d ]+\)", "0 1", line)
        has_placeholder = re.search(r"\b(RUN_DIR|NAME|S|L)\b", line.split('"')[0])
        if not has_placeholder:
            matches = [flags for start, flags in SHRINKING_FLAGS.items() if line.startswith(start)]
            yield shlex.split(" ".join([line, *matches[:1]]))


def shrink_constants(set_attribute=setattr):
    """Reduce the sizes of evaluations. The modules are named, since a fork imports its own."""
    sizes = {"data.IN_CONTEXT": 10, "erd.TEST_TASK_COUNT": 10, "probe.DRAW_COUNT": 1}
    sizes |= {"relations.TABLE_COUNT": 20, "erd.PLOTTED_TASK_COUNT": 2}
    for name, value in sizes.items():
        module, attribute = name.split(".")
        set_attribute(pkgutil.resolve_name(module), attribute, value)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "forks"], ids=lambda page: page.name
)
def test_every_command_runs(run_cli, monkeypatch, page):
    shrink_constants(monkeypatch.setattr)
    monkeypatch.setattr(pretrain, "EVAL_BATCH_COUNT", 1)
    if "llm_probe.py" in page.read_text():
        save_tiny_lm("tiny")
    shutil.copytree(ROOT / "docs/sweeps/tying", "stored")
    shutil.copytree(ROOT / "examples", "examples")
    rows = [f"{letter} {letter}s\n" for letter in "abcdefghi"]
    Path("examples/words.txt").write_text("".join([": first\n", *rows, ": second\n", *rows]))
    monkeypatch.setattr("support.wordlists.DEFAULT_PATH", Path("examples/words.txt"))
    write_json("challenges.json", {"a": make_arc_task(0)})
    write_json("solutions.json", {"a": [[[1]]]})
    write_json("my_download/a.json", make_arc_task(0)["train"] * 2)
    public_tasks = {name: tasks.parse_task(make_arc_task(0), "") for name in ("a", "0520fde7")}
    monkeypatch.setattr(tasks, "load_public_tasks", lambda split: public_tasks)  # one is held out
    monkeypatch.setattr(tasks, "generate_dataset", lambda *_: Path("my_download"))
    for command in dict.fromkeys(map(tuple, find_commands(page.read_text()))):
        exit_code, _, stderr = run_cli(command)
        assert exit_code == 0, (command, stderr)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for filename, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / filename if filename else page
        assert target.exists(), filename
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_python_names_in_the_docs_exist():
    modules = "model|data|probe|train|erd|relations|arc_agi|llm|support"
    text = " ".join(page.read_text() for page in PAGES)
    names = set(re.findall(rf"`((?:{modules})\.(?!py\b)[\w.]+)`", text))
    assert len(names) > 30
    for name in names:
        assert pkgutil.resolve_name(name) is not None


def apply_diff(diff):
    """Apply each hunk to the one script that contains its old lines."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        (path,) = [path for path in Path().glob("*.py") for _ in range(path.read_text().count(old))]
        path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def run_fork(start_script):
    """Return a function that applies a section's diff to a copy of the source, runs its commands,
    and returns the metrics."""

    def run_section(heading):
        sections = (ROOT / "docs/forks.md").read_text().split("\n## ")
        (section,) = [text for text in sections if text.startswith(heading)]
        copy_source(".")
        apply_diff(*re.findall(r"```diff\n(.*?)```", section, re.DOTALL))
        script = start_script(
            *find_commands(section), source_directory=".", set_up=shrink_constants
        )
        exit_code, _, stderr = script.wait()
        assert exit_code == 0, stderr
        return read_metrics("runs/001")

    return run_section


@pytest.mark.parametrize("heading", ["ALiBi", "A world with", "A new grid rule", "A new pair"])
def test_fork_trains(run_fork, heading):
    assert run_fork(heading)[-1]["step"] > 0


@pytest.mark.parametrize("heading", ["Three hops", "A third category", "Learned positions"])
def test_fork_works_in_train_probe_ask_and_sweep(run_fork, heading):
    row = run_fork(heading)[-1]
    assert read_json("runs/001/parts.json")["heads"]
    curves = Path("sweeps/fork/curves.csv").read_text()
    assert ("three_hop_acc" in row) == ("three_hop_acc" in curves) == (heading == "Three hops")
    state_dict = torch.load("runs/001/ckpt.pt")["model"]
    assert ("pos_embedding" in state_dict) == (heading == "Learned positions")
    assert len(state_dict["embedding"]) == (45 if heading == "A third category" else 34)


def test_fork_logs_the_gradient_norm(run_fork):
    first, *later = run_fork("Clip the gradient")
    assert "grad_norm" not in first
    assert len({row["grad_norm"] for row in later}) == len(later) > 9


def test_fork_with_another_mlp_is_probed(run_fork):
    run_fork("Another MLP")
    assert "blocks.0.mlp.gate.weight" in torch.load("runs/001/ckpt.pt")["model"]
    results = read_json("runs/001/interventions.json")
    assert results["skip_mlp"]["trained"] != results["intact"]["trained"]


def test_tools_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/analogy.md").read_text(), re.DOTALL)
    namespace = {}
    exec(code.replace("from nanoanalogy ", "").replace("(100,)", "(100,), epochs=11"), namespace)
    assert not torch.allclose(namespace["logits"], namespace["halved"])
    assert Path("attention.png").exists()


def test_python_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forks.md").read_text(), re.DOTALL)
    namespace = {}
    exec(code.replace("from nanoanalogy ", ""), namespace)  # test_install.py tests the package
    assert namespace["steps"] == namespace["rows"][-1]["step"] > 0
