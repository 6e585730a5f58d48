"""The prompts, the controls and the command line of llm_probe.py, on tiny random models."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json
from llm_helpers import PROMPT, get_model_directory, load_hooked_model

import data
import figures.style
import llm_probe
from support.cli import print_once


def solve_prompt(text):
    """Return the answers that a control prompt's structure allows."""
    facts = re.findall(r"<e(\d)>(\w)<e(\d)>", text)
    (hub, other_hub), (query, _) = re.findall(r"<e(\d)>~<e(\d?)", text)
    relations = [r for s, r, t in facts if (s, t) == (hub, query)]
    return [t for s, r, t in facts if s == other_hub and r in relations]


def test_prompts_match_the_paper():
    assert data.paper_prompt(3) == PROMPT
    assert data.paper_prompt(4)[:2] == (
        "<e1>a<e2>, <e1>b<e3>, <e1>c<e4>. <e6>a<e5>, <e6>b<e7>, <e6>c<e8>. "
        "<e1>~<e6>, <e2>~<e5>, <e3>~<e7>, <e4>~<e",
        "8",
    )
    assert data.paper_prompt(5).text.endswith("<e1>~<e7>, <e2>~<e6>, <e3>~<e8>, <e4>~<e9>, <e5>~<e")
    for n in (5, 7, 40):
        prompt = data.paper_prompt(n)
        assert len(prompt.pairs) == n
        assert prompt.pairs[-1] == (f"<e{n}>", f"<e{2 * n}>")
    for text, target in data.VARIANTS.values():
        prompt = data.parse_prompt(text, target)
        assert len(prompt.pairs) == 3
        assert len(prompt.stated) == 1
        assert target in prompt.pairs[2][1]


def test_parse_prompt_keeps_multiword_names_whole():
    pairs = [("New York", "Albany"), ("Ohio", "New Columbus")]
    assert data.parse_prompt("New York~Albany, Ohio ~ New Columbus", "x", pairs).stated == pairs


def test_only_intact_controls_are_solvable_and_heuristics_score_chance():
    is_correct = []
    for index in range(200):
        intact, broken, wrong_pair = data.make_control_prompts(0, index).values()
        assert solve_prompt(intact.text) == [intact.target] != [intact.distractor]
        assert solve_prompt(broken.text) == solve_prompt(wrong_pair.text) == []
        assert intact.stated[0] in intact.pairs
        assert wrong_pair.stated[0] not in intact.pairs
        spokes = re.findall(r"\w<e(\d)>", intact.text)
        at_same_index = spokes[2 + spokes.index(intact.text[-5])]
        guesses = [spokes[-1], max(spokes[2:]), at_same_index]
        is_correct.append([guess == intact.target for guess in guesses])
    assert np.mean(is_correct, axis=0).tolist() == [0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    "get_answer, accuracy, beats_chance",
    [
        (lambda text: (solve_prompt(text) or ["0"])[0], 1, True),
        (lambda text: re.findall(r"(\d)>\.", text)[-1], 0.5, False),
    ],
    ids=["solver", "copier"],
)
def test_controls_distinguish_solver_from_copier(get_answer, accuracy, beats_chance):
    lm = load_hooked_model(get_model_directory("gpt2"))

    def override_logits(model, args, output):
        for row, text in enumerate(lm.tokenizer.batch_decode(args[0])):
            output.logits[:, row, lm.tokenizer.convert_tokens_to_ids(get_answer(text))] = 99

    lm.model.register_forward_hook(override_logits)
    controls = llm_probe.run_controls(lm, llm_probe.Config(n_controls=20))
    assert controls["intact"]["accuracy"]["mean"] == accuracy
    assert controls["copy_last"]["mean"] == 0.5
    for measure in ("accuracy", "forced_choice"):
        assert (controls["intact"][measure]["low"] > controls["chance"]) == beats_chance


