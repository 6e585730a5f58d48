"""The logit lens on tiny random models, against plain transformers. No test downloads anything."""

import re
import shutil

import numpy as np
import pytest
import torch
from helpers import save_tiny_lm, write_json
from llm_helpers import (
    ARCHITECTURES,
    GEMMA,
    PER_LAYER_INPUTS,
    PROMPT,
    compute_reference_prob,
    get_model_directory,
    load_hooked_model,
    load_reference_model,
    summarize_prompt,
)
from torch.testing import assert_close

import data
from llm.hooked_model import HookedCausalLM, ModelConfig
from llm.lens import encode_prompt, find_last_mention, run_lens
from support.cli import UserError

LENS_ARCHITECTURES = ["llama", "gemma2", "gpt2", "gpt_neox"]


def load_tokenizer_only(name):
    return HookedCausalLM(ModelConfig(model=get_model_directory(name)))


def compute_reference_energies(states, tokens):
    """Return energy, energy_null and energy_stated of PROMPT from states (seq_len, d_model)."""
    last_positions = {token: index for index, token in enumerate(tokens)}
    units = {}
    for digit in "123647":
        position = last_positions[digit]
        mean = states[position - 2 : position + 2].mean(0)  # the tokens <, e, digit and >
        units[digit] = mean / np.linalg.norm(mean)
    distances = np.array([[np.sum((units[s] - units[t]) ** 2) for t in "647"] for s in "123"])
    return [distances.trace() / 3, (distances.sum() - distances.trace()) / 6, distances[0, 0]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", LENS_ARCHITECTURES)
@torch.no_grad()
def test_each_layer_equals_truncated_model(name, device):
    architecture = ARCHITECTURES[name]
    lm = load_hooked_model(get_model_directory(name), device)
    result = summarize_prompt(lm, PROMPT, try_space=False)
    tokens = ["<bos>"] * architecture.adds_bos + re.findall(">,|.", PROMPT.text)
    ids = torch.tensor([lm.tokenizer.convert_tokens_to_ids(tokens)])
    target = lm.tokenizer.convert_tokens_to_ids("7")
    assert len(result["layers"]) == 4
    for depth, row in enumerate(result["layers"]):
        model = load_reference_model(get_model_directory(name))
        del model.get_submodule(architecture.blocks)[depth:]
        probs = model(ids, use_cache=False).logits[0, -1].softmax(-1)
        assert row["prob"] == pytest.approx(probs[target].item(), rel=1e-3)
        assert row["rank"] == probs.argsort(descending=True).tolist().index(target) + 1

        model.set_submodule(architecture.final_norm, torch.nn.Identity())
        states = model.base_model(ids, use_cache=False).last_hidden_state[0].numpy()
        energies = [row["energy"], row["energy_null"], row["energy_stated"]]
        assert energies == pytest.approx(compute_reference_energies(states, tokens), rel=1e-3)
    top_probs = [entry["prob"] for entry in result["top5"]]
    assert top_probs == pytest.approx(probs.topk(5).values.tolist(), rel=1e-3)


@pytest.mark.parametrize("name", LENS_ARCHITECTURES)
def test_padded_batch_equals_single_prompts(name):
    lm = load_hooked_model(get_model_directory(name))
    batch = [encode_prompt(lm, data.paper_prompt(n))[0] for n in (3, 7, 4)]
    position_counts = []
    lm.model.register_forward_hook(lambda _, __, out: position_counts.append(out.logits.shape[1]))
    results = run_lens(lm, batch)
    assert position_counts == [4]  # one forward pass, with the head only at the 4 target tokens
    for encoded, result in zip(batch, results, strict=True):
        assert_close(result, run_lens(lm, [encoded])[0], rtol=1e-3, atol=1e-4)


def test_equal_logits_get_the_worst_rank():
    lm = load_hooked_model(get_model_directory("llama"))
    lm.model.lm_head.weight.data.zero_()
    (result,) = run_lens(lm, encode_prompt(lm, PROMPT))
    assert result.rank.tolist() == [200] * 4


def test_target_gets_its_more_probable_spelling():
    rng = np.random.RandomState(0)
    has_space = set()
    for name in ("llama", "gpt2"):
        lm = load_hooked_model(get_model_directory(name))
        model = load_reference_model(get_model_directory(name))
        bias = 20 * (torch.arange(200) == lm.tokenize(" ")[0])  # otherwise a space never wins
        for head in (lm.model.lm_head, model.lm_head):
            head.register_forward_hook(lambda _, __, logits, bias=bias: logits + bias)
        for _ in range(15):
            suffix = "".join(rng.choice(list('ab1:"=-('), 3))
            target = "".join(rng.choice(list('ab1:"=-('), 3))
            text = f"x~y {suffix}"
            probs = {
                spelling: compute_reference_prob(model, lm.tokenizer, text, spelling)
                for spelling in (target, f" {target}")
            }
            result = summarize_prompt(lm, data.parse_prompt(text, target))
            assert result["target"] == max(probs, key=probs.get)
            expected = pytest.approx(max(probs.values()), rel=1e-3, abs=0)
            assert result["layers"][-1]["prob"] == expected
            has_space.add(result["target"][0] == " ")
    assert has_space == {True, False}


def test_encode_keeps_typed_space_and_one_bos():
    lm = load_tokenizer_only("llama")
    (expected,) = encode_prompt(lm, data.parse_prompt("a~b is", " c"), try_space=True)
    assert expected.ids[0] == 0
    assert expected.ids.count(0) == 1
    assert lm.tokenizer.decode(expected.target) == " c"
    for text, target in [("<bos>a~b is ", "c"), ("<bos><bos>a~b is ", " c")]:
        assert encode_prompt(lm, data.parse_prompt(text, target), try_space=True) == [expected]


def test_encode_skips_spelling_that_merges_with_prompt():
    lm = load_tokenizer_only("gpt2")
    prompt = data.parse_prompt("a~b c>", ",")
    (encoded,) = encode_prompt(lm, prompt, try_space=True)
    assert encoded.target == lm.tokenize(" ,")
    with pytest.raises(UserError, match="fuses"):
        encode_prompt(lm, prompt)


def test_encode_finds_last_whole_word_mentions():
    text = "<e1>~<e2> sun 1 sun sunset <e12>~<e3> 12 is"
    prompt = data.parse_prompt(text, "x", [("<e1>", "<e12>"), ("sun", "1")])
    (encoded,) = encode_prompt(load_tokenizer_only("gpt2"), prompt)
    assert encoded.mentions["<e1>"] == [0, 1, 2, 3]
    assert len(encoded.mentions["<e12>"]) == 5
    assert encoded.mentions["sun"] == [16, 17, 18]


@pytest.mark.parametrize(
    "marked",
    [
        "So [Virginia] is to Richmond as West Virginia is to",
        "[West] is not West Virginia",
        "行星绕[太阳]转",
        "我用[Python]写",
        "한국은 크다. [한국]의 수도는 대한국",
        "[แมว]เป็นสัตว์",
        "[लड़क] लड़का",  # a vowel sign belongs to its word
        "[1]a2 12",
    ],
)
def test_mention_is_found_in_any_script_and_outside_longer_names(marked):
    before, word, after = re.split(r"[\[\]]", marked)
    span = find_last_mention(word, before + word + after, [word, "West Virginia"])
    assert span == (len(before), len(before + word))


@torch.no_grad()
def test_start_token_precedes_first_word_only_for_hidden_states():
    lm = load_hooked_model(get_model_directory("gpt2"))
    model = load_reference_model(get_model_directory("gpt2"))
    layers = summarize_prompt(lm, data.parse_prompt("a is to b", " c", [("a", "b")]))["layers"]
    ids = torch.tensor([lm.tokenizer("<bos>a is to b").input_ids])
    states = torch.cat(model(ids, output_hidden_states=True).hidden_states[:-1])
    expected_energies = 2 - 2 * torch.cosine_similarity(states[:, 1], states[:, -1])
    assert [row["energy"] for row in layers[:-1]] == pytest.approx(expected_energies, rel=1e-3)
    expected_prob = compute_reference_prob(model, lm.tokenizer, "a is to b", " c")
    assert layers[-1]["prob"] == pytest.approx(expected_prob, rel=1e-3)


@pytest.mark.parametrize(
    "name, dtype",
    [("llama", "bfloat16"), ("gemma2", "bfloat16"), ("gpt2", "float16"), ("gpt_neox", "float16")],
)
def test_16_bit_weights_give_float32_results(name, dtype):
    shutil.copytree(get_model_directory(name), "half")
    model = load_reference_model(get_model_directory(name))
    model.to(getattr(torch, dtype)).save_pretrained("half")
    lm = load_hooked_model("half", dtype=dtype)
    assert {weight.element_size() for weight in lm.model.parameters()} == {2}
    (result,) = run_lens(lm, encode_prompt(lm, PROMPT))
    expected = compute_reference_prob(load_reference_model("half"), lm.tokenizer, PROMPT.text, "7")
    assert result.prob[-1].item() == pytest.approx(expected, rel=1e-4)


def test_final_norm_need_not_be_the_last_module():
    directory = get_model_directory("gemma4_text")
    lm = load_hooked_model(directory)
    (result,) = run_lens(lm, encode_prompt(lm, PROMPT))
    model = load_reference_model(directory)
    expected = compute_reference_prob(model, lm.tokenizer, PROMPT.text, "7")
    assert result.prob[-1].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("opt", {"do_layer_norm_before": False}, "cannot reproduce"),
        ("bert", {"is_decoder": True}, "cannot reproduce"),
        ("gemma3n_text", PER_LAYER_INPUTS, "one stream"),
        ("gemma3_text", GEMMA | {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_unsupported_architecture_is_rejected(run_cli, name, options, cause):
    exit_code, stdout, stderr = run_cli(f"llm_probe.py --model {save_tiny_lm(name, name, options)}")
    assert exit_code == 2
    assert not stdout
    assert cause in stderr.splitlines()[-1]


def test_adapter_is_rejected(assert_rejected):
    write_json("lora/adapter_config.json", {"peft_type": "LORA"})
    assert_rejected("llm_probe.py --model lora", "merge it first")
