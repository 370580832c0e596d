"""One call of attention as the kernels are given it, and what a warp reads of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import Scoring
from jax_kv.attention.visibility import UNBOUNDED, Visibility
from jax_kv.backends.gpu.vectors import Vectors
from jax_kv.backends.gpu.warp.buffers import PIECE
from jax_kv.backends.gpu.warp.lanes import Lanes, Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.ragged import Owners
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store


class Problem(NamedTuple):
    """The operands of a call: arrays outside a kernel, and refs inside one.

    To save launches, they may be less prepared than `Backend.attend`'s. `visibility.end` and
    `store.key_offsets` may have an axis of layers, as in a cache. If `visibility.queries` is None,
    `mask` says which queries are real. Real queries need not come first. The slopes may broadcast.
    """

    query: Array  # [B, T, H, D]
    store: Store
    visibility: Visibility
    scoring: Scoring
    new: Store | None = None  # Up to 16 keys a row that follow `end` and are still to be stored.
    mask: Array | None = None  # [B, T], for at most 16 tokens: marks the real queries and `new` keys
    ranks: Array | None = None  # int32 [B, T]: the real tokens before each token, or -1 at padding
    sinks: Array | None = None  # [H], or a scalar
    # For packed rows, which only the prefill kernel takes: each query tile's row, and its rank there.
    tiles: Owners | None = None

    @property
    def out_dim(self) -> int:
        return round_up(self.store.value_dim(self.query.shape[-1]), 8)

    @property
    def group(self) -> int:
        return self.query.shape[2] // self.store.num_kv_heads

    @property
    def packed(self) -> int:
        """The number of queries that share a row's key/value head. They are numbered token by token."""
        return self.query.shape[1] * self.group

    @property
    def segments(self) -> int:
        """A *segment* is one key/value head of one row."""
        return self.query.shape[0] * self.store.num_kv_heads


class Results(NamedTuple):
    """Padding has 0. A real query has NaN if its row was refused, which `visibility.queries` shows by a 0."""

    out: Ref  # [B, T, H, out_dim]
    lse: Ref  # float32 [B, H, T]; -inf where no key was seen


def result_shapes(problem: Problem) -> Results:
    batch, tokens, heads, _ = problem.query.shape
    out = jax.ShapeDtypeStruct((batch, tokens, heads, problem.out_dim), problem.query.dtype)
    return Results(out, jax.ShapeDtypeStruct((batch, heads, tokens), jnp.float32))


class Row(NamedTuple):
    """Scalars that describe one row, or vectors that describe many."""

    number: Array
    visibility: Visibility  # Each field is a list of one value. `end` includes the new keys.
    stored: Array  # The position after the stored keys.
    marks: Array | None  # The row of `mask`, as bits.

    @property
    def queries(self) -> Array:
        return self.visibility.queries[0]


class Queries(NamedTuple):
    """Packed queries of one segment."""

    exist: Array  # False past the segment's last query.
    real: Array  # False at padding too.
    head: Array
    vector: Array  # The index among the `B * T * H` vectors of `Problem.query`.
    lse_index: Array
    position: Array
    low: Array  # A query sees the positions low .. high - 1.
    high: Array
    mask_row: Array | None  # The index among the rows of the chunk mask.


class Mask(NamedTuple):
    marks: Array  # Bit `t` is set if token `t` is real.
    total: Array  # The number of real tokens.
    valid: Array  # Whether the row of the mask holds only 0 and 1.


def read_mask(lanes: Lanes, mask: Ref, row: Array) -> Mask:
    tokens = mask.shape[1]
    marks = row * 0
    count = row * 0
    valid = row >= 0
    for token, entry in enumerate([lanes.gather(mask, row * tokens + token) for token in range(tokens)]):
        entry = entry.astype(jnp.float32 if jnp.issubdtype(mask.dtype, jnp.floating) else jnp.int32)
        real = (entry != 0).astype(jnp.int32)
        marks = marks + real * (1 << token)
        count = count + real
        valid = valid & ((entry == 0) | (entry == 1))
    return Mask(marks, count, valid)


def real_tokens(marks: Array | None, nth: Array, tokens: int) -> Array:
    """The index of a row's `nth` real token."""
    if marks is None:
        return nth
    index = nth * 0
    count = jnp.int32(0)
    for token in range(tokens - 1):
        count += marks >> token & 1
        index += (count <= nth).astype(jnp.int32)
    return index


