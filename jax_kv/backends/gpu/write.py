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
    page, slot, kept = _locate(spec, grid, destination, token, lines * tokens)
    layer = warp.lanes.gather(destination.layer, 0)  # If it is out of range, no row was admitted.

    def locate_vector(plane: int) -> Array:
        return (((page * spec.layers + layer) * spec.planes + plane) * heads + head) * spec.slots + slot

    if isinstance(new, Given):
        for vectors, part in zip(new, _list_parts(spec), strict=False):
            assert vectors is not None
            target = stored.data, locate_vector(part.plane)
            copy_rows(grid, (vectors, token * heads + head), target, kept, part.width, part.first)
        return
    assert new.scales is not None
    assert stored.scales is not None
    for plane in range(spec.planes):
        read = ((lax.div(token, tokens) * spec.planes + plane) * heads + head) * tokens
        read += lax.rem(token, tokens)
        written = locate_vector(plane)
        copy_rows(grid, (new.data, read), (stored.data, written), kept, spec.stored_dim)
        scales = len(spec.joined_dims)
        copy_rows(warp.grid(down, 1), (new.scales, read), (stored.scales, written), kept, scales)


def _locate(
    spec: Spec, grid: Grid, destination: Destination, token: Array, total: int
) -> tuple[Array, Array, Array]:
    """The page and slot of some of the `total` tokens, and whether each is to be stored."""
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
    slot = lax.rem(position, spec.slots)
    if destination.table is None:
        return row, slot, kept
    entry = row * spec.pages_a_row + lax.div(position, spec.slots)
    return grid.gather(destination.table, entry, kept), slot, kept


def _find_packed_row(grid: Grid, starts: Ref, token: Array) -> tuple[Array, Array]:
    """The last row that starts at or before each token, or else row 0, and the token's rank there."""
    batch = starts.shape[0]
    row = token * 0
    for bit in reversed(range((batch - 1).bit_length())):
        later = jnp.minimum(row + (1 << bit), batch - 1)
        row = jnp.where(grid.gather(starts, later) <= token, later, row)
    return row, token - grid.gather(starts, row)
