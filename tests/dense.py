"""Attention layers written plainly in float64 NumPy: one sequence, every score at once, and no cache.

`p` is a module's parameters, as `parameters` gives them.
"""

import jax
import numpy as np
from flax import nnx


def parameters(model):
    """The parameters of an NNX module or of linen's variables, as nested dictionaries in float64."""
    tree = model["params"] if isinstance(model, dict) else nnx.to_pure_dict(nnx.state(model))
    return jax.tree.map(lambda array: np.asarray(array, np.float64), tree)


def causal(count):
    return np.tri(count, dtype=bool)


def linear(p, x, axes=1):
    return np.tensordot(x, p["kernel"], axes) + p.get("bias", 0)


def rms_norm(p, x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * p["scale"]


def rope(x, positions):
    """`x` `[T, H, D]`, whose two halves are the real and imaginary parts of the numbers to be rotated."""
    half = x.shape[-1] // 2
    angles = np.asarray(positions)[:, None, None] / 10000 ** (np.arange(half) / half)
    rotated = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], -1)


def attention(query, key, value, sees=True, bias=0, sinks=-np.inf):
    """`[T, H, D]` over `[S, K, D]`, where `sees` is `[T, S]`, `bias` `[H, T, S]` and `sinks` `[H, 1, 1]`."""
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    weights = np.exp(np.einsum("thd,shd->hts", query, key) / np.sqrt(query.shape[-1]) + bias) * sees
    return np.einsum("hts,shd->thd", weights / (weights.sum(-1, keepdims=True) + np.exp(sinks)), value)


def heads(p, name, x, positions=None):
    """The layer's projection of that name, with its norm if it has one, and RoPE if there are positions."""
    x = linear(p[name], x)
    if f"{name}_norm" in p:
        x = rms_norm(p[f"{name}_norm"], x)
    return x if positions is None else rope(x, positions)


def key_and_value(p, x, positions=None):
    return heads(p, "key", x, positions), heads(p, "value", x)


def layer(p, x, sees=True, positions=None, stored=None, **options):
    """Self-attention of `x` `[T, features]`, or attention over the keys and values in `stored`."""
    key, value = stored or key_and_value(p, x, positions)
    return linear(p["out"], attention(heads(p, "query", x, positions), key, value, sees, **options), 2)
