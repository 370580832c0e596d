"""`cache.pages.extend` and copy-on-write, in kernels.

Pages are granted while other warps read the table, so a later launch enters them and makes the copies.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref, declare_output
from jax_kv.backends.gpu.warp.warp import Warp, fold_marked, pick, share_tasks
from jax_kv.backends.gpu.write import copy_rows
from jax_kv.cache.pages import NO_PAGE, Pool
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec

_ROWS_A_COPY = 16


class Grants(NamedTuple):
    # int32 [N, 2]: an index into the flattened table, and the page that goes there. It is None if no other
    # warp reads the table, in which the `Allocator` then enters the pages itself.
    pages: Array | None
    copies: Array  # int32 [N, 2]: a shared page, and the page that it must be copied to
    counts: Array  # int32 [2]: the lengths of those two lists


class Tally(NamedTuple):
    """The number of free pages left, and the lengths of the two lists in `Grants` so far."""

    free: Array
    pages: Array
    copies: Array


class _Paged(NamedTuple):
    """What `enter_pages` updates."""

    table: Array
    data: Array
    scales: Array | None  # [P, any, 16], so that a lane copies 16 bytes of them


def declare_grants(most: int) -> Grants:
    pairs = declare_output((most, 2), jnp.int32)
    return Grants(pairs, pairs, declare_output((2,), jnp.int32))


class Allocator:
    """Grants pages, in one warp. Rows are served one by one, but only a step's first layer needs any page."""

    def __init__(self, spec: Spec, warp: Warp, pool: Pool, grants: Grants):
        self._warp = warp
        self._lanes = warp.lanes
        self._page_size = spec.slots
        self._grants = grants
        self._table = pool.table
        self._references = pool.references
        self._free = pool.free
        self._free_count = pool.free_count
        self._rows = pool.rows

    def is_scrambled(self) -> Array:
        """`Pool.scrambled`."""
        batch = self._rows.shape[0]

        def count(run: Array, misplaced: Array) -> Array:
            rows = jnp.minimum(self._lanes.range(32) + 32 * run, batch - 1)
            return misplaced + (self._lanes.gather(self._rows, rows) != rows).astype(jnp.int32).sum()

        return lax.fori_loop(0, -(-batch // 32), count, jnp.int32(0)) > 0

    def open(self) -> Tally:
        return Tally(self._lanes.gather(self._free_count, 0), jnp.int32(0), jnp.int32(0))

    def close(self, tally: Tally) -> None:
        self._lanes.scatter(self._free_count, 0, tally.free)
        self._lanes.scatter(self._grants.counts, 0, tally.pages)
        self._lanes.scatter(self._grants.counts, 1, tally.copies)

    def extend(
        self, tally: Tally, rows: Array, lengths: Array, counts: Array, tokens: int
    ) -> tuple[Array, Tally]:
        """For 32 rows: the tokens that found their pages, which is all of a row's or none."""
        row_starts = rows * self._table.shape[1]
        first = row_starts + lax.div(lengths, self._page_size)
        last = row_starts + lax.div(lengths + counts - 1, self._page_size)
        needy = counts > 0
        if tokens <= self._page_size + 1:  # The new tokens touch no page between `first` and `last`.
            needy = self._look_up(first, needy)[0] | self._look_up(last, needy)[0]

        def serve(this: Array, carry: tuple[Array, Tally]) -> tuple[Array, Tally]:
            served, tally = self._serve(carry[1], pick(first, this), pick(last, this))
            # With the scalar first, Mosaic would take the result to be unsigned.
            return jnp.where(~this | served, carry[0], 0), tally

        return fold_marked(self._lanes, needy, serve, (counts, tally))

    def _look_up(self, entries: Array, touched: Array) -> tuple[Array, Array, Array]:
        """For entries of the table: whether each needs a new page, its page, and that page's references."""
        held = self._lanes.gather(self._table, entries, touched)
        holders = self._lanes.gather(self._references, held, touched & (held != NO_PAGE))
        return touched & (holders != 1), held, holders

    def _serve(self, tally: Tally, first: Array, last: Array) -> tuple[Array, Tally]:
        """Grants all the pages that the entries `first .. last` need, or none. Returns whether it did."""
        lanes = self._lanes
        runs = lax.div(last - first, 32) + 1

        def look_up(run: Array) -> tuple[Array, ...]:
            entries = lanes.range(32) + first + 32 * run
            return entries, *self._look_up(entries, entries <= last)

        def take(run: Array, tally: Tally) -> Tally:
            entries, needed, held, holders = look_up(run)
            shared = needed & (held != NO_PAGE)
            taken = lanes.cumsum(needed)
            copied = lanes.cumsum(shared)
            pages = lanes.gather(self._free, tally.free - taken, needed)
            lanes.scatter(self._references, pages, 1, needed)
            lanes.scatter(self._references, held, holders - 1, shared)
            if self._grants.pages is None:
                lanes.scatter(self._table, entries, pages, needed)
            for side, (grant, copy) in enumerate([(entries, held), (pages, pages)]):
                if self._grants.pages is not None:
                    lanes.scatter(self._grants.pages, 2 * (tally.pages + taken - 1) + side, grant, needed)
                lanes.scatter(self._grants.copies, 2 * (tally.copies + copied - 1) + side, copy, shared)
            self._warp.sync()
            return Tally(tally.free - taken.max(), tally.pages + taken.max(), tally.copies + copied.max())

        need = lax.fori_loop(
            0, runs, lambda run, need: need + look_up(run)[1].astype(jnp.int32).sum(), jnp.int32(0)
        )
        served = need <= tally.free
        return served, lax.fori_loop(0, jnp.where(served, runs, 0), take, tally)


def enter_pages(machine: Machine, grants: Grants, table: Array, stored: Encoded) -> tuple[Array, Encoded]:
    """Puts the granted pages in the table, and copies the shared ones, with every layer's planes."""
    scales = None if stored.scales is None else stored.scales.reshape(len(stored.scales), -1, 16)
    blocks = machine.gpu.multiprocessors
    kernel = Kernel("pages", functools.partial(_enter, 4 * blocks), blocks)
    paged, _ = machine.launch(kernel, grants, _Paged(table, stored.data, scales), None)
    scales = jax.tree.map(lambda new, old: new.reshape(old.shape), paged.scales, stored.scales)
    return paged.table, stored._replace(data=paged.data, scales=scales)


def _enter(workers: int, warp: Warp, grants: Grants, updated: _Paged, _: None, shared: None) -> None:
    lanes = warp.lanes
    worker = 4 * warp.block + warp.index
    pages = lanes.gather(grants.counts, 0)
    copies = lanes.gather(grants.counts, 1)

    def enter(listed: Ref, run: Array) -> None:
        nth = lanes.range(32) + 32 * run
        entry = lanes.gather(listed, 2 * nth, nth < pages)
        page = lanes.gather(listed, 2 * nth + 1, nth < pages)
        lanes.scatter(updated.table, entry, page, nth < pages)

    def copy(array: Ref, page_rows: int, runs: int, task: Array) -> None:
        pair = 2 * lax.div(task, runs)
        source = lanes.gather(grants.copies, pair)
        target = lanes.gather(grants.copies, pair + 1)
        grid = warp.grid(4, 16 // array.dtype.itemsize)
        rows = grid.range(_ROWS_A_COPY) + lax.rem(task, runs) * _ROWS_A_COPY
        read = array, source * page_rows + rows
        copy_rows(grid, read, (array, target * page_rows + rows), rows < page_rows, array.shape[-1])

    if grants.pages is not None:
        share_tasks(worker, workers, lax.div(pages + 31, 32), functools.partial(enter, grants.pages))
    for array in jax.tree.leaves((updated.data, updated.scales)):
        page_rows = array.size // array.shape[0] // array.shape[-1]
        runs = -(-page_rows // _ROWS_A_COPY)
        share_tasks(worker, workers, copies * runs, functools.partial(copy, array, page_rows, runs))
