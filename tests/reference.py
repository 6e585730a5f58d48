"""The analogy experiment without optimizations, and with its own model and training code.

It computes logits at every position, attention by hand, and all facts' accuracy every epoch, and
uses a DataLoader. The tests compare train.py's updates with it, and benchmarks/bench.py times it:
`python tests/reference.py N_ENTITIES N_LAYERS EPOCHS DEVICE`.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader


def compute_logits(weights, tokens, n_heads=1, rope_base=100.0, alibi_slope=0.0):
    """Compute a GPT's forward pass from its named parameters."""

    def apply_linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = F.embedding(tokens, weights["embedding"])
    batch, seq_len, d_model = x.shape
    head_dim = d_model // n_heads
    positions = torch.arange(seq_len, device=x.device)
    frequencies = rope_base ** (-torch.arange(0, head_dim, 2, device=x.device) / head_dim)
    angles = torch.outer(positions, frequencies)
    cos = angles.cos()
    sin = angles.sin()
    distances = positions[:, None] - positions

    def project_heads(name, x):
        return apply_linear(name, x).reshape(batch, seq_len, n_heads, head_dim).transpose(1, 2)

    def apply_rope(x):
        even = x[..., 0::2]
        odd = x[..., 1::2]
        return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1)

    for layer in range(sum(name.endswith(".q_proj.weight") for name in weights)):
        block = f"blocks.{layer}"
        normed = apply_norm(f"{block}.attention_norm", x)
        q = apply_rope(project_heads(f"{block}.attention.q_proj", normed))
        k = apply_rope(project_heads(f"{block}.attention.k_proj", normed))
        v = project_heads(f"{block}.attention.v_proj", normed)
        scores = q @ k.mT / head_dim**0.5
        if alibi_slope:
            scores = scores - alibi_slope * distances
        attended = scores.masked_fill(distances < 0, -torch.inf).softmax(-1) @ v
        x = x + apply_linear(f"{block}.attention.out_proj", attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(apply_linear(f"{block}.mlp.1", apply_norm(f"{block}.mlp.0", x)))
        x = x + apply_linear(f"{block}.mlp.3", hidden)
    return F.linear(apply_norm("norm", x), weights.get("unembedding", weights["embedding"]))


def copy_weights(model):
    return {
        name: tensor.detach().clone().requires_grad_() for name, tensor in model.named_parameters()
    }


def compute_last_logits(weights, prompts, last_positions, n_heads=1):
    rows = torch.arange(len(prompts), device=prompts.device)
    return compute_logits(weights, prompts, n_heads)[rows, last_positions]


def train_step(weights, optimizer, batch, n_heads=1):
    prompts, answers, last_positions = batch
    optimizer.zero_grad()
    F.cross_entropy(
        compute_last_logits(weights, prompts, last_positions, n_heads), answers
    ).backward()
    optimizer.step()


def main(n_entities, n_layers, epochs, device):
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import data
    from model import GPT

    def list_rows(facts):
        return list(zip(*(column.numpy().copy() for column in facts), strict=True))

    task = data.make_task(data.TaskConfig(n_entities=int(n_entities)))
    weights = copy_weights(GPT(task.vocab_size, 128, int(n_layers), 1, True, 100.0).to(device))
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-4, weight_decay=0.1)
    train_rows = list_rows(task.train)
    all_rows = train_rows + list_rows(task.held_out["comp"]) + list_rows(task.held_out_analogy)
    for _ in range(int(epochs)):
        for batch in DataLoader(train_rows, 64, shuffle=True):
            train_step(weights, optimizer, [column.to(device) for column in batch])
        correct_count = 0
        with torch.no_grad():
            for batch in DataLoader(all_rows, 64):
                prompts, answers, last_positions = (column.to(device) for column in batch)
                predictions = compute_last_logits(weights, prompts, last_positions).argmax(-1)
                correct_count += (predictions == answers).sum().item()
        print(correct_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
