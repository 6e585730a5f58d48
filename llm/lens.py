"""The logit lens on a pretrained model, and the hidden states of a prompt's words.

The lens applies the final norm to each block's output and passes that to the model's own head, so
any cap or scale on the logits applies to it too. The last layer's lens must then equal the model's
logits, and every batch checks that it does.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import probe
from data import Prompt
from llm.hooked_model import HookedCausalLM
from support.cli import UserError

UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class EncodedPrompt(NamedTuple):
    ids: list[int]
    target: list[int]
    mentions: dict[str, list[int]]  # for each word of a pair, the positions of its last mention

    @property
    def starts_with_word(self) -> bool:
        return any(0 in positions for positions in self.mentions.values())


class LensResult(NamedTuple):
    """One prompt, from the embedding (layer 0) to the last block. All tensors are on the CPU."""

    words: dict[str, Tensor]  # (layers, d_model) for each word, averaged over its tokens
    prob: Tensor  # (layers,) of the whole target: the product over its tokens
    rank: Tensor  # (layers,) of its worst token, so 1 means that greedy decoding generates it
    next_token: Tensor  # (vocab_size,) the model's own probabilities after the prompt


def encode_prompt(
    lm: HookedCausalLM, prompt: Prompt, try_space: bool = False
) -> list[EncodedPrompt]:
    """Encode the prompt with its target as typed and, with try_space, also after a space.
    A spelling that merges with the prompt's last token is omitted."""
    text = prompt.text.rstrip(" ")
    targets = [prompt.target]
    if text != prompt.text:  # a word's token includes the space before it
        targets = [" " + prompt.target.lstrip(" ")]
    elif try_space and not prompt.target[0].isspace():
        targets.append(" " + prompt.target)
    while lm.bos and text.startswith(lm.tokenizer.bos_token):  # lm.bos is the only one
        text = text.removeprefix(lm.tokenizer.bos_token)
    encoding = lm.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids = encoding.input_ids
    n = len(ids)
    joined = [lm.tokenize(text + target) for target in targets]
    spellings = [row[n:] for row in joined if 0 < n < len(row) and row[:n] == ids]
    if not spellings:
        raise UserError(f"{targets[0]!r} fuses with the prompt's last token; end it earlier")
    mentions = {}
    for word in prompt.words:
        start, end = find_last_mention(word, text, prompt.words)
        spans = enumerate(encoding.offset_mapping, len(lm.bos))
        # Any overlap counts, because `>,` can be one token.
        mentions[word] = [i for i, (left, right) in spans if left < end and right > start]
    encoded = [EncodedPrompt(lm.bos + ids, target, mentions) for target in spellings]
    lm.check_length(max(len(e.ids + e.target) - 1 + e.starts_with_word for e in encoded))
    return encoded


def run_likeliest_spelling(
    lm: HookedCausalLM, spellings: list[EncodedPrompt]
) -> tuple[EncodedPrompt, LensResult]:
    """Return the target's most probable spelling, scored after the prompt as typed."""
    scored = zip(spellings, run_lens(lm, spellings), strict=True)
    best, result = max(scored, key=lambda pair: pair[1].prob[-1].item())
    if best.starts_with_word:
        shifted = {word: [i + 1 for i in index] for word, index in best.mentions.items()}
        (rerun,) = run_lens(lm, [EncodedPrompt(lm.start + best.ids, best.target, shifted)], False)
        result = result._replace(words=rerun.words)
    return best, result


@torch.no_grad()
def run_lens(
    lm: HookedCausalLM, batch: Sequence[EncodedPrompt], every_layer: bool = True
) -> list[LensResult]:
    """Apply the logit lens. Without every_layer, `prob` and `rank` have only the last layer."""
    # Padding goes on the right, which causal attention ignores.
    ids = pad_sequence([torch.tensor(e.ids + e.target[:-1]) for e in batch], batch_first=True)
    rows = [i for i, e in enumerate(batch) for _ in e.target]
    positions = [len(e.ids) - 1 + k for e in batch for k in range(len(e.target))]

    def replace_head_input(head: nn.Module, args: Any) -> Tensor:
        """Return, at the targets' positions, the lens's inputs and then the model's own."""
        lens = [lm.norm(x[rows, positions]) for x in (layers if every_layer else layers[-1:])]
        own = args[0][rows, positions]
        if lens[-1].shape != own.shape:
            raise lm.create_unsupported_error()
        return torch.stack([*lens, own])

    with (
        lm.register_layer_hooks() as layers,
        lm.model.get_output_embeddings().register_forward_pre_hook(replace_head_input),
    ):
        # (layers + 1, target tokens, vocab_size)
        logits = lm.model(ids.to(lm.device), use_cache=False).logits.cpu()
    if not torch.allclose(logits[-2], logits[-1], rtol=1e-3, atol=1e-3):
        raise lm.create_unsupported_error()

    results = []
    by_prompt = logits[:-1].log_softmax(-1).split([len(e.target) for e in batch], dim=1)
    streams = torch.stack(layers, dim=1).cpu()  # (batch, layers, seq_len, d_model)
    for (_, target, mentions), log_probs, stream in zip(batch, by_prompt, streams, strict=True):
        log_prob = log_probs[:, range(len(target)), target].sum(1)
        results.append(
            LensResult(
                words={word: stream[:, index].mean(1) for word, index in mentions.items()},
                prob=log_prob.double().exp(),  # a long target's underflows in float32
                rank=probe.compute_rank(log_probs, torch.tensor(target)).amax(-1),
                next_token=log_probs[-1, 0].exp(),
            )
        )
    return results


# Word boundaries


def classify_character(character: str) -> str:
    """Adjacent characters of one class belong to one word. Punctuation has no class, nor have the
    letters of scripts that put no spaces between words."""
    name = unicodedata.name(character, "")
    if character.isdigit():
        return "digit"
    if unicodedata.category(character)[0] not in "LM" or name.startswith(UNSPACED):
        return ""
    return "hangul" if name.startswith("HANGUL") else "letter"


def is_boundary(text: str, index: int) -> bool:
    if not 0 < index < len(text):
        return True
    before, after = map(classify_character, text[index - 1 : index + 1])
    return before != after or not after


def find_mentions(word: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of word as a whole word: 1 is not in 12, nor sun in sunset, but 1 is in 1a2.
    A Korean word may be followed by a particle."""
    is_korean = classify_character(word[-1]) == "hangul"
    for match in re.finditer(f"(?=({re.escape(word)}))", text):  # matches may overlap
        start, end = match.span(1)
        if is_boundary(text, start) and (is_boundary(text, end) or is_korean):
            yield start, end


def find_last_mention(word: str, text: str, names: Collection[str]) -> tuple[int, int]:
    """Return the span of word's last mention that is not inside a longer one of names."""
    longer = [span for name in names if word in name != word for span in find_mentions(name, text)]
    for start, end in reversed(list(find_mentions(word, text))):
        if not any(left <= start and end <= right for left, right in longer):
            return start, end
    raise UserError(f"{word!r} of --pairs is not in the prompt as a whole word of its own")
