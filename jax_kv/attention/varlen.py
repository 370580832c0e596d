"""flash-attn's `flash_attn_varlen_func` on JAX arrays: a step that only reads, with a gradient of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jaxtyping import Array, ArrayLike, Float, Int

from jax_kv import checks, derivatives, sharding
from jax_kv.attention import backward, flash_attn
from jax_kv.attention.flash_cache import FlashCache
from jax_kv.attention.step import Call, fill_gaps
from jax_kv.backends import Implementation, dispatch
from jax_kv.backends.base import Backend, Workload
from jax_kv.cache.chunk import Chunk, Packing
from jax_kv.cache.storage import Store
from jax_kv.errors import CacheOverflowError, UnsupportedError


def flash_attn_varlen_func(
    q: Float[ArrayLike, "total_q H D"],
    k: Float[ArrayLike, "total_k K D"] | Float[ArrayLike, "pages page_size K D"],
    v: Float[ArrayLike, "total_k K D"] | Float[ArrayLike, "pages page_size K D"],
    cu_seqlens_q: Int[ArrayLike, " B+1"] | checks.Values,
    cu_seqlens_k: Int[ArrayLike, " B+1"] | checks.Values,
    max_seqlen_q: int | Array,
    max_seqlen_k: int | Array,
    dropout_p: float = 0.0,
    softmax_scale: float | Array | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | Array = 0.0,
    alibi_slopes: Float[ArrayLike, "*B H"] | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Int[ArrayLike, "B pages_a_row"] | checks.Values | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "total_q H D"]:
    """flash-attn 2's function of this name: attention within each of `B` sequences that lie end to end.

    Without `block_table` it has reverse-mode gradients, for `q`, `k`, `v`, the scale, the cap and the slopes.

    Args:
        q: Tokens after the last offset are padding, here and in `k` and `v`.
        k: Packed keys, or pages with `block_table`.
        v: Like `k`.
        cu_seqlens_q: Where each sequence's queries begin, then their end. It may be traced.
        cu_seqlens_k: The same for keys. With `block_table`, only the differences count.
        max_seqlen_q: At least the longest sequence's queries. It is only checked: no result depends on it.
        max_seqlen_k: The same for keys.
        dropout_p: Must be 0.
        softmax_scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        causal: A query sees no key after its position. A sequence's last query is level with its last key.
        window_size: How many keys a query sees before its position, and after it. Negative is unbounded.
        softcap: `c` above 0 turns a score into `c * tanh(score / c)`.
        alibi_slopes: Adds `-slope * abs(distance)`.
        deterministic: Has no effect, as the backward pass always adds in one order.
        return_attn_probs: Must be False.
        block_table: Each sequence's pages, in order.
        implementation: The back end of the forward pass. None is the fastest that applies.

    Returns:
        The output. It is 0 at padding, and for a query that sees no key.

    Raises:
        ValueError: Offsets fall or run past the end. Under `jit` the sequences from there on are NaN instead.
        CacheOverflowError: A sequence's keys do not lie on pages that exist. Under `jit` it is NaN instead.
        UnsupportedError: Dropout, `return_attn_probs`, a gradient with `block_table`, or a named back end
            that cannot do this.
    """
    _refuse_unsupported(dropout_p, return_attn_probs)
    paged = block_table is not None
    q, k, v = _check_tokens(q, k, v, paged)
    offsets = checks.array("cu_seqlens_q", cu_seqlens_q, "int", ("B + 1",))
    batch = len(offsets) - 1
    if batch < 1:
        raise ValueError(f"cu_seqlens_q must have at least 2 entries, got {len(offsets)}.")
    queries = _check_offsets("cu_seqlens_q", offsets, batch, len(q))
    keys = (
        _check_paged_offsets(cu_seqlens_k, batch)
        if paged
        else _check_offsets("cu_seqlens_k", cu_seqlens_k, batch, len(k))
    )
    _check_longest("max_seqlen_q", max_seqlen_q, queries)
    _check_longest("max_seqlen_k", max_seqlen_k, keys)
    window = flash_attn.check_window(causal, window_size)
    scoring = flash_attn.check_scoring((batch, *q.shape), softmax_scale, softcap, alibi_slopes)
    query = _as_one_row(q)
    chunk = Chunk(batch, query.shape[1], packing=queries._replace(valid=queries.valid & keys.valid))
    call = Call(query, None, None, chunk, scoring, window)
    if block_table is None:  # The sequences share one page.
        store = Store(_as_one_row(k), _as_one_row(v), table=jnp.zeros((batch, 1), jnp.int32))
        cache = FlashCache(store, keys.starts + keys.counts, keys.starts)
    else:
        cache = FlashCache(Store(k, v, table=flash_attn.check_block_table(block_table, batch)), keys.counts)

    workload = Workload(query, cache.arrays, packed_rows=batch, features=scoring.features)
    backend, _ = dispatch.choose(implementation, workload)
    if not paged:
        return _attend_packed(backend, cache, call)[: len(q)]
    out, fits = _attend_pages(backend, cache, call)
    if (row := flash_attn.first_refused(fits)) is not None:
        raise CacheOverflowError(
            f"Sequence {row} has {keys.counts[row]} keys, which must lie within the "
            f"{cache.arrays.slots_a_row} slots of its row of block_table, on pages from 0 to {len(k) - 1}."
        )
    return out[: len(q)]


@functools.partial(jax.jit, static_argnums=0)
def _attend_pages(backend: Backend, cache: FlashCache, call: Call) -> tuple[Array, Array | None]:
    """The output `[N, H, D]`, and bool `[B]`: the sequences whose keys all lie on pages that exist."""

    def attend(cache: FlashCache, call: Call) -> tuple[Array, Array | None]:
        step = derivatives.forbid(backend.step, "flash_attn_varlen_func has no gradients with block_table")
        attended, cache = step(cache, call)
        return attended.out[0], cache.fits

    return sharding.auto_partition(attend, (P(*sharding.split_of(call.query)[1:]), P()))(cache, call)


@functools.partial(jax.jit, static_argnums=0)
def _attend_packed(backend: Backend, cache: FlashCache, call: Call) -> Array:
    """The output `[N, H, D]`, for a cache whose one page holds all the keys."""

    def attend(cache: FlashCache, call: Call) -> Array:
        call = call._replace(scoring=call.scoring.normalise(call.chunk.batch, call.query.shape[2]))
        # Under `shard_map` a shared operand's gradient is a sum over devices, whose loops differ in length.
        # Marking the operand as varying here keeps that sum outside the loops.
        return _forward(backend, *sharding.vary_together((cache, call)))[0]

    return sharding.auto_partition(attend, P(*sharding.split_of(call.query)[1:]))(cache, call)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(backend: Backend, cache: FlashCache, call: Call) -> Array:
    attended, _ = backend.step(cache, call)
    return attended.out


def _forward_and_save(
    backend: Backend, cache: FlashCache, call: Call
) -> tuple[Array, tuple[FlashCache, Call]]:
    # Through the custom rule again, so that a second derivative never differentiates a back end.
    return _forward(backend, cache, call), (cache, call)


def _backward(backend: Backend, saved: tuple[FlashCache, Call], d_out: Array) -> tuple[FlashCache, Call]:
    cache, call = saved
    assert cache.starts is not None
    _, admitted = cache.admit(call)
    visibility = call.visibility(admitted.ends, admitted.counts, admitted.first_keys)
    store = cache.arrays
    found = backward.compute_gradients(
        call.query[0], store.keys[0], store.values[0], d_out[0], visibility, call.scoring
    )

    valid = call.chunk.valid
    keys = Chunk(len(valid), store.slots, packing=Packing(cache.starts, cache.lengths - cache.starts, valid))
    d_store = Store(
        fill_gaps(keys, found.keys[None], valid, 0), fill_gaps(keys, found.values[None], valid, 0)
    )
    d_query = fill_gaps(call.chunk, found.query[None], valid, 0)
    d_scoring = jax.tree.map(lambda each: checks.fill_nan(each, ~valid.all()), found.scoring)
    no_cache, no_call = jax.tree.map(lambda _: None, saved)  # The other arrays are integers.
    return no_cache._replace(arrays=d_store), no_call._replace(query=d_query, scoring=d_scoring)


_forward.defvjp(_forward_and_save, _backward)


def _refuse_unsupported(dropout_p: float, return_attn_probs: bool) -> None:
    if checks.is_traced(dropout_p, return_attn_probs):
        raise TypeError("dropout_p and return_attn_probs must be Python values. Under jit, make them static.")
    if dropout_p:
        raise UnsupportedError(f"dropout_p must be 0, got {dropout_p}: jax_kv has no attention dropout.")
    if return_attn_probs:
        raise UnsupportedError("return_attn_probs must be False: the probabilities are never stored.")


def _check_tokens(q: ArrayLike, k: ArrayLike, v: ArrayLike, paged: bool) -> tuple[Array, Array, Array]:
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


def _check_offsets(name: str, offsets: checks.Values, batch: int, total: int) -> Packing:
    """Traced offsets may be split over devices, but every device needs all of them."""
    create = functools.partial(Packing.create, name, batch=batch, total=total)
    return sharding.auto_partition(create, P())(offsets) if checks.is_traced(offsets) else create(offsets)


def _check_paged_offsets(cu_seqlens_k: checks.Values, batch: int) -> Packing:
    """With `block_table` the offsets index no array, so their total has no limit."""
    offsets = checks.integers("cu_seqlens_k", cu_seqlens_k, (batch + 1,))
    if (known := checks.concrete(offsets)) is not None and (known[0] or (known[1:] < known[:-1]).any()):
        raise ValueError(
            f"cu_seqlens_k must start at 0 and never fall: it is the running total of the sequences' keys. "
            f"Got {np.array2string(known, threshold=12)}."
        )
    return _check_offsets("cu_seqlens_k", offsets, batch, checks.INT32_MAX)


def _check_longest(name: str, max_seqlen: int | Array, packing: Packing) -> None:
    bound = checks.concrete(checks.integers(name, max_seqlen, (), least=0))
    counts = checks.concrete(packing.counts)
    if bound is not None and counts is not None and counts.max() > bound:
        raise ValueError(f"{name} is {bound}, but sequence {counts.argmax()} has {counts.max()} tokens.")


def _as_one_row(tokens: Array) -> Array:
    """`[1, N, ...]`. Back ends take no empty array, so an array with no tokens gets a padding token."""
    return (tokens if len(tokens) else jnp.pad(tokens, ((0, 1), (0, 0), (0, 0))))[None]
