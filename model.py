"""A pre-norm Transformer with rotary position embeddings (RoPE), in plain PyTorch.

Two things differ from nanoGPT. A Block takes its RoPE angles as arguments, so it serves both
sequences and grids. And given `output_positions`, the last block and the head compute one position
per row, which is all that a loss on the last token needs.

Run this file to print a small model's parameter shapes.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type KeysValues = tuple[Tensor, Tensor]  # each (batch, n_heads, n_keys, head_dim)
type LayerCache = dict[str, Tensor]  # "k" and "v" of the positions processed so far
type KVCache = dict[int, LayerCache]  # by layer index


def precompute_rope(positions: Tensor, head_dim: int, base: float) -> tuple[Tensor, Tensor]:
    """Return cos and sin of `position * base ** (-2k / head_dim)`, each (seq_len, head_dim / 2)."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device) / head_dim
    angles = positions[:, None] * base**-exponents
    return angles.cos(), angles.sin()


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each channel pair of x (batch, n_heads, seq_len, head_dim) by its position's angle."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return rotated.flatten(-2).type_as(x)


def gather_positions(x: Tensor, positions: Tensor | None) -> Tensor:
    """Select positions[i] of row i: (batch, seq_len, d_model) -> (batch, 1, d_model).
    If positions is None, return x."""
    if positions is None:
        return x
    return x.take_along_dim(positions.view(-1, 1, 1), dim=1)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, query_positions: Tensor, causal: bool
) -> Tensor:
    """Return softmax(q k^T / sqrt(head_dim) + bias) v, for training, generation and probing.

    q is (batch, n_heads, n_queries, head_dim); k and v are (batch, n_heads, n_keys, head_dim).
    query_positions is (n_queries, 1), or (batch, 1, 1, 1) with one query per row.
    """
    n_keys = k.shape[2]
    key_positions = torch.arange(n_keys, device=k.device)
    bias = q.new_zeros(1, n_keys)  # Both forms below add this to the scores. ALiBi would go here.
    if causal:
        bias = torch.where(key_positions > query_positions, -torch.inf, bias)

    if q.is_cpu and q.dtype == torch.bfloat16 and n_keys <= 1024:
        # The manual form. It runs only in this case, where it is faster than the fused kernel.
        scores = (q * q.shape[-1] ** -0.5) @ k.mT + bias  # (batch, n_heads, n_queries, n_keys)
        return scores.softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)


