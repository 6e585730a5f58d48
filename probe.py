"""Measure how a trained model computes its analogy: first its geometry, then interventions.

The paper's account is that counterparts align in the embedding, and that the functor token f
copies the source by attention, so that target = source + f. Its evidence is correlational. Here
each signal has a null, and interventions test the account. The last section tests what the model
of `train.py --preset wiring` computes instead.
"""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import support.openmp  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import figures.analogy
import model as model_module
from model import GPT, gather_positions
from support import checkpoints, cli, files, runs
from support.cli import UserError
from support.tables import Row, print_table

MAX_PAIRS = 256  # a larger task is measured on a sample of its pairs
DRAW_COUNT = 50  # random draws that each intervention and its control are averaged over
EVAL_BATCH_SIZE = 256
MIN_FACTS = 10  # a test with fewer eligible facts is omitted
Z_95 = 1.96
OUTPUTS = [
    "mechanism.png",
    "pca.png",
    "shape.png",
    "attention.png",
    "parts.png",
    "parts.json",
    "interventions.png",
    "interventions.json",
]


# Geometry. sources and targets are (..., n_pairs, d_model), and row i of each is one pair.


def compute_off_diagonal_mean(matrix: Tensor) -> Tensor:
    """Average (..., n, n) over mismatched pairs. This is the null for the mean of its diagonal."""
    is_diagonal = torch.eye(matrix.shape[-1], dtype=torch.bool)
    return matrix[..., ~is_diagonal].mean(-1)


