"""Allocation and the row operations as compiled programs, laid out as the cache's sharding says."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, P

from jax_kv.cache import append as append_ops
from jax_kv.cache import keep as keep_ops
from jax_kv.cache import placement
from jax_kv.cache import rows as row_ops
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, State, empty

_MOST_BYTES = 2**56  # More than any machine addresses. XLA aborts on a shape whose size overflows.


def allocate(spec: Spec, batch_size: int) -> State:
    if (size := spec.storage_bytes(batch_size)) > _MOST_BYTES:
        raise _too_large(spec, batch_size, size)
    try:
        return jax.block_until_ready(_allocator(spec, batch_size)())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "out of memory" not in str(error).lower() and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise _too_large(spec, batch_size, size) from error


def _too_large(spec: Spec, batch_size: int, size: int) -> MemoryError:
    return MemoryError(
        f"A cache of {size / 2**30:,.1f} GiB ({size:,} bytes: {batch_size} rows of {spec.capacity:,} "
        "tokens) does not fit the device. Use fewer rows or tokens, quantize=, or fewer pages."
    )


@functools.lru_cache(maxsize=64)
def _allocator(spec: Spec, batch_size: int) -> Callable[[], State]:
    """Each device makes its own part, so the whole cache need not fit on one device."""
    layout = placement.shardings(spec, placement.partition(spec))
    return jax.jit(lambda: empty(spec, batch_size), out_shardings=layout)


@functools.partial(jax.jit, static_argnums=(0, 1))
def update_metadata(
    spec: Spec, operation: Callable[..., CacheMetadata], metadata: CacheMetadata, argument: Any
) -> CacheMetadata:
    out = placement.partition(spec).metadata
    return placement.automatically(spec, functools.partial(operation, spec), out)(metadata, argument)


@functools.partial(jax.jit, static_argnums=0)
def take_storage(spec: Spec, stored: Encoded, indices: Array) -> Encoded:
    layout = placement.partition(spec).storage
    return placement.automatically(spec, row_ops.take_storage, layout)(stored, indices)


@functools.partial(jax.jit, static_argnums=0)
def take_offsets(spec: Spec, offsets: Array, indices: Array) -> Array:
    layout = placement.partition(spec).key_offsets
    return placement.automatically(spec, row_ops.take_offsets, layout)(offsets, indices)


@functools.partial(jax.jit, static_argnums=0)
def append(spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None) -> State:
    def on_shard(state: State, layer: Array, chunk: Chunk, new: tuple[Array, Array | None]) -> State:
        chunk = dataclasses.replace(chunk, batch=state.metadata.lengths.shape[1])
        return append_ops.append(spec, state, layer, chunk, *placement.own_heads(spec, new))

    layout, new = placement.partition(spec), (key, value)
    tokens = placement.of_keys(spec, chunk)
    inputs = layout, P(), placement.of_chunk(spec, chunk), jax.tree.map(lambda _: tokens, new)
    return placement.on_each_shard(spec, on_shard, inputs, layout)(state, layer, chunk, new)


@functools.partial(jax.jit, static_argnums=0)
def keep(spec: Spec, state: State, mask: Array) -> State:
    layout, on_shard = placement.partition(spec), functools.partial(keep_ops.keep, spec)
    inputs = layout, P(placement.stored_rows(spec))
    return placement.on_each_shard(spec, on_shard, inputs, layout)(state, mask)


@functools.partial(jax.jit, static_argnums=0)
def positions(spec: Spec, chunk: Chunk, lengths: Array) -> Array:
    rows = spec.mesh_axes(0) if chunk.packing is None else None
    return placement.automatically(spec, Chunk.positions, P(rows))(chunk, lengths)


@functools.partial(jax.jit, static_argnums=(0, 3))
def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    def copy(state: State, indices: Array, other: State) -> tuple[State, Array]:
        return row_ops.put(spec, state, indices, other_spec, other)

    return placement.automatically(spec, copy, (placement.partition(spec), P()))(state, indices, other)


@functools.partial(jax.jit, static_argnums=0)
def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    axes = P(spec.mesh_axes(0), None, placement.kv_heads(spec))
    return placement.automatically(spec, functools.partial(row_ops.read, spec), (axes, axes))(state, layer)
