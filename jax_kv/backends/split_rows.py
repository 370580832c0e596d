"""Attention over flash-attn's caches, in a form that the compiler can split by row over devices.

A `KVCache` knows its sharding and runs under `shard_map`. Plain arrays on automatic mesh axes do not tell how
they are split. A loop over their rows would make every device gather all of both caches.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_kv.backends.fallback import native_where
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store

Attend = Callable[[Array, Store, KeyRange, Scoring], Attended]


def splittable(attend: Attend, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
    """`attend` for a padded batch. In a program for several devices, it is mapped over the rows instead."""
    mapped = functools.partial(_mapped_over_rows, attend)
    return native_where(lambda _: True, attend, mapped, query, store, key_range, scoring)


def _mapped_over_rows(
    attend: Attend, query: Array, store: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    """Where row `b` reads page `b`, no key leaves its device. Otherwise the blocks that are read do."""
    table = store.table
    if table is None and len(store.keys) > len(query):
        table = jnp.arange(len(query), dtype=jnp.int32)[:, None]
    own_pages = (store.keys, store.values) if table is None else None

    def batch_of_one(row: tuple) -> Attended:
        query, pages, table, ranges, slopes = jax.tree.map(lambda array: array[None], row)
        keys, values = pages or (store.keys, store.values)
        ranges = ranges._replace(window_size=key_range.window_size, ahead=key_range.ahead)
        attended = attend(query, Store(keys, values, table=table), ranges, scoring._replace(slopes=slopes))
        return jax.tree.map(lambda array: array[0], attended)

    ranges = key_range._replace(window_size=None, ahead=None)  # The rows share these two.
    return jax.vmap(batch_of_one)((query, own_pages, table, ranges, scoring.slopes))
