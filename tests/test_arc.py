import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, make_arc_task, read_json, write_json

import arc
import erd
from arc_agi import pretrain, solver
from arc_agi.tasks import Task, parse_grid
from support import jobs
from support.cli import UserError

SMALL = dict(d_model=16, n_heads=2, encoder_layers=1, decoder_layers=1, device="cpu", steps=2)


def train_erd(run_directory, **flags):
    config = erd.Config(**SMALL | flags, batch_size=1, out_dir=run_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(erd.Evaluator, "compute_metrics", lambda *_: {})  # it takes most of the time
        return erd.train(config, progress=False)[0]


@pytest.fixture(scope="module")
def erd_run(tmp_path_factory):
    # With seed 0, --random_weights would give this run's own initial weights.
    return train_erd(tmp_path_factory.mktemp("erd") / "run", seed=9)


@pytest.fixture
def solve(run_cli, erd_run):
    """Return a function that runs `arc.py solve`, by default on erd_run, and returns the
    submission."""

    def run_solve(flags, out_dir, exit_code=0):
        defaults = f"--run {erd_run} --ttt_steps 2 --ttt_lr 0.03 --ttt_cells 32 --votes 2"
        defaults += " --trees 0 --copies 2 --device cpu"
        assert run_cli(f"arc.py solve {defaults} {flags} --out_dir {out_dir}")[0] == exit_code
        return read_json(f"{out_dir}/submission.json")

    return run_solve


@pytest.mark.parametrize("run_flag", ["", "--run shipped"], ids=["transformer", "pointer"])
def test_submission_is_independent_of_file_format_other_tasks_and_answers(solve, run_flag):
    tasks = {"a": make_arc_task(0), "b": make_arc_task(1, side=4, test_count=2)}
    for name, task in tasks.items():
        write_json(f"tasks/{name}.json", task)
    expected = solve(f"{run_flag} --tasks tasks", "directory")
    assert [sorted(entry) for entry in expected["a"]] == [["attempt_1", "attempt_2"]]
    assert [sorted(entry) for entry in expected["b"]] == [["attempt_1", "attempt_2"]] * 2
    assert Path("directory/predictions.png").exists()

    # One task alone, with an extra key, CRLF line ends and a byte-order mark
    text = json.dumps(tasks["b"] | {"name": "b"}, indent=2).replace("\n", "\r\n")
    Path("b.json").write_bytes(text.encode("utf-8-sig"))
    flags = f"{run_flag} --tasks b.json"
    alone = solve(flags, "alone")
    assert alone == {"b": expected["b"]}
    assert solve(f"{flags} --ttt_steps 0", "no_ttt") != alone
    assert solve(f"{flags} --random_weights", "random") != alone

    for task in tasks.values():
        for pair in task["test"]:
            del pair["output"]
    write_json("challenges.json", tasks)
    flags = f"{run_flag} --tasks challenges.json"
    assert solve(flags, "kaggle") == expected
    assert read_json("kaggle/summary.json")["score"] is None

    solutions = {
        "a": [expected["a"][0]["attempt_2"]],
        "b": [expected["b"][0]["attempt_1"], [[9] * 30]],
    }
    write_json("solutions.json", solutions)
    assert solve(f"{flags} --solutions solutions.json", "kaggle") == expected
    assert read_json("kaggle/summary.json")["score"] == 0.75


def test_example_task_is_solved_by_default_but_not_without_test_time_training(run_cli):
    command = ["arc.py", "solve", "--tasks", str(ROOT / "examples/task.json")]
    run_cli([*command, "--preset", "quick", "--out_dir", "trees"])
    summary = read_json("trees/summary.json")
    assert summary["score"] == 1
    assert "between.row" in summary["rules"]["task"][0]
    command += ["--trees", "0", "--copies", "1"]
    _, stdout, _ = run_cli([*command, "--out_dir", "ttt"])
    assert "the shipped weights" in stdout
    assert read_json("ttt/summary.json")["score"] == 1
    assert "between." in read_json("ttt/summary.json")["rules"]["task"][0]
    run_cli([*command, "--ttt_steps", "0", "--out_dir", "no_ttt"])
    assert read_json("no_ttt/summary.json")["score"] == 0


def test_defaults_depend_on_the_model(solve):
    write_json("task.json", make_arc_task(0))
    for flags, augment in (("", "both"), ("--preset quick", "both"), ("--run shipped", "mixed")):
        solve(f"{flags} --tasks task.json --ttt_steps 0 --copies 1 --votes 1", "out")
        assert read_json("out/summary.json")["config"]["augment"] == augment


def test_quick_preset_is_the_same_in_python_and_on_the_cli(run_cli, monkeypatch):
    configs = []
    monkeypatch.setattr(arc, "solve", configs.append)
    assert run_cli("arc.py solve --preset quick")[0] == 0
    assert configs == [arc.SolveConfig(preset="quick")]
    assert configs[0].copies == 0
    assert arc.SolveConfig().copies == 2


def test_scores_match_hand_computed_values():
    task = Task([], [None] * 2, [np.array([[1]]), np.array([[2]])])
    copies = [
        {"fit": 0, "votes": [[([[0]], 3), ([[1]], 1)], [([[2]], 3), ([[3]], 1)]]},
        {"fit": 1, "votes": [[([[1]], 2), ([[5]], 2)], [([[0]], 3), ([[1]], 1)]]},
    ]
    (attempts,) = arc.build_submission({"a": task}, {"a": copies}).values()
    assert [list(entry.values()) for entry in attempts] == [[[[1]], [[5]]], [[[0]], [[1]]]]
    assert arc.score_official(task, attempts) == 0.5
    assert arc.score_single_guesses(task, copies) == 3 / 8


def test_skipped_and_failed_tasks_score_zero(solve, monkeypatch):
    tasks = {"skipped": make_arc_task(0, side=9), "failed": make_arc_task(1)}
    tasks["skipped"]["test"][0]["output"] = arc.UNSOLVED["attempt_1"]
    write_json("tasks.json", tasks)
    monkeypatch.setattr(solver, "adapt_model", None)
    submission = solve("--tasks tasks.json --max_side 8", "out", exit_code=1)
    assert submission.keys() == tasks.keys()
    summary = read_json("out/summary.json")
    assert (summary["score"], summary["tasks"], summary["attempted"]) == (0, 2, 0)


def test_subdirectories_are_read_and_oversized_grids_are_skipped(solve):
    for name in ("top", "left/a", "left/deep/b", "right/a", ".hidden/c"):
        write_json(f"tasks/{name}.json", make_arc_task(len(name)))
    wide = {"train": [{"input": [[1] * 33], "output": [[2] * 33]}], "test": [{"input": [[1]]}]}
    write_json("tasks/wide.json", wide)
    for _ in range(2):  # the second time, tasks/ contains the first results
        submission = solve("--tasks tasks --ttt_steps 0 --copies 1", "tasks/out")
        assert submission.keys() == {"top", "left/a", "b", "right/a", "wide"}
    assert submission["wide"] == [arc.UNSOLVED]
    assert read_json("tasks/out/summary.json")["attempted"] == 4


def test_diverged_task_is_unsolved(solve):
    write_json("TASK.JSON", make_arc_task(0))
    assert solve("--tasks . --ttt_lr 1e9", "out", exit_code=1) == {"TASK": [arc.UNSOLVED]}


def test_interrupt_or_training_never_replaces_a_finished_result(
    solve, assert_rejected, monkeypatch
):
    write_json("task.json", make_arc_task(0))
    finished = solve("--tasks .", "out")
    monkeypatch.setattr(solver, "run_job", lambda job: signal.raise_signal(signal.SIGINT))
    assert solve("--tasks . --votes 9", "out", exit_code=130) == finished
    assert solve("--tasks .", "new", exit_code=130) == {"task": [arc.UNSOLVED]}
    assert_rejected("erd.py --steps 1 --out_dir out", "already holds")


@pytest.mark.parametrize("flags", ["--max_side 2", "--ttt_lr 1e9"])
def test_skipped_or_failed_tasks_never_replace_a_finished_result(solve, flags):
    write_json("task.json", make_arc_task(0))
    finished = solve("--tasks task.json", "out")
    assert solve(f"--tasks task.json {flags}", "out", exit_code=1) == finished
    assert read_json("out/summary.json")["attempted"] == 1


def test_solve_keeps_its_weights_when_the_checkpoint_is_replaced(solve, erd_run, monkeypatch):
    write_json("task.json", make_arc_task(0))
    shutil.copytree(erd_run, "early")
    train_erd("late", seed=1)
    flags = "--tasks task.json --ttt_steps 0 --copies 1"
    expected = solve(f"{flags} --run early", "from_early")
    assert solve(f"{flags} --run late", "from_late") != expected
    run_in_workers = jobs.run_in_workers

    def replace_checkpoint_and_run(*args):
        shutil.copy("late/ckpt.pt", "early")
        return run_in_workers(*args)

    monkeypatch.setattr(jobs, "run_in_workers", replace_checkpoint_and_run)
    assert solve(f"{flags} --run early", "replaced") == expected


def test_corrupt_result_is_solved_again(solve):
    write_json("task.json", make_arc_task(0))
    expected = solve("--tasks task.json", "out")
    path = next(Path("out").glob("solved/*/*.json"))
    path.write_text("{")
    assert solve("--tasks task.json", "out") == expected
    assert read_json(path)["votes"]


def test_killed_solve_continues_without_repeating_jobs(run_cli, start_script, erd_run):
    def read_results():
        return {path: path.read_bytes() for path in Path("out").glob("solved/*/*.json")}

    write_json("tasks.json", {str(seed): make_arc_task(seed) for seed in range(5)})
    command = f"arc.py solve --run {erd_run} --tasks tasks.json --ttt_steps 15 --votes 1"
    command += " --copies 1 --workers 1 --out_dir out"
    script = start_script(command)
    script.wait_until(read_results)
    script.process.kill()
    script.wait()
    finished = read_results()
    assert 0 < len(finished) < 5
    assert run_cli(command)[0] == 0
    assert read_json("out/summary.json")["attempted"] == 5
    assert finished.items() <= read_results().items()  # a result includes its duration


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"model": "gpt"},
        {"decoder": "autoregressive", "translation": "tokenwise", "positions": "1d"},
    ],
    ids=["one_pass", "gpt", "autoregressive"],
)
def test_every_transformer_solves_the_largest_and_smallest_grids(solve, flags):
    large = make_arc_task(0, side=30)
    del large["train"][1:]
    write_json("tasks.json", {"large": large, "small": make_arc_task(1, side=1)})
    train_erd("run", d_model=8, n_heads=1, **flags)
    submission = solve("--run run --tasks tasks.json --ttt_steps 1 --votes 1 --copies 1", "out")
    for (entry,) in submission.values():
        assert parse_grid(entry["attempt_1"], "").ndim == 2


