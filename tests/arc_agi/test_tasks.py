import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_arc_task, write_json
from numpy.random import RandomState

from arc_agi import pretrain, tasks
from support import cli


def test_public_tasks_are_arc_agi_1():
    training = tasks.load_public_tasks("train")
    evaluation = tasks.load_public_tasks("eval")
    assert len(training) == len(evaluation) == 400
    assert not training.keys() & evaluation.keys()
    assert "007bbfb7" in training
    assert all(task.answers for task in evaluation.values())


def test_generated_pairs_follow_their_rule_and_train_a_model(run_cli, monkeypatch):
    pytest.importorskip("reasoning_gym", reason="the rearc extra needs a C compiler")
    path = Path("re_arc/tasks/007bbfb7.json")  # its output is the input, tiled by itself
    path.parent.mkdir(parents=True)
    tasks.generate_task(40, 0.2, True, path)
    (pairs,) = tasks.read_pairs(Path("re_arc")).values()
    assert len({str(before) for before, _ in pairs}) == 40
    assert all(np.array_equal(after, np.kron(before > 0, before)) for before, after in pairs)
    monkeypatch.setattr(pretrain, "EVAL_BATCH_COUNT", 1)
    flags = "--model erd --d_model 12 --steps 2 --data re_arc --hold_out 0 --batch_cells 200"
    assert run_cli(f"arc.py train {flags}")[0] == 0


@pytest.fixture
def generated_names(monkeypatch):
    """Replace RE-ARC by the empty tasks a and b. Return the list of those generated so far."""
    names = []

    def generate_task(count, difficulty, verify, path):
        names.append(path.stem)
        path.write_text("[]")

    monkeypatch.setattr(cli, "require_extra", lambda *_: None)
    monkeypatch.setattr(tasks, "load_public_tasks", lambda _: "ab")
    monkeypatch.setattr(tasks, "generate_task", generate_task)
    return names


def test_only_a_corrupt_cache_file_is_generated_again(generated_names):
    directory = tasks.generate_dataset(4, 0.2, False)
    (directory / "b.json").write_text("[")
    assert tasks.generate_dataset(4, 0.2, False) == directory
    assert generated_names == ["a", "b", "b"]


def test_cache_key_depends_on_code_but_not_on_comments(generated_names, monkeypatch):
    def generate_with_source(source):
        monkeypatch.setattr(tasks.inspect, "getsource", lambda _: source)
        return tasks.generate_dataset(4, 0.2, False)

    directory = generate_with_source("x = 1\n")
    assert generate_with_source("# A comment\n\nx = 1  # another\n") == directory
    assert generated_names == ["a", "b"]
    assert generate_with_source("x = 2\n") != directory
    assert generated_names == ["a", "b", "a", "b"]


def test_batch_has_one_augmentation_per_episode_and_minimal_padding():
    def make_pairs(side, count):
        return [(np.full((side, side), 1), np.full((1, side), 2))] * count

    pair_lists = [make_pairs(3, 9) + make_pairs(12, 9), make_pairs(8, 3), make_pairs(30, 9)]
    pool = tasks.Pool(pair_lists, pairs=4, max_side=20)
    batches = [pool.draw_batch(1200, None, RandomState(seed)) for seed in range(20)]
    assert {inputs.shape for inputs, _ in batches} == {(18, 4, 4, 4), (2, 4, 12, 12)}
    assert all((outputs == outputs[:, :1]).all() for _, outputs in batches)


def test_odd_max_side_keeps_grids_of_that_side():
    pairs = [[(np.ones((side, side)), np.ones((1, 1)))] * 2 for side in (15, 16)]
    ((group,),) = tasks.Pool(pairs, pairs=2, max_side=15).by_side.values()
    assert len(group[0][0]) == 15


def test_directory_with_answers_json_lines_and_a_cycle(capsys):
    write_json("all/challenges.json", {"a": make_arc_task(0)})
    write_json("all/solutions.json", {"a": [[[1]]]})
    write_json("all/sample_submission.json", {"a": [{"attempt_1": [[0]], "attempt_2": [[0]]}]})
    Path("all/more.jsonl").write_text(2 * (json.dumps(make_arc_task(1)) + "\r\n\r\n"))
    Path("all/link").symlink_to(".")
    assert tasks.read_tasks(Path("all")).keys() == {"a", "more_1", "more_3"}
    assert capsys.readouterr().out.count("skipped") == 3


@pytest.mark.parametrize(
    "template, cause",
    [
        ('{{"a": {0}, "a": {0}}}', "the key 'a' occurs twice"),
        ('{{"Train": [], "Test": []}}', "lowercase keys"),
        ('[{{"input": [[1]], "output": [[1]]}}]', '"train": '),
    ],
)
def test_invalid_task_file_names_the_cause(template, cause):
    Path("task.json").write_text(template.format(json.dumps(make_arc_task(0))))
    with pytest.raises(cli.UserError, match=cause):
        tasks.read_tasks(Path("task.json"))
