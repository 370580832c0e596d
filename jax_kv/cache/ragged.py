"""Counting among runs of different lengths that lie end to end, in memory linear in their total."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_FEW_IDS = 32  # Up to this many, comparing every pair is one small fusion, and beats a sort.


class Owners(NamedTuple):
    rows: Array  # int32 [N]: the run that each item is in; some valid run for an item that is in none
    ranks: Array  # int32 [N]: the items before it in that run, or -1 if it is in none


def owners(starts: Array, counts: Array, total: int) -> Owners:
    """The runs of items `0 .. total - 1`. Run `b` has `counts[b]` from `starts[b]` on; runs are in order."""
    items = jnp.arange(total, dtype=jnp.int32)
    rows = jnp.searchsorted((starts + counts)[:-1], items, side="right", method="scan_unrolled")
    ranks = items - starts[rows]
    return Owners(rows.astype(jnp.int32), jnp.where((ranks >= 0) & (ranks < counts[rows]), ranks, -1))


def end_to_end(counts: Array, total: int) -> Owners:
    """`owners`, for runs that follow each other from item 0."""
    return owners(sum_before(counts), counts, total)


def sum_before(values: Array) -> Array:
    """The exclusive prefix sum, in int32."""
    return jnp.cumsum(values, dtype=jnp.int32) - values.astype(jnp.int32)


def counter_of_earlier_equals(ids: Array) -> Callable[[Array], Array]:
    """A function from marks `[N]` to the number of earlier marked entries that have each entry's id."""
    entries = jnp.arange(len(ids), dtype=jnp.int32)
    if len(ids) <= _FEW_IDS:
        pairs = (entries[None] < entries[:, None]) & (ids[None] == ids[:, None])
        return lambda marks: (pairs & marks[None]).sum(1, dtype=jnp.int32)
    ids, order = lax.sort((ids, entries), num_keys=1)
    first_equal = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), entries, 0))

    def count(marks: Array) -> Array:
        before = sum_before(marks[order])
        return jnp.zeros_like(entries).at[order].set(before - before[first_equal], unique_indices=True)

    return count