@pytest.mark.parametrize(
    "grid, cause",
    [
        ([[1, 2], [3]], "the grid has ragged rows"),
        ([[1, 10]], "color 10"),
        ([[-1]], "color -1"),
        ([[1.5]], "color 1.5"),
        ([["1"]], 'color "1"'),
        ([[[1]]], "color [1]"),
        ([], "the grid is empty"),
        ([[]], "the grid is empty"),
        (None, "a grid must be a list of rows"),
    ],
)
def test_cli_reports_the_location_of_an_invalid_grid(assert_rejected, erd_run, grid, cause):
    invalid = make_arc_task(0)
    invalid["train"][1]["output"] = grid
    write_json("all.json", {"valid": make_arc_task(1), "invalid": invalid})
    command = f"arc.py solve --run {erd_run} --tasks all.json"
    assert_rejected(command, f"all.json, task invalid, train, output 2: {cause}")
    assert not Path("runs").exists()


def test_cli_rejects_invalid_files_and_flags(assert_rejected, erd_run):
    Path("truncated.json").write_text(json.dumps(make_arc_task(0))[:-9])
    Path("empty").mkdir()
    write_json("pairs.json", make_arc_task(0)["train"])
    write_json("task.json", make_arc_task(0))
    write_json("tasks/task.json", make_arc_task(0))
    write_json("answers.json", {"task": [[[1]]]})
    for flags, cause in {
        "--tasks truncated.json": "truncated.json is not valid JSON",
        "--tasks pairs.json": '{"train": [',
        "--tasks empty": "no .json file",
        "--tasks missing": "does not exist",
        "--tasks task.json --solutions task.json": "task task: expected a grid",
        "--tasks task.json --run empty": "config.json is missing",
        f"--tasks task.json --out_dir {erd_run}": "already holds",
        "--tasks tasks --out_dir tasks": "holds the tasks",
        "--tasks answers.json": "--solutions",
        "--ttt_steps -1": "--ttt_steps",
        "--max_side 31": "--max_side",
        "--copies 0": "cannot both be 0",
        "--no_vector": "pointer model",
    }.items():
        assert_rejected(f"arc.py solve --run {erd_run} {flags}", cause)
    assert_rejected(f"arc.py ablate --run {erd_run}", "pointer model")
    assert_rejected("arc.py", "command")
    with pytest.raises(UserError, match="pointer model"):
        arc.solve(arc.SolveConfig(run=erd_run, no_vector=True))