class Attention(nn.Module):
    def __init__(self, d_model: int, n_heads: int, causal: bool, qk_norm: float = 0) -> None:
        """If qk_norm is not 0, it is the root mean square of every query and key."""
        super().__init__()
        self.n_heads = n_heads
        self.causal = causal
        self.qk_norm = qk_norm
        self.q_proj = nn.Linear(d_model, d_model)
        self.k_proj = nn.Linear(d_model, d_model)
        self.v_proj = nn.Linear(d_model, d_model)
        self.out_proj = nn.Linear(d_model, d_model)

    def split_heads(self, x: Tensor) -> Tensor:
        """(batch, seq_len, d_model) -> (batch, n_heads, seq_len, head_dim)"""
        return x.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)

    def rotate_heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Split projected queries or keys into heads, then apply QK-norm and RoPE."""
        x = self.split_heads(x)
        if self.qk_norm:
            x = F.rms_norm(x, x.shape[-1:]) * self.qk_norm
        return apply_rotary_emb(x, cos, sin)

    def compute_kv(self, x: Tensor, cos: Tensor, sin: Tensor) -> KeysValues:
        k = self.rotate_heads(self.k_proj(x), cos, sin)
        v = self.split_heads(self.v_proj(x))
        return k, v

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        output_positions: Tensor | None = None,
        layer_cache: LayerCache | None = None,
        encoder_kv: KeysValues | None = None,
        return_weights: bool = False,
    ) -> Tensor:
        """Return (batch, n_queries, d_model), or with return_weights the attention weights
        (batch, n_heads, n_queries, n_keys). With encoder_kv, this is cross-attention."""
        k, v = encoder_kv or self.compute_kv(x, cos, sin)
        if layer_cache:  # x continues the cached positions
            k = torch.cat([layer_cache["k"], k], dim=2)
            v = torch.cat([layer_cache["v"], v], dim=2)
        if layer_cache is not None:
            layer_cache.update(k=k, v=v)

        n_keys = k.shape[2]
        # x holds the last x.shape[1] of the n_keys positions.
        query_positions = torch.arange(n_keys - x.shape[1], n_keys, device=x.device)[:, None]
        if output_positions is not None:  # one query per row
            x = gather_positions(x, output_positions)
            index = output_positions.view(-1, 1, 1)
            query_positions = query_positions[index]  # (batch, 1, 1, 1)
            cos = cos[index]  # (batch, 1, 1, head_dim / 2), which broadcasts over the heads
            sin = sin[index]
        q = self.rotate_heads(self.q_proj(x), cos, sin)

        if return_weights:
            # The fused kernel does not return its weights, but weights @ identity = weights.
            v = torch.eye(n_keys).to(v).expand(*v.shape[:2], -1, -1)
        heads = compute_attention(q, k, v, query_positions, self.causal)
        return heads if return_weights else self.out_proj(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_heads: int,
        causal: bool = True,
        cross_attention: bool = False,
        qk_norm: float = 0,
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(d_model)
        self.attention = Attention(d_model, n_heads, causal, qk_norm)
        if cross_attention:
            self.cross_norm = nn.LayerNorm(d_model)
            self.cross_attention = Attention(d_model, n_heads, causal=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(d_model),
            nn.Linear(d_model, 4 * d_model),
            nn.GELU(),
            nn.Linear(4 * d_model, d_model),
        )

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        output_positions: Tensor | None = None,
        layer_cache: LayerCache | None = None,
        encoder_kv: KeysValues | None = None,
    ) -> Tensor:
        """Map x (batch, seq_len, d_model) to the same shape, or with output_positions (batch,) to
        (batch, 1, d_model). The other positions then supply only keys and values."""
        attended = self.attention(self.attention_norm(x), cos, sin, output_positions, layer_cache)
        x = gather_positions(x, output_positions) + attended
        if encoder_kv:
            x = x + self.cross_attention(self.cross_norm(x), cos, sin, encoder_kv=encoder_kv)
        return x + self.mlp(x)  # self.mlp starts with its own LayerNorm


def init_weights(model: nn.Module, std: float) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=std)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


class GPT(nn.Module):
    blocks: Sequence[Block]

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        n_layers: int,
        n_heads: int,
        tied: bool,
        rope_base: float,
        init_std: float = 0.02,
        qk_norm: float = 0,
    ) -> None:
        super().__init__()
        self.head_dim = d_model // n_heads
        self.rope_base = rope_base
        self.embedding = nn.Parameter(torch.empty(vocab_size, d_model))
        blocks = [Block(d_model, n_heads, qk_norm=qk_norm) for _ in range(n_layers)]
        self.blocks = nn.ModuleList(blocks)  # type: ignore[assignment]
        self.norm = nn.LayerNorm(d_model)
        self.unembedding = (
            self.embedding if tied else nn.Parameter(torch.empty_like(self.embedding))
        )
        init_weights(self, init_std)

    def forward(
        self,
        tokens: Tensor,
        output_positions: Tensor | None = None,
        kv_cache: KVCache | None = None,
    ) -> Tensor:
        """Map tokens (batch, seq_len) to logits (batch, seq_len, vocab_size), or with
        output_positions (batch,) to (batch, vocab_size). With kv_cache, tokens continue the cached
        sequence, and the logits are those of the last position: (batch, 1, vocab_size)."""
        positions = get_cache_length(kv_cache) + torch.arange(tokens.shape[1], device=tokens.device)
        cos, sin = precompute_rope(positions, self.head_dim, self.rope_base)
        x = F.embedding(tokens, self.embedding)  # (batch, seq_len, d_model)
        for layer, block in enumerate(self.blocks):
            is_last = layer == len(self.blocks) - 1
            layer_cache = None if kv_cache is None else kv_cache.setdefault(layer, {})
            x = block(x, cos, sin, output_positions if is_last else None, layer_cache)
        if kv_cache is not None:
            x = x[:, -1:]  # generation needs only the next token's logits
        logits = self.compute_logits(x)
        return logits if output_positions is None else logits.squeeze(1)

    def compute_logits(self, x: Tensor) -> Tensor:
        """Apply the final norm and the head: (..., d_model) -> (..., vocab_size)."""
        return F.linear(self.norm(x), self.unembedding)

    def loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        """Return the cross-entropy of (tokens, targets) at every position, or of
        (tokens, targets, output_positions) at one position per row."""
        tokens, targets, *output_positions = batch
        logits = self(tokens, *output_positions).flatten(0, -2)  # (n_targets, vocab_size)
        logits = logits.type_as(self.embedding)  # under autocast, from bfloat16 to float32
        # Ignored targets count as 0 in the mean, so gradient accumulation gives the same loss.
        return F.cross_entropy(logits, targets.flatten(), reduction="none").mean()


class Bag(GPT):
    """The bag-of-tokens baseline, which unembeds the sum of the prompt's embeddings.
    It has no attention, MLP or word order: construct it with n_layers=0."""

    def forward(self, tokens: Tensor, output_positions: Tensor | None = None) -> Tensor:  # type: ignore[override]
        x = F.embedding(tokens, self.embedding).cumsum(1)  # (batch, seq_len, d_model)
        logits = self.compute_logits(gather_positions(x, output_positions))
        return logits if output_positions is None else logits.squeeze(1)


def get_cache_length(kv_cache: KVCache | None) -> int:
    return kv_cache[0]["k"].shape[2] if kv_cache else 0


@torch.no_grad()
def generate(
    model: Callable[..., Tensor],
    prompts: Tensor,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int = 100,
) -> Tensor:
    """Return the tokens (batch, max_new_tokens) that follow prompts. Temperature 0 is greedy."""
    kv_cache: KVCache = {}
    tokens = [prompts]
    for _ in range(max_new_tokens):
        logits = model(tokens[-1], kv_cache=kv_cache)[:, -1].float()  # (batch, vocab_size)
        if temperature:
            top_logits, top_tokens = logits.topk(min(top_k, logits.shape[-1]))
            sampled_index = (top_logits / temperature).softmax(-1).multinomial(1)
            tokens.append(top_tokens.gather(1, sampled_index))
        else:
            tokens.append(logits.argmax(-1, keepdim=True))
    return torch.cat(tokens[1:], dim=1)


def main() -> None:
    model = GPT(vocab_size=10_021, d_model=128, n_layers=1, n_heads=1, tied=True, rope_base=100)
    for name, parameter in model.named_parameters():
        print(f"{name:36}", tuple(parameter.shape))
    print(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters")


if __name__ == "__main__":
    main()
