"""Flags and configs, through the command line and from Python."""

import os
import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, read_json, read_metrics

import train
from support.cli import UserError
from train import Config

TINY = "train.py --n_entities 8 --d_model 16 --vocab used --device cpu"
GRAPH = dict(graph=f"{ROOT}/examples/numbers.csv", pairs=f"{ROOT}/examples/numbers_pairs.csv")
GRAPH_FLAGS = "--graph {graph} --pairs {pairs}".format_map(GRAPH)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--lrr 1", "--lrr"),
        ("--lr nan", "--lr"),
        ("--lr inf", "--lr"),
        ("--lr=-1", "--lr"),
        ("--epochs 1.5", "--epochs"),
        ("--untied maybe", "--untied"),
        ("--optimizer adamww", "maybe you meant 'adamw'"),
        ("aks e1 f", "maybe you meant 'ask'"),
        ("--lr 1 ask e1 f", "unrecognized arguments: ask"),
        ("--n_entities 21", "even"),
        ("--n_entities 4", "--n_entities"),
        ("--n_relations 8", "at least 9"),
        ("--comp_ood_ratio 1.5", "--comp_ood_ratio"),
        ("--analogy_ood_ratio -0.1", "--analogy_ood_ratio"),
        ("--atomic_removed 1", "too few facts"),
        ("--n_heads 3", "--n_heads 3"),
        ("--n_heads 128", "multiple of 2"),
        ("--batch_size 0", "--batch_size"),
        ("--seed -1", "--seed"),
        ("--n_entities 20000", "the limit is 20,000,000"),
        ("--d_model 1000000", "between 2 and 4096"),
        ("--n_relations 4000000000", "between 1 and 1000000"),
        ("--resume", "no run"),
        ("--resume --out_dir nowhere", "nowhere"),
        (f"{GRAPH_FLAGS} --n_relations 5", "--n_relations has no effect with --graph"),
        (f"{GRAPH_FLAGS} --world paper", "--world has no effect with --graph"),
        (f"{GRAPH_FLAGS} --vocab used", "--vocab has no effect with --graph"),
        (f"{GRAPH_FLAGS} --n_entities 30", "--n_entities has no effect with --graph"),
        ("--table_decay 5", "--table_decay has no effect without --weight_decay"),
        ("--model bag --n_layers 2", "--n_layers has no effect with --model bag"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_flag_gives_one_line_and_writes_nothing(assert_rejected, flags, cause):
    assert_rejected(f"train.py {flags}", cause)
    assert not os.listdir()


@pytest.mark.parametrize(
    "flags, cause",
    [
        (dict(lrr=1), "no field 'lrr'"),
        (dict(preset="wirign"), "--preset must be wiring or graph or brief"),
        (dict(epochs="3"), "of type int"),
        (dict(model="bag", n_layers=3), "no effect"),
    ],
)
def test_bad_keyword_raises(flags, cause):
    with pytest.raises(UserError, match=cause):
        Config(**flags)


@pytest.mark.parametrize(
    "flags, name, expected",
    [
        ("--lr 1", "lr", 1.0),
        ("--lr=1e-3", "lr", 0.001),
        ("--untied", "untied", True),
        ("--untied false", "untied", False),
        ("--untied=False", "untied", False),
        ("--untied 0", "untied", False),
    ],
)
def test_flag_spellings(run_cli, flags, name, expected):
    assert run_cli(f"{TINY} --epochs 0 {flags}")[0] == 0
    assert read_json("runs/001/config.json")[name] == expected


@pytest.mark.parametrize("keywords", [dict(preset="wiring"), dict(world="wiring"), GRAPH])
def test_keywords_and_flags_give_the_same_run(run_cli, keywords):
    keywords = keywords | dict(epochs=0, device="cpu")
    flags = " ".join(f"--{name} {value}" for name, value in keywords.items())
    assert run_cli(f"train.py {flags} --out_dir flags")[0] == 0
    run_directory, rows = train.train(Config(**keywords))
    saved = read_json(run_directory / "config.json")
    assert saved == read_json("flags/config.json")
    assert rows == read_metrics("flags")
    assert saved["lr"] == 1e-2 and saved["n_layers"] == 2


def test_preset_values_are_accepted_as_keywords():
    assert Config(**train.WIRING) == Config(preset="wiring")
    assert Config(**train.PRESETS["graph"] | {"epoch_facts": 2560}, **GRAPH) == Config(**GRAPH)
    assert Config(**train.WIRING, model="bag").model == "bag"
    assert Config(preset="wiring", weight_decay=0).table_decay == 10


def test_replace_keeps_every_other_field():
    config = Config(preset="brief", n_layers=3)
    changed = replace(config, model="bag")
    assert changed.model == "bag" and replace(changed, model="gpt") == config


def test_resume_keyword_takes_the_saved_flags():
    config = Config(n_entities=np.int64(6), d_model=8, epochs=2, lr=0.05, out_dir=Path("runs/a"))
    train.train(config)
    assert (
        Config(resume=True) == Config(resume=True, out_dir="runs/a") == replace(config, resume=True)
    )
    assert train.train(Config(resume=True, epochs=3))[1][-1]["epoch"] == 3


def test_resume_with_the_same_preset_keeps_the_saved_flags(run_cli, assert_rejected):
    flags = "--n_entities 6 --n_relations 2 --d_model 8 --epoch_facts 64 --lr 0.02 --epochs 2"
    run_cli(f"train.py --preset wiring {flags}")
    expected = read_json("runs/001/config.json")
    assert run_cli("train.py --preset wiring --resume")[0] == 0
    assert read_json("runs/001/config.json") == expected
    assert_rejected("train.py --preset brief --resume", "--vocab 'full', which --resume cannot")


def test_run_without_a_saved_preset_resumes_only_with_a_matching_one(run_cli, assert_rejected):
    """Formats 1 to 3 did not save the preset's name."""
    flags = " ".join(f"--{name} {value}" for name, value in train.PRESETS["brief"].items())
    run_cli(f"train.py {flags} --d_model 8 --epochs 1")
    assert read_json("runs/001/config.json")["preset"] == ""
    assert_rejected("train.py --preset wiring --resume", "--world")
    assert run_cli("train.py --preset brief --resume")[0] == 0
    assert read_json("runs/001/config.json")["epochs"] == 1


@pytest.mark.parametrize(
    "command",
    [
        "data.py",
        "data.py relations",
        "train.py",
        "train.py ask",
        "probe.py",
        "llm_probe.py",
        "llm_probe.py words",
        "relations.py",
        "relations.py ask",
        "erd.py",
        "arc.py train",
        "arc.py solve",
        "sweep.py",
        "sweep.py --script erd",
    ],
)
def test_help_gives_every_flags_default(run_cli, command):
    exit_code, stdout, _ = run_cli(f"{command} --help")
    entries = re.split(r"\n  (?=--)", stdout.split("\noptions:")[1])[1:]
    assert exit_code == 0 and entries
    for entry in entries:
        assert "(default: " in " ".join(entry.split()), entry


def test_help_lists_every_field_and_subcommand(run_cli):
    _, stdout, _ = run_cli("train.py --help")
    names = [field.name for field in fields(Config) if field.name != "graph_json"]
    assert all(f"--{name}" in stdout for name in names)
    assert "{ask}" in stdout


def test_cli_reports_out_of_memory(monkeypatch, run_cli):
    monkeypatch.setattr("model.GPT.loss", lambda *_: torch.empty(2**58))
    message, _, _ = run_cli(TINY)  # sys.exit prints a message, and exits with status 1
    assert message.startswith("error: out of memory; reduce")


def test_script_exits_with_clean_stderr_on_a_cp1252_console():
    command = [sys.executable, ROOT / "train.py", *TINY.split()[1:], "--epochs=1", "--out_dir=Ġ"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert b"dynamics.png" in process.stdout
    assert [line for line in process.stderr.splitlines() if line and b"%|" not in line] == []
