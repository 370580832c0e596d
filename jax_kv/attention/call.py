"""One call of attention, whichever function it came through. Its arguments have been checked."""

import dataclasses
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import checks
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import ChunkMask, Visibility, Window
from jax_kv.cache import admission
from jax_kv.cache.chunk import Chunk
from jax_kv.rope import rotate

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RotaryTables:
    """Angles by which the step itself rotates the new keys and the queries, as flash-attn does."""

    cos: Array  # [positions, pairs]
    sin: Array
    interleaved: bool = dataclasses.field(metadata={"static": True})
    # Whether each query is rotated by its own position, rather than by the first query's.
    queries_advance: bool = dataclasses.field(metadata={"static": True})

    def apply(self, x: Array, lengths: Array, advance: bool) -> Array:
        """Rotates `x` `[B, T, heads, D]` to the positions from each row's length on."""
        positions = lengths[:, None] + jnp.arange(x.shape[1], dtype=jnp.int32)[None] * int(advance)
        cos = jnp.take(self.cos, positions, axis=0, mode="clip")
        sin = jnp.take(self.sin, positions, axis=0, mode="clip")
        return rotate(x, cos, sin, self.interleaved)


class Call(NamedTuple):
    query: Array  # [B, T, H, D], or [1, N, H, D] if the chunk is packed
    key: Array | None  # [B, T, K, D]. None only reads: the queries are then their row's last tokens.
    value: Array | None  # [B, T, K, value_dim]. None if there is no key, or if the keys hold the values.
    chunk: Chunk
    scoring: Scoring
    window: Window
    sinks: Array | None = None  # [H], or a scalar for all heads
    rotary: RotaryTables | None = None
    # A device with a copy of the whole pool stores every row's keys, but has queries only for these rows.
    local_rows: Array | None = None

    @property
    def new_tokens(self) -> int:
        """The `T` of the keys. Only in flash-attn's function can it differ from that of the queries."""
        return 0 if self.key is None else self.key.shape[1]

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose arguments are valid. Traced arguments could not raise."""
        return admission.require_positive(self.chunk.valid, self.window.left, self.scoring.softcap)

    @property
    def local_chunk(self) -> Chunk:
        return self.chunk if self.local_rows is None else self.chunk.of_rows(self.local_rows)

    def select_local(self, arrays: Tree) -> Tree:
        """The `local_rows` of each array `[B, ...]`."""
        if (rows := self.local_rows) is None:
            return arrays
        return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, rows[0], len(rows)), arrays)

    def rotate(self, lengths: Array) -> "Call":
        """Applies `rotary`, if there is one, to tokens that follow `lengths`."""
        if self.rotary is None or self.key is None:
            return self
        query = self.rotary.apply(self.query, lengths, self.rotary.queries_advance)
        key = self.rotary.apply(self.key, lengths, advance=True)
        return self._replace(query=query, key=key, rotary=None)

    def visibility(self, end: Array, queries: Array | None, start: Array | None = None) -> Visibility:
        """What the local rows' `queries` see, when they are the last of the tokens from `start` to `end`."""
        chunk = self.local_chunk
        chunk_mask = ChunkMask.of(chunk, self.window, alibi=self.scoring.slopes is not None)
        packed_at = None if chunk.packing is None else chunk.packing.starts
        return Visibility(end, cast(Array, queries), start, None, self.window, chunk_mask, packed_at)

    def finish(self, attended: Attended, served: Array) -> Attended:
        """What the caller gets, from a back end's results for the rows that were `served`, bool `[B]`."""
        chunk = self.local_chunk
        out = chunk.restore_token_order(attended.out)
        lse = chunk.restore_token_order(attended.lse)
        if self.sinks is not None:  # What a back end left at padding must not reach the sinks' gradient.
            known = (chunk.real & chunk.broadcast_to_tokens(served))[..., None]
            out = jnp.where(known[..., None], out, 0)
            lse = jnp.where(known, lse, 0)
        out, lse = Attended(out, lse).add_sinks(self.sinks)
        return Attended(fill_gaps(chunk, out, served, 0), fill_gaps(chunk, lse, served, -jnp.inf))


def fill_gaps(chunk: Chunk, tokens: Array, served: Array, padding: float) -> Array:
    """`tokens` `[B, T, ...]`, with `padding` at the padding, and NaN in the rows that were not `served`."""
    features = tuple(range(2, tokens.ndim))
    real = jnp.expand_dims(chunk.real, features)
    refused = jnp.expand_dims(chunk.broadcast_to_tokens(~served & (chunk.counts > 0)), features)
    return jnp.where(real, checks.fill_nan(tokens, refused), padding)
