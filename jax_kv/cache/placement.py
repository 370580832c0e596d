"""Where the arrays of a sharded cache lie, and how programs run on automatic or explicit mesh axes."""

from typing import Any

import jax
from jax import P, lax

from jax_kv.cache.chunk import Chunk
from jax_kv.cache.pages import Pool
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import MeshAxes, Spec
from jax_kv.cache.state import CacheMetadata, State


def stored_rows(spec: Spec) -> MeshAxes:
    """The mesh axes that split stored rows. A pool serves every row, so a pool is replicated instead."""
    return None if spec.page_size else spec.mesh_axes(0)


def partition(spec: Spec) -> State:
    """A `PartitionSpec` for each array of the state."""
    rows: Any = P(stored_rows(spec))
    heads: Any = P(stored_rows(spec), None, spec.mesh_axes(2))
    pool = Pool._make([P()] * len(Pool._fields)) if spec.page_size else None
    return State(
        Encoded(heads, heads if spec.quantize else None),
        CacheMetadata(rows, rows, rows if spec.ring else None, pool, rows, rows),
        heads if spec.quantize else None,
    )


def of_chunk(spec: Spec, chunk: Chunk) -> Chunk:
    """A `PartitionSpec` for each array of the chunk: a device gets the rows that it stores."""
    return jax.tree.map(lambda _: P(stored_rows(spec)), chunk)


def of_queries(spec: Spec, chunk: Chunk) -> P:
    """The split of queries `[B, T, H, ...]`. Packed tokens are never split by row."""
    return P(spec.mesh_axes(0) if chunk.packing is None else None, None, spec.mesh_axes(2))


def of_keys(spec: Spec, chunk: Chunk) -> P:
    """The split of new keys and values `[B, T, K, D]`, from which a device picks its `own_heads`."""
    return P(stored_rows(spec) if chunk.packing is None else None, None, kv_heads(spec))


def kv_heads(spec: Spec) -> MeshAxes:
    """The mesh axes that split the heads of keys and values outside storage: none, if heads are copied."""
    return spec.mesh_axes(2) if spec.head_copies == 1 else None


def own_heads(spec: Spec, new: Any) -> Any:
    """Inside `shard_map`: the heads that this device stores, from keys and values split by `of_keys`."""
    if spec.head_copies == 1:
        return new
    head = lax.axis_index(spec.mesh_axes(2)) // spec.head_copies
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, head, 1, axis=2), new)
