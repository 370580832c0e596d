"""flash-attn's `flash_attn_with_kvcache` on JAX arrays, and the arguments that all its functions share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jaxtyping import Array, ArrayLike, Float, Int

from jax_kv import checks
from jax_kv.attention.flash_cache import FlashCache
from jax_kv.attention.scoring import HIGHEST_CAP, Scoring
from jax_kv.attention.step import Call, RotaryTables
from jax_kv.attention.visibility import UNBOUNDED, Window
from jax_kv.backends import Implementation, dispatch
from jax_kv.backends.base import Backend, Workload
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.storage import Store
from jax_kv.errors import CacheOverflowError
from jax_kv.sharding import auto_partition, split_of


def flash_attn_with_kvcache(
    q: Float[Array, "B T H D"],
    k_cache: Float[Array, "rows slots K D"],
    v_cache: Float[Array, "rows slots K D"],
    k: Float[Array, "B new K D"] | None = None,
    v: Float[Array, "B new K D"] | None = None,
    rotary_cos: Float[Array, "positions pairs"] | None = None,
    rotary_sin: Float[Array, "positions pairs"] | None = None,
    cache_seqlens: int | Int[Array, " B"] | None = None,
    cache_batch_idx: Int[Array, " B"] | None = None,
    cache_leftpad: Int[Array, " B"] | None = None,
    block_table: Int[Array, "B pages"] | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Float[Array, "*B H"] | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    implementation: Implementation | None = None,
) -> tuple[Array, ...]:
    """flash-attn's function of this name, with the caches returned instead of changed in place.

    Donate the caches to your `jit` and they are updated in place. The arguments mean what they do
    in flash-attn 2, except for `num_splits`: 1 means that a row's bits do not depend on the other rows, and
    any other value leaves the work to be balanced on the device.

    The caches are copied all the same if `D` is no multiple of 8 under "pallas", and in bfloat16 on a CPU
    before JAX 0.11. On a mesh, devices exchange the keys that they read unless each row reads its own.

    Returns:
        `(out, k_cache, v_cache)`, and float32 `[B, H, T]` log-sum-exp if asked for. A query that sees no key
        has output 0 and log-sum-exp -inf.

    Raises:
        CacheOverflowError: A row's tokens do not fit its slots, its pages or the rotary tables. Under `jit`
            that row is not written and its output is NaN instead.
    """
    q, k_cache, v_cache = _check_arrays(q, k_cache, v_cache)
    batch, tokens, _, dim = q.shape
    batch_invariant = checks.size("num_splits", num_splits, least=0) == 1
    k, v = _check_new_tokens(q, k_cache, k, v, cache_seqlens)
    table = _check_table(batch, k_cache, cache_batch_idx, block_table, cache_leftpad)
    cache = _make_cache(batch, Store(k_cache, v_cache, table=table), cache_seqlens, cache_leftpad)
    _refuse_traced(rotary_interleaved=rotary_interleaved, return_softmax_lse=return_softmax_lse)
    window = check_window(causal, window_size)
    scoring = check_scoring(q.shape, softmax_scale, softcap, alibi_slopes)
    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        cos, sin = _check_angles(dim, rotary_cos, rotary_sin, k)
        # As in flash-attn, queries with neither a causal mask nor a window are all rotated to one position.
        rotary = RotaryTables(cos, sin, bool(rotary_interleaved), bool(causal or max(window_size) >= 0))
    call = Call(q, k, v, Chunk(batch, tokens), scoring, window, rotary=rotary)

    workload = Workload(q, cache.arrays, batch_invariant=batch_invariant, features=scoring.features)
    backend, _ = dispatch.choose(implementation, workload)
    out, lse, store, fits = _step(backend, cache, call)
    if (row := first_refused(fits)) is not None:
        raise CacheOverflowError(
            f"Row {row}, with cache_seqlens {cache.lengths[row]} and {call.new_tokens} new tokens, "
            f"does not fit: its tokens must lie within its {store.slots_a_row} slots, after "
            "cache_leftpad, on pages that exist, within the rotary tables, and where no other row writes."
        )
    return (out, store.keys, store.values, lse) if return_softmax_lse else (out, store.keys, store.values)


@functools.partial(jax.jit, static_argnums=0)
def _step(backend: Backend, cache: FlashCache, call: Call) -> tuple[Array, Array, Store, Array | None]:
    def step(cache: FlashCache, call: Call) -> tuple[Array, Array, Store, Array | None]:
        attended, cache = backend.step(cache, call)
        return attended.out, attended.lse.swapaxes(1, 2), cache.arrays, cache.fits

    rows, tokens, heads, _ = split_of(call.query)
    out_specs = split_of(call.query), P(rows, heads, tokens), jax.tree.map(split_of, cache.arrays), P(rows)
    return auto_partition(step, out_specs)(cache, call)


def first_refused(fits: Array | None) -> int | None:
    """The first row that did not fit. Under `jit` that is not known, and the row's NaN has to tell."""
    known = checks.concrete(fits)
    return None if known is None or known.all() else int(known.argmin())