def test_falls_are_paired_by_twin_at_layers_that_other_prompts_choose(monkeypatch):
    """Scored prompts fall most at the last layer, and the selection's one layer earlier."""
    count = 8

    def measure_control(lm, prompt, lens):
        index = next(counter) - llm_probe.SELECTION_COUNT
        energy = torch.tensor([9.0, 9, 0, 1] if index < 0 else [9.0, 9, 9, -9])
        if index >= 0:  # twins cancel, and the conditions share each twin's noise
            energy[2] -= 2 + index % count // 2 + (-1) ** index - index // count
        row = dict.fromkeys(["accuracy", "forced_choice", "copy_last"], True)
        return row | dict.fromkeys(["energy", "energy_stated", "advantage"], energy)

    counter = itertools.count()
    monkeypatch.setattr(llm_probe, "measure_control", measure_control)
    lm = load_hooked_model(get_model_directory("gpt2"))
    controls = llm_probe.run_controls(lm, llm_probe.Config(n_controls=count))
    radius = 1.96 * np.std([2, 3, 4, 5], ddof=1) / 2
    expected = {"mean": 3.5, "low": 3.5 - radius, "high": 3.5 + radius}
    assert controls["intact"]["fall"] == pytest.approx(expected)
    assert controls["broken"]["fall_lost"] == {"mean": 1, "low": 1, "high": 1}


def test_default_command_writes_results(run_cli, assert_rejected):
    command = f"llm_probe.py --model {get_model_directory('gemma2')} --n_controls 4 --out_dir out"
    exit_code, stdout, _ = run_cli(command)
    assert exit_code == 0
    assert re.search(r"^measure +intact +broken +wrong_pair$", stdout, re.M)
    for measure in ("accuracy", "forced_choice", "fall", "fall_lost", "fall_stated_lost"):
        assert re.search(rf"^{measure}( +\S+ \(\S+ to \S+\)){{3}}$", stdout, re.M)
    summary = read_json("out/summary.json")
    assert {"prob", "rank", "energy", "energy_null"} <= set(summary["layers"][0])
    assert len(summary["top5"]) == 5
    assert summary["controls"]["n"] == 4
    assert len(list(Path("out").glob("*.png"))) == 5
    assert_rejected(command, "already holds")


@pytest.mark.renders
@pytest.mark.filterwarnings("error:Glyph")
def test_figures_render_dollar_signs_and_missing_glyphs(run_cli):
    """One pair, of which the source is invalid mathtext and the font lacks the counterpart."""
    flags = ["--prompt", "$x^_$ is to 日本 as 中国 is to", "--pairs", "$x^_$/日本"]
    flags += ["--target", "$y_$", "--n_controls", "4"]
    exit_code, stdout, _ = run_cli(["llm_probe.py", "--model", get_model_directory("gpt2"), *flags])
    assert exit_code == 0
    assert "#1 is '日本'" in stdout
    assert read_json("runs/001/summary.json")["layers"][0]["energy_null"] is None
    for name in ("layers", "pca", "pca_layers", "controls"):
        assert Path(f"runs/001/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_display_names_number_each_missing_text_once(capsys):
    print_once.cache_clear()
    names = figures.style.get_display_names(["日本", "sun", "中国", "日本", "x" * 17])
    assert names == ["#1", "sun", "#2", "#1", "#3"]
    assert re.findall(r"#[12] is .*", capsys.readouterr().out) == ["#1 is '日本'", "#2 is '中国'"]


def test_pca_of_one_pair_has_no_second_component(run_cli, monkeypatch):
    y_values = []
    monkeypatch.setattr(
        "figures.style.draw_arrows", lambda ax, points, title: y_values.extend(points[:, 1])
    )
    run_cli(f"llm_probe.py --model {get_model_directory('gpt2')} --n_controls 0 --pairs <e1>/<e6>")
    assert y_values
    assert not any(y_values)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--prompt", ""], "empty"),
        (["--prompt", "a~b c~"], "--target"),
        (["--prompt", "a is to b", "--target", "c"], "--pairs"),
        (["--prompt", "a~b " * 100, "--target", "c"], "too long"),
        (["--prompt", "a b c", "--target", "d", "--pairs", "b/a b"], "of its own"),
        (["--dtype", "bfloat16"], "would round"),
        (["--pairs", "sun/<e1>"], "'sun'"),
        (["--pairs", "<e1>"], "joined by /"),
        (["--variant", "2", "--n_entities", "4"], "give one"),
        (["--n_controls", "3"], "must be even"),
    ],
)
def test_cli_rejects_invalid_flags(assert_rejected, flags, cause):
    assert_rejected(["llm_probe.py", "--model", get_model_directory("llama"), *flags], cause)


def test_cli_reports_missing_model(assert_rejected):
    assert_rejected("llm_probe.py --model ./no/such/model", "SmolLM2")


def test_cli_reports_missing_extra(assert_rejected, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert_rejected("llm_probe.py", 'pip install -e ".[llm]"')
