"""The ERD of arc.py. Its decoder reads the query's cell features, from features.py."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import BLANK, MAX_SIDE
from erd import N_COLORS, compute_leave_one_out_mean
from model import init_weights


class PointerBlock(nn.Module):
    """Message passing within groups of cells, and then a gated MLP whose gate sees the 3x3
    neighborhood. It replaces attention, whose cost is quadratic in the number of cells."""

    def __init__(self, d_model: int, n_group_types: int) -> None:
        super().__init__()
        d_message = d_model // 2
        d_hidden = 4 * d_model // 3
        self.n_group_types = n_group_types
        self.message_proj = nn.Sequential(
            nn.LayerNorm(d_model), nn.Linear(d_model, d_message), nn.ReLU()
        )
        self.group_proj = nn.Parameter(torch.empty(n_group_types * d_message, d_model))
        self.norm = nn.LayerNorm(d_model)
        self.gate = nn.Linear(d_model, d_hidden, bias=False)
        self.value = nn.Linear(d_model, d_hidden, bias=False)
        self.depthwise_conv = nn.Conv2d(d_hidden, d_hidden, 3, padding=1, groups=d_hidden)
        self.down = nn.Linear(d_hidden, d_model, bias=False)

    def forward(self, x: Tensor, members: Tensor) -> Tensor:
        """x is (grids, h, w, d_model). members (grids, cells, n_group_types * groups) is 0 or 1."""
        # log1p compresses the group sums, so that counts of 0 and 1 stay distinguishable.
        sums = (members.mT @ self.message_proj(x).flatten(1, 2)).log1p() / 4
        by_type = (self.n_group_types, -1)
        weights = self.group_proj.unflatten(0, by_type)
        messages = torch.einsum("bkgt,ktd->bkgd", sums.unflatten(1, by_type), weights).flatten(1, 2)
        x = x + (members @ messages).view_as(x)
        y = self.norm(x)
        gate = self.depthwise_conv(self.gate(y).movedim(3, 1)).movedim(1, 3)
        return x + self.down(F.silu(gate) * self.value(y))


class PointerModel(nn.Module):
    """A cell's logits are the sum of a logit for each color and one for each candidate color.

    Each candidate and each scalar feature has a gate. gate_cost is an L1 penalty on the gates, so
    that test-time training explains a task by few features instead of memorizing it.
    """

    N_ONE_HOT = 10  # this many candidates are one-hot inputs; all have three equality flags

    def __init__(
        self,
        d_model: int,
        n_layers: int,
        n_loops: int,
        n_candidates: int,
        n_scalars: int,
        n_group_types: int,
    ) -> None:
        super().__init__()
        self.n_loops = n_loops
        self.gate_cost = 0.0
        self.vector_length = d_model**0.5 / 2
        self.embed = nn.Conv2d(N_COLORS + 2, d_model, 3, padding=1)
        self.encoder = nn.Sequential(nn.GELU(), nn.Linear(d_model, d_model))
        n_features = n_scalars + 3 * n_candidates + self.N_ONE_HOT * N_COLORS
        blocks = [PointerBlock(d_model, n_group_types) for _ in range(n_layers)]
        self.decoder = nn.ModuleList([nn.Linear(n_features, d_model), *blocks])
        self.head = nn.Sequential(
            nn.LayerNorm(d_model), nn.Linear(d_model, N_COLORS + n_candidates)
        )
        self.gate_offset = nn.Parameter(torch.zeros(n_scalars + n_candidates), requires_grad=False)
        init_weights(self, std=0.05)

    def get_gates(self) -> Tensor:
        return 1 - 8 * self.gate_offset  # the factor makes gates learn faster than weights

    def encode(self, grids: Tensor) -> Tensor:
        """(..., h, w) -> (..., h, w, d_model)"""
        h, w = grids.shape[-2:]
        x = F.one_hot(grids.flatten(0, -3).long(), N_COLORS + 2).float()  # colors, row and column
        x[..., -2] = torch.linspace(-1, 1, h, device=x.device)[:, None]
        x[..., -1] = torch.linspace(-1, 1, w, device=x.device)
        x = self.embed(x.movedim(3, 1)).movedim(1, 3)
        return self.encoder(x).unflatten(0, grids.shape[:-2])

    def compute_deltas(self, before: Tensor, after: Tensor) -> Tensor:
        """Return each pair's difference (tasks, pairs, d_model), scaled to vector_length."""
        return F.normalize((after - before).sum((2, 3)), dim=-1, eps=1e-3) * self.vector_length

    def compute_translation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return self.compute_deltas(self.encode(inputs), self.encode(outputs)).mean(dim=1)

    def decode(
        self, translated: Tensor, candidates: Tensor, scalars: Tensor, groups: Tensor
    ) -> Tensor:
        """Map translated queries (grids, h, w, d_model) to logits (grids, h, w, N_COLORS)."""
        own = candidates[..., :1]
        background = candidates[..., 1:2]
        colors = torch.arange(N_COLORS, dtype=candidates.dtype, device=candidates.device)
        one_hot = (candidates[..., : self.N_ONE_HOT, None] == colors).flatten(-2)
        flags = torch.cat(
            [candidates == own, candidates == background, candidates == BLANK, one_hot], -1
        )
        # On a CPU, converting from uint8 is faster than converting from bool.
        features = torch.cat(
            [scalars.type_as(translated), flags.view(torch.uint8).type_as(translated)], -1
        )
        scalar_gates, candidate_gates = self.get_gates().split(
            [scalars.shape[-1], candidates.shape[-1]]
        )
        one_hot_gates = candidate_gates[: self.N_ONE_HOT].repeat_interleave(N_COLORS)
        gates = torch.cat([scalar_gates, candidate_gates.repeat(3), one_hot_gates])
        input_proj, *blocks = self.decoder
        x0 = translated + F.linear(features, input_proj.weight * gates, input_proj.bias)  # type: ignore

        group_ids = torch.arange(min(MAX_SIDE, translated[0, ..., 0].numel()), device=groups.device)
        members = groups.flatten(1, 2)[..., None] == group_ids.type_as(groups)
        members = members.flatten(2).view(torch.uint8).type_as(translated)
        x = torch.zeros_like(x0)
        for _ in range(self.n_loops):
            x = x + x0
            for block in blocks:
                x = block(x, members)
        logits, pointer_logits = self.head(x).float().split([N_COLORS, candidates.shape[-1]], -1)
        return logits.scatter_add(-1, candidates.long(), pointer_logits * (candidate_gates / 2))

    def loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        """batch is from batches.stack_cells. Each query gets the other pairs' translation."""
        inputs, outputs, *cells = batch
        before, after = self.encode(torch.stack([inputs.long(), outputs]))
        translations = compute_leave_one_out_mean(self.compute_deltas(before, after))
        translated = before + translations[:, :, None, None].type_as(before)
        translated = translated[:, : cells[0].shape[1]]  # the pairs that have cell features
        *queries, targets = (x.flatten(0, 1) for x in (translated, *cells))
        loss = F.cross_entropy(self.decode(*queries).flatten(0, 2), targets.flatten())
        return loss + self.gate_cost * self.get_gates().abs().sum()

    @torch.no_grad()
    def apply_translation(self, cells: Sequence[Tensor], translations: Tensor) -> Tensor:
        """Return the outputs (grids, h, w) for queries' cells and translations (grids, d_model)."""
        x = self.encode(cells[0][..., 0])
        return self.decode(x + translations[:, None, None].type_as(x), *cells).argmax(-1)
