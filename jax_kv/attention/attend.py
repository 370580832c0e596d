"""`attend`: it checks a call, chooses a back end, and runs the step."""

import functools
from typing import Literal, TypeAlias, TypedDict, TypeVar, Unpack, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real, Shaped

from jax_kv import checks, sharding
from jax_kv.attention import sharded, train
from jax_kv.attention.scoring import Attended, Scoring, check_per_head
from jax_kv.attention.step import CacheLayer, Call, Projected
from jax_kv.attention.visibility import Window
from jax_kv.backends import Implementation, dispatch
from jax_kv.backends.base import Backend, Workload
from jax_kv.cache import KVCache, spec_of, state_of
from jax_kv.cache.cache import carry_tangents, tie_to_tokens, with_state
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.refusals import raise_if_refused
from jax_kv.cache.spec import round_up
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store
from jax_kv.errors import UnsupportedError
from jax_kv.rope import Rotation

CacheOrNone = TypeVar("CacheOrNone", bound=KVCache | None)
Output: TypeAlias = Float[Array, "B T H value_dim"]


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
    query: Float[ArrayLike, "B T H D"],
    key: Float[ArrayLike, "B T K D"] | None,
    value: Float[ArrayLike, "B T K value_dim"] | None,
    cache: CacheOrNone,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[Output, CacheOrNone]: ...
@overload
def attend(
    query: Float[ArrayLike, "B T H D"],
    key: Float[ArrayLike, "B T K D"] | None,
    value: Float[ArrayLike, "B T K value_dim"] | None,
    cache: CacheOrNone,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Output, CacheOrNone, Float[Array, "B T H"]]: ...
