"""Where the arrays of a sharded cache lie, and how programs run on automatic or explicit mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import NamedSharding

from jax_kv.cache.chunk import Chunk
from jax_kv.cache.formats import Encoded
from jax_kv.cache.pages import Pool
from jax_kv.cache.spec import MeshAxes, Spec, axis_names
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


def shardings(spec: Spec, partition: Any) -> Any:
    """A tree of `PartitionSpec`s as shardings on the cache's mesh, or None if the cache has no mesh."""
    if spec.sharding is None:
        return None
    mesh = spec.sharding.mesh
    return jax.tree.map(lambda axes: NamedSharding(mesh, axes), partition)


def automatically(spec: Spec, function: Callable[..., Any], out: Any) -> Callable[..., Any]:
    """Leaves the partitioning of `function` to the compiler, and lays its results out as `out` says."""
    if spec.sharding is None:
        return function
    if spec.sharding.mesh.explicit_axes:
        function = jax.sharding.auto_axes(function, out_sharding=_over(spec, out, explicit=True))
    if not spec.sharding.mesh.auto_axes:
        return function
    return lambda *args: lax.with_sharding_constraint(function(*args), _over(spec, out, explicit=False))


def on_each_shard(spec: Spec, function: Callable[..., Any], inputs: Any, out: Any) -> Callable[..., Any]:
    """Runs `function` on each device's part, so that no collective can arise inside it."""
    if spec.sharding is None:
        return lambda *args: function(*_unsplit(args))
    mapped = jax.shard_map(function, mesh=spec.sharding.mesh, in_specs=inputs, out_specs=out, check_vma=False)
    if not spec.sharding.mesh.explicit_axes:
        return mapped
    return lambda *args: mapped(*jax.reshard(args, _over(spec, inputs, explicit=True)))


def _unsplit(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For a cache that has no sharding: the same arguments. Raises if an explicit mesh axis splits any."""
    for array in jax.tree.leaves(args):
        if any((layout := jax.typeof(array)).sharding.spec):
            raise ValueError(
                f"An array of type {layout} is split over an explicit mesh axis, but the cache was created "
                "without sharding=. Pass a NamedSharding over [B, capacity, K, D] as sharding=, or make "
                "this call inside your own shard_map."
            )
    return jax.tree.map(jnp.asarray, args)  # Under `jax.disable_jit`, NumPy's arrays arrive as they are.


def _over(spec: Spec, partition: Any, *, explicit: bool) -> Any:
    """The shardings, over only the mesh's explicit axes or only its automatic axes."""
    assert spec.sharding is not None
    kept = spec.sharding.mesh.explicit_axes if explicit else spec.sharding.mesh.auto_axes

    def among(entry: MeshAxes) -> tuple[str, ...] | None:
        return tuple(name for name in axis_names(entry) if name in kept) or None

    return shardings(spec, jax.tree.map(lambda axes: P(*map(among, axes)), partition))
