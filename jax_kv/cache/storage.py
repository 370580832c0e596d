"""Moving tokens into and out of the storage array, in place. No write ever starts out of range."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.addressing import Places
from jax_kv.cache.formats import Encoded
from jax_kv.cache.pages import PageCopies
from jax_kv.cache.spec import Spec


def write_unused(storage: Encoded, layer: Array, new: Encoded, slots: Array) -> Encoded:
    """Writes all tokens, padding included, from each row's slot on. The slots must exist and be unused."""
    zero = jnp.int32(0)

    def write_row(row: Array, tokens: Array, slot: Array) -> Array:
        return lax.dynamic_update_slice(row, tokens, (len(tokens) * layer, zero, slot, zero))

    return jax.tree.map(lambda array, tokens: _each_row(write_row, array, tokens, slots), storage, new)


def write_run(storage: Encoded, layer: Array, new: Encoded, slots: Array, counts: Array) -> Encoded:
    """Writes the first `counts` tokens of each unpaged row from `slots` on.

    `dynamic_update_slice` would shift a run that sticks out back over live tokens, so the run is placed in
    range here, and the slots that it is not meant to change are given what they held.
    """
    zero = jnp.int32(0)

    def write(row: Array, tokens: Array, slot: Array, count: Array) -> Array:
        width = min(tokens.shape[2], row.shape[2])
        first = jnp.minimum(slot, row.shape[2] - width)
        starts = len(tokens) * layer, zero, first, zero
        old = lax.dynamic_slice(row, starts, (*tokens.shape[:2], width, tokens.shape[3]))
        places = jnp.arange(width, dtype=jnp.int32)
        nth = places - (slot - first)
        # One gather picks from both. With a select, XLA would spend a GPU launch on the mask.
        picks = jnp.where((nth >= 0) & (nth < count), width + nth, places)
        run = jnp.take(jnp.concatenate([old, tokens], axis=2), picks, axis=2, mode="clip")
        return lax.dynamic_update_slice(row, run, starts)

    return jax.tree.map(lambda array, tokens: _each_row(write, array, tokens, slots, counts), storage, new)


def _each_row(write: Callable[..., Array], *arrays: Array) -> Array:
    """`vmap(write)`. One row skips the `vmap`, whose scatter would cost a GPU a launch to check bounds."""
    if len(arrays[0]) == 1:
        return write(*(array[0] for array in arrays))[None]
    return jax.vmap(write)(*arrays)


def scatter(storage: Encoded, layers: Array, places: Places, new: Encoded, where: Array) -> Encoded:
    """Writes tokens `[..., planes, K, D]` to any places. The index arrays broadcast to `[...]`."""
    starts = _starts(new.data.shape[-3] * layers, _only(where, places, len(storage.data)))
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.ScatterDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))
    return jax.tree.map(
        lambda array, tokens: lax.scatter(array, starts, tokens, numbers, mode="drop"), storage, new
    )


def scatter_slot_major(array: Array, places: Places, tokens: Array, where: Array) -> Array:
    """Writes tokens `[..., K, D]` to any places in flash-attn's layout, `[P, S, K, D]`."""
    return array.at[tuple(_only(where, places, len(array)))].set(tokens, mode="drop")


def scatter_own_rows(array: Array, slots: Array, tokens: Array, where: Array) -> Array:
    """`scatter_slot_major` from row `b` to page `b`. Devices that split the rows exchange nothing."""
    slots = jnp.where(where, slots, array.shape[1])
    return jax.vmap(lambda page, slots, tokens: page.at[slots].set(tokens, mode="drop"))(array, slots, tokens)


def _only(where: Array, places: Places, num_pages: int) -> Places:
    """Moves unmarked places past the last page, where a scatter drops them. Page -1 would wrap around."""
    return places._replace(pages=jnp.where(where, places.pages, num_pages))


def gather(spec: Spec, storage: Encoded, layers: Array, places: Places) -> Encoded:
    """Reads tokens `[..., planes, K, D]` from any places."""
    starts = _starts(spec.planes * layers, places)
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.GatherDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))
    return jax.tree.map(
        lambda array: lax.gather(
            array, starts, numbers, (1, spec.planes, array.shape[2], 1, array.shape[4]), mode="clip"
        ),
        storage,
    )


def _starts(planes: Array, places: Places) -> Array:
    # The head axis is indexed too, at 0: XLA transposes an operand whose indexed axes do not come first.
    return jnp.stack(jnp.broadcast_arrays(places.pages, planes, jnp.int32(0), places.slots), axis=-1)


def copy_pages(storage: Encoded, copies: PageCopies) -> Encoded:
    """Copy-on-write, of all layers at once. It is rare, so this loops over the copies that are needed."""

    def copy(nth: Array, storage: Encoded) -> Encoded:
        def within(array: Array) -> Array:
            page = lax.optimization_barrier(lax.dynamic_index_in_dim(array, copies.source[nth]))
            return lax.dynamic_update_index_in_dim(array, page, copies.target[nth], 0)

        return jax.tree.map(within, storage)

    return lax.fori_loop(jnp.int32(0), copies.needed, copy, storage)
