import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, copy_source, read_metrics

import data
import figures.sweeps
import probe
import sweep
from support import files
from support.tables import read_csv, write_csv

TINY = "--n_entities 8 --d_model 16 --vocab used --device cpu"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def read_results(directory="out"):
    return read_csv(Path(directory, "results.csv"))


@pytest.fixture
def plan_configs(monkeypatch):
    """Return a function from a sweep's flags to its configs."""

    def plan_command(flags):
        monkeypatch.setattr(sys, "argv", ["sweep.py", *flags.split()])
        (configs,) = sweep.plan_sweeps(*sweep.parse_arguments(), Path()).values()
        return configs

    return plan_command


def test_grid_continues_after_a_failed_run(run_cli):
    command = f"sweep.py {TINY} --epochs 3 --lr 1e-3 1e9 --seed 0 1 1 --out_dir out"
    exit_code, stdout, stderr = run_cli(command)
    assert exit_code == 1 and stdout.startswith("4 runs, 4 still to train")
    assert stderr.count("failed: ") == 2 and "--lr 1000000000.0" in stderr
    rows = read_results()
    assert [row["status"].split(":")[0] for row in rows] == ["ok"] * 2 + ["training diverged"] * 2
    assert run_cli(command)[1].startswith("4 runs, 2 still to train")

    run_cli(f"train.py {TINY} --epochs 3 --lr 1e-3 --seed 1 --out_dir alone")
    expected = read_metrics("alone")[-1]
    assert {name: float(rows[1][name]) for name in expected} == pytest.approx(expected, abs=1e-3)
    assert run_cli(f"probe.py out/runs/{rows[1]['run']}")[0] == 0


@pytest.mark.renders
def test_named_sweep_redraws_without_its_runs(run_cli, monkeypatch):
    monkeypatch.setattr(probe, "compute_signals", lambda *_: {"energy": 1})  # for fewer panels
    flags = "--epochs 1 --n_layers 1 2 --analogy_ood_ratio 0 0.5"
    assert run_cli(f"sweep.py depth --quick {TINY} {flags}")[0] == 0
    assert len(read_results("sweeps/depth-quick")) == 8
    images = {path: path.read_bytes() for path in Path("sweeps/depth-quick").glob("*.png")}
    shutil.rmtree("sweeps/runs")
    for path in images:
        path.unlink()
    assert run_cli("sweep.py --redraw")[0] == 0
    assert len(images) == 3
    assert all(path.read_bytes() == content for path, content in images.items())


def test_source_edit_trains_a_new_run(run_cli, monkeypatch):
    copy_source("fork")
    monkeypatch.setattr(sweep.jobs, "PROJECT_ROOT", Path("fork"))
    monkeypatch.setattr(sweep.jobs, "hash_source", sweep.jobs.hash_source.__wrapped__)
    command = f"sweep.py {TINY} --epochs 1 --out_dir out"
    assert "1 still to train" in run_cli(command)[1]
    assert "0 still to train" in run_cli(command)[1]
    path = Path("fork/model.py")
    path.write_text(path.read_text().replace("4 * d_model", "2 * d_model"))
    assert "1 still to train" in run_cli(command)[1]
    assert len(os.listdir("out/runs")) == 2


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--lr 1e-3 nan", "--lr"),
        ("--n_entities 10 11", "even"),
        ("--n_heads 1 3", "--n_heads"),
        ("--atomic_removed 0 1", "too few"),
        ("--d_model 16 1000000", "--d_model must be between"),
        ("--untied false maybe", "--untied"),
        ("--compile true false", "--compile has no effect"),
        ("--model gpt bag --n_layers 1 2", "--n_layers has no effect"),
        ("--seed 0 --workers 0", "--workers"),
        ("--seed 0 --slurm cpu", "key=value"),
        ("widht", "maybe you meant 'width'"),
        ("", "name a sweep"),
        ("--redraw", "results.csv"),
    ],
)
def test_bad_grid_is_rejected_before_training(assert_rejected, flags, cause):
    assert_rejected(f"sweep.py {flags}", cause)
    assert not os.listdir()


@pytest.mark.parametrize("script", sweep.NAMED)
def test_every_named_sweep_is_valid(run_cli, script):
    names = " ".join(sweep.NAMED[script])
    exit_code, stdout, _ = run_cli(f"sweep.py --script {script} {names} --seed 0 --estimate")
    assert exit_code == 0 and "still to train" in stdout
    assert not os.listdir()


