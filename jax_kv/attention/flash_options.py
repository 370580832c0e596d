"""The arguments that flash-attn's two functions share, checked and put in the back ends' terms."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_kv import checks
from jax_kv.attention.api import checked_scoring
from jax_kv.backends.operands import HIGHEST_CAP, UNBOUNDED, Scoring


def checked_reach(causal: Any, window_size: Any) -> tuple[int, int]:
    """How many keys a query sees before its own position, and how many after it."""
    if checks.is_traced(causal):
        checks.flags(causal=causal)
    if not hasattr(window_size, "__len__") or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}.")
    left, right = (_checked_side(side) for side in window_size)
    return left, 0 if causal else right


def _checked_side(side: Any) -> int:
    keys = checks.size("window_size", side, least=np.iinfo(np.int64).min)
    return UNBOUNDED if keys < 0 else min(keys, UNBOUNDED)


def checked_flash_scoring(
    shape: tuple[int, ...], softmax_scale: Any, softcap: Any, alibi_slopes: Any
) -> Scoring:
    """For queries of `shape` `[B, T, H, D]`.

    A softcap of 0 means none. Traced, 0 becomes a cap too high to change any score, and a negative one NaN.
    """
    if checks.is_traced(softcap):
        softcap = checks.floats("softcap", softcap, ())
        softcap = jnp.where(softcap > 0, softcap, jnp.where(softcap == 0, HIGHEST_CAP, jnp.nan))
    elif np.ndim(softcap) == 0 and softcap == 0:
        softcap = None
    return checked_scoring(shape, softmax_scale, softcap, alibi_slopes, "softmax_scale")


def checked_block_table(block_table: Any, batch: int) -> Array:
    table = checks.integers("block_table", block_table, (batch, "pages"))
    if not table.size:
        raise ValueError("block_table must have at least one column.")
    return table
