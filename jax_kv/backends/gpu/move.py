"""`cache.keep.move_tokens` in kernels, with no loop of XLA's and no copy of the tokens.

On pages, `unshare` first gives the rows pages of their own, and `pages` fills those. Then `move` closes the
gaps. A *track* is one head in one plane of one row. A thread takes the same columns of all the tokens of one
track, so no two threads touch the same bytes, and none waits for another.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu import paging, write
from jax_kv.backends.gpu.reader import locate_entry
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, declare_output
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache import keep
from jax_kv.cache.pages import Pool, most_pages_touched
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State

_TRACKS_A_WARP = 4
_TOKENS_AT_ONCE = 8


class _Runs(NamedTuple):
    """The positions that tokens move to."""

    first: Array  # int32 [B, L]
    counts: Array  # int32 [B, L]
    differ: Array  # bool []: whether any layer has other runs than the first


class _Moves(NamedTuple):
    targets: Array  # int32 [B, L, T]
    lengths: Array  # int32 [B, L]
    table: Array | None
    found_pages: Array | None  # bool [B]


def move_tokens(machine: Machine, _: Tuning, spec: Spec, state: State, targets: Array) -> tuple[State, Array]:
    batch, layers, tokens = targets.shape
    if spec.ring and tokens > spec.slots:  # A token may land on a later one. XLA needs no loop for a ring.
        return keep.move_tokens(spec, state, targets)
    stored, metadata = state
    found_pages = None
    if metadata.pool is not None:
        pool, stored, found_pages = _unshare(machine, spec, metadata.pool, stored, targets)
        metadata = metadata._replace(pool=pool)
    tracks = batch * layers * spec.planes * stored.data.shape[2]
    kernel = Kernel("move", functools.partial(_move, spec, tracks), -(-tracks // (4 * _TRACKS_A_WARP)))
    moves = _Moves(targets, metadata.lengths, metadata.table, found_pages)
    moved = machine.launch(kernel, moves, stored.tokens, None)[0]
    state = State(moved._replace(offsets=stored.offsets), metadata)
    return state, jnp.ones(batch, bool) if found_pages is None else found_pages


def _unshare(
    machine: Machine, spec: Spec, pool: Pool, stored: Encoded, targets: Array
) -> tuple[Pool, Encoded, Array]:
    """Copy-on-write for the pages of the `targets`. Also says which rows found the pages."""
    batch, layers, tokens = targets.shape
    first, counts = keep.measure_runs(targets)
    runs = _Runs(first, counts, ((first != first[:, :1]) | (counts != counts[:, :1])).any())
    most = min(pool.table.size, layers * most_pages_touched(batch, tokens, spec.slots))
    grants = paging.declare_grants(most)._replace(pages=None)
    kernel = Kernel("unshare", functools.partial(_grant_pages, spec, tokens), blocks=1)
    outputs = grants, declare_output((batch,), bool)
    pool, (grants, found_pages) = machine.launch(kernel, runs, pool, outputs)
    table, stored = paging.enter_pages(machine, grants, pool.table, stored)
    return pool._replace(table=table), stored, found_pages


def _grant_pages(
    spec: Spec, tokens: int, warp: Warp, runs: _Runs, pool: Pool, out: tuple[paging.Grants, Array], _: None
) -> None:
    """One warp does it all, because the layers take their pages in order, and so do the rows in each."""
    grants, found_pages = out
    lanes = warp.lanes
    batch = found_pages.shape[0]
    turns_a_layer = -(-batch // 32)
    allocator = paging.Allocator(spec, warp, pool, grants)

    def serve_rows(turn: Array, tally: paging.Tally) -> paging.Tally:
        layer = lax.div(turn, turns_a_layer)
        rows = lanes.range(32) + 32 * lax.rem(turn, turns_a_layer)
        exist = rows < batch
        # A lane reads only what it wrote itself, for the layer before.
        so_far = lanes.gather(found_pages, rows, exist & (layer > 0)) | (exist & (layer == 0))
        entries = locate_entry(rows, layer, spec.layers)
        counts = lanes.gather(runs.counts, entries, so_far)
        taken, tally = allocator.extend(
            tally, rows, lanes.gather(runs.first, entries, so_far), counts, tokens
        )
        lanes.scatter(found_pages, rows, so_far & (taken == counts), exist)
        return tally

    @pl.when(warp.index == 0)
    def _serve_layers() -> None:
        layers = jnp.where(lanes.gather(runs.differ, 0), spec.layers, 1)
        allocator.close(lax.fori_loop(0, layers * turns_a_layer, serve_rows, allocator.open()))


def _move(spec: Spec, tracks: int, warp: Warp, moves: _Moves, stored: Encoded, _: None, shared: None) -> None:
    """Tokens move back, so if they go in order, none lands on one that is still to be read."""
    heads = stored.data.shape[2]
    tokens = moves.targets.shape[2]
    grid = warp.grid(_TRACKS_A_WARP, 16 // stored.data.dtype.itemsize)

    @pl.loop(0, -(-tokens // _TOKENS_AT_ONCE))
    def _move_some(turn: Array) -> None:
        # The grid deals these out to its groups of lanes in turn, so each track falls to one group.
        vectors = grid.range(_TOKENS_AT_ONCE * _TRACKS_A_WARP)
        track = (4 * warp.block + warp.index) * _TRACKS_A_WARP + lax.rem(vectors, _TRACKS_A_WARP)
        nth = turn * _TOKENS_AT_ONCE + lax.div(vectors, _TRACKS_A_WARP)
        head = lax.rem(track, heads)
        plane = lax.rem(lax.div(track, heads), spec.planes * spec.layers)  # Counted through all the layers.
        entry = lax.div(track, heads * spec.planes)
        row = lax.div(entry, spec.layers)
        served = (track < tracks) & (nth < tokens)
        if moves.found_pages is not None:
            served = grid.gather(moves.found_pages, row, served)
        sources = grid.gather(moves.lengths, entry, served) - tokens + nth
        targets = grid.gather(moves.targets, entry * tokens + nth, served)
        moving = served & (targets != keep.STAYS)
        read, written = (
            write.locate_vectors(stored, write.locate(spec, grid, moves.table, row, at, moving), plane, head)
            for at in (sources, targets)
        )
        write.copy_tokens(warp, grid, (stored, read), (stored, written), moving)
