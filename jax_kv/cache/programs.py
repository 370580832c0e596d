"""Allocation and the row operations as compiled programs, laid out as the cache's sharding says."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, P

from jax_kv import sharding
from jax_kv.cache import append as append_ops
from jax_kv.cache import keep as keep_ops
from jax_kv.cache import last_step, placement
from jax_kv.cache import put as put_ops
from jax_kv.cache import rows as row_ops
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import LARGEST_SIZE, Spec
from jax_kv.cache.state import CacheMetadata, State, empty
from jax_kv.derivatives import Tree

_MOST_BYTES = 2**56  # More than any machine addresses. XLA aborts on a shape whose size overflows.


def allocate(spec: Spec, batch_size: int) -> State:
    if (size := spec.storage_bytes(batch_size)) > _MOST_BYTES or (spec.num_pages or 0) > LARGEST_SIZE:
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
    layout = sharding.to_shardings(spec.mesh, placement.partition(spec))
    return jax.jit(lambda: empty(spec, batch_size), out_shardings=layout)


@functools.partial(jax.jit, static_argnums=(0, 1))
def update_metadata(
    spec: Spec, operation: Callable[..., CacheMetadata], metadata: CacheMetadata, argument: Any
) -> CacheMetadata:
    out = placement.partition(spec).metadata
    return sharding.partition_on(spec.mesh, functools.partial(operation, spec), out)(metadata, argument)


@functools.partial(jax.jit, static_argnums=0)
def select(spec: Spec, arrays: Tree, indices: Array) -> Tree:
    """These rows of the storage or the key offsets."""
    layout = jax.tree.map(lambda _: placement.partition(spec).storage.data, arrays)
    return sharding.partition_on(spec.mesh, row_ops.select, layout)(arrays, indices)


@functools.partial(jax.jit, static_argnums=0)
def append(spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None) -> State:
    def on_shard(state: State, layer: Array, chunk: Chunk, new: tuple[Array, Array | None]) -> State:
        chunk = dataclasses.replace(chunk, batch=len(state.metadata.lengths))
        return append_ops.append(spec, state, layer, chunk, *placement.own_heads(spec, new))

    layout = placement.partition(spec)
    new = (key, value)
    tokens = placement.of_keys(spec, chunk)
    inputs = layout, P(), placement.of_chunk(spec, chunk), jax.tree.map(lambda _: tokens, new)
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, layout)(state, layer, chunk, new)


@functools.partial(jax.jit, static_argnums=0)
def keep(spec: Spec, state: State, marks: Array, step: Chunk) -> tuple[State, keep_ops.Refusals]:
    def on_shard(state: State, marks: Array, step: Chunk) -> tuple[State, keep_ops.Refusals]:
        return keep_ops.keep(spec, state, marks, dataclasses.replace(step, batch=len(marks)))

    layout = placement.partition(spec)
    rows = P(placement.stored_rows(spec))
    inputs = layout, rows, placement.of_chunk(spec, step)
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, (layout, rows))(state, marks, step)


@functools.partial(jax.jit, static_argnums=0)
def positions(spec: Spec, chunk: Chunk, lengths: Array) -> Array:
    rows = spec.mesh_axes(0) if chunk.packing is None else None
    return sharding.partition_on(spec.mesh, Chunk.positions, P(rows))(chunk, lengths)


@functools.partial(jax.jit, static_argnums=0)
def lengths_before(spec: Spec, metadata: CacheMetadata, chunk: Chunk) -> Array:
    """Each row's length before the step that this chunk is in, for a caller who names no layer."""

    def report(metadata: CacheMetadata, chunk: Chunk) -> Array:
        return last_step.reported_lengths(metadata.lengths, metadata.overflowed, metadata.last_step, chunk)

    return sharding.partition_on(spec.mesh, report, P(placement.stored_rows(spec)))(metadata, chunk)


@functools.partial(jax.jit, static_argnums=(0, 3))
def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    def copy(state: State, indices: Array, other: State) -> tuple[State, Array]:
        return put_ops.put(spec, state, indices, other_spec, other)

    return sharding.partition_on(spec.mesh, copy, (placement.partition(spec), P()))(state, indices, other)


@functools.partial(jax.jit, static_argnums=0)
def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    axes = P(spec.mesh_axes(0), None, placement.kv_heads(spec))
    return sharding.partition_on(spec.mesh, functools.partial(row_ops.read, spec), (axes, axes))(state, layer)
