"""From a row's positions to pages and slots, as in PagedAttention.

Storage is `P` pages of `S` slots. A table `[B, pages a row]` lists each row's pages in order. Without a table
row `b` has page `b`, and a position past `S` wraps around, which makes a ring.
"""

from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Counts = TypeVar("Counts", int, np.ndarray, Array)


class Places(NamedTuple):
    """Where some tokens lie in storage: each token's page, and its slot in that page."""

    pages: Array
    slots: Array


def pages_for(tokens: Counts, page_size: int) -> Counts:
    return (tokens + page_size - 1) // page_size


def pages_to_append(lengths: Counts, counts: Counts, page_size: int) -> Counts:
    """The pages that each row must be given to take `counts` more tokens, leaving aside copy-on-write."""
    return pages_for(lengths + counts, page_size) - pages_for(lengths, page_size)


def most_pages_touched(rows: int, tokens: int, page_size: int, packed: bool = False) -> int:
    """A bound on the pages that a write touches. Each row has up to `tokens`; `packed` rows share them."""
    padded = rows * (pages_for(tokens - 1, page_size) + 1)
    return min(padded, tokens // page_size + 2 * rows) if packed else padded


def tokens_assured(free_pages: int, rows: int, page_size: int) -> int:
    """How many more tokens every row can surely take. A row may first have to copy a shared page."""
    return (free_pages // rows - 1) * page_size


def counting_from(first: Array, count: int) -> Array:
    """int32 `[..., count]`: consecutive positions that begin at each entry of `first`."""
    return first[..., None] + lax.broadcasted_iota(jnp.int32, (*first.shape, count), first.ndim)


def page_in_range(table: Any, row: Array, index: Array, num_pages: int) -> Array:
    """The row's `index`-th page, clamped, for readers that do not check. `table` may be a kernel's ref."""
    entry = table[row, jnp.minimum(index, table.shape[-1] - 1)]
    return jnp.minimum(jnp.maximum(entry, 0), num_pages - 1)


def locate(table: Array | None, rows: Array, positions: Array, page_size: int) -> Places:
    """Where these positions lie. The `rows` that they belong to broadcast to them."""
    index, slots = jnp.divmod(positions, page_size)
    if table is None:
        return Places(jnp.broadcast_to(rows, positions.shape), slots)
    return Places(table.at[rows, index].get(mode="clip"), slots)


def pages_exist(table: Array, lengths: Array, page_size: int, num_pages: int) -> Array:
    """bool `[B]`: every page that the row needs for its length exists in storage."""
    used = jnp.arange(table.shape[1], dtype=jnp.int32)[None] < pages_for(lengths, page_size)[:, None]
    return (~used | ((table >= 0) & (table < num_pages))).all(1)
