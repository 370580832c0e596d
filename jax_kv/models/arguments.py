"""The checks of a decoder's arguments."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import KVCache, spec_of
from jax_kv.cache.chunk import Chunk
from jax_kv.layer import check_cache
from jax_kv.models.config import Config
from jax_kv.models.forward import Inputs


def checked_inputs(table: Array, tokens: Any, cache: KVCache | None, **form: Any) -> Inputs:
    """`table` is the embedding's. `form` holds `mask`, `chunk_mask`, `segment_ids` and `cu_seqlens`."""
    vocab_size, width = table.shape
    tokens = checks.token_rows(tokens, "int float", ("B", "T"), ("B", "T", width))
    offsets = form.get("cu_seqlens")
    check_cache(cache, len(tokens) if offsets is None else None)
    chunk = Chunk.create(tokens.shape, None if cache is None else cache.batch_size, **form)
    if offsets is not None:
        offsets = checks.integers("cu_seqlens", offsets, ("B + 1",))
    if tokens.ndim == 3:
        embeddings = checks.array("tokens, given as embeddings,", tokens, "float", tokens.shape)
        return Inputs(jnp.asarray(embeddings, table.dtype), chunk, offsets)
    ids = checks.concrete(checks.array("tokens", tokens, "int", tokens.shape))
    if ids is not None and not checks.is_traced(chunk):
        checks.in_vocabulary("tokens", ids, vocab_size, real=_real_on_host(chunk))
    return Inputs(checks.integers("tokens", tokens, tokens.shape), chunk, offsets)


def checked_states(table: Array, states: ArrayLike) -> Array:
    _, width = table.shape
    return jnp.asarray(checks.array("hidden", states, "float", ("B", "T", width), ("N", width)), table.dtype)


def check_fit(config: Config, layers: int, chunk: Chunk, cache: KVCache | None, *, input_pos: bool) -> None:
    """Refuses a cache of another model, and more tokens than can be real at once."""
    if cache is None:
        if input_pos:
            raise ValueError("input_pos needs a cache: pass one from init_cache, or leave input_pos out")
        _check_context(config, chunk.tokens if chunk.segment_ids is None else _longest_segment(chunk))
        return
    if spec_of(cache).num_layers != layers:
        raise ValueError(
            f"the cache has num_layers={spec_of(cache).num_layers}, but the model has {layers} layers: "
            "make it with the model's init_cache"
        )
    check_capacity(config, cache.capacity)
    # In other calls T also counts padding or several rows, so only the cache can bound the real tokens.
    if input_pos and chunk.packing is None:
        _check_context(config, chunk.tokens)
        if chunk.tokens > cache.capacity and not spec_of(cache).ring:
            raise ValueError(
                f"got {chunk.tokens} tokens with input_pos, but the cache's capacity is {cache.capacity}: "
                "pass fewer, or use a larger cache or a ring"
            )


def check_capacity(config: Config, capacity: int) -> None:
    if capacity > config.max_length:
        raise ValueError(
            f"capacity is {capacity}, but the model's context is {config.max_length}: ask for at most that"
        )


def _check_context(config: Config, count: int) -> None:
    if count > config.max_length:
        raise ValueError(f"got {count} tokens, but the model's context is {config.max_length}: pass fewer")


def _longest_segment(chunk: Chunk) -> int:
    """The most real tokens in any segment, or 0 if traced. Tokens past the context then get NaN."""
    if checks.is_traced(chunk):
        return 0
    rows = zip(checks.on_host(chunk.segment_ids), _real_on_host(chunk), strict=True)
    return max(int(np.unique(ids[real], return_counts=True)[1].max(initial=0)) for ids, real in rows)


def _real_on_host(chunk: Chunk) -> np.ndarray:
    """As `Chunk.real`, which a caller's `jit` would trace even for concrete arguments."""
    if chunk.packing is not None:
        return np.arange(chunk.tokens)[None] < np.sum(chunk.packing.counts)
    if chunk.mask is None:
        return np.ones((chunk.batch, chunk.tokens), bool)
    return checks.on_host(chunk.mask).astype(bool)
