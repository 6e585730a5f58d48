import json
from pathlib import Path

import pytest
from helpers import make_arc_task, write_json
from torch.testing import assert_close

import arc
from arc_agi import pretrain, solver
from support import runs

TRAIN = "arc.py train --d_model 12 --hold_out 0 --batch_cells 50 --device cpu"


@pytest.fixture(autouse=True)
def pairs(monkeypatch):
    """Write training pairs to pairs/a.json, and return them."""
    monkeypatch.setattr(pretrain, "EVAL_BATCH_COUNT", 2)
    pairs = [pair for seed in range(9) for pair in make_arc_task(seed)["train"]]
    write_json("pairs/a.json", pairs)
    return pairs


def test_shipped_weights_are_small_and_have_the_default_config():
    assert sum(path.stat().st_size for path in arc.SHIPPED.iterdir()) <= 2_000_000
    saved = runs.read_config_json(arc.SHIPPED)
    expected = json.loads(arc.Config().to_json())
    older = ("format", "preset", "candidates", "scalars")  # test_features.py checks the last two
    assert saved | {name: expected[name] for name in older} == expected
    assert solver.load_model(arc.SHIPPED)[1] == arc.Config.steps


def test_resumed_run_equals_uninterrupted_run(run_cli, interrupt_at):
    command = f"{TRAIN} --steps 4 --data pairs"
    assert run_cli(f"{command} --out_dir uninterrupted")[0] == 0
    with interrupt_at(2):
        assert run_cli(f"{command} --out_dir resumed")[0] == 130
    assert run_cli("arc.py train --resume --out_dir resumed")[0] == 0
    expected, _ = solver.load_model("uninterrupted")
    resumed, _ = solver.load_model("resumed")
    assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_resume_accepts_moved_data_and_rejects_changed_data(run_cli, assert_rejected, pairs):
    command = f"{TRAIN} --model erd --out_dir run"
    assert run_cli(f"{command} --data pairs --steps 2")[0] == 0
    Path("pairs").rename("moved")
    assert run_cli(f"{command} --data moved --resume --steps 3")[0] == 0
    pairs[-1]["output"][0][0] ^= 1
    write_json("moved/a.json", pairs)
    assert_rejected(f"{command} --data moved --resume --steps 4", "other data")


def test_solve_uses_the_newest_run_by_default(run_cli):
    assert run_cli(f"{TRAIN} --model erd --steps 2 --data pairs")[0] == 0
    write_json("task.json", make_arc_task(0))
    exit_code, stdout, _ = run_cli("arc.py solve --tasks task.json --ttt_steps 0 --votes 1")
    assert exit_code == 0
    assert f"copies of {Path('runs/001')}" in stdout


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--model pointer --patch 5", "--patch has no effect with --model pointer"),
        ("--model gpt --patch 5", "--patch has no effect with --model gpt"),
        ("--preset transformer --loops 3", "--loops has no effect with --model erd"),
        ("--model gpt --loops 3", "--loops has no effect with --model gpt"),
        ("--data pairs --generate 9", "--generate has no effect with --data"),
        ("--data pairs --difficulty 0.5", "--difficulty has no effect with --data"),
        ("--data pairs --verify", "--verify has no effect with --data"),
        ("--data pairs --pairs 19", "no training task has"),
    ],
)
def test_cli_rejects_invalid_flags(assert_rejected, flags, cause):
    assert_rejected(f"arc.py train {flags}", cause)
    assert not Path("runs").exists()


@pytest.mark.parametrize("flags", ["--preset transformer", "--model erd", "--decoder one_pass"])
def test_transformer_preset_is_the_same_in_python_and_on_the_cli(run_cli, monkeypatch, flags):
    configs = []

    def record_config(config):
        configs.append(config)
        return Path("run"), []

    monkeypatch.setattr(arc, "train", record_config)
    assert run_cli(f"arc.py train {flags}")[0] == 0
    assert configs == [arc.Config(preset="transformer")]
    assert configs[0].get_saved_flags().items() >= pretrain.TRANSFORMER.items()
