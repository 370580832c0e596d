"""The arguments that flash-attn's two functions share, checked and put in the back ends' terms."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.attention.attend import checked_scoring
from jax_kv.backends.operands import HIGHEST_CAP, UNBOUNDED, Scoring


def refuse_traced(**flags: object) -> None:
    """flash-attn takes any true or false value for a flag, so only a traced flag is an error."""
    checks.flags(**{name: flag for name, flag in flags.items() if checks.is_traced(flag)})


def checked_reach(causal: bool, window_size: tuple[int, int]) -> tuple[int, int]:
    """How many keys a query sees before its own position, and how many after it."""
    refuse_traced(causal=causal)
    if not hasattr(window_size, "__len__") or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}.")
    left, right = (_checked_side(side) for side in window_size)
    return left, 0 if causal else right


def _checked_side(side: int) -> int:
    keys = checks.size("window_size", side, least=np.iinfo(np.int64).min)
    return UNBOUNDED if keys < 0 else min(keys, UNBOUNDED)


def checked_flash_scoring(
    shape: tuple[int, ...],
    softmax_scale: ArrayLike | None,
    softcap: ArrayLike | None,
    alibi_slopes: ArrayLike | None,
) -> Scoring:
    """`checked_scoring` with flash-attn's conventions, for queries of `shape` `[B, T, H, D]`.

    A softcap of 0 means none. A traced 0 becomes a cap too high to change any score, and a traced
    negative cap becomes NaN.
    """
    if checks.is_traced(softcap):
        cap = checks.floats("softcap", softcap, ())
        softcap = checks.fill_nan(jnp.where(cap == 0, HIGHEST_CAP, cap), cap < 0)
    elif np.shape(known := checks.on_host(softcap)) == () and known == 0:
        softcap = None
    return checked_scoring(shape, softmax_scale, softcap, alibi_slopes, "softmax_scale")


def checked_block_table(block_table: checks.Values, batch: int) -> Array:
    table = checks.integers("block_table", block_table, (batch, "pages"))
    if not table.size:
        raise ValueError("block_table must have at least one column.")
    return table