def energy(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Dirichlet energy, the mean squared distance between counterparts, and its null."""
    differences = sources[..., :, None, :] - targets[..., None, :, :]
    squared_distances = differences.square().sum(-1)  # (..., n_pairs, n_pairs)
    counterpart_distances = squared_distances.diagonal(dim1=-2, dim2=-1)
    return counterpart_distances.mean(-1), compute_off_diagonal_mean(squared_distances)


def center_categories(entities: Tensor) -> Tensor:
    """Subtract each category's mean: (2 * n_pairs, d_model) -> (2, n_pairs, d_model)."""
    categories = entities.unflatten(0, (2, -1))
    return categories - categories.mean(1, keepdim=True)


def compute_alignment(entities: Tensor, pair_index: Any = ...) -> Row:
    """Return the mean cosine between the selected counterparts' centered embeddings, and its null.
    It is 1 if the two categories have the same shape, and -1 if they are mirror images.
    pair_index selects the pairs; its default, an Ellipsis, selects all."""
    sources, targets = F.normalize(center_categories(entities), dim=-1)
    cosines = sources @ targets.T  # (n_pairs, n_pairs)
    cosine = cosines.diagonal()[pair_index].mean()
    return {"cosine": cosine.item(), "null": compute_off_diagonal_mean(cosines).item()}


def compute_group_cosines(vectors: Tensor) -> tuple[float, float]:
    """Return the mean cosine of vectors (n_groups, group_size, d) within and across groups."""
    units = F.normalize(vectors, dim=-1)
    centers = units.mean(1)
    within = compute_off_diagonal_mean(units @ units.mT).mean()
    return within.item(), compute_off_diagonal_mean(centers @ centers.T).item()


def pca(points: Tensor, reference: Tensor | None = None) -> Tensor:
    """Project points (n, d) on the first two principal components of reference (default: points).
    Each component's sign makes the first reference point negative."""
    reference = points if reference is None else reference
    mean = reference.mean(0)
    components = torch.linalg.svd(reference - mean, full_matrices=False).Vh[:2].T  # (d, 2)
    components = torch.where((reference[0] - mean) @ components > 0, -components, components)
    return (points - mean) @ components


# Scores


def compute_rank(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's rank in logits (..., batch, vocab_size). Tied tokens all get the worst
    of their ranks, so a tie is never correct."""
    target_logits = logits[..., torch.arange(len(targets)), targets, None]
    return logits.shape[-1] - (logits < target_logits).sum(-1, dtype=torch.int32)


def compute_top1_accuracy(logits: Tensor, targets: Tensor) -> float:
    return (compute_rank(logits, targets) == 1).cpu().double().mean().item()


def score_targets(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each target's logit, probability and rank in logits (..., batch, vocab_size)."""
    logit = logits[..., torch.arange(len(targets)), targets]
    prob = (logit - logits.logsumexp(-1)).exp()
    return {"logit": logit, "prob": prob, "rank": compute_rank(logits, targets).float()}


def score_facts(model: GPT, task: data.Task, facts: data.Facts) -> Row:
    """Return the top-1 accuracy, in which any target of a prompt is correct, and the mean
    probability of the answers."""
    scores = []
    for prompts, answers, last_positions in facts.split(EVAL_BATCH_SIZE):
        logits = model(prompts, last_positions)  # (batch, vocab_size)
        if len(task.targets) < len(task.edges):  # some source and relation have several targets
            rows = zip(prompts.tolist(), last_positions.tolist(), logits.argmax(1), strict=True)
            is_valid = [int(top) in task.find_answers(row[: last + 1]) for row, last, top in rows]
            answers = logits.argmax(1).where(torch.tensor(is_valid).to(answers.device), answers)
        batch = score_targets(logits, answers)
        scores.append(torch.stack([batch["rank"] == 1, batch["prob"]]).cpu())
    accuracy, prob = torch.cat(scores, dim=1).double().mean(1).tolist()
    return {"accuracy": accuracy, "prob": prob}


def compute_wilson_interval(successes: Tensor) -> Row:
    """Return the mean of successes, and its 95% Wilson interval."""
    n = len(successes)
    mean = successes.double().mean().item()
    scale = 1 + Z_95**2 / n
    center = (mean + Z_95**2 / (2 * n)) / scale
    radius = Z_95 * (mean * (1 - mean) / n + Z_95**2 / (4 * n**2)) ** 0.5 / scale
    return {"mean": mean, "low": max(0, center - radius), "high": min(1, center + radius)}


# Hooks. `inputs` are the model's arguments: (tokens,) or (tokens, output_positions). Layer L has
# these activations, and resid.N is the input of the final norm in a model of N layers:
#
#     resid.L      (batch, seq_len, d_model)            the block's input
#     pattern.L    (batch, n_heads, seq_len, seq_len)   attention weights, from queries to keys
#     z.L          (batch, seq_len, n_heads, head_dim)  each head's output, before out_proj
#     attn_out.L   (batch, seq_len, d_model)            what attention adds to the residual stream
#     mlp_out.L    (batch, seq_len, d_model)            what the MLP adds

ACTIVATIONS = ("resid", "pattern", "z", "attn_out", "mlp_out")
type Hooks = Mapping[str, Callable[[Tensor], Tensor | None]]


def run_with_hooks(model: GPT, inputs: Iterable[Tensor], hooks: Hooks) -> Tensor:
    """Return the logits, with hooks[name](activation) replacing it, unless that returns None."""
    layer = -1  # counts calls, because blocks may be shared
    attention_args: tuple[Any, ...] = ()
    unused = set(hooks)

    def apply_hook(kind: str, x: Tensor) -> Tensor:
        name = f"{kind}.{layer}"
        unused.discard(name)
        result = hooks[name](x) if name in hooks else None
        return x if result is None else result

    def on_residual(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal layer
        layer += 1
        return apply_hook("resid", args[0]), *args[1:]

    def on_attention(_: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal attention_args
        attention_args = args

    def on_heads(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        attention: Any = model.blocks[layer].attention
        z = attention.split_heads(args[0])
        if f"pattern.{layer}" in hooks:  # calling forward directly skips the module's hooks
            pattern = apply_hook("pattern", attention.forward(*attention_args, return_weights=True))
            z = pattern @ attention.split_heads(attention.v_proj(attention_args[0]))
        return apply_hook("z", z.transpose(1, 2)).flatten(2)

    with ExitStack() as stack:  # removes PyTorch's hooks on exit
        add = stack.enter_context
        add(model.norm.register_forward_pre_hook(on_residual))
        for block in set(model.blocks):
            add(block.register_forward_pre_hook(on_residual))
            add(block.attention.register_forward_pre_hook(on_attention))
            add(block.attention.out_proj.register_forward_pre_hook(on_heads))
            add(block.attention.register_forward_hook(lambda _, __, x: apply_hook("attn_out", x)))
            add(block.mlp.register_forward_hook(lambda _, __, x: apply_hook("mlp_out", x)))
        logits = model(*inputs)
    if unused:
        raise UserError(f"the model never computes the activation {min(unused)}")
    return logits


def run_with_cache(
    model: GPT, inputs: Iterable[Tensor], kinds: Iterable[str] = ACTIVATIONS
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and the activations of the given kinds by name, in the order computed."""
    cache: dict[str, Tensor] = {}
    layer_count = len(model.blocks)
    names = [f"{kind}.{i}" for kind in kinds for i in range(layer_count + (kind == "resid"))]
    hooks = {name: partial(cache.setdefault, name) for name in names}
    return run_with_hooks(model, inputs, hooks), cache


def get_residual_stream(model: GPT, *inputs: Tensor) -> list[Tensor]:
    return list(run_with_cache(model, inputs, ["resid"])[1].values())


def get_attention_weights(model: GPT, tokens: Tensor) -> Tensor:
    """Return (n_layers, batch, n_heads, n_queries, n_keys)."""
    return torch.stack(list(run_with_cache(model, [tokens], ["pattern"])[1].values()))


def ablate_head(model: GPT, layer: int, head: int, *inputs: Tensor) -> Tensor:
    """Return the logits, with one head's output set to zero."""
    index = torch.tensor(head, device=model.embedding.device)
    return run_with_hooks(model, inputs, {f"z.{layer}": lambda z: z.index_fill(2, index, 0)})


def plot_attention(model: GPT, tokens: Tensor, names: list[str], path: Path | str) -> None:
    """Save each head's heatmap, averaged over tokens (batch, seq_len), with names as labels."""
    weights = get_attention_weights(model, tokens).detach().mean(1).cpu()
    figures.analogy.plot_attention(weights.numpy(), names, Path(path))


@torch.no_grad()
def compute_logit_lens(model: GPT, tokens: Tensor, positions: Tensor) -> Tensor:
    """Unembed the residual stream at one position per row: (n_layers + 1, batch, vocab_size)."""
    *block_inputs, final = get_residual_stream(model, tokens, positions)
    stream = torch.stack([gather_positions(x, positions) for x in block_inputs] + [final])
    return model.compute_logits(stream.squeeze(2))


def sample_random_like(delta: Tensor) -> Tensor:
    """Return vectors with the norms of delta (..., d_model), in random directions."""
    return F.normalize(torch.randn_like(delta), dim=-1) * delta.norm(dim=-1, keepdim=True)


def score_change(model: GPT, tokens: Tensor, name: str, delta: Tensor, expected: Tensor) -> Row:
    """Add delta to the named activation, and return the fraction of next tokens that have `moved`
    to expected. The `null` is that of a change of the same norm in a random direction."""
    row: Row = {}
    for key, change in {"moved": delta, "null": sample_random_like(delta)}.items():
        logits = run_with_hooks(model, [tokens], {name: change.add})
        row[key] = compute_top1_accuracy(logits[:, -1], expected)
    return row | {"facts": len(tokens)}


# The paper's signals


def select_pairs(task: data.Task) -> Tensor:
    """Return the token IDs (2, n_pairs) of the sources and their counterparts that are probed."""
    sources = torch.arange(task.n_pairs)[:: 1 + max(0, task.n_pairs - 1) // MAX_PAIRS]
    return torch.stack([sources, sources + task.n_pairs])


def build_analogy_prompts(task: data.Task) -> Tensor:
    """Return the prompt (source, f) of each selected pair: (n_pairs, 2)."""
    return F.pad(select_pairs(task)[0, :, None], (0, 1), value=task.functor)


def get_held_out_mask(task: data.Task) -> Tensor:
    sources, functors = task.held_out_analogy.prompts.T
    uses_f = functors == task.functor  # a fork may add other functors
    return torch.isin(select_pairs(task)[0], sources[uses_f])


def get_split_masks(task: data.Task) -> dict[str, Tensor]:
    """Return masks (n_pairs,) of the trained and the held-out pairs, omitting an empty one."""
    is_held_out = get_held_out_mask(task)
    masks = {"trained": ~is_held_out, "held_out": is_held_out}
    return {split: mask for split, mask in masks.items() if mask.any()}


@torch.no_grad()
def compute_signals(model: GPT, task: data.Task) -> Row:
    """Return energy, attention and parallelism, the three signals of the paper's Figure 6."""
    if task.n_pairs < 2:  # a null needs mismatched pairs
        return {}
    pairs = select_pairs(task)
    entities = model.embedding[pairs.flatten()]
    sources, targets = entities.chunk(2)
    masks = get_split_masks(task)
    row: Row = {}
    # Norms grow during training and hide any alignment, so `energy` is of unit vectors.
    row["energy"], row["energy_null"] = energy(F.normalize(sources), F.normalize(targets))
    row["energy_raw"] = task.n_entities * energy(sources, targets)[0]  # Eq. 1 has (i, j) and (j, i)
    if "held_out" in masks:  # trained pairs are aligned by their own facts
        row["alignment"] = compute_alignment(entities, masks["held_out"])["cosine"]

    if model.blocks:  # a Bag has none
        weights = get_attention_weights(model, build_analogy_prompts(task).to(entities.device))
        row["attention"] = weights[..., 1, 0].mean()  # from f to the source

    offsets = model.unembedding[pairs[1]] - sources[:, None]  # (source, target, d_model)
    cosines = F.cosine_similarity(offsets, model.embedding[task.functor], dim=-1)
    row["parallelism"] = cosines.diagonal().mean()
    row["parallelism_null"] = compute_off_diagonal_mean(cosines)
    for split, mask in masks.items():
        row[f"parallelism_{split}"] = cosines.diagonal()[mask].mean()
    return {name: float(value) for name, value in row.items()}


@torch.no_grad()
def run_two_hop_control(model: GPT, task: data.Task) -> tuple[float, float]:
    """Return held-out two-hop accuracy, and the same with the first relations shuffled.

    In the paper's task few edges share a label, so the second relation alone gives the answer.
    """
    facts = task.held_out["comp"].take(slice(1024))
    prompts = facts.prompts.clone()
    torch.manual_seed(0)
    prompts[:, 1] = prompts[torch.randperm(len(prompts)), 1]
    shuffled = compute_top1_accuracy(model(prompts, facts.last_positions), facts.answers)
    return score_facts(model, task, facts)["accuracy"], shuffled


# Interventions on the paper's account. Each replaces what the attention or the MLP of every block
# adds to the residual stream at f's position.


class HookContext(NamedTuple):
    """The values available to an intervention in one layer. All but the last are at f."""

    output: Tensor  # (n_pairs, d_model), the activation that is replaced
    alone: Tensor  # (n_pairs, d_model), the same in a prompt without a source
    swapped: Tensor  # (n_pairs, d_model), the same after a random other source
    functor: Tensor  # (d_model,) the embedding of f
    offset: Tensor  # (d_model,) the mean of target - source
    residual: Tensor  # (n_pairs, 2, d_model), the block's input


def remove_direction(context: HookContext, direction: Tensor) -> Tensor:
    """Project direction out of the residual stream. If target = source + f, the source remains."""
    unit = F.normalize(direction, dim=0)
    residual = context.residual[:, 1] + context.output
    return context.output - (residual @ unit)[:, None] * unit


type Intervention = tuple[str, Callable[[HookContext], Tensor]]  # an activation, and its new value
INTERVENTIONS: dict[str, Intervention] = {
    "intact": ("attn_out", lambda context: context.output),
    "cut_attention": ("attn_out", lambda context: context.alone),
    "swap_source": ("attn_out", lambda context: context.swapped),
    "remove_functor": ("attn_out", lambda context: remove_direction(context, context.functor)),
    "remove_offset": ("attn_out", lambda context: remove_direction(context, context.offset)),
    "plain_sum": ("attn_out", lambda context: context.residual[:, 0]),  # exactly source + f
    "skip_mlp": ("mlp_out", lambda context: torch.zeros_like(context.output)),  # zero ablation
}


def run_with_intervention(
    model: GPT, task: data.Task, name: str, other_sources: Tensor, control: bool = False
) -> Tensor:
    """Return the logits (n_pairs, vocab_size) of every analogy under INTERVENTIONS[name].
    The control makes a change of the same norm in a random direction."""
    kind, compute_output = INTERVENTIONS[name]
    prompts = build_analogy_prompts(task)
    sources, targets = select_pairs(task)
    functor = model.embedding[task.functor]
    offset = (model.unembedding[targets] - model.embedding[sources]).mean(0)
    _, alone = run_with_cache(model, [prompts[:1, 1:]], [kind])
    _, clean = run_with_cache(model, [prompts], [kind])
    residuals: list[Tensor] = []

    def replace_output(name: str, x: Tensor) -> Tensor:
        swapped = clean[name][other_sources, 1]
        context = HookContext(x[:, 1], alone[name][0], swapped, functor, offset, residuals[-1])
        delta = compute_output(context) - context.output
        x = x.clone()
        x[:, 1] += sample_random_like(delta) if control else delta
        return x

    hooks: Row = {name: partial(replace_output, name) for name in clean}
    hooks |= {f"resid.{layer}": residuals.append for layer in range(len(model.blocks))}
    return run_with_hooks(model, [prompts], hooks)[:, 1]


@torch.no_grad()
def score_intervention(
    model: GPT, task: data.Task, name: str, control: bool = False
) -> dict[str, Row]:
    """Return the mean scores of the trained and the held-out pairs under an intervention."""
    sources, targets = select_pairs(task)
    n = len(sources)
    rows = torch.arange(n)
    draws = []
    torch.manual_seed(0)
    for _ in range(math.ceil(DRAW_COUNT * min(1, 20 / n))):  # more pairs need fewer draws
        other_sources = (rows + torch.randint(1, n, (n,))) % n
        logits = run_with_intervention(model, task, name, other_sources, control)
        probs = logits.softmax(-1)  # (n_pairs, vocab_size)
        scores = {
            "accuracy": compute_rank(logits, targets) == 1,
            "p_target": probs[rows, targets],
            "p_other_target": probs[rows, targets[other_sources]],
            "p_source": probs[rows, sources],
            "p_second_category": probs[:, task.n_pairs : task.n_entities].sum(-1),
        }
        draws.append(scores)
    stacked = torch.utils.data.default_collate(draws)  # each value is (draws, n_pairs)
    return {
        split: {key: values[:, mask].float().mean().item() for key, values in stacked.items()}
        for split, mask in get_split_masks(task).items()
    }


@torch.no_grad()
def score_head_ablations(model: GPT, task: data.Task) -> dict[str, Row]:
    """Return the probability of each held-out set's answers, intact and without each head."""
    models: Row = {"intact": model}
    for layer, block in enumerate(model.blocks):
        for head in range(block.attention.n_heads):
            models[f"layer {layer}, head {head}"] = partial(ablate_head, model, layer, head)
    splits = {name: x.take(slice(256)) for name, x in task.held_out.items() if len(x.answers)}
    return {
        label: {name: score_facts(ablated, task, facts)["prob"] for name, facts in splits.items()}
        for label, ablated in models.items()
    }


# The wiring world's mechanism. Each test steers the residual stream at one layer and position, and
# scores the answer that it predicts. The null steers by the same norm in a random direction.


def score_steering(model: GPT, facts: data.Facts, layer: int, position: int, delta: Tensor) -> Row:
    """Score facts of equal length, with delta (n_facts, d_model) added at one position."""
    deltas = delta.new_zeros(*facts.prompts.shape, delta.shape[1])
    deltas[:, position] = delta
    return score_change(model, facts.prompts, f"resid.{layer}", deltas, facts.answers)


def sample_indices(mask: Tensor) -> Tensor:
    """Return at most EVAL_BATCH_SIZE random indices at which mask is true."""
    indices = mask.nonzero()[:, 0]
    return indices[torch.randperm(len(indices))[:EVAL_BATCH_SIZE]]


def follow_edges(task: data.Task, sources: Tensor, relations: Tensor) -> Tensor:
    """Return the target of each (source, relation) in the graph, or -1 unless it is unique."""
    keys = zip(sources.tolist(), relations.tolist(), strict=True)
    targets = [task.targets.get(key, []) for key in keys]
    return torch.tensor([row[0] if len(row) == 1 else -1 for row in targets], dtype=torch.long)


def build_atomic_facts(sources: Tensor, relations: Tensor, answers: Tensor) -> data.Facts:
    return data.Facts(torch.stack([sources, relations], dim=1), answers, torch.ones_like(answers))


def offset_and_place(model: GPT, task: data.Task) -> dict[str, Row]:
    """Test that an entity is its category's mean (offset) plus its centered embedding (place).

    swap_offset gives a held-out entity the other category's mean: it should act as its counterpart.
    swap_place gives it the centered embedding of pair j's entity in the other category: it should
    act as pair j's entity in its own category.
    """
    n = task.n_pairs
    entities = model.embedding[: 2 * n]
    means = entities.unflatten(0, (2, n)).mean(1)  # (2, d_model)
    centered = center_categories(entities)  # (2, n_pairs, d_model)
    # The number of combinations is quadratic in that of pairs.
    pairs = select_pairs(task)[0, sample_indices(get_held_out_mask(task))[:16]]
    their_relations = task.edges[torch.isin(task.edges[:, 0], pairs), 1].unique()[:64]
    combinations = torch.cartesian_prod(torch.arange(2), pairs, pairs, their_relations)
    category, i, j, relations = combinations.T
    other = 1 - category
    sources = category * n + i
    original_answers = follow_edges(task, sources, relations)
    tests = {  # name: (change to the embedding, the entity that it should act as, is eligible)
        "swap_offset": (means[other] - means[category], other * n + i, i == j),
        "swap_place": (centered[other, j] - centered[category, i], category * n + j, i != j),
    }
    results = {}
    for name, (deltas, expected_entities, is_eligible) in tests.items():
        answers = follow_edges(task, expected_entities, relations)
        is_distinct = (
            (answers >= 0) & (answers != expected_entities) & (answers != original_answers)
        )
        index = sample_indices(is_eligible & is_distinct)
        if len(index) >= MIN_FACTS:
            facts = build_atomic_facts(sources, relations, answers).take(index)
            results[name] = score_steering(model, facts, layer=0, position=0, delta=deltas[index])
    return results


def carried(model: GPT, task: data.Task) -> dict[str, Row]:
    """Test that f copies the source to the output and adds one constant vector.

    The vector is estimated on trained pairs. Added to the output of an atomic fact whose target is
    held out, it should change the answer to the target's counterpart.
    """
    is_held_out = torch.isin(torch.arange(task.n_pairs), task.held_out_analogy.prompts[:, 0])
    in_first_category = (task.edges[:, [0, 2]] < task.n_pairs).all(1)
    sources, relations, targets = task.edges[in_first_category].T
    facts = build_atomic_facts(sources, relations, targets + task.n_pairs)
    index = sample_indices(is_held_out[targets] & (sources != targets))
    if len(index) < MIN_FACTS or is_held_out[targets].all():
        return {}
    analogy_prompts = build_analogy_prompts(task)[~get_held_out_mask(task)]
    analogy_outputs = get_residual_stream(model, analogy_prompts)[-1]
    atomic_prompts = facts.prompts[sample_indices(~is_held_out[targets])]
    atomic_outputs = get_residual_stream(model, atomic_prompts)[-1]
    offset = analogy_outputs[:, 1].mean(0) - atomic_outputs[:, 1].mean(0)  # (d_model,)
    delta = offset.expand(len(index), -1)
    return {"add_offset": score_steering(model, facts.take(index), len(model.blocks), -1, delta)}


def locate_middle_entity(model: GPT, task: data.Task) -> list[Row]:
    """Search each layer and position for the middle entity of held-out two-hop facts.

    The logit lens tests whether it can be read there. Activation patching copies that activation
    from a donor fact, and tests whether the second hop then starts from the donor's middle entity.
    """
    facts = task.held_out["comp"].take(slice(4 * EVAL_BATCH_SIZE))
    categories = facts.prompts[:, 0] // task.n_pairs
    facts = facts.take(categories.argsort(stable=True))  # so that a donor has the same category
    sources, first_relations, second_relations = facts.prompts.T
    middles = follow_edges(task, sources, first_relations)
    donors = torch.arange(len(sources)).roll(1)
    expected = follow_edges(task, middles[donors], second_relations)
    # Use only facts in which these six entities all differ, so that none is mistaken for another.
    entities = [sources, middles, facts.answers, middles[donors], facts.answers[donors], expected]
    sorted_entities = torch.stack(entities).sort(0).values  # (6, n_facts)
    is_distinct = sorted_entities.diff(dim=0).all(0)
    index = sample_indices((expected >= 0) & (middles >= 0) & is_distinct)
    if len(index) < MIN_FACTS:
        return []

    patched_facts = facts._replace(answers=expected).take(index)
    stream = get_residual_stream(model, facts.prompts, facts.last_positions)
    results = []
    for layer, position in itertools.product(range(len(model.blocks)), range(3)):
        x = stream[layer][:, position]  # (n_facts, d_model)
        lens_logits = model.compute_logits(x[index])
        row = {
            "layer": layer,
            "position": position,
            "lens": compute_top1_accuracy(lens_logits, middles[index]),
            "lens_null": compute_top1_accuracy(lens_logits, middles[donors[index]]),
        }
        delta = x[donors[index]] - x[index]
        results.append(row | score_steering(model, patched_facts, layer, position, delta))
    return results


@torch.no_grad()
def analyze_mechanism(model: GPT, task: data.Task) -> Row:
    """Return the content of parts.json: each embedding matrix's `alignment`, the steering tests
    under `parts`, the search for the `middle` entity, and the ablation of `heads`."""
    torch.manual_seed(0)
    results: Row = {"alignment": {}, "parts": {}, "middle": [], "heads": {}}
    matrices = {"embedding": model.embedding}
    if model.unembedding is not model.embedding:
        matrices["unembedding"] = model.unembedding
    for name, matrix in matrices.items():
        for split, mask in get_split_masks(task).items():
            entities = matrix[select_pairs(task).flatten()]
            results["alignment"][f"{name}_{split}"] = compute_alignment(entities, mask)
    if model.blocks:
        results["parts"] = offset_and_place(model, task) | carried(model, task)
        results["middle"] = locate_middle_entity(model, task)
        results["heads"] = score_head_ablations(model, task)
    return results


# Matches


def assign_greedily(left: Tensor, right: Tensor, pinned: list[int]) -> Tensor:
    """Return a distinct row of right for each row of left, highest dot product first, or -1 if none
    is left. Each index in pinned is its own match."""
    matches = torch.full((len(left),), -1)
    matches[pinned] = matches.new_tensor(pinned)
    candidates = torch.arange(len(right))
    while (matches >= 0).sum() < min(len(left), len(right)):
        rows = torch.where(matches < 0)[0]
        columns = candidates[~torch.isin(candidates, matches)]
        best_columns = (left[rows] @ right[columns].T).argmax(1)
        best_rows = (left[rows] @ right[columns].T).argmax(0)  # not stored: it may be 100 MB
        is_mutual = best_rows[best_columns] == torch.arange(len(rows))
        matches[rows[is_mutual]] = columns[best_columns[is_mutual]]
    return matches


def rotate_onto(left: Tensor, right: Tensor, pinned: list[int]) -> Tensor:
    """Return unit vectors left (n, d_model), rotated to lie near right (m, d_model). Alternate
    a soft one-to-one matching (Sinkhorn's) with the best rotation for it (Procrustes').
    Any few points can be rotated to fit, so the resulting cosines are no evidence of a match."""
    weights = torch.empty(len(left), len(right))
    for _ in range(10):
        torch.mm(left / 0.05, right.T, out=weights).exp_()  # a softmax at temperature 0.05
        weights[pinned, pinned] = math.exp(1.5 / 0.05)  # as if their cosine were above any other
        column_scales = torch.ones(len(right))
        for _ in range(10):  # scale the rows and the columns to sum to 1
            row_scales = 1 / (weights @ column_scales)
            column_scales = 1 / (row_scales @ weights)
        u, _, v = torch.linalg.svd((left.T * row_scales) @ weights @ (right.T * column_scales).T)
        left = left @ u @ v
    return left


@torch.no_grad()
def match_entities(model: GPT, task: data.Task, categories: list[set[str]]) -> list[Row]:
    """Match two categories one to one by their centered embeddings, keeping the trained pairs.
    An entity's score is the fraction of its edges that its match has too."""
    names = task.names[: task.edges[:, 1].min()]
    first, second = [[i for i, name in enumerate(names) if name in c] for c in categories]
    embedding = model.embedding.cpu()
    left, right = [F.normalize(embedding[c] - embedding[c].mean(0)) for c in (first, second)]
    # Pair i is at index i of both categories.
    trained = list(set(range(task.n_pairs)) - set(task.held_out_analogy.prompts[:, 0].tolist()))
    results = []
    for sign in (1, -1):  # the categories may be mirror images
        rotated = rotate_onto(sign * left, right, trained)
        matches = assign_greedily(rotated, right, trained).tolist()
        mapping = {s: second[match] for s, match in zip(first, matches, strict=True) if match >= 0}
        is_kept = defaultdict(list)
        for s, r, t in task.edges.tolist():
            if s != t:
                is_kept[s].append(mapping.get(t) in task.targets.get((mapping.get(s, -1), r), []))
        rows = []
        for source, vector, match in zip(first, rotated, matches, strict=True):
            ranked = (right @ vector).topk(2).indices.tolist()
            runner_up = ranked[1] if ranked[0] == match else ranked[0]
            row: Row = {
                "entity": names[source],
                "match": names[second[match]] if match >= 0 else "",
            }
            row["score"] = round(fmean(is_kept[source] or [0]), 2)
            rows.append(row | {"runner_up": names[second[runner_up]]})
        results.append(rows)
    return max(results, key=lambda rows: sum(row["score"] for row in rows))


# The command line


class LoadedRun(NamedTuple):
    model: GPT
    task: data.Task
    history: list[tuple[Row, Tensor]]  # each row of metrics, with the entity embeddings at its step
    step: int


def load(run_directory: Path | str) -> LoadedRun:
    """Load a run of train.py."""
    run_directory = Path(run_directory).expanduser()
    task = data.make_task(runs.load_config(run_directory, "train", data.TaskConfig))
    path = run_directory / "ckpt.pt"
    with checkpoints.open_checkpoint(path, [task.compute_checksum()]) as checkpoint:
        model = checkpoints.load_model(checkpoint, vars(model_module))
        return LoadedRun(model, task, checkpoint["history"], checkpoint["step"])


def project_history(run: LoadedRun) -> figures.analogy.Trajectory:
    ids = select_pairs(run.task).flatten()
    # Runs of format 3 stored every pair.
    history = [(row, x[ids] if len(x) > len(ids) else x) for row, x in run.history]
    rows = [row | compute_alignment(entities) for row, entities in history]
    points = [pca(entities).numpy() for _, entities in history]
    centered = [center_categories(entities).flatten(0, 1) for _, entities in history]
    centered_points = [pca(entities, reference=centered[-1]).numpy() for entities in centered]
    names = figures.style.get_display_names([run.task.names[token] for token in ids])
    return figures.analogy.Trajectory(names, rows, points, centered_points)


def report_interventions(model: GPT, task: data.Task, output_directory: Path) -> None:
    results = {}
    for name in INTERVENTIONS:
        results[name] = score_intervention(model, task, name)
        if name != "intact":
            results[f"{name}_control"] = score_intervention(model, task, name, control=True)
    for split in get_split_masks(task):
        print_table(f"{split} analogies", {name: result[split] for name, result in results.items()})
    print("p_other_target: the counterpart of the source that swap_source substitutes.")
    print("A control changes the residual stream by the same norm, in a random direction.\n")
    files.write_json(output_directory / "interventions.json", results)
    figures.analogy.plot_interventions(results, output_directory / "interventions.png")


def report_mechanism(model: GPT, task: data.Task, output_directory: Path) -> None:
    results = analyze_mechanism(model, task)
    middle = {
        f"layer {row['layer']}, token {row['position'] + 1}": row for row in results["middle"]
    }
    tables = {
        "centered counterparts": results["alignment"],
        "steering": results["parts"],
        "middle entity of two hops": middle,
        "held-out probability, with a head ablated": results["heads"],
    }
    for title, rows in tables.items():
        if rows:
            print_table(title, rows, skip=("layer", "position"))
    if middle and all(row["lens"] < row["lens_null"] + 0.1 for row in middle.values()):
        print("The logit lens finds no middle entity.")
    if len(results["parts"]) < 3 or not middle:
        print("Some tests are omitted: they need a Transformer, and more held-out pairs.")
    files.write_json(output_directory / "parts.json", results)
    figures.analogy.plot_parts(results, middle, output_directory / "parts.png")


def report_run(run_directory: Path, other_directories: list[str], directory: Path) -> None:
    run = load(run_directory)
    model, task, _, step = run
    if task.n_pairs < 2:
        raise UserError("the probes need 2 known pairs; train with rows of matches.csv as --pairs")
    trajectory = project_history(run)
    trajectories = {str(run_directory): trajectory}
    trajectories |= {name: project_history(load(name)) for name in other_directories}
    print(f"{run_directory} at step {step:,} ({files.read_manifest(run_directory)['state']})")
    signals = compute_signals(model, task)
    for name in ("energy", "parallelism"):
        print(f"{name:12} {signals[name]:.2f}; mismatched pairs {signals[name + '_null']:.2f}")
    if len(task.held_out["comp"].answers):
        accuracy, control = run_two_hop_control(model, task)
        print(
            f"two-hop      {accuracy:.2f} correct; {control:.2f} with the first relation shuffled"
        )
    if model.blocks:
        print(f"attention    {signals['attention']:.2f} from f to the source\n")
        report_interventions(model, task, directory)
        plot_attention(
            model, build_analogy_prompts(task), ["source", "f"], directory / "attention.png"
        )
    report_mechanism(model, task, directory)

    is_held_out = get_held_out_mask(task).numpy()
    figures.analogy.plot_signals(trajectory.rows, directory / "mechanism.png")
    figures.analogy.plot_pca(trajectory, is_held_out, directory / "pca.png")
    figures.analogy.plot_shapes(trajectories, directory / "shape.png")


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run_dir", nargs="?", help="a run directory (default: the newest finished)")
    parser.add_argument("--run", help="the same, as in the other scripts (default: run_dir)")
    parser.add_argument(
        "--beside", nargs="+", help="other runs to add to shape.png (default: none)"
    )
    parser.add_argument("--out_dir", help="for the figures (default: the run directory)")
    args = parser.parse_args()
    run_directory = runs.find_run(args.run or args.run_dir, "train")
    runs.read_flags(run_directory, "train", data.TaskConfig)  # raises for any other directory
    output_directory = args.out_dir or run_directory
    if not (args.out_dir or os.access(run_directory, os.W_OK)):
        output_directory = ""  # a new directory under runs/
    owner = "train" if output_directory == run_directory else "probe"
    with files.lock_output_directory(output_directory, owner, OUTPUTS) as directory:
        report_run(run_directory, args.beside or [], directory)
    print(f"Saved the figures and their numbers in {directory}")


if __name__ == "__main__":
    cli.run_script(main)
