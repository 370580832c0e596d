"""The plain formula, row by row, in the dtype of its inputs: float64 makes it a reference."""

import torch
from torch import Tensor

from torch_ref.providers.packed import PackedProvider, Rows, Scoring
from torch_ref.rotary import at_least_float32


class Maths(PackedProvider):
    name = "maths"

    def check(self, q: Tensor, scoring: Scoring, *, paged: bool) -> None:
        """Every dtype, size and option is served."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, scoring: Scoring) -> tuple[Tensor, Tensor]:
        counts = (rows.k_offsets.diff() if rows.k_counts is None else rows.k_counts).tolist()
        if not 0 <= min(counts) <= max(counts) <= rows.max_keys:
            raise ValueError(f"Each row must have 0 to {rows.max_keys} keys; got {counts}.")
        slopes = scoring.alibi_slopes
        results = []
        for row, queries in enumerate(q.split(rows.q_offsets.diff().tolist())):
            keys, values = (x.narrow(0, int(rows.k_offsets[row]), counts[row]) for x in (k, v))
            own_slopes = None if slopes is None else slopes.expand(len(counts), -1)[row]
            results.append(_attend_row(queries, keys, values, scoring, own_slopes))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses, dim=1)


def _attend_row(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    (queries, heads, head_dim), (keys, kv_heads, _) = q.shape, k.shape
    groups = (kv_heads, heads // kv_heads)
    scores = torch.einsum("tkgd,skd->kgts", q.unflatten(1, groups), k * scoring.scale(head_dim)).flatten(0, 1)
    if scoring.softcap > 0:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)

    # Each key's position less each query's. The last query has the position of the last key.
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if slopes is not None:
        scores = scores - slopes[:, None, None].to(at_least_float32(q.dtype)) * ahead.abs()
    left, right = scoring.window_size[0], 0 if scoring.causal else scoring.window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)

    # A query that sees no key has a softmax of NaN, and an output of 0.
    weights = scores.softmax(-1).masked_fill(hidden, 0).to(v.dtype)
    out = torch.einsum("kgts,skd->tkgd", weights.unflatten(0, groups), v).flatten(1, 2)
    return out, scores.to(at_least_float32(q.dtype)).logsumexp(-1)
