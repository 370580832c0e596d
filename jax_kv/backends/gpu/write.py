"""`cache.storage.write_chunk` in one launch, which reads the new tokens as they lie.

A warp copies one head of a few neighbouring tokens.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.pages import Places
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec, round_up

_TOKENS_A_WARP = 8
_LOADS_AT_ONCE = 16  # Of a lane. Each takes up to four registers.


class Given(NamedTuple):
    """Tokens that are stored as the caller gave them: `[B, T, K, dim]`, or `[1, N, K, dim]` if packed."""

    key: Array
    value: Array | None  # None if the keys hold the values.


class Destination(NamedTuple):
    """Where the tokens go. Only `starts` and `ranks` are XLA's work, and all layers have the same."""

    lengths: Array  # int32 [B], before the append
    counts: Array  # int32 [B]: the tokens that each row was admitted for
    layer: Array
    table: Array | None
    starts: Array | None  # int32 [B], if the rows are packed: as in `Packing`
    ranks: Array | None  # int32 [B, T], if padding may come before real tokens: as `Chunk.ranks`


class _Part(NamedTuple):
    """A key or a value, within an entry of storage."""

    plane: int
    first: int  # Its first column.
    width: int  # With its padding, which is stored as zeros.


def launch(
    machine: Machine, spec: Spec, new: Given | Encoded, destination: Destination, stored: Encoded
) -> Encoded:
    """The storage with the admitted tokens. `Encoded` tokens are `[B, planes, K, T, D]`, as from `encode`."""
    lines, tokens, heads = _measure(new)
    down, run = _lay_out_lanes(spec, new)
    warps = -(-lines * tokens // max(down, _TOKENS_A_WARP)) * heads
    kernel = Kernel("write", functools.partial(_write, spec, down, run), -(-warps // 4))
    written, _ = machine.launch(kernel, (new, destination), stored.tokens, None)
    return written._replace(offsets=stored.offsets)


def locate(spec: Spec, grid: Grid, table: Ref | None, rows: Array, positions: Array, where: Array) -> Places:
    """`pages.locate`. The places mean nothing unless `where`."""
    slots = lax.rem(positions, spec.slots)
    if table is None:
        return Places(rows, slots)
    return Places(grid.gather(table, rows * spec.pages_a_row + lax.div(positions, spec.slots), where), slots)


def locate_vectors(stored: Encoded, places: Places, plane: Array | int, head: Array) -> Array:
    """The rows of these vectors, when `[P, planes, K, S, D]` is taken as a matrix of its last axis."""
    _, planes, heads, slots, _ = stored.data.shape
    return ((places.pages * planes + plane) * heads + head) * slots + places.slots


def copy_tokens(
    warp: Warp, grid: Grid, source: tuple[Encoded, Array], target: tuple[Encoded, Array], where: Array
) -> None:
    """`copy_rows` for whole vectors in the format of storage, with their scales."""
    old, read = source
    new, written = target
    copy_rows(grid, (old.data, read), (new.data, written), where, new.data.shape[-1])
    if old.scales is not None and new.scales is not None:
        singly = warp.grid(grid.down, 1)
        copy_rows(singly, (old.scales, read), (new.scales, written), where, new.scales.shape[-1])


def copy_rows(
    grid: Grid,
    source: tuple[Ref, Array],
    target: tuple[Ref, Array],
    where: Array,
    width: int,
    first: int = 0,
) -> None:
    """Copies `width` columns of some rows of one matrix, to some rows of another from column `first` on.

    Each matrix comes with its rows. `width` is rounded up to the grid's span, but not past the target's end.
    """
    width = round_up(width, grid.span)
    step = _LOADS_AT_ONCE * grid.down // len(where) * grid.span
    for column in range(0, width, step):
        # A grid takes a Python int to be 0.
        read_at, write_at = (jnp.int32(at) if at else 0 for at in (column, first + column))
        contents = grid.load(*source, where, min(step, width - column), read_at)
        grid.store(*target, where, contents, write_at)


def _measure(new: Given | Encoded) -> tuple[int, int, int]:
    """The `B`, `T` and `K` of the new tokens' arrays."""
    if isinstance(new, Given):
        return new.key.shape[0], new.key.shape[1], new.key.shape[2]
    return new.data.shape[0], new.data.shape[3], new.data.shape[2]


def _list_parts(spec: Spec) -> list[_Part]:
    widths = [spec.pad_dim(dim) for dim in spec.part_dims]
    if spec.joined:
        return [_Part(0, nth * widths[0], width) for nth, width in enumerate(widths)]
    return [_Part(plane, 0, width) for plane, width in enumerate(widths)]


def _lay_out_lanes(spec: Spec, new: Given | Encoded) -> tuple[int, int]:
    """`down` and `run` of the grid. A lane moves 16 bytes, unless the caller's vectors are not so aligned.

    The span divides each part, so that a key's copy stops short of a value that is joined to it.
    """
    dims = spec.part_dims if isinstance(new, Given) else (spec.stored_dim,)
    run = math.gcd(16 // spec.number_format.storage_dtype.itemsize, *dims)
    span = math.gcd(8 * run, *map(spec.pad_dim, dims))
    return 32 * run // span, run


def _write(
    spec: Spec,
    down: int,
    run: int,
    warp: Warp,
    inputs: tuple[Given | Encoded, Destination],
    stored: Encoded,
    _: None,
    shared: None,
) -> None:
    new, destination = inputs
    lines, tokens, heads = _measure(new)
    grid = warp.grid(down, run)
    task = 4 * warp.block + warp.index
    head = lax.rem(task, heads)
    count = max(down, _TOKENS_A_WARP)
    token = lax.div(task, heads) * count + grid.range(count)  # Counted through all the lines.
    places, kept = _locate_chunk(spec, grid, destination, token, lines * tokens)
    # If the layer is out of range, no row was admitted.
    first_plane = warp.lanes.gather(destination.layer, 0) * spec.planes

    if isinstance(new, Given):
        for vectors, part in zip(new, _list_parts(spec), strict=False):
            assert vectors is not None
            target = stored.data, locate_vectors(stored, places, first_plane + part.plane, head)
            copy_rows(grid, (vectors, token * heads + head), target, kept, part.width, part.first)
        return
    for plane in range(spec.planes):
        read = locate_vectors(new, Places(lax.div(token, tokens), lax.rem(token, tokens)), plane, head)
        written = locate_vectors(stored, places, first_plane + plane, head)
        copy_tokens(warp, grid, (new, read), (stored, written), kept)


def _locate_chunk(
    spec: Spec, grid: Grid, destination: Destination, token: Array, total: int
) -> tuple[Places, Array]:
    """Where some of the `total` tokens go, and whether each is to be stored."""
    exists = token < total
    if destination.starts is not None:
        row, rank = _find_packed_row(grid, destination.starts, token)
    else:
        tokens = total // destination.counts.shape[0]
        row = lax.div(token, tokens)
        ranks = destination.ranks
        rank = lax.rem(token, tokens) if ranks is None else grid.gather(ranks, token, exists)
    position = grid.gather(destination.lengths, row, exists) + rank
    count = grid.gather(destination.counts, row, exists)
    # Of a chunk that is longer than its ring, only the last tokens are stored.
    kept = (rank < count) & (rank >= jnp.maximum(count - spec.slots * spec.pages_a_row, 0))
    return locate(spec, grid, destination.table, row, position, kept), kept


def _find_packed_row(grid: Grid, starts: Ref, token: Array) -> tuple[Array, Array]:
    """The last row that starts at or before each token, or else row 0, and the token's rank there."""
    batch = starts.shape[0]
    row = token * 0
    for bit in reversed(range((batch - 1).bit_length())):
        later = jnp.minimum(row + (1 << bit), batch - 1)
        row = jnp.where(grid.gather(starts, later) <= token, later, row)
    return row, token - grid.gather(starts, row)
