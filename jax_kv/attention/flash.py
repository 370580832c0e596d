"""flash-attn's `flash_attn_with_kvcache` on JAX arrays, over the same back ends as `attend`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from jax_kv import checks
from jax_kv.attention.flash_options import (
    checked_block_table,
    checked_flash_scoring,
    checked_reach,
    refuse_traced,
)
from jax_kv.backends import dispatch
from jax_kv.backends.base import Backend, Implementation, Request, WholeSteps
from jax_kv.backends.calls import FlashCall, FlashResults
from jax_kv.backends.operands import Store
from jax_kv.cache import addressing, storage
from jax_kv.errors import CacheOverflowError
from jax_kv.rope import rotate
from jax_kv.sharding import auto_partition, split_of

_Pair = tuple[Array, Array]  # Keys and values, or cosines and sines.


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    implementation: Implementation | None = None,
) -> tuple[Array, ...]:
    """flash-attn's function of this name, with the caches returned instead of changed in place.

    Donate the caches to your `jit` and they are updated in place. The arguments mean what they do
    in flash-attn 2, except for `num_splits`: 1 means that a row's bits do not depend on the other rows, and
    any other value leaves the work to be balanced on the device.

    Returns:
        `(out, k_cache, v_cache)`, and float32 `[B, H, T]` log-sum-exp if asked for. A query that sees no key
        has output 0 and log-sum-exp -inf.

    Raises:
        CacheOverflowError: A row's tokens do not fit its slots, its pages or the rotary tables. Under `jit`
            that row is not written and its output is NaN instead.
    """
    q = checks.array("q", q, "float", ("B", "T", "H", "D"))
    batch, _, _, dim = q.shape
    k_cache = checks.array("k_cache", k_cache, "float", ("rows", "slots", "K", dim))
    v_cache = checks.array("v_cache", v_cache, "float", k_cache.shape)
    checks.heads(q, k_cache, ("q", "k_cache"))
    checks.same_dtype(checks.float_dtype("q", q.dtype), "q", k_cache=k_cache, v_cache=v_cache)
    if 0 in (*q.shape, *k_cache.shape):
        raise ValueError(f"q and k_cache must not be empty, got shapes {q.shape} and {k_cache.shape}.")
    batch_invariant = checks.size("num_splits", num_splits, least=0) == 1
    new = _checked_new(q, k_cache, k, v, cache_seqlens)
    rotary = _checked_rotary(dim, rotary_cos, rotary_sin, new)
    store = Store(
        k_cache, v_cache, table=_checked_table(batch, k_cache, cache_batch_idx, block_table, cache_leftpad)
    )
    if cache_seqlens is None:
        cache_seqlens = store.slots_a_row
    lengths = jnp.broadcast_to(
        checks.integers("cache_seqlens", cache_seqlens, (), (batch,), least=0), (batch,)
    )
    if cache_leftpad is not None:
        cache_leftpad = checks.integers("cache_leftpad", cache_leftpad, (batch,), least=0)
    refuse_traced(rotary_interleaved=rotary_interleaved, return_softmax_lse=return_softmax_lse)
    reach = checked_reach(causal, window_size)
    scoring = checked_flash_scoring(q.shape, softmax_scale, softcap, alibi_slopes)

    backend = dispatch.choose(implementation, Request(q, store, batch_invariant=batch_invariant)).backend
    # As in flash-attn, queries with neither a causal mask nor a window are all rotated to one position.
    queries_advance = bool(causal or max(window_size) >= 0)
    call = FlashCall(
        q, new, lengths, cache_leftpad, rotary, scoring, reach, queries_advance, bool(rotary_interleaved)
    )
    out, lse, store, fits = _step(backend, store, call)
    if (fits := checks.concrete(fits)) is not None and not fits.all():
        row = int(fits.argmin())
        raise CacheOverflowError(
            f"Row {row}, with cache_seqlens {lengths[row]} and {new[0].shape[1] if new else 0} new tokens, "
            f"does not fit: its tokens must lie within its {store.slots_a_row} slots, after "
            "cache_leftpad, on pages that exist, within the rotary tables, and where no other row writes."
        )
    return (out, store.keys, store.values, lse) if return_softmax_lse else (out, store.keys, store.values)


def _checked_new(
    q: Array, k_cache: Array, k: Array | None, v: Array | None, cache_seqlens: int | Array | None
) -> _Pair | None:
    if k is None and v is None:
        return None
    if k is None or v is None:
        raise ValueError("k and v must be given together.")
    if cache_seqlens is None:
        raise ValueError("k and v are written at cache_seqlens: pass it too.")
    k = checks.array("k", k, "float", (len(q), "new", *k_cache.shape[2:]))
    v = checks.array("v", v, "float", k.shape)
    checks.same_dtype(q.dtype, "q", k=k, v=v)
    return k, v


def _checked_rotary(dim: int, cos: Array | None, sin: Array | None, new: _Pair | None) -> _Pair | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together.")
    if new is None:
        raise ValueError("rotary_cos and rotary_sin rotate the new keys: pass k and v too.")
    cos = checks.array("rotary_cos", cos, "float", ("positions", "rotary_dim / 2"))
    if not cos.size or 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary_cos must have rows, and 1 to {dim // 2} columns (half of D), got {cos.shape}."
        )
    sin = checks.array("rotary_sin", sin, "float", cos.shape)
    cos, sin = (table.astype(np.float32) if table.dtype == np.float64 else table for table in (cos, sin))
    return cos, sin


def _checked_table(
    batch: int, k_cache: Array, batch_idx: Array | None, block_table: Array | None, leftpad: Array | None
) -> Array | None:
    """Each row's pages. `cache_batch_idx` is a table with one page a row."""
    if block_table is not None:
        if batch_idx is not None or leftpad is not None:
            raise ValueError("block_table cannot be combined with cache_batch_idx or cache_leftpad.")
        return checked_block_table(block_table, batch)
    if batch_idx is not None:
        return checks.integers("cache_batch_idx", batch_idx, (batch,), least=0, below=len(k_cache))[:, None]
    if len(k_cache) < batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows but q has {batch}: pass cache_batch_idx or block_table."
        )
    return None


