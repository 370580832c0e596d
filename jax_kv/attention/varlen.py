"""flash-attn's `flash_attn_varlen_func` on JAX arrays: its signature and its checks."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.attention.flash_options import checked_block_table, checked_flash_scoring, checked_reach
from jax_kv.attention.varlen_forward import Sequences, packed_attention, paged_attention
from jax_kv.backends import dispatch
from jax_kv.backends.base import Implementation, Request
from jax_kv.backends.operands import Store
from jax_kv.cache.chunk import Packing
from jax_kv.errors import CacheOverflowError, UnsupportedError
from jax_kv.sharding import auto_partition


def flash_attn_varlen_func(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: checks.Values,
    cu_seqlens_k: checks.Values,
    max_seqlen_q: int | Array,
    max_seqlen_k: int | Array,
    dropout_p: float = 0.0,
    softmax_scale: float | Array | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | Array = 0.0,
    alibi_slopes: ArrayLike | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: checks.Values | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """flash-attn 2's function of this name: attention within each of `B` sequences that lie end to end.

    Without `block_table` it has reverse-mode gradients, for `q`, `k`, `v`, the scale, the cap and the slopes.

    Args:
        q: `[total_q, H, D]`. Tokens after the last offset are padding, here and in `k` and `v`.
        k: `[total_k, K, D]`, or pages `[pages, page_size, K, D]` with `block_table`.
        v: Like `k`.
        cu_seqlens_q: int `[B + 1]`, which may be traced: where each sequence's queries begin, then their end.
        cu_seqlens_k: The same for keys. With `block_table`, only the differences count.
        max_seqlen_q: At least the longest sequence's queries. It is only checked: no result depends on it.
        max_seqlen_k: The same for keys.
        dropout_p: Must be 0.
        softmax_scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        causal: A query sees no key after its position. A sequence's last query is level with its last key.
        window_size: How many keys a query sees before its position, and after it. Negative is unbounded.
        softcap: `c` above 0 turns a score into `c * tanh(score / c)`.
        alibi_slopes: `[H]` or `[B, H]`: adds `-slope * abs(distance)`.
        deterministic: Has no effect, as the backward pass always adds in one order.
        return_attn_probs: Must be False.
        block_table: int `[B, pages a sequence]`: each sequence's pages, in order.
        implementation: The back end of the forward pass. None is the fastest that applies.

    Returns:
        The output, like `q`. It is 0 at padding, and for a query that sees no key.

    Raises:
        ValueError: Offsets fall or run past the end. Under `jit` the sequences from there on are NaN instead.
        CacheOverflowError: A sequence's keys do not lie on pages that exist. Under `jit` it is NaN instead.
        UnsupportedError: Dropout, `return_attn_probs`, a gradient with `block_table`, or a named back end
            that cannot do this.
    """
    _refuse_unsupported(dropout_p, return_attn_probs)
    paged = block_table is not None
    q, k, v = _checked_tokens(q, k, v, paged)
    offsets = checks.array("cu_seqlens_q", cu_seqlens_q, "int", ("B + 1",))
    if (batch := len(offsets) - 1) < 1:
        raise ValueError(f"cu_seqlens_q must have at least 2 entries, got {len(offsets)}.")
    queries = _packing("cu_seqlens_q", offsets, batch, len(q))
    keys = (
        _paged_keys(cu_seqlens_k, batch) if paged else _packing("cu_seqlens_k", cu_seqlens_k, batch, len(k))
    )
    _check_longest("max_seqlen_q", max_seqlen_q, queries)
    _check_longest("max_seqlen_k", max_seqlen_k, keys)
    sequences = Sequences._make((queries, keys, np.array(checked_reach(causal, window_size), np.int32)))
    scoring = checked_flash_scoring((batch, *q.shape), softmax_scale, softcap, alibi_slopes)

    query = _as_one_row(q)
    if block_table is not None:
        store = Store(k, v, table=checked_block_table(block_table, batch))
    else:  # The sequences share one page.
        store = Store(_as_one_row(k), _as_one_row(v), table=jnp.zeros((batch, 1), jnp.int32))
    backend = dispatch.choose(implementation, Request(query, store, packed_rows=batch)).backend
    if not paged:
        return packed_attention(backend, query, store, sequences, scoring)[: len(q)]
    out, fits = paged_attention(backend, query, store, sequences, scoring)
    if (known := checks.concrete(fits)) is not None and not known.all():
        row = int(known.argmin())
        raise CacheOverflowError(
            f"Sequence {row} has {keys.counts[row]} keys, which must lie within the {store.slots_a_row} "
            f"slots of its row of block_table, on pages from 0 to {len(k) - 1}."
        )
    return out[: len(q)]


def _refuse_unsupported(dropout_p: float, return_attn_probs: bool) -> None:
    if checks.is_traced(dropout_p, return_attn_probs):
        raise TypeError("dropout_p and return_attn_probs must be Python values. Under jit, make them static.")
    if dropout_p:
        raise UnsupportedError(f"dropout_p must be 0, got {dropout_p}: jax_kv has no attention dropout.")
    if return_attn_probs:
        raise UnsupportedError("return_attn_probs must be False: the probabilities are never stored.")


def _checked_tokens(q: ArrayLike, k: ArrayLike, v: ArrayLike, paged: bool) -> tuple[Array, Array, Array]:
    query = checks.array("q", q, "float", ("total_q", "H", "D"))
    _, heads, dim = query.shape
    if paged:
        key = checks.array("k, with block_table,", k, "float", ("pages", "page_size", "K", dim))
    else:
        key = checks.array("k", k, "float", ("total_k", "K", dim))
    value = checks.array("v", v, "float", key.shape)
    checks.same_dtype(checks.float_dtype("q", query.dtype), "q", k=key, v=value)
    if 0 in (heads, *key.shape[0 if paged else 1 :]):
        raise ValueError(
            f"Only the tokens of q and k may be empty, got shapes {query.shape} and {key.shape}."
        )
    if heads % key.shape[-2]:
        raise ValueError(
            f"q has {heads} heads and k has {key.shape[-2]}: the first must be a multiple of the second. "
            "The axes are [tokens, heads, head_dim]."
        )
    return query, key, value


def _packing(name: str, offsets: checks.Values, batch: int, total: int) -> Packing:
    """Traced offsets may be split over devices, but every device needs all of them."""
    checked = functools.partial(Packing.create, name, batch=batch, total=total)
    return auto_partition(checked, P())(offsets) if checks.is_traced(offsets) else checked(offsets)


def _paged_keys(cu_seqlens_k: checks.Values, batch: int) -> Packing:
    """With `block_table` the offsets index no array, so their total has no limit."""
    offsets = checks.integers("cu_seqlens_k", cu_seqlens_k, (batch + 1,))
    if (known := checks.concrete(offsets)) is not None and (known[0] or (known[1:] < known[:-1]).any()):
        raise ValueError(
            f"cu_seqlens_k must start at 0 and never fall: it is the running total of the sequences' keys. "
            f"Got {np.array2string(known, threshold=12)}."
        )
    return _packing("cu_seqlens_k", offsets, batch, checks.INT32_MAX)


def _check_longest(name: str, max_seqlen: int | Array, packing: Packing) -> None:
    bound = checks.concrete(checks.integers(name, max_seqlen, (), least=0))
    counts = checks.concrete(packing.counts)
    if bound is not None and counts is not None and counts.max() > bound:
        raise ValueError(f"{name} is {bound}, but sequence {counts.argmax()} has {counts.max()} tokens.")


def _as_one_row(tokens: Array) -> Array:
    """`[1, N, ...]`. Back ends take no empty array, so an array with no tokens gets a padding token."""
    return (tokens if len(tokens) else jnp.pad(tokens, ((0, 1), (0, 0), (0, 0))))[None]
