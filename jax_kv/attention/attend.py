"""`attend`: the public front of cached and uncached attention."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.attention.step import step
from jax_kv.attention.train import uncached_attention
from jax_kv.backends import dispatch
from jax_kv.backends.base import Implementation, Request
from jax_kv.backends.calls import Call
from jax_kv.backends.operands import UNBOUNDED, Attended, Scoring, Store
from jax_kv.cache import KVCache, spec_of, state_of
from jax_kv.cache.cache import carrying_tangents, raise_if_refused, read_from, with_state
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import round_up
from jax_kv.errors import UnsupportedError

CacheOrNone = TypeVar("CacheOrNone", bound=KVCache | None)


class _Options(TypedDict, total=False):
    """`attend`'s options, for the overloads that tell a type checker what `return_lse` does."""

    mask: ArrayLike | None
    layer: ArrayLike | None
    scale: ArrayLike | None
    window: ArrayLike | None
    softcap: ArrayLike | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    implementation: Implementation | None
    causal: bool
    chunk_mask: ArrayLike | None
    segment_ids: ArrayLike | None
    cu_seqlens: checks.Values | None
    batch_invariant: bool


@overload
def attend(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: CacheOrNone,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[Array, CacheOrNone]: ...
@overload
def attend(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: CacheOrNone,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Array, CacheOrNone, Array]: ...
def attend(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: CacheOrNone,
    *,
    mask: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    window: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation | None = None,
    causal: bool = True,
    chunk_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: checks.Values | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> tuple[Array, CacheOrNone] | tuple[Array, CacheOrNone, Array]:
    """Appends the real tokens to the cache and attends: prefill, chunks and decode alike.

    A new token stands at its row's length, plus its rank among the real new tokens of its segment, or its
    depth if `chunk_mask` is a tree. ALiBi and the window measure from there, and `cache.positions` gives the
    same positions for RoPE.

    Args:
        query: `[B, T, H, D]`. Head `h` reads key/value head `h // (H // K)`.
        key: `[B, T, K, D]`. With no key or value, nothing is stored: the queries are their row's last.
        value: `[B, T, K, value_dim]`, or None for a cache with `values_in_keys`.
        cache: None is attention among the new tokens alone, which is differentiable.
        mask: `[B, T]`, bool or 0/1: the real tokens. Padding may be anywhere; its output is 0.
        layer: The layer of a cache made with `num_layers`. It may be traced.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        window: The number of keys that a token sees, itself included. It may be traced.
        softcap: `c` turns a score into `c * tanh(score / c)`, before bias and mask.
        alibi_slopes: `[H]` or `[B, H]`: adds `-slope * distance`.
        sinks: `[H]`: one more logit in each softmax.
        implementation: A back end by name, which runs or says why not; None is the fastest that applies.
        causal: With False each query sees all of its row, the new tokens included.
        chunk_mask: bool `[B, T, T]`: whether new token `i` sees new token `j`, in place of the causal rule. A
            token always sees itself and what was stored before, and never padding.
        segment_ids: int `[B, T]`, with `cache=None`: a token sees only tokens with its own id.
        cu_seqlens: int `[B + 1]`, which may be traced. The inputs are packed as `[1, N, ...]`, and row `b`
            has tokens `cu_seqlens[b]:cu_seqlens[b + 1]`. Later tokens are padding.
        return_lse: Also returns each softmax's log-sum-exp, float32 `[B, T, H]`.
        batch_invariant: At the same shapes, a row's bits do not depend on the other rows.

    Returns:
        The output `[B, T, H, value_dim]` and the cache with the tokens in it; then the log-sum-exp, if asked.

    Raises:
        CacheOverflowError: A row has no room. Under `jit` its output is NaN and `overflowed` is set instead.
        UnsupportedError: The named back end cannot do this.
    """
    query, key, value = check_tokens(query, key, value, cache)
    chunk = Chunk.create(
        query.shape,
        None if cache is None else cache.batch_size,
        mask=mask,
        chunk_mask=chunk_mask,
        segment_ids=segment_ids,
        cu_seqlens=cu_seqlens,
    )
    out, cache, lse = attend_chunk(
        query,
        key,
        value,
        cache,
        chunk,
        layer=layer,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        implementation=implementation,
        causal=causal,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
    )
    return (out, cache) if lse is None else (out, cache, lse)


def attend_chunk(
    query: Array,
    key: Array | None,
    value: Array | None,
    cache: CacheOrNone,
    chunk: Chunk,
    *,
    layer: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    window: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation | None = None,
    causal: bool = True,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> tuple[Array, CacheOrNone, Array | None]:
    """`attend`, for a caller that has made the `Chunk`, and whose tokens have passed `check_tokens`."""
    checks.flags(causal=causal, return_lse=return_lse, batch_invariant=batch_invariant)
    if not causal:
        ring = cache is not None and spec_of(cache).ring
        _refuse_causal_options(ring, window=window, alibi_slopes=alibi_slopes, chunk_mask=chunk.chunk_mask)
    scoring = checked_scoring((chunk.batch, *query.shape[1:]), scale, softcap, alibi_slopes)
    if window is not None:
        window = checks.integers("window", window, (), least=1)
    if sinks is not None:
        sinks = _for_each_head("sinks", sinks, (query.shape[2],))
    ahead: Any = None if causal else np.array([UNBOUNDED], np.int32)
    call = Call(query, key, value, chunk, scoring, window, ahead, sinks)

    if cache is None:
        results = _without_cache(call, layer, implementation)
    else:
        results, after = _with_cache(call, cache, layer, implementation, return_lse, batch_invariant)
        cache = cast(CacheOrNone, after)
    return results[0], cache, results[1] if return_lse else None


def _without_cache(
    call: Call, layer: ArrayLike | None, implementation: Implementation | None
) -> Sequence[Array]:
    if layer is not None:
        raise ValueError("layer selects a part of a cache, but cache is None.")
    if dispatch.check_implementation(implementation) not in (None, "xla"):
        raise UnsupportedError(
            f"implementation={implementation!r} needs a cache, and has no gradients. Use 'xla' or None."
        )
    assert call.value is not None
    return uncached_attention(call) if call.query.size else _no_results(call.query, call.value.shape[-1])


def _with_cache(
    call: Call,
    cache: KVCache,
    layer: ArrayLike | None,
    implementation: Implementation | None,
    return_lse: bool,
    batch_invariant: bool,
) -> tuple[Sequence[Array], KVCache]:
    spec = spec_of(cache)
    before = state_of(cache)
    packed = call.chunk.packing is not None
    index = spec.layer_index(layer)
    backend, _ = choose_backend(
        cache, implementation, call.query, packed=packed, batch_invariant=batch_invariant
    )
    if spec.ring:
        call = call._replace(window=_ring_window(call.window, cache.capacity))
    if not call.chunk.tokens:
        return _no_results(call.query, spec.value_dim), cache

    cache, (key, value) = carrying_tangents(cache, (call.key, call.value))
    results, state = step(spec, backend, return_lse, before, index, call._replace(key=key, value=value))
    after = with_state(cache, state)
    raise_if_refused(cache, after, call.chunk, stores=call.key is not None)
    return read_from(after, results), after


def _no_results(query: Array, value_dim: int) -> Attended:
    return Attended(
        jnp.zeros((*query.shape[:3], value_dim), query.dtype), jnp.zeros(query.shape[:3], jnp.float32)
    )


def choose_backend(
    cache: KVCache,
    implementation: Implementation | None,
    query: Array | jax.ShapeDtypeStruct | None = None,
    *,
    packed: bool = False,
    batch_invariant: bool = False,
) -> dispatch.Choice:
    """The back end that `attend` uses for this cache, and why. The default query is one token a row."""
    spec = spec_of(cache)
    stored, metadata, _ = state_of(cache)
    if query is None:
        query = jax.ShapeDtypeStruct((cache.batch_size, 1, spec.num_kv_heads, spec.head_dim), spec.dtype)
    if query.shape[2] % spec.stored_heads:  # The step repeats query heads to fill the devices.
        batch, tokens, heads, dim = query.shape
        query = jax.ShapeDtypeStruct((batch, tokens, round_up(heads, spec.stored_heads), dim), query.dtype)
    store = Store.of(spec, stored, np.int32(0), metadata.table)
    mesh = None if spec.sharding is None else spec.sharding.mesh
    request = Request(query, store, mesh, cache.batch_size if packed else None, batch_invariant)
    return dispatch.choose(implementation, request)


def checked_scoring(
    shape: tuple[int, ...],
    scale: ArrayLike | None,
    softcap: ArrayLike | None,
    slopes: ArrayLike | None,
    scale_name: str = "scale",
) -> Scoring:
    """The caller's scoring options, checked, for queries of `shape` `[B, T, H, D]`."""
    batch, _, heads, dim = shape
    if slopes is not None:
        slopes = _for_each_head("alibi_slopes", slopes, (heads,), (batch, heads))
    scale = checks.number(scale_name, dim**-0.5 if scale is None else scale)[None]
    if softcap is not None:
        softcap = checks.number("softcap", softcap, positive=True)[None]
    return Scoring(scale, softcap, slopes)


def _for_each_head(name: str, given: ArrayLike, *shapes: checks.Shape) -> Array:
    """Checked slopes or sinks. To spare a GPU launch, 16 bits stay 16, and equal values become a scalar."""
    value = checks.array(name, given, "float int", *shapes)
    if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
        value = value.ravel()[0]
    return value if value.dtype in (jnp.bfloat16, jnp.float16) else value.astype(np.float32)


def check_tokens(query: Any, key: Any, value: Any, cache: Any) -> tuple[Array, Array | None, Array | None]:
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache or None, got {type(cache).__name__}.")
    query = checks.array("query", query, "float", ("B", "T", "H", "D"))
    batch, tokens, _, dim = query.shape
    if key is not None:
        if np.ndim(key) == 4 and np.shape(key)[1] != tokens:
            raise ValueError(
                f"key must be of shape [{batch}, {tokens}, K, {dim}], got {list(np.shape(key))}. For "
                "cross-attention, append the keys to a cache and pass key=None, or train with "
                "flash_attn_varlen_func."
            )
        key = checks.array("key", key, "float", (batch, tokens, "K", dim))
        checks.heads(query, key)
    if cache is None:
        if key is None or value is None:
            raise ValueError("With cache=None nothing is stored, so both key and value are needed.")
        value = checks.array("value", value, "float", (*key.shape[:3], "value_dim"))
        checks.same_dtype(checks.float_dtype("query", query.dtype), "query", key=key, value=value)
        return query, key, value
    spec = spec_of(cache)
    state_of(cache)  # Raises for a sliced cache, before its shapes can mislead.
    if key is not None:
        key, value = spec.checked_tokens(key, value, (batch, tokens))
    elif value is not None:
        raise ValueError("key is None, but value is not. Pass both to store them, or neither to only read.")
    else:
        checks.array("query, to match the cache,", query, "float", ("B", "T", "H", spec.head_dim))
        stored = jax.ShapeDtypeStruct((batch, tokens, spec.num_kv_heads, dim), spec.dtype)
        checks.heads(query, stored, ("query", "the cache"))
    checks.same_dtype(spec.dtype, "the cache", query=query)
    return query, key, value


def _refuse_causal_options(ring: bool, **options: object) -> None:
    """For `causal=False`."""
    given = [name for name, value in options.items() if value is not None] + ["a ring"] * ring
    if not given:
        return
    if "window" in given:
        cure = "For a window on both sides, keep causal=True and pass chunk_mask = abs(i - j) < window."
    else:
        cure = "To open up only the new tokens, keep causal=True and pass chunk_mask."
    raise ValueError(
        "causal=False lets each query see all of its row, so it cannot be combined with "
        f"{' or '.join(given)}. {cure}"
    )


def _ring_window(window: Array | None, capacity: int) -> Any:
    """A ring's window defaults to its capacity, and may not exceed it."""
    if window is None:
        return np.int32(capacity)
    if (known := checks.concrete(window)) is not None and known > capacity:
        raise ValueError(f"window must be at most the ring's capacity of {capacity}, got {known}.")
    return window
