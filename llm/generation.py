"""Greedy decoding of short answers by a pretrained model, with or without steering."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llm.hooked_model import HookedCausalLM, Steering
from support.cli import UserError


class Question(NamedTuple):
    prompt: str
    word: str = ""  # the word that the prompt asks about
    answers: tuple[str, ...] = ("",)  # any is correct
    steering: Steering | None = None


class Generations(NamedTuple):
    is_correct: Tensor  # (questions,)
    states: Tensor  # (questions, layers, d_model) at each prompt's last token
    texts: list[str]


def match_answer(text: str, question: Question) -> bool | None:
    """Return whether text starts with a whole answer, or None if that depends on the next token.
    Case is ignored, unless copying the question's word would then be correct."""
    text = text.lstrip(" ").rstrip("\ufffd")  # without an incomplete UTF-8 character
    answers = [answer.casefold() for answer in question.answers]
    if question.word.casefold() in answers:
        answers = list(question.answers)
    else:
        text = text.casefold()
    for answer in answers:
        suffix = text[len(answer) :]
        if text.startswith(answer) and suffix:
            # Guinea is not Guinea-Bissau, can is not can't, m is not m/s, and 7 is not 7.25.
            joiners = "-'\u2019/+" + ".," * answer[-1:].isdigit()
            if suffix in joiners:
                return None
            is_combining_mark = unicodedata.category(suffix[0])[0] == "M"
            if not re.match(rf"[{joiners}]?[^\W_]", suffix) and not is_combining_mark:
                return True
    return None if any(answer.startswith(text) for answer in answers) else False


@torch.no_grad()
def generate_answers(
    lm: HookedCausalLM, questions: Sequence[Question], whole_words: bool = False
) -> Generations:
    """Decode each row until its text is correct or incorrect and, with whole_words, its word ends.

    All but a prompt's last token is run once for each distinct prompt, and a finished row is
    dropped. So a steered row costs about one token.
    """
    prompts = [question.prompt for question in questions]
    distinct = list(dict.fromkeys(prompts))
    rows = [torch.tensor(lm.start + lm.tokenize(text)) for text in distinct]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    prompt_length = ids.shape[1]
    _, cache = predict_tokens(lm, ids[:, :-1], None)

    texts = [""] * len(questions)

    def is_unfinished(row: int) -> bool:
        is_inside_word = whole_words and not re.search(r"\w\W|\n", texts[row])
        return is_inside_word or match_answer(texts[row], questions[row]) is None

    keep = list(map(distinct.index, prompts))  # the rows of ids and of the cache to continue
    active = list(range(len(questions)))  # the questions that they belong to
    max_bytes = max(len(answer.encode()) for question in questions for answer in question.answers)
    steering = [question.steering for question in questions if question.steering]
    with ExitStack() as hooks:
        layers = hooks.enter_context(lm.register_layer_hooks(steering))
        for _ in range(1 + max_bytes + 4):  # a space, the answer, and the character after it
            cache.reorder_cache(torch.tensor(keep, device=lm.device))
            ids, cache = predict_tokens(lm, ids[keep], cache)
            hooks.close()  # they apply only to the prompt's last token
            for row, generated in zip(active, ids[:, prompt_length:], strict=True):
                texts[row] = lm.tokenizer.decode(generated)
            keep = [index for index, row in enumerate(active) if is_unfinished(row)]
            active = [active[index] for index in keep]
            if not active:
                break
    is_correct = [bool(match) for match in map(match_answer, texts, questions, strict=True)]
    return Generations(torch.tensor(is_correct), torch.cat(layers, dim=1).cpu(), texts)


def predict_tokens(lm: HookedCausalLM, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Return ids, whose padding is -1, with the likeliest next tokens appended, and the
    updated KV cache. A cache that is passed in holds all but the last position."""
    lm.check_length(ids.shape[1])
    start = 0 if cache is None else -1
    mask = (ids >= 0).long().to(lm.device)
    output = lm.model(
        ids[:, start:].clamp(min=0).to(lm.device),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, start:],
        cache=cache,
        use_cache=True,
        logits_to_keep=1,
    )
    return torch.column_stack([ids, output.logits[:, -1].argmax(-1).cpu()]), output.cache


@torch.no_grad()
def check_cache(lm: HookedCausalLM) -> None:
    """Reject a model in which padding and the cache change a state, such as a recurrent one."""
    ids = torch.tensor([lm.start + lm.tokenize("a:")], device=lm.device)
    with lm.register_layer_hooks() as layers:
        lm.model(ids, use_cache=False)
    expected = layers[-1][0, -1].cpu()
    with suppress(AttributeError, KeyError, TypeError):  # it has no such cache
        states = generate_answers(lm, [Question("a:"), Question("a longer prompt:")]).states
        if (states[0, -1] - expected).norm() <= 1e-3 * expected.norm():
            return
    raise UserError(f"cannot steer {lm.name}: it has no cache that works with padding")