def test_quick_shrinks_only_the_papers_recipe(plan_configs):
    def get_sizes(flags):
        return {(config.epochs, config.vocab) for config in plan_configs(f"--quick {flags}")}

    graph = f"--graph {ROOT}/examples/numbers.csv --pairs {ROOT}/examples/numbers_pairs.csv"
    assert get_sizes("depth") == {(33, "used")}
    assert get_sizes("transience") == {(333, "full")}
    assert get_sizes("depth --epochs 9") == {(9, "used")}
    for flags in (graph, "--world wiring", "--preset wiring", "wiring_decay"):
        assert get_sizes(flags) == {(80 if flags == graph else 90, "full")}


def test_repeated_flag_adds_values(plan_configs):
    assert [config.lr for config in plan_configs("--lr 1e-3 --lr 1e-2")] == [1e-3, 1e-2]


def test_flags_of_one_key_vary_together(plan_configs):
    configs = plan_configs("--script relations shallow --seed 0")
    assert len(configs) == 9
    assert {(config.n_graphs, config.epochs) for config in configs} == {
        (500, 20),
        (2000, 8),
        (20_000, 1),
    }


def test_preset_fills_the_flags_that_the_grid_omits(plan_configs):
    configs = plan_configs("--script relations --preset memorize --d_model 8 16 --cuda_graph false")
    values = [(config.d_model, config.n_layers, config.formats) for config in configs]
    assert values == [(8, 2, "name_first"), (16, 2, "name_first")]


def test_labels_sweep_varies_labels_and_vocabulary_independently(plan_configs):
    for config in plan_configs("labels --seed 0"):
        task = data.make_task(config)
        assert task.vocab_size == 10_021 if config.min_vocab else task.vocab_size <= 111
        assert len(task.train.prompts[:, 1].unique()) <= config.n_relations + 1


def test_graph_edit_trains_a_new_run(plan_configs):
    shutil.copy(ROOT / "examples/numbers.csv", "graph.csv")
    flags = f"--graph graph.csv --pairs {ROOT}/examples/numbers_pairs.csv"
    (before,) = plan_configs(flags)
    with open("graph.csv", "a") as file:
        file.write("ten,square,hundred\n")
    (after,) = plan_configs(flags)
    assert before.out_dir != after.out_dir and after.n_layers == 2


def test_run_that_the_user_trained_further_is_not_reused(run_cli):
    command = f"sweep.py {TINY} --epochs 2 --out_dir out"
    run_cli(command)
    (run_directory,) = Path("out/runs").iterdir()
    before = Path("out/curves.csv").read_text()
    run_cli(f"train.py --resume --epochs 5 --out_dir {run_directory}")
    assert run_cli(command)[0] == 0
    assert Path("out/curves.csv").read_text() == before
    assert torch.load(run_directory / "ckpt.pt")["step"] == 10


def test_interrupted_resume_is_not_reported_as_finished(run_cli, monkeypatch):
    command = f"sweep.py {TINY} --epochs 2 --out_dir out"
    run_cli(command)
    expected = read_results()
    (run_directory,) = Path("out/runs").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr("figures.analogy.plot_dynamics", lambda *_: sys.exit(137))
        run_cli(f"train.py --resume --out_dir {run_directory}")
    assert "1 still to train" in run_cli(command)[1]
    assert read_results() == expected


def find_worker(script):
    return int(Path(f"/proc/{script.pid}/task/{script.pid}/children").read_text())


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def has_started_a_run():
    return any(Path("out").glob("runs/*/metrics.jsonl"))


@linux_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_killed_sweep_continues(run_cli, start_script, signal_name):
    command = f"sweep.py {TINY} --epochs 60 --seed 0 1 --workers 1 --out_dir"
    script = start_script(f"{command} out")
    script.wait_until(has_started_a_run)
    worker_pid = find_worker(script)
    os.kill(script.pid, getattr(signal, signal_name))
    exit_code, _, stderr = script.wait()
    deadline = time.monotonic() + 30
    while is_running(worker_pid):
        assert time.monotonic() < deadline, "the worker outlived the sweep"
        time.sleep(0.01)
    assert exit_code and "Traceback" not in stderr
    states = [files.read_manifest(directory)["state"] for directory in Path("out").glob("runs/*")]
    assert states.count("finished") < 2
    assert run_cli(f"{command} out")[0] == run_cli(f"{command} whole")[0] == 0
    assert read_results() == read_results("whole")


@linux_only
def test_killed_worker_fails_only_its_run(start_script):
    script = start_script(f"sweep.py {TINY} --epochs 60 --seed 0 1 --workers 1 --out_dir out")
    script.wait_until(has_started_a_run)
    os.kill(find_worker(script), signal.SIGKILL)
    assert script.wait()[0] == 1
    assert sorted(row["status"] for row in read_results()) == ["ok", "the worker was killed"]


