"""`attend`: the public front of cached and uncached attention."""

from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.attention.step import step
from jax_kv.attention.uncached import uncached_attention
from jax_kv.backends import dispatch
from jax_kv.backends.calls import Call
from jax_kv.backends.operands import Scoring, Store
from jax_kv.backends.protocol import Implementation, Request
from jax_kv.cache import KVCache, spec_of, state_of
from jax_kv.cache.stepping import raise_if_refused
from jax_kv.errors import UnsupportedError

CacheOrNone = TypeVar("CacheOrNone", bound=KVCache | None)


def attend(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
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
) -> tuple[Array, CacheOrNone]:
    """Appends the real tokens to the cache and attends causally: prefill, chunks and decode alike.

    Args:
        query: `[B, T, H, D]`. Head `h` reads key/value head `h // (H // K)`.
        key: `[B, T, K, D]`.
        value: `[B, T, K, D]`.
        cache: None is plain causal attention, which is differentiable.
        mask: `[B, T]`, bool or 0/1: the real tokens. Padding may be anywhere; its output is 0.
        layer: The layer of a cache made with `num_layers`. It may be traced.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        window: The number of keys that a token sees, itself included. It may be traced.
        softcap: `c` turns a score into `c * tanh(score / c)`, before bias and mask.
        alibi_slopes: `[H]` or `[B, H]`: adds `-slope * distance`.
        sinks: `[H]`: one more logit in each softmax.
        implementation: A back end by name, which runs or says why not; None is the fastest that applies.

    Returns:
        The output, like `query`, and the cache with the tokens in it.

    Raises:
        CacheOverflowError: A row has no room. Under `jit` its output is NaN and `overflowed` is set instead.
        UnsupportedError: The named back end cannot do this.
    """
    query, key, value = _checked_tokens(query, key, value, cache)
    batch, tokens, heads, _ = query.shape
    scoring = checked_scoring(query, scale, softcap, alibi_slopes)
    if mask is not None:
        mask = checks.mask(mask, batch, tokens)
    if window is not None:
        window = checks.integers("window", window, (), least=1)
    if sinks is not None:
        sinks = _for_each_head("sinks", sinks, (heads,))
    call = Call(query, key, value, mask, scoring, window, sinks)

    if cache is None:
        if layer is not None:
            raise ValueError("layer selects a part of a cache, but cache is None.")
        if dispatch.checked(implementation) not in (None, "xla"):
            raise UnsupportedError(
                f"implementation={implementation!r} needs a cache, and has no gradients. Use 'xla' or None."
            )
        if not query.size:
            return jnp.asarray(query), cache
        return uncached_attention(call), cache

    spec = spec_of(cache)
    index, backend = spec.layer_index(layer), backend_for(cache, implementation, query).backend
    if spec.ring:
        call = call._replace(window=_ring_window(window, cache.capacity))
    if not tokens:
        return jnp.asarray(query), cache
    out, state = step(spec, backend, state_of(cache), index, call)
    after = KVCache(state, spec)
    raise_if_refused(cache, after, np.ones((batch, tokens), bool) if mask is None else mask)
    return out, cast(CacheOrNone, after)


def backend_for(cache: KVCache, implementation: Implementation | None, query: Any = None) -> dispatch.Choice:
    """The back end that `attend` uses for this cache, and why. The default query is one token a row."""
    spec, (stored, metadata) = spec_of(cache), state_of(cache)
    if query is None:
        query = jax.ShapeDtypeStruct((cache.batch_size, 1, spec.num_kv_heads, spec.head_dim), spec.dtype)
    store = Store.of(stored, np.int32(0), metadata.table)
    return dispatch.choose(
        implementation, Request(query, store, None if spec.sharding is None else spec.sharding.mesh)
    )


def checked_scoring(
    query: Array, scale: Any, softcap: Any, slopes: Any, scale_name: str = "scale"
) -> Scoring:
    batch, _, heads, dim = query.shape
    if slopes is not None:
        slopes = _for_each_head("alibi_slopes", slopes, (heads,), (batch, heads))
    scale = checks.number(scale_name, dim**-0.5 if scale is None else scale)[None]
    if softcap is not None:
        softcap = checks.number("softcap", softcap, positive=True)[None]
    return Scoring(scale, softcap, slopes)


def _for_each_head(name: str, value: Any, *shapes: checks.Shape) -> Array:
    """In a form that costs a GPU no launch: 16 bits are not widened, and a constant is not repeated."""
    value = checks.array(name, value, "float int", *shapes)
    if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
        value = value.ravel()[0]
    return value if value.dtype in (jnp.bfloat16, jnp.float16) else value.astype(np.float32)


def _checked_tokens(query: Any, key: Any, value: Any, cache: Any) -> tuple[Array, Array, Array]:
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache or None, got {type(cache).__name__}.")
    query = checks.array("query", query, "float", ("B", "T", "H", "D"))
    batch, tokens, _, dim = query.shape
    key = checks.array("key", key, "float", (batch, tokens, "K", dim))
    value = checks.array("value", value, "float", key.shape)
    checks.heads(query, key)
    if cache is None:
        checks.same_dtype(checks.float_dtype("query", query.dtype), "query", key=key, value=value)
        return query, key, value
    spec = spec_of(cache)
    state_of(cache)  # Raises for a sliced cache, before its shapes can mislead.
    checks.array(
        "key, to match the cache,", key, "float", (cache.batch_size, "T", spec.num_kv_heads, spec.head_dim)
    )
    checks.same_dtype(spec.dtype, "the cache", query=query, key=key, value=value)
    return query, key, value


def _ring_window(window: Any, capacity: int) -> Any:
    if window is None:
        return np.int32(capacity)
    if (known := checks.concrete(window)) is not None and known > capacity:
        raise ValueError(f"window must be at most the ring's capacity of {capacity}, got {known}.")
    return window
