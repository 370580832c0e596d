"""Rotary position embeddings."""

import torch
from torch import Tensor

from torch_ref.config import Config


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def rotary_tables(config: Config, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, `[*positions.shape, rotary_dim / 2]`, for a model in `dtype`."""
    steps = torch.arange(0, config.rotary_dim, 2, dtype=at_least_float32(dtype), device=positions.device)
    angles = positions[..., None] * config.rope_theta ** (-steps / config.rotary_dim)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates the first features of `x [B, T, heads, D]` by tables `[B, T, n]` or `[T, n]`.

    Feature `i` pairs with `i + n`, or `2i` with `2i + 1` when interleaved. The result is rounded once.
    """
    n = cos.shape[-1]
    out = x.to(at_least_float32(x.dtype), copy=True)
    cos, sin = cos.unsqueeze(-2).to(out.dtype), sin.unsqueeze(-2).to(out.dtype)
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    a, b = out[..., first].clone(), out[..., second].clone()
    out[..., first] = a * cos - b * sin
    out[..., second] = b * cos + a * sin
    return out.to(x.dtype)