def test_failed_sweep_keeps_the_finished_results(run_cli):
    run_cli(f"sweep.py {TINY} --epochs 2 --seed 0 1 --out_dir out")
    before = read_results()
    exit_code, stdout, _ = run_cli(f"sweep.py {TINY} --epochs 2 --lr 1e9 --out_dir out")
    assert exit_code == 1 and "Kept" in stdout
    assert read_results() == before and Path("out/curves.png").exists()


def test_sweep_waits_for_a_run_that_another_is_training(run_cli, start_script):
    flags = f"{TINY} --epochs 100 --out_dir out"
    script = start_script(f"sweep.py default {flags} --seed 0")
    script.wait_until(has_started_a_run)
    assert run_cli(f"sweep.py tying {flags} --seed 0 --untied false")[0] == 0
    assert script.wait()[0] == 0
    assert read_results("out/default") == read_results("out/tying")


def test_csv_cell_is_never_a_formula():
    write_csv(Path("a.csv"), [{"a": "=1+2.csv", "b": "-5", "c": -0.5, "d": "@x", "e": "-ing"}])
    assert list(read_csv(Path("a.csv"))[0].values()) == ["'=1+2.csv", "-5", "-0.5", "'@x", "'-ing"]


def test_stored_results_redraw(run_cli):
    shutil.copytree(ROOT / "docs/sweeps", "stored", ignore=shutil.ignore_patterns("*.png"))
    assert run_cli("sweep.py --redraw --out_dir stored")[0] == 0
    assert {path.parent.name for path in Path("stored").glob("*/curves.png")} >= set(sweep.ANALOGY)


def test_worlds_sweep_plots_each_world_for_each_model(monkeypatch):
    shutil.copytree(ROOT / "docs/sweeps/worlds", "stored")
    plotted = []
    monkeypatch.setattr(figures.sweeps, "plot_curves", lambda *_: None)
    monkeypatch.setattr(figures.sweeps, "plot_final_values", lambda *args: plotted.append(args[1]))
    sweep.plot_sweep(Path("stored"), "worlds")
    by_model = plotted[0]["analogy_acc"]
    assert len(by_model["gpt"]) == 8 and by_model["gpt"].keys() == by_model["bag"].keys()
    assert by_model["gpt"]["preset wiring"]["mean"] == 1
    assert by_model["bag"]["preset wiring"]["mean"] == 0


@pytest.mark.parametrize(
    "flags, run_count, metric",
    [
        ("relations shallow --n_graphs 4 --n_eval 2 --n_layers 1 2 --epochs 1", 2, "memorize_qa"),
        ("relations paragraphs --n_graphs 4 --epochs 1 --n_layers 1", 1, "icl_2x2"),
        ("erd ablation --steps 1 --encoder_layers 1 --decoder_layers 1", 5, "exact_match"),
        ("erd rules --steps 1 --n_rules 20 160", 2, "exact_match_vector_arithmetic"),
    ],
)
def test_sweeps_of_the_other_scripts(run_cli, monkeypatch, flags, run_count, metric):
    monkeypatch.setattr(data, "IN_CONTEXT", 10)
    monkeypatch.setattr("erd.TEST_TASK_COUNT", 10)
    name = flags.split()[1]
    flags += {"shallow": " --n_templates 1 --finetune_steps 1", "ablation": " --pairs 2"}.get(
        name, ""
    )
    monkeypatch.setattr("relations.TABLE_COUNT", 20)
    assert run_cli(f"sweep.py --script {flags} --d_model 16 --seed 0 --device cpu")[0] == 0
    directory = Path("sweeps", name)
    assert len(read_results(directory)) == run_count
    assert read_csv(directory / "curves.csv")[-1][metric]
    assert (directory / "final.png").exists() == (run_count > 1)


def test_means_report_failures_under_a_forks_flag(run_cli):
    lines = ["index,script,rate,seed,run,status,step,train_acc"]
    lines += ["0,train,1,0,a,ok,1,1", "1,train,1,1,b,ok,1,0", "2,train,2,0,c,ok,1,0.25"]
    lines += ["3,train,2,1,d,diverged,,", "4,train,3,0,e,diverged,,", "5,train,3,1,f,diverged,,"]
    Path("results.csv").write_text("\n".join(lines))
    Path("curves.csv").write_text("index,step,train_acc\n0,1,1\n1,1,0\n2,1,0.25")
    exit_code, stdout, _ = run_cli("sweep.py --redraw --out_dir .")
    assert exit_code == 0
    assert [" ".join(line.split()) for line in stdout.splitlines()[2:5]] == [
        "rate 1 0.50",
        "rate 2 (1 of 2 runs failed) 0.25",
        "rate 3 (2 of 2 runs failed)",
    ]