@functools.partial(jax.jit, static_argnums=0)
def _step(backend: Backend, store: Store, call: FlashCall) -> FlashResults:
    def step(store: Store, call: FlashCall) -> FlashResults:
        if isinstance(backend, WholeSteps):
            return backend.flash_step(store, call, _unfused)
        return _unfused(backend, store, call)

    rows, tokens, heads, _ = out_split = split_of(call.query)
    splits = FlashResults._make((out_split, P(rows, heads, tokens), jax.tree.map(split_of, store), P(rows)))
    return auto_partition(step, splits)(store, call)


def _unfused(backend: Backend, store: Store, call: FlashCall) -> FlashResults:
    """The step around a back end's `attend`: rotate, write the new tokens, then attend."""
    q = call.query
    lengths = call.lengths
    fits = _fits(store, call)
    batch, tokens, heads, _ = q.shape
    if call.new is not None:
        k, v = call.new
        positions = lengths[:, None] + jnp.arange(call.added, dtype=jnp.int32)[None]
        if call.rotary is not None:
            offsets = jnp.arange(tokens, dtype=jnp.int32)[None] * int(call.queries_advance)
            q = _rotate(q, *call.rotary, lengths[:, None] + offsets, call.interleaved)
            k = _rotate(k, *call.rotary, positions, call.interleaved)
        store, fits = _write(store, positions, k, v, fits)

    end = jnp.where(fits, lengths + call.added, 0)
    count = jnp.where(fits, tokens, 0).astype(jnp.int32)
    out, lse = backend.attend(q, store, call.key_range(end, count), call.scoring.normalised(batch, heads))
    out = checks.fill_nan(out, ~fits[:, None, None, None])
    return FlashResults(out, checks.fill_nan(lse.swapaxes(1, 2), ~fits[:, None, None]), store, fits)


def _write(store: Store, positions: Array, k: Array, v: Array, fits: Array) -> tuple[Store, Array]:
    """Stores the new tokens of the rows that fit. Rows that would write the same slot are refused."""
    pairs = (store.keys, k), (store.values, v)
    if store.table is None and len(store.keys) == len(k):
        keys, values = (storage.scatter_own_rows(old, positions, new, fits[:, None]) for old, new in pairs)
        return Store(keys, values), fits
    rows = jnp.arange(len(k), dtype=jnp.int32)[:, None]
    places = addressing.locate(store.table, rows, positions, store.slots)
    if positions.size and store.table is not None:
        fits &= ~addressing.collisions(places, fits)
    keys, values = (storage.scatter_slot_major(old, places, new, fits[:, None]) for old, new in pairs)
    return Store(keys, values, table=store.table), fits


def _fits(store: Store, call: FlashCall) -> Array:
    """bool `[B]`: the row's old and new tokens all have an angle and a slot, on a page that exists."""
    fits = (call.lengths >= 0) & (call.lengths <= call.longest(store))
    if call.leftpad is not None:
        fits &= (call.leftpad >= 0) & (call.leftpad <= call.lengths)
    if store.table is not None:
        fits &= addressing.pages_exist(store.table, call.lengths + call.added, store.slots, len(store.keys))
    return fits


def _rotate(x: Array, cos: Array, sin: Array, positions: Array, interleaved: bool) -> Array:
    cos, sin = (jnp.take(table, positions, axis=0, mode="clip") for table in (cos, sin))
    return rotate(x, cos, sin, interleaved=interleaved)
