"""Pages, as in PagedAttention: where a row's positions lie, and how pages are taken, shared and freed.

Storage is `P` pages of `S` slots. A table `[B, pages a row]` lists each row's pages in order. Without a table
row `b` has page `b`, and a position past `S` wraps around, which makes a ring.

One pool serves all layers, like vLLM's block table. A page has every layer's keys and values for its
positions, and a row holds pages for its longest layer.
"""

from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv.cache.ragged import counter_of_earlier_equals, end_to_end, sum_before

Counts = TypeVar("Counts", int, np.ndarray, Array)

NO_PAGE = -1


class Table(Protocol):
    """A page table: an array, or a kernel's reference to one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[Array, Array], /) -> Array: ...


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


def count_from(first: Array, count: int) -> Array:
    """int32 `[..., count]`: consecutive positions that begin at each entry of `first`."""
    return first[..., None] + lax.broadcasted_iota(jnp.int32, (*first.shape, count), first.ndim)


def page_in_range(table: Table, row: Array, index: Array, num_pages: int) -> Array:
    """The row's `index`-th page, clamped, for readers that do not check."""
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


class Pool(NamedTuple):
    """Which row holds which page, and which pages are free."""

    table: Array  # int32 [B, pages a row]: each row's pages in order, then NO_PAGE
    references: Array  # int32 [P]: the number of rows that hold each page
    free: Array  # int32 [P]: a stack of the pages that nobody holds
    free_count: Array  # int32 [1]: the height of that stack
    rows: Array  # int32 [B]: 0, 1, 2 and so on, unless a caller has indexed these arrays

    @property
    def misplaced(self) -> Array:
        """bool `[B]`: the rows that a caller has moved by indexing these arrays."""
        return self.rows != lax.broadcasted_iota(jnp.int32, self.rows.shape, self.rows.ndim - 1)

    @property
    def scrambled(self) -> Array:
        """bool `[]`: a row is misplaced, so the reference counts may be wrong for every row."""
        return self.misplaced.any(-1)

    @property
    def unreadable(self) -> Array:
        """The rows that cannot be read. Indexing by row moves the pages too if they are as many as rows."""
        return self.scrambled if len(self.free) == len(self.rows) else self.misplaced


class PageCopies(NamedTuple):
    """Copy-on-write: the shared pages that must be copied before their rows write to them."""

    source: Array  # int32 [N]
    target: Array  # int32 [N]
    needed: Array  # int32 []: how many copies there are. Later entries mean nothing.


def pool_of(table: Array, num_pages: int) -> Pool:
    """The pool in which exactly the pages of this table are held."""
    references = _add_references(jnp.zeros(num_pages, jnp.int32), table, table != NO_PAGE, 1)
    unused = references == 0
    # The lowest page is on top, so that a fresh row's pages lie in order.
    height = jnp.cumsum(unused[::-1], dtype=jnp.int32)[::-1]
    ids = jnp.arange(num_pages, dtype=jnp.int32)
    free = jnp.zeros_like(ids).at[jnp.where(unused, height - 1, num_pages)].set(ids, mode="drop")
    return Pool(table, references, free, height[:1], jnp.arange(len(table), dtype=jnp.int32))


def with_table(pool: Pool, table: Array) -> Pool:
    """The pool, counted afresh for a new table. One that was scrambled stays so."""
    new = pool_of(table, len(pool.free))
    return new._replace(rows=jnp.where(pool.scrambled, -1, new.rows))


def trim(pool: Pool, lengths: Array, page_size: int) -> Pool:
    """Gives back the pages past each row's length."""
    kept = jnp.arange(pool.table.shape[1], dtype=jnp.int32)[None] < pages_for(lengths, page_size)[:, None]
    return with_table(pool, jnp.where(kept, pool.table, NO_PAGE))