def _check_arrays(q: Array, k_cache: Array, v_cache: Array) -> tuple[Array, Array, Array]:
    q = checks.array("q", q, "float", ("B", "T", "H", "D"))
    k_cache = checks.array("k_cache", k_cache, "float", ("rows", "slots", "K", q.shape[3]))
    v_cache = checks.array("v_cache", v_cache, "float", k_cache.shape)
    checks.heads(q, k_cache, ("q", "k_cache"))
    checks.same_dtype(checks.float_dtype("q", q.dtype), "q", k_cache=k_cache, v_cache=v_cache)
    if 0 in (*q.shape, *k_cache.shape):
        raise ValueError(f"q and k_cache must not be empty, got shapes {q.shape} and {k_cache.shape}.")
    return q, k_cache, v_cache


def _make_cache(batch: int, store: Store, seqlens: int | Array | None, leftpad: Array | None) -> FlashCache:
    lengths = checks.integers(
        "cache_seqlens", store.slots_a_row if seqlens is None else seqlens, (), (batch,), least=0
    )
    if leftpad is not None:
        leftpad = checks.integers("cache_leftpad", leftpad, (batch,), least=0)
    return FlashCache(store, jnp.broadcast_to(lengths, (batch,)), leftpad)


def _check_new_tokens(
    q: Array, k_cache: Array, k: Array | None, v: Array | None, cache_seqlens: int | Array | None
) -> tuple[Array | None, Array | None]:
    if k is None and v is None:
        return None, None
    if k is None or v is None:
        raise ValueError("k and v must be given together.")
    if cache_seqlens is None:
        raise ValueError("k and v are written at cache_seqlens: pass it too.")
    k = checks.array("k", k, "float", (len(q), "new", *k_cache.shape[2:]))
    v = checks.array("v", v, "float", k.shape)
    checks.same_dtype(q.dtype, "q", k=k, v=v)
    return k, v


def _check_angles(dim: int, cos: Array | None, sin: Array | None, k: Array | None) -> tuple[Array, Array]:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together.")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin rotate the new keys: pass k and v too.")
    cos = checks.array("rotary_cos", cos, "float", ("positions", "rotary_dim / 2"))
    if not cos.size or 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary_cos must have rows, and 1 to {dim // 2} columns (half of D), got {cos.shape}."
        )
    sin = checks.array("rotary_sin", sin, "float", cos.shape)
    cos, sin = (table.astype(np.float32) if table.dtype == np.float64 else table for table in (cos, sin))
    return cos, sin


def _check_table(
    batch: int, k_cache: Array, batch_idx: Array | None, block_table: Array | None, leftpad: Array | None
) -> Array | None:
    """Each row's pages. `cache_batch_idx` is a table with one page a row."""
    if block_table is not None:
        if batch_idx is not None or leftpad is not None:
            raise ValueError("block_table cannot be combined with cache_batch_idx or cache_leftpad.")
        return check_block_table(block_table, batch)
    if batch_idx is not None:
        return checks.integers("cache_batch_idx", batch_idx, (batch,), least=0, below=len(k_cache))[:, None]
    if len(k_cache) < batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows but q has {batch}: pass cache_batch_idx or block_table."
        )
    return None


def check_window(causal: bool, window_size: tuple[int, int]) -> Window:
    _refuse_traced(causal=causal)
    if not hasattr(window_size, "__len__") or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}.")
    left, right = map(_check_side, window_size)
    return Window(left, None if causal else right, bool(causal))


def _check_side(side: int) -> Array | None:
    """flash-attn's side does not count the query's own position, and is negative for no limit."""
    keys = checks.size("window_size", side, least=np.iinfo(np.int64).min)
    return checks.integers("window_size", keys + 1, ()) if 0 <= keys < UNBOUNDED else None


def check_scoring(
    shape: tuple[int, ...],
    softmax_scale: ArrayLike | None,
    softcap: ArrayLike | None,
    alibi_slopes: ArrayLike | None,
) -> Scoring:
    """`Scoring.create` with flash-attn's conventions, for queries of `shape` `[B, T, H, D]`.

    A softcap of 0 means none. A traced 0 becomes a cap too high to change any score, and a traced
    negative cap becomes NaN.
    """
    if checks.is_traced(softcap):
        cap = checks.floats("softcap", softcap, ())
        softcap = checks.fill_nan(jnp.where(cap == 0, HIGHEST_CAP, cap), cap < 0)
    elif np.shape(known := checks.on_host(softcap)) == () and known == 0:
        softcap = None
    return Scoring.create(shape, softmax_scale, softcap, alibi_slopes, "softmax_scale")


def check_block_table(block_table: checks.Values, batch: int) -> Array:
    table = checks.integers("block_table", block_table, (batch, "pages"))
    if not table.size:
        raise ValueError("block_table must have at least one column.")
    return table


def _refuse_traced(**flags: object) -> None:
    """flash-attn takes any true or false value for a flag, so only a traced flag is an error."""
    checks.flags(**{name: flag for name, flag in flags.items() if checks.is_traced(flag)})
