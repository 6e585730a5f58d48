"""Time steering here and in TransformerLens, in one process, as CPU time on one thread.

    pip install transformer-lens
    python benchmarks/bench_words.py [MODEL]

All three methods add the same vectors to the same prompts, in one batch, decode greedily, and drop
a row once it is correct or incorrect. TransformerLens does so by `run_with_hooks` on whole prompts,
and then with our own use of the cache as well. Loading is not timed.
"""

import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.model_bridge import TransformerBridge

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import probe
from llm import word_relations
from llm.generation import match_answer
from llm.hooked_model import OPEN_MODEL, HookedCausalLM
from support import wordlists
from support.device import disable_malloc_trim


def steer_with_lens(model, lm, questions, vectors, use_cache):
    question_count, kind_count, layer_count, _ = vectors.shape
    rows = [torch.tensor(lm.start + lm.tokenize(question.prompt)) for question in questions]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    mask = (ids >= 0).long()
    ids = ids.clamp(min=0)
    prompt_length = ids.shape[1]
    deltas = vectors.flatten(0, 2)
    active = torch.arange(len(deltas))
    keep = active // (kind_count * layer_count)
    row_questions = [questions[index] for index in keep]
    is_correct = torch.zeros(len(active), dtype=torch.bool)

    def create_hook(layer):
        def add_deltas(x, hook):
            if not use_cache or ids.shape[1] == prompt_length:
                is_steered = active % layer_count == layer
                x[is_steered, 0 if use_cache else prompt_length - 1] += deltas[active[is_steered]]

        return add_deltas

    def get_positions():
        return (mask.cumsum(1) - 1).clamp(min=0)

    names = ["blocks.0.hook_resid_pre"]
    names += [f"blocks.{index}.hook_resid_post" for index in range(layer_count - 1)]
    hooks = [(name, create_hook(layer)) for layer, name in enumerate(names)]
    if use_cache:
        inputs = dict(attention_mask=mask[:, :-1], position_ids=get_positions()[:, :-1])
        _, cache = model(ids[:, :-1], return_type="logits_and_cache", logits_to_keep=1, **inputs)
    while len(active):
        ids = ids[keep]
        mask = mask[keep]
        if use_cache:
            cache.reorder_cache(keep)
            new_ids = ids[:, -1:]
            inputs = dict(past_key_values=cache, position_ids=get_positions()[:, -1:])
        else:
            new_ids = ids
            inputs = dict(position_ids=get_positions(), logits_to_keep=1)
        logits = model.run_with_hooks(new_ids, fwd_hooks=hooks, attention_mask=mask, **inputs)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        texts = zip(active.tolist(), lm.tokenizer.batch_decode(ids[:, prompt_length:]), strict=True)
        matches = [match_answer(text, row_questions[row]) for row, text in texts]
        is_correct[active] = torch.tensor([bool(match) for match in matches])
        keep = torch.tensor([match is None for match in matches]).nonzero()[:, 0]
        active = active[keep]
    return is_correct.view(question_count, kind_count, layer_count)


@torch.no_grad()
def main(name=OPEN_MODEL):
    torch.set_num_threads(1)
    disable_malloc_trim()
    config = word_relations.Config(model=name, device="cpu")
    lm = HookedCausalLM(config)
    lm.load_weights()
    lens = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    # One batch of the default command: 8 capitals, each with 3 vectors at every layer.
    relations = wordlists.read_relations(wordlists.DEFAULT_PATH)
    capital = word_relations.split_folds(relations["capital"], config)
    opposite = word_relations.split_folds(relations["opposite"], config)
    folds = torch.arange(config.batch_size) % word_relations.FOLD_COUNT
    own = word_relations.compute_task_vectors(lm, capital, 0)[1][folds]
    other = word_relations.compute_task_vectors(lm, opposite, 0)[1][folds]
    torch.manual_seed(0)
    vectors = torch.stack([own, other, probe.sample_random_like(own)], dim=1)
    questions = word_relations.build_questions(capital)[: config.batch_size]
    methods = {
        "check_steering": word_relations.check_steering,
        "TransformerLens": partial(steer_with_lens, lens, use_cache=False),
        "the same, with our use of the cache": partial(steer_with_lens, lens, use_cache=True),
    }
    results = []
    print(f"| {name} | CPU time | ratio | rows correct | rows that differ |\n|---|---|---|---|---|")
    lens(torch.tensor([lm.start]))  # a warm-up, which compute_task_vectors was for our model
    for label, steer in methods.items():
        start = time.process_time()
        is_correct = steer(lm, questions, vectors)
        seconds = time.process_time() - start
        results.append((seconds, is_correct))
        our_seconds, our_is_correct = results[0]
        correct = f"{is_correct.sum()} of {is_correct.numel()}"
        differing = (is_correct != our_is_correct).sum()
        ratio = seconds / our_seconds
        print(f"| {label} | {seconds:.1f} s | {ratio:.2f}x | {correct} | {differing} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