def extend(
    pool: Pool, lengths: Array, counts: Array, tokens: int, page_size: int, packed: bool = False
) -> tuple[Pool, Array, PageCopies]:
    """Lets each row write `counts` tokens after its `lengths` in one layer.

    `tokens` bounds each row's count, or the sum of the counts if the rows are `packed`.

    A table entry that the tokens touch needs a new page if it has no page, or shares its page with another
    row. So the first layer of a step allocates, and the other layers find their pages there. Rows are served
    in order, all or nothing. The work does not grow with the pool.

    Returns the pool, which rows were served, and the copies to make.
    """
    batch, width = pool.table.shape
    first = lengths // page_size
    spans = jnp.where(counts > 0, pages_for(lengths + counts, page_size) - first, 0)
    entries = min(pool.table.size, most_pages_touched(batch, tokens, page_size, packed))
    if packed:
        owners = end_to_end(spans, entries)
        rows = owners.rows[:, None]
        nth = owners.ranks[:, None]
        columns = first[rows] + nth
        touched = nth >= 0
    else:
        rows, nth = jnp.indices((batch, entries // batch), jnp.int32, sparse=True)
        columns = first[:, None] + nth
        touched = nth < spans[:, None]
    held = pool.table[rows, jnp.minimum(columns, width - 1)]
    fresh = touched & (held == NO_PAGE)
    other_holders = jnp.where(touched & ~fresh, pool.references[held] - 1, 0)

    def allocate(table: Array, references: Array) -> tuple[Array, Array, Array, Array, PageCopies]:
        served, taking = _take_turns(batch, rows, held, fresh, other_holders, pool.free_count[0])
        taken_before = sum_before(taking.ravel()).reshape(taking.shape)
        ids = _peek_free(pool, taken_before)
        copied = taking & ~fresh
        table = table.at[rows, jnp.where(taking, columns, width)].set(ids, mode="drop")
        references = _add_references(references, ids, taking, 1)
        references = _add_references(references, held, copied, -1)
        free_count = pool.free_count - taking.sum(dtype=jnp.int32)
        return table, references, free_count, served, _list_copies(held.ravel(), ids.ravel(), copied.ravel())

    def allocate_nothing(table: Array, references: Array) -> tuple[Array, Array, Array, Array, PageCopies]:
        # `zeros_like`, so that in a caller's `shard_map` both branches' results vary over the same mesh axes.
        unused = jnp.zeros_like(other_holders, shape=held.size)
        copies = PageCopies(unused, unused, jnp.zeros_like(other_holders, shape=()))
        return table, references, pool.free_count, jnp.ones_like(fresh, shape=batch), copies

    table, references, free_count, served, copies = lax.cond(
        (fresh | (other_holders > 0)).any(), allocate, allocate_nothing, pool.table, pool.references
    )
    return pool._replace(table=table, references=references, free_count=free_count), served, copies


def _take_turns(
    batch: int, owners: Array, held: Array, fresh: Array, other_holders: Array, free_count: Array
) -> tuple[Array, Array]:
    """What would happen if the rows took pages one after another, worked out for all rows at once.

    Args:
        batch: The number of rows.
        owners: `[lines, 1]`: the row that owns each line of the next three, which are matrices of entries.
        held: The page in each entry.
        fresh: Whether the row writes to the entry, and has no page there.
        other_holders: How many other rows hold the entry's page, if the row writes to it.
        free_count: The free pages.

    Returns:
        bool `[B]`, the rows that are served, and a bool matrix of the entries that take a page.
    """
    rows = jnp.arange(batch, dtype=jnp.int32)
    count_earlier_sharers = counter_of_earlier_equals(held.ravel())

    def demand(served: Array) -> Array:
        """The entries that take a page. The last holder of a page writes in place, and takes none."""
        left = count_earlier_sharers(((other_holders > 0) & served[owners]).ravel()).reshape(held.shape)
        return (fresh | (other_holders > left)) & served[owners]

    def refuse(turns: tuple[Array, Array]) -> tuple[Array, Array]:
        """Refuses the first row that does not fit, and each later row that needs more than was left."""
        served, taking = turns
        need = jnp.zeros_like(rows).at[owners[:, 0]].add(taking.sum(1, dtype=jnp.int32))
        available = free_count - sum_before(need)
        first = lax.argmax(need > available, 0, jnp.int32)
        served &= (rows < first) | (need <= available[first])
        return served, demand(served)

    # A refusal never lowers a later row's need, so no row is refused too soon. The rounds are few, since the
    # pages left at the first refusal are fewer than one row can need, and never rise from round to round.
    everyone = jnp.ones_like(fresh, shape=batch)
    return lax.while_loop(
        lambda turns: turns[1].sum(dtype=jnp.int32) > free_count, refuse, (everyone, demand(everyone))
    )


def _list_copies(sources: Array, targets: Array, needed: Array) -> PageCopies:
    """The `needed` copies, moved to the front."""
    places = jnp.where(needed, sum_before(needed), len(needed))
    sources = jnp.zeros_like(sources).at[places].set(sources, mode="drop")
    targets = jnp.zeros_like(targets).at[places].set(targets, mode="drop")
    return PageCopies(sources, targets, needed.sum(dtype=jnp.int32))


def replace(pool: Pool, rows: Array, wanted: Array, lengths: Array, page_size: int) -> tuple[Pool, Array]:
    """Gives each `wanted` row, in row order, pages of its own for `lengths` tokens in place of its old pages.

    `rows` is sorted and names each wanted row once; its other entries are passed over. Returns the pool and
    bool `[B]`, the rows that were served. Other rows keep their pages. The work is linear in the pool.
    """
    need = pages_for(lengths, page_size)

    def take_turn(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        references, free_count = carry
        old = pool.table[row]
        left = free_count + ((old != NO_PAGE) & (references[old] == 1)).sum(dtype=jnp.int32) - need[row]
        served = (row < len(wanted)) & wanted[row] & (left >= 0)
        references = _add_references(references, old, served & (old != NO_PAGE), -1)
        return (references, jnp.where(served, left, free_count)), served

    _, turns = lax.scan(take_turn, (pool.references, pool.free_count[0]), rows)
    served = jnp.zeros_like(wanted).at[rows].max(turns, mode="drop")

    pool = with_table(pool, jnp.where(served[:, None], NO_PAGE, pool.table))
    need = jnp.where(served, need, 0)
    nth = jnp.arange(pool.table.shape[1], dtype=jnp.int32)[None]
    table = jnp.where(nth < need[:, None], _peek_free(pool, sum_before(need)[:, None] + nth), pool.table)
    return with_table(pool, table), served


def _peek_free(pool: Pool, depths: Array) -> Array:
    """The free pages that lie this far below the top of the stack."""
    return pool.free[jnp.maximum(pool.free_count[0] - 1 - depths, 0)]


def _add_references(references: Array, pages: Array, where: Array, amount: int) -> Array:
    """Adds `amount` to the reference counts of the `pages` that `where` marks."""
    # Index -1 would be the last page, even with mode="drop".
    return references.at[jnp.where(where, pages, len(references))].add(amount, mode="drop")
