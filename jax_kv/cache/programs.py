"""Allocation and the operations on a cache as compiled programs, and where their arrays lie on a mesh.

Each takes one `Spec` and its `State`, and knows nothing of the `KVCache` that holds them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, P, lax

from jax_kv import sharding
from jax_kv.cache import keep as keeping
from jax_kv.cache import rows
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import LARGEST_SIZE, Spec
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.cache.writer import Writer
from jax_kv.derivatives import Tree

Argument = TypeVar("Argument")
RowOperation = Callable[[Spec, CacheMetadata, Argument], CacheMetadata]

_MOST_BYTES = 2**56  # More than any machine addresses. XLA aborts on a shape whose size overflows.


def partition_chunk(spec: Spec, chunk: Chunk) -> Chunk:
    """A `PartitionSpec` for each array of the chunk: a device gets the rows that it stores."""
    return jax.tree.map(lambda _: P(spec.stored_row_axes), chunk)


def partition_queries(spec: Spec, chunk: Chunk) -> P:
    """The split of queries `[B, T, H, ...]`. Packed tokens are never split by row."""
    return P(spec.mesh_axes(0) if chunk.packing is None else None, None, spec.mesh_axes(2))


def partition_keys(spec: Spec, chunk: Chunk) -> P:
    """The split of new keys and values `[B, T, K, D]`, before `select_local_heads`."""
    return P(spec.stored_row_axes if chunk.packing is None else None, None, spec.kv_head_axes)


def select_local_heads(spec: Spec, new: Tree) -> Tree:
    """Inside `shard_map`: this device's stored heads, from keys and values split by `partition_keys`."""
    if spec.head_copies == 1:
        return new
    head = lax.axis_index(spec.mesh_axes(2)) // spec.head_copies
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, head, 1, axis=2), new)


def allocate(spec: Spec, batch_size: int) -> State:
    size = spec.storage_bytes(batch_size)
    if size > _MOST_BYTES or (spec.num_pages or 0) > LARGEST_SIZE:
        raise _make_memory_error(spec, batch_size, size)
    try:
        return jax.block_until_ready(_compile_allocation(spec, batch_size)())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "out of memory" not in str(error).lower() and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise _make_memory_error(spec, batch_size, size) from error


def _make_memory_error(spec: Spec, batch_size: int, size: int) -> MemoryError:
    return MemoryError(
        f"A cache of {size / 2**30:,.1f} GiB ({size:,} bytes: {batch_size} rows of {spec.capacity:,} "
        "tokens) does not fit the device. Use fewer rows or tokens, quantize=, or fewer pages."
    )


@functools.lru_cache(maxsize=64)
def _compile_allocation(spec: Spec, batch_size: int) -> Callable[[], State]:
    """Each device makes its own part, so the whole cache need not fit on one device."""
    layout = sharding.to_shardings(spec.mesh, State.partition(spec))
    return jax.jit(lambda: State.empty(spec, batch_size), out_shardings=layout)


@functools.partial(jax.jit, static_argnums=(0, 1))
def update_metadata(
    spec: Spec, operation: RowOperation[Argument], metadata: CacheMetadata, argument: Argument
) -> CacheMetadata:
    """Runs an operation of `rows.py`. Storage stays out of the compiled call, which would copy it."""
    layout = State.partition(spec).metadata
    return sharding.partition_on(spec.mesh, functools.partial(operation, spec), layout)(metadata, argument)


def take(spec: Spec, state: State, indices: Array) -> State:
    """A pool's pages stay out of the compiled calls, so the new state shares them with the old."""
    metadata = update_metadata(spec, rows.take, state.metadata, indices)
    return State(state.storage.map_rows(spec, lambda array: _select(spec, array, indices)), metadata)


@functools.partial(jax.jit, static_argnums=0)
def _select(spec: Spec, array: Array, indices: Array) -> Array:
    layout = State.partition(spec).storage.data
    return sharding.partition_on(spec.mesh, rows.select, layout)(array, indices)


@functools.partial(jax.jit, static_argnums=(0, 1))
def append(
    writer: Writer, spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None
) -> State:
    def on_shard(state: State, layer: Array, chunk: Chunk, tokens: tuple[Array, Array | None]) -> State:
        chunk = dataclasses.replace(chunk, batch=len(state.metadata.lengths))
        return writer.append(spec, state, layer, chunk, *select_local_heads(spec, tokens))

    layout = State.partition(spec)
    tokens = key, value
    by_token = jax.tree.map(lambda _: partition_keys(spec, chunk), tokens)
    inputs = layout, P(), partition_chunk(spec, chunk), by_token
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, layout)(state, layer, chunk, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1))
def keep(
    writer: Writer, spec: Spec, state: State, marks: Array, step: Chunk
) -> tuple[State, keeping.Refusals]:
    def on_shard(state: State, marks: Array, step: Chunk) -> tuple[State, keeping.Refusals]:
        return keeping.keep(spec, state, marks, dataclasses.replace(step, batch=len(marks)), writer.move)

    layout = State.partition(spec)
    by_row = P(spec.stored_row_axes)
    inputs = layout, by_row, partition_chunk(spec, step)
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, (layout, by_row))(state, marks, step)


@functools.partial(jax.jit, static_argnums=0)
def positions(spec: Spec, chunk: Chunk, lengths: Array) -> Array:
    layout = P(spec.mesh_axes(0) if chunk.packing is None else None)
    return sharding.partition_on(spec.mesh, Chunk.positions, layout)(chunk, lengths)


@functools.partial(jax.jit, static_argnums=0)
def infer_lengths(spec: Spec, metadata: CacheMetadata, chunk: Chunk) -> Array:
    layout = P(spec.stored_row_axes)
    return sharding.partition_on(spec.mesh, CacheMetadata.infer_lengths, layout)(metadata, chunk)


@functools.partial(jax.jit, static_argnums=(0, 3))
def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    def copy(state: State, indices: Array, other: State) -> tuple[State, Array]:
        return rows.put(spec, state, indices, other_spec, other)

    return sharding.partition_on(spec.mesh, copy, (State.partition(spec), P()))(state, indices, other)


@functools.partial(jax.jit, static_argnums=0)
def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    axes = P(spec.mesh_axes(0), None, spec.kv_head_axes)
    return sharding.partition_on(spec.mesh, functools.partial(rows.read, spec), (axes, axes))(state, layer)