class Reader:
    """Reads a problem's scalars once, and then its rows and queries as they are asked for."""

    def __init__(self, warp: Warp, problem: Problem):
        self.problem = problem
        self._lanes = warp.lanes
        self.stored = Vectors(warp, problem.store)
        self.new = None if problem.new is None else Vectors(warp, problem.new)
        self._window = jax.tree.map(lambda ref: self._lanes.gather(ref, 0), problem.visibility.window)
        self.scale, self.softcap = (self._boxed(ref, 0) for ref in problem.scoring[:2])

    def _boxed(self, ref: Ref, index: Any) -> Any:
        """A list of one value, which `Visibility` and `Scoring` can index as they do an array."""
        return None if ref is None else [self._lanes.gather(ref, index)]

    def row(self, number: Array) -> Row:
        """Whatever the arrays hold, the row's positions are safe to read."""
        problem = self.problem
        lanes = self._lanes
        tokens = problem.query.shape[1]
        store = problem.store
        given = problem.visibility
        layers = given.end.shape[1] if given.end.ndim == 2 else 1
        stored = lanes.gather(given.end, self.stored.entry_of(number, layers))
        stored = jnp.clip(stored, 0, store.slots_a_row if store.slot_major else UNBOUNDED)
        marks = None
        real = number * 0 + tokens
        if problem.mask is not None:
            marks, real, _ = read_mask(lanes, problem.mask, number)
        end = stored
        if problem.new is not None:
            end += problem.new.slots if marks is None else real
        start = jnp.maximum(stored - store.slots_a_row, 0)  # A ring's older keys are gone.
        if given.start is not None:
            start = jnp.maximum(start, lanes.gather(given.start, number))
        queries = self._boxed(given.queries, number) or [real]
        origin = self._boxed(given.origin, number)
        fields: Any = [end], queries, [start], origin, self._window
        visibility = Visibility(*fields)._replace(packed_at=self._boxed(given.packed_at, number))
        return Row(number, visibility, stored, marks)

    def piece_of(self, row: Row, position: Array) -> Array:
        """Where the piece of keys that holds `position` begins. No piece crosses the end of a page or a ring.

        Rows with a `start` and no pages count their pieces from that start. So in a packed batch, a row's
        tiles and its rounding do not depend on the rows before it.
        """
        if self.problem.visibility.start is None or self.problem.store.pages_a_row > 1:
            return position & -PIECE
        assert row.visibility.start is not None
        begins = position - ((position - row.visibility.start[0]) & PIECE - 1)
        return jnp.maximum(begins, 0)  # A row that sees no key asks for position 0, before its start.

    def queries(self, lanes: Lanes, row: Row, kv_head: Array, packed: Array) -> Queries:
        problem = self.problem
        _, tokens, heads, _ = self.problem.query.shape
        token = lax.div(packed, problem.group)
        head = kv_head * problem.group + lax.rem(packed, problem.group)
        starts = row.visibility.packed_at
        mask = problem.visibility.chunk_mask
        exist = packed < (problem.packed if starts is None else row.queries * problem.group)
        rank = token
        real = exist
        if problem.ranks is not None:
            rank = lanes.gather(problem.ranks, row.number * tokens + token, exist)
            real &= rank >= 0
        elif row.marks is not None:
            rank = sum(((token > n).astype(jnp.int32) & row.marks >> n for n in range(tokens - 1)), token * 0)
            real &= row.marks >> jnp.minimum(token, tokens) & 1 != 0
        depth = rank
        stop = rank + 1
        mask_row = None
        if mask is not None:
            mask_row = row.number * tokens + jnp.where(real, rank, 0)
            depth, stop = (lanes.gather(ref, mask_row) for ref in (mask.depths, mask.stops))
        low, high = row.visibility.key_range(0, jnp.where(real, depth, tokens), stop)
        line, token = (row.number, token) if starts is None else (0, starts[0] + token)
        index = (line * tokens + token) * heads + head
        lse_index = (line * heads + head) * tokens + token
        return Queries(
            exist, real, head, index, lse_index, row.visibility.first_position(0) + depth, low, high, mask_row
        )