def test_cli_rejects_weights_that_read_a_deleted_feature(assert_rejected, monkeypatch):
    monkeypatch.delitem(arc.features.SCALARS, "row.odd")
    assert_rejected("arc.py solve --run shipped", "row.odd, which features.py lacks")


def test_trees_do_not_read_the_answers(solve):
    task = make_arc_task(0, test_count=2)
    write_json("task.json", task)
    flags = "--run shipped --tasks task.json --trees 4 --copies 0"
    expected = solve(flags, "with_answers")
    assert read_json("with_answers/summary.json")["score"] == 1
    for pair in task["test"]:
        pair["output"] = [[0]]
    write_json("task.json", task)
    assert solve(flags, "wrong_answers") == expected


@pytest.mark.renders
def test_train_ablate_and_solve_render_their_figures(run_cli, monkeypatch):
    monkeypatch.setattr(pretrain, "EVAL_BATCH_COUNT", 1)
    write_json("pairs/a.json", make_arc_task(0)["train"] * 2)
    flags = "--d_model 8 --steps 1 --data pairs --hold_out 0 --batch_cells 50 --out_dir run"
    assert run_cli(f"arc.py train {flags}")[0] == 0

    identity = [{"input": [[color, 1]], "output": [[color, 1]]} for color in range(4)]
    flip = make_arc_task(0, test_count=2)
    flip["train"].append(flip["test"].pop())
    tasks = {"identity": {"train": identity[:3], "test": identity[3:]}, "$flip^$": flip}
    write_json("tasks.json", tasks)
    flags = "--run run --tasks tasks.json --ttt_steps 1 --ttt_cells 20 --copies 1 --votes 1"
    flags += " --trees 1"
    assert run_cli(f"arc.py ablate {flags} --out_dir ablated")[0] == 0
    scores = read_json("ablated/summary.json")["scores"]
    assert list(scores)[:-1] == list(arc.ABLATIONS)
    assert scores["no model: copy the window"]["mean"] == 0.5
    assert all(Path("ablated", name).exists() for name in arc.ABLATE_OUTPUTS)

    assert run_cli(f"arc.py solve {flags} --out_dir solved")[0] == 0
    assert run_cli(f"arc.py solve {flags} --max_side 1 --out_dir all_skipped")[0] == 0
    figure_paths = list(Path().glob("*/*.png"))
    assert len(figure_paths) == 4
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in figure_paths)
