"""One layer's pool of pages: who holds which, and how they are taken, shared and given back."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.addressing import pages_for, pages_to_append

NO_PAGE = -1
_FEW_ROWS = 32  # Up to this many, comparing every pair of rows is one small fusion, and beats a sort.


class Pool(NamedTuple):
    table: Array  # int32 [B, pages a row]: each row's pages in order, then NO_PAGE
    references: Array  # int32 [P]: the number of rows that hold each page
    free: Array  # int32 [P]: a stack of the pages that nobody holds
    free_count: Array  # int32 []: its height


class PageCopies(NamedTuple):
    """Copy-on-write: the shared pages that must be copied before their rows write to them."""

    needed: Array  # bool [B]
    source: Array  # int32 [B]
    target: Array  # int32 [B]


def pool_of(table: Array, num_pages: int) -> Pool:
    """The pool in which exactly the pages of this table are held."""
    references = _add(jnp.zeros(num_pages, jnp.int32), table, table != NO_PAGE, 1)
    unused = references == 0
    # The lowest page is on top, so that a fresh row's pages lie in order.
    height = jnp.cumsum(unused[::-1], dtype=jnp.int32)[::-1]
    ids = jnp.arange(num_pages, dtype=jnp.int32)
    free = jnp.zeros_like(ids).at[jnp.where(unused, height - 1, num_pages)].set(ids, mode="drop")
    return Pool(table, references, free, height[0])


def trim(pool: Pool, lengths: Array, page_size: int) -> Pool:
    """Gives back the pages past each row's length."""
    kept = jnp.arange(pool.table.shape[1], dtype=jnp.int32) < pages_for(lengths, page_size)[:, None]
    return pool_of(jnp.where(kept, pool.table, NO_PAGE), len(pool.free))


def extend(
    pool: Pool, lengths: Array, counts: Array, tokens: int, page_size: int
) -> tuple[Pool, Array, PageCopies]:
    """Finds pages for `counts` (at most `tokens`) more tokens: in row order, and all or nothing for a row.

    Returns the pool, which rows were served, and the copies to make. The work does not grow with the pool.
    """
    batch, width = pool.table.shape
    rows = jnp.arange(batch, dtype=jnp.int32)
    held = pages_for(lengths, page_size)
    fresh = pages_to_append(lengths, counts, page_size)
    tail = pool.table[rows, jnp.maximum(held - 1, 0)]
    writes_tail = (counts > 0) & (lengths % page_size > 0)
    count_earlier_sharers = _counter_of_earlier_equals(tail)

    def demand(served: Array) -> tuple[Array, Array, Array]:
        """Whether each row copies its last page, the pages it needs, and those taken before its turn."""
        sharers = pool.references[tail] - count_earlier_sharers(writes_tail & served)
        copies = writes_tail & (sharers > 1)
        need = fresh + copies.astype(jnp.int32)
        return copies, need, _sum_before(jnp.where(served, need, 0))

    def refuse(_: Array, served: Array) -> Array:
        """Refuses the first row that does not fit, and each later one that needs more than is left there."""
        _, need, taken = demand(served)
        short = served & (taken + need > pool.free_count)
        first = lax.argmax(short, 0, jnp.int32)
        return served & ~(short.any() & (rows >= first) & (need > pool.free_count - taken[first]))

    # The pages left at the first refusal are fewer than `most_needed`, and only fall from round to round.
    # Each such count takes one round, and one more for rows that a refusal has made copy their last page.
    most_needed = pages_for(tokens - 1, page_size) + 1
    rounds = min(batch, 2 * most_needed)
    served = lax.fori_loop(0, rounds, refuse, jnp.ones_like(writes_tail), unroll=rounds <= 4)
    copies, need, taken = demand(served)
    copies, need = copies & served, jnp.where(served, need, 0)

    nth = jnp.arange(min(width, pages_for(tokens, page_size) + 1), dtype=jnp.int32)
    wanted = nth < need[:, None]
    ids = _from_stack(pool, taken, nth)
    columns = jnp.where(wanted, (held - copies.astype(jnp.int32))[:, None] + nth, width)
    table = pool.table.at[rows[:, None], columns].set(ids, mode="drop")
    references = _add(_add(pool.references, ids, wanted, 1), tail, copies, -1)
    pool = Pool(table, references, pool.free, pool.free_count - need.sum(dtype=jnp.int32))
    return pool, served, PageCopies(copies, tail, ids[:, 0])


def replace(pool: Pool, rows: Array, wanted: Array, lengths: Array, page_size: int) -> tuple[Pool, Array]:
    """Gives each `wanted` row, in row order, pages of its own for `lengths` tokens in place of those it has.

    `rows` is sorted and names each wanted row once; its other entries are passed over. Returns the pool and
    bool `[B]`, the rows that were served. The others keep their pages. The work is linear in the pool.
    """
    need = pages_for(lengths, page_size)

    def take_turn(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        references, free_count = carry
        old = pool.table[row]
        left = free_count + ((old != NO_PAGE) & (references[old] == 1)).sum(dtype=jnp.int32) - need[row]
        served = (row < len(wanted)) & wanted[row] & (left >= 0)
        return (
            _add(references, old, served & (old != NO_PAGE), -1),
            jnp.where(served, left, free_count),
        ), served

    _, turns = lax.scan(take_turn, (pool.references, pool.free_count), rows)
    served = jnp.zeros_like(wanted).at[rows].max(turns, mode="drop")

    pool = pool_of(jnp.where(served[:, None], NO_PAGE, pool.table), len(pool.free))
    need, nth = jnp.where(served, need, 0), jnp.arange(pool.table.shape[1], dtype=jnp.int32)
    table = jnp.where(nth < need[:, None], _from_stack(pool, _sum_before(need), nth), pool.table)
    return pool_of(table, len(pool.free)), served


def _from_stack(pool: Pool, taken: Array, nth: Array) -> Array:
    """int32 `[B, n]`: the `nth` free pages after those `taken` before each row's turn."""
    return pool.free[jnp.maximum(pool.free_count - 1 - taken[:, None] - nth, 0)]


def _sum_before(values: Array) -> Array:
    return jnp.cumsum(values, dtype=jnp.int32) - values


def _counter_of_earlier_equals(ids: Array) -> Callable[[Array], Array]:
    """A function from marks `[B]` to the number of earlier marked rows that have each row's id."""
    rows = jnp.arange(len(ids), dtype=jnp.int32)
    if len(ids) <= _FEW_ROWS:
        pairs = (rows < rows[:, None]) & (ids == ids[:, None])
        return lambda marks: (pairs & marks).sum(1, dtype=jnp.int32)
    ids, order = lax.sort((ids, rows), num_keys=1)
    first_equal = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), rows, 0))

    def count(marks: Array) -> Array:
        before = _sum_before(marks[order].astype(jnp.int32))
        return jnp.zeros_like(rows).at[order].set(before - before[first_equal], unique_indices=True)

    return count


def _add(references: Array, pages: Array, where: Array, amount: int) -> Array:
    # Index -1 would be the last page, even with mode="drop".
    return references.at[jnp.where(where, pages, len(references))].add(amount, mode="drop")