def attend(
    query: Float[ArrayLike, "B T H D"],
    key: Float[ArrayLike, "B T K D"] | None,
    value: Float[ArrayLike, "B T K value_dim"] | None,
    cache: CacheOrNone,
    *,
    mask: Shaped[ArrayLike, "B T"] | None = None,
    layer: Int[ArrayLike, ""] | None = None,
    scale: Real[ArrayLike, ""] | None = None,
    window: Int[ArrayLike, ""] | None = None,
    softcap: Real[ArrayLike, ""] | None = None,
    alibi_slopes: Real[ArrayLike, "*B H"] | None = None,
    sinks: Real[ArrayLike, " H"] | None = None,
    implementation: Implementation | None = None,
    causal: bool = True,
    chunk_mask: Bool[ArrayLike, "B T T"] | None = None,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    cu_seqlens: Int[ArrayLike, " B+1"] | checks.Values | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> tuple[Output, CacheOrNone] | tuple[Output, CacheOrNone, Float[Array, "B T H"]]:
    """Appends the real tokens to the cache and attends: prefill, chunks and decode alike.

    A new token stands at its row's length, plus its rank among the real new tokens of its segment, or its
    depth if `chunk_mask` is a tree. ALiBi and the window measure from there, and `cache.positions` gives the
    same positions for RoPE.

    Args:
        query: Head `h` reads key/value head `h // (H // K)`.
        key: With no key or value, nothing is stored: the queries are their row's last.
        value: None for a cache with `values_in_keys`.
        cache: None is attention among the new tokens alone, which is differentiable.
        mask: True or 1 at the real tokens. Padding may be anywhere; its output is 0.
        layer: The layer of a cache made with `num_layers`. It may be traced.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        window: The number of keys that a token sees, itself included. It may be traced.
        softcap: `c` turns a score into `c * tanh(score / c)`, before bias and mask.
        alibi_slopes: Adds `-slope * distance`.
        sinks: One more logit in each softmax.
        implementation: A back end by name, which runs or says why not; None is the fastest that applies.
        causal: With False each query sees all of its row, the new tokens included.
        chunk_mask: Whether new token `i` sees new token `j`, in place of the causal rule. A
            token always sees itself and what was stored before, and never padding.
        segment_ids: With `cache=None`: a token sees only tokens with its own id.
        cu_seqlens: It may be traced. The inputs are packed as `[1, N, ...]`, and row `b`
            has tokens `cu_seqlens[b]:cu_seqlens[b + 1]`. Later tokens are padding. Under `jit`, every row
            from the first bad offset on is refused.
        return_lse: Also returns each softmax's log-sum-exp, in float32, sinks included. It is -inf at
            padding, and for a query that sees nothing.
        batch_invariant: At the same shapes, a row's bits do not depend on the other rows.

    Returns:
        The output and the cache with the tokens in it; then the log-sum-exp, if asked.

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
    rotation: Rotation | None = None,
    projected: Projected | None = None,
) -> tuple[Array, CacheOrNone, Array | None]:
    """`attend`, for a caller that has made the `Chunk`, and whose tokens have passed `check_tokens`.

    A `rotation` is applied to the query and the key first, by the kernels where that saves launches.
    """
    checks.flags(causal=causal, return_lse=return_lse, batch_invariant=batch_invariant)
    visible = _check_window(window, causal, cache, alibi_slopes=alibi_slopes, chunk_mask=chunk.chunk_mask)
    scoring = Scoring.create((chunk.batch, *query.shape[1:]), scale, softcap, alibi_slopes)
    if sinks is not None:
        sinks = check_per_head("sinks", sinks, (query.shape[2],))
    call = Call(query, key, value, chunk, scoring, visible, sinks, rotation=rotation, projected=projected)
    if cache is None:
        out, lse = _attend_without_cache(call.apply_rotation(), layer, implementation)
        return out, cache, lse if return_lse else None

    spec = spec_of(cache)
    index = spec.layer_index(layer)
    packed = chunk.packing is not None
    backend, _ = choose_backend(
        cache,
        implementation,
        query,
        packed=packed,
        batch_invariant=batch_invariant,
        features=scoring.features,
    )
    if not chunk.tokens:
        out, lse = _no_results(query, spec.value_dim)
        return out, cache, lse if return_lse else None
    if not backend.fuses(CacheLayer(spec, state_of(cache), index), call):
        call = call.apply_rotation()
    # `carry_tangents` and `tie_to_tokens` do nothing unless an old JAX makes the cache hold bf16 as integers.
    before, (key, value) = carry_tangents(cache, (call.key, value))
    call = call._replace(key=key, value=value)
    results, state = _step(backend, return_lse, CacheLayer(spec, state_of(before), index), call)
    after = with_state(before, state)
    raise_if_refused(before, after, chunk, stores=key is not None)
    results = tie_to_tokens(after, results)
    return results[0], cast(CacheOrNone, after), results[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    backend: Backend, return_lse: bool, cache: CacheLayer, call: Call
) -> tuple[tuple[Array, Array | None], State]:
    if cache.spec.mesh is None:
        attended, cache = backend.step(*sharding.require_unsplit((cache, call)))
        state = cache.state
    else:
        attended, state = sharded.run_on_mesh(backend.step, cache, call)
    return (attended.out, attended.lse if return_lse else None), state


def _attend_without_cache(
    call: Call, layer: ArrayLike | None, implementation: Implementation | None
) -> Attended:
    if layer is not None:
        raise ValueError("layer selects a part of a cache, but cache is None.")
    if dispatch.check_implementation(implementation) not in (None, "xla"):
        raise UnsupportedError(
            f"implementation={implementation!r} needs a cache, and has no gradients. Use 'xla' or None."
        )
    assert call.value is not None
    return train.attend(call) if call.query.size else _no_results(call.query, call.value.shape[-1])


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
    features: frozenset[str] = frozenset(),
) -> dispatch.Choice:
    """The back end that `attend` uses for this cache, and why. The default query is one token a row."""
    spec = spec_of(cache)
    stored, metadata = state_of(cache)
    if query is None:
        query = jax.ShapeDtypeStruct((cache.batch_size, 1, spec.num_kv_heads, spec.head_dim), spec.dtype)
    if query.shape[2] % spec.stored_heads:  # The step repeats query heads to fill the devices.
        batch, tokens, heads, dim = query.shape
        query = jax.ShapeDtypeStruct((batch, tokens, round_up(heads, spec.stored_heads), dim), query.dtype)
    store = Store.of(spec, stored, cast(Array, np.int32(0)), metadata.table)
    rows = cache.batch_size if packed else None
    workload = Workload(query, store, spec.mesh, rows, batch_invariant, features | spec.features)
    return dispatch.choose(implementation, workload)


def check_tokens(
    query: ArrayLike, key: ArrayLike | None, value: ArrayLike | None, cache: object
) -> tuple[Array, Array | None, Array | None]:
    """The three arrays, once their shapes and dtypes are known to fit each other and the cache."""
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
        key, value = spec.check_tokens(key, value, (batch, tokens))
    elif value is not None:
        raise ValueError("key is None, but value is not. Pass both to store them, or neither to only read.")
    else:
        checks.array("query, to match the cache,", query, "float", ("B", "T", "H", spec.head_dim))
        stored = jax.ShapeDtypeStruct((batch, tokens, spec.num_kv_heads, dim), spec.dtype)
        checks.heads(query, stored, ("query", "the cache"))
    checks.same_dtype(spec.dtype, "the cache", query=query)
    return query, key, value


def _check_window(window: ArrayLike | None, causal: bool, cache: KVCache | None, **options: object) -> Window:
    """`window` and `causal` as a `Window`. The `options` are the others that need causal attention."""
    ring_capacity = cache.capacity if cache is not None and cache.ring else None
    if not causal:
        _refuse_causal_options(ring_capacity is not None, window=window, **options)
    if window is None:
        window = ring_capacity
    if window is None:
        return Window(causal=causal)
    left = checks.integers("window", window, (), least=1)
    if ring_capacity is not None and (known := checks.concrete(left)) is not None and known > ring_capacity:
        raise ValueError(f"window must be at most the ring's capacity of {ring_capacity}, got {known}.")
    return Window(left, causal=causal)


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
