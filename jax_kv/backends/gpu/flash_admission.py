"""`attention.flash._fits` and `cache.addressing.collisions`, as one warp works them out for one row."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.calls import FlashCall
from jax_kv.backends.gpu.loops import each_marked, picked
from jax_kv.backends.gpu.vectors import Table
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.backends.operands import Store
from jax_kv.cache.addressing import page_in_range
from jax_kv.cache.spec import round_up


def admitted(lanes: Lanes, store: Store, call: FlashCall, row: Array) -> Array:
    fits = _fits(lanes, store, call, row)
    return fits if store.table is None or not call.added else fits & ~_collides(lanes, store, call, row)


def _fits(lanes: Lanes, store: Store, call: FlashCall, row: Array) -> Array:
    """Whether all of the row's tokens have a rotary angle, if needed, and a slot on a page that exists."""
    length = lanes.gather(call.lengths, row)
    inside = (length >= 0) & (length <= call.longest(store))
    if call.leftpad is not None:
        padding = lanes.gather(call.leftpad, row)
        inside &= (padding >= 0) & (padding <= length)
    if store.table is None:
        return inside
    total = jnp.where(inside, length + call.added, 0)
    used = lax.div(total + store.slots - 1, store.slots)
    at_once = min(round_up(store.pages_a_row, 32), 256)

    def count_missing(chunk: Array, missing: Array) -> Array:
        columns = lanes.range(at_once) + chunk * at_once
        pages = lanes.gather(store.table, row * store.pages_a_row + columns, columns < used)
        return missing + ((pages < 0) | (pages >= store.keys.shape[0])).astype(jnp.int32).sum()

    return inside & (lax.fori_loop(0, lax.div(used + at_once - 1, at_once), count_missing, jnp.int32(0)) == 0)


def _collides(lanes: Lanes, store: Store, call: FlashCall, row: Array) -> Array:
    """Whether another row that fits writes to one of this row's new slots."""
    batch = call.lengths.shape[0]
    own = _new_slots(lanes, store, call, row)
    at_once = min(round_up(batch, 32), 128)

    def count_rivals(chunk: Array, rivals: Array) -> Array:
        rows = lanes.range(at_once) + chunk * at_once
        theirs = _new_slots(lanes, store, call, jnp.minimum(rows, batch - 1))
        overlaps = [jnp.maximum(a, c) < jnp.minimum(b, d) for a, b in own for c, d in theirs]
        marks = functools.reduce(jnp.bitwise_or, overlaps) & (rows < batch) & (rows != row)

        def count(this: Array, rivals: Array) -> Array:
            return rivals + _fits(lanes, store, call, picked(rows, this)).astype(jnp.int32)

        return each_marked(lanes, marks, count, rivals)

    return lax.fori_loop(0, -(-batch // at_once), count_rivals, jnp.int32(0)) > 0


def _new_slots(lanes: Lanes, store: Store, call: FlashCall, rows: Array) -> list[tuple[Array, Array]]:
    """What the rows write to in their first page and in the next, as ranges over the slots of all pages."""
    length = jnp.clip(lanes.gather(call.lengths, rows), 0, store.slots_a_row)
    size = store.slots
    table = Table(lanes, store.table)
    slot = lax.rem(length, size)
    ranges = []
    for nth in range(min(2, call.added)):
        start = page_in_range(table, rows, lax.div(length, size) + nth, store.keys.shape[0]) * size
        low, high = (jnp.clip(end - nth * size, 0, size) for end in (slot, slot + call.added))
        ranges.append((start + low, start + high))
    return ranges
