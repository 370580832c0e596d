"""Opening the caches that release 0.1.0 pickled, whose layers had a pool each and whose keys had no offsets.

Every array of such a pool has a layer axis `L`. In a stack of caches, as for `vmap`, further axes come first.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.cache.formats import Encoded
from jax_kv.cache.pages import NO_PAGE, Pool, pool_of
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State, offsets_shape


def upgraded(state: State, spec: Spec) -> tuple[State, Spec]:
    """An unpickled cache in the current layout. A cache that has that layout is returned unchanged."""
    return _with_one_pool(_with_offsets(state, spec), spec)


def _with_offsets(state: State, spec: Spec) -> State:
    """Gives a quantised cache key offsets of 0, which are never subtracted from a key."""
    lengths = state.metadata.lengths
    if not spec.quantize or state.key_offsets is not None or getattr(lengths, "ndim", 0) < 2:
        return state
    shape = *lengths.shape[:-2], *offsets_shape(spec, lengths.shape[-1])
    zeros: Any = jax.ShapeDtypeStruct(shape, np.float32)
    if not isinstance(lengths, jax.ShapeDtypeStruct):
        zeros = (jnp if isinstance(lengths, jax.Array) else np).zeros(shape, np.float32)
    return state._replace(key_offsets=zeros)


def _with_one_pool(state: State, spec: Spec) -> tuple[State, Spec]:
    """Merges the layers' pools into the one pool that all layers share."""
    stored, metadata, offsets = state
    pools, stack_axes = metadata.pool, getattr(metadata.lengths, "ndim", 0) - 2
    if pools is None or stack_axes < 0 or getattr(pools.free_count, "ndim", 0) != stack_axes + 1:
        return state, spec
    if isinstance(pools.table, jax.ShapeDtypeStruct) or _same_in_all_layers(np.asarray(pools.table)):
        pool = jax.tree.map(lambda array: _first_layer(array, stack_axes), pools)
    else:
        stored, pool = _laid_out_afresh(stored, np.asarray(pools.table))
        spec = dataclasses.replace(spec, num_pages=pool.free.shape[-1])
        if isinstance(pools.table, jax.Array):
            stored, pool = jax.device_put((stored, pool))
    return State(stored, metadata._replace(pool=pool), offsets), spec


def _same_in_all_layers(tables: np.ndarray) -> bool:
    return bool((tables == tables[..., :1, :, :]).all())


def _first_layer(array: Any, axis: int) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape[:axis] + array.shape[axis + 1 :], array.dtype)
    return array[(slice(None),) * axis + (0, ...)]


def _laid_out_afresh(stored: Encoded, tables: np.ndarray) -> tuple[Encoded, Pool]:
    """Makes a page for each combination of the layers' pages. The pool grows if that takes more."""
    stack, stored = tables.shape[:-3], jax.device_get(stored)
    layouts = {cache: _combinations(tables[cache]) for cache in np.ndindex(stack)}
    num_pages = max(stored.data.shape[len(stack)], *(len(sources) for _, sources in layouts.values()))

    def moved(array: np.ndarray) -> np.ndarray:
        new = np.zeros((*stack, num_pages, *array.shape[-4:]), array.dtype)
        planes = np.arange(array.shape[-4])
        for cache, (_, sources) in layouts.items():
            # A layer without a page here reads the last page, whose contents lie past its length.
            new[cache][: len(sources)] = array[cache][sources[:, planes // 2], planes]
        return new

    pools = [pool_of(jax.device_put(table), num_pages) for table, _ in layouts.values()]
    pool = jax.tree.map(lambda *arrays: np.stack(arrays).reshape(stack + arrays[0].shape), *pools)
    return jax.tree.map(moved, stored), pool


def _combinations(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From tables `[L, B, n]`: the one table `[B, n]`, and each new page's old pages `[pages, L]`."""
    held = (tables != NO_PAGE).any(0)
    sources, ids = np.unique(tables[:, held].T, axis=0, return_inverse=True)
    table = np.full(held.shape, NO_PAGE, np.int32)
    table[held] = ids.ravel()
    return table, sources
