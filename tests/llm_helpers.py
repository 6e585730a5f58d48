"""Tiny random Hugging Face models, and reference computations in plain transformers."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from helpers import save_tiny_lm

import data
import llm_probe
from llm.hooked_model import HookedCausalLM, ModelConfig
from llm.lens import encode_prompt, run_likeliest_spelling

PROMPT = data.parse_prompt(*data.VARIANTS[1])
MODEL_ROOT = tempfile.TemporaryDirectory()  # removed when the process exits

GEMMA = dict(head_dim=16, num_key_value_heads=1)
SOFTCAPS = dict(attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=1)
PER_LAYER_INPUTS = GEMMA | dict(
    vocab_size_per_layer_input=200,
    hidden_size_per_layer_input=4,
    num_kv_shared_layers=0,
    layer_types=["sliding_attention", "full_attention", "full_attention"],
)


class Architecture(NamedTuple):
    options: dict
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    adds_bos: bool = False


ARCHITECTURES = {
    "llama": Architecture({}, adds_bos=True),
    "gemma2": Architecture(GEMMA | SOFTCAPS, adds_bos=True),
    "gpt2": Architecture({}, "transformer.h", "transformer.ln_f"),
    "gpt_neox": Architecture({}, "gpt_neox.layers", "gpt_neox.final_layer_norm"),
    "mistral": Architecture(dict(sliding_window=3, num_key_value_heads=1)),
    "bloom": Architecture({}, "transformer.h", "transformer.ln_f"),
    "gemma4_text": Architecture(PER_LAYER_INPUTS | dict(num_kv_shared_layers=1), adds_bos=True),
}


@functools.cache
def get_model_directory(name):
    """Save a model of ARCHITECTURES[name] once per process."""
    architecture = ARCHITECTURES[name]
    directory = Path(MODEL_ROOT.name, name)
    return save_tiny_lm(directory, name, architecture.options, architecture.adds_bos)


def load_hooked_model(directory, device="cpu", dtype="float32"):
    lm = HookedCausalLM(ModelConfig(model=directory, dtype=dtype, device=device))
    lm.load_weights()
    return lm


def load_reference_model(directory):
    options = dict(attn_implementation="eager", dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


def summarize_prompt(lm, prompt, try_space=True):
    encoded, result = run_likeliest_spelling(lm, encode_prompt(lm, prompt, try_space))
    return llm_probe.summarize_prompt(lm, prompt, encoded, result)


@torch.no_grad()
def compute_reference_prob(model, tokenizer, text, target):
    ids = torch.tensor(tokenizer(text + target).input_ids)
    logits = model(ids[None], use_cache=False).logits[0, :-1]
    probs = logits.softmax(-1).gather(1, ids[1:, None])
    return probs[len(tokenizer(text).input_ids) - 1 :].double().prod().item()
