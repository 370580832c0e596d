"""Which rows have room for a call's tokens.

A row is admitted whole or refused whole. A refused row is flagged, and is then *frozen*: it takes nothing in
any layer until the caller resumes or resets it.

`Room`, `require_positive` and `must_flag` are the rule itself. They are elementwise, so XLA applies them to
all rows at once, and a GPU's warp to the rows in its lanes.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import pages
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, LastStep, LayerMetadata, StepShape, count_trailing_real

LONGEST_ROW = 2**30 - 1  # A ring counts up to this many tokens, so that positions cannot overflow int32.


class Room(NamedTuple):
    """What some rows hold and may hold, leaving pages aside."""

    lengths: Array
    limit: int  # The greatest length.
    start: Array | int | None = None  # The first key's position, where the lengths are a caller's own.
    oldest: Array | None = None  # In a ring: the first position that has not been evicted.
    capacity: int = 0  # In a ring: the tokens that are kept.

    @classmethod
    def of(cls, spec: Spec, lengths: Array, oldest: Array | None) -> "Room":
        """For rows of a `KVCache`."""
        if spec.ring:
            return cls(lengths, LONGEST_ROW, oldest=oldest, capacity=spec.capacity)
        return cls(lengths, spec.capacity)

    def fits(self, counts: Array | int, window: Array | None = None) -> Array:
        """Whether each row can take `counts` tokens, and still holds the `window` of the first of them."""
        fits = self.lengths <= self.limit - counts
        if self.start is not None:
            fits &= (self.start >= 0) & (self.start <= self.lengths)
        if self.oldest is not None and window is not None:
            first_seen = jnp.maximum(self.lengths - window + 1, 0)
            fits &= (first_seen >= self.oldest) & (window <= self.capacity)
        return fits

    def evict(self, ends: Array) -> Array | None:
        """A ring's `oldest`, once its rows have grown to the lengths `ends`."""
        return None if self.oldest is None else jnp.maximum(self.oldest, ends - self.capacity)


def require_positive(valid: Array, *options: Array | None) -> Array:
    """Refuses the rows if a window or a soft cap is not positive, which under `jit` cannot raise an error."""
    for option in options:
        if option is not None:
            valid &= option > 0
    return valid


def must_flag(lengths: Array, start: Array, count: Array) -> Array:
    """Which layers to flag, by their `lengths`, when one layer refuses `count` tokens at the length `start`.

    `resume` cuts each layer that is not flagged to the shortest that is. Say that two layers hold 5 tokens,
    the first takes 3 more, and the second refuses them. The first is left unflagged, so it goes back to 5.
    """
    return (count > 0) & (lengths >= start) & (lengths != start + count)


class Admitted(NamedTuple):
    """What the rows were admitted for, as int32 `[B]`."""

    lengths: Array  # Before the call's tokens.
    ends: Array  # After them.
    counts: Array  # The row's real tokens, or 0 if it was refused.
    first_keys: Array | None = None  # The position of the row's first key; None is 0.
    copies: pages.PageCopies | None = None  # To be made before the write.


def admit_tokens(
    spec: Spec, metadata: CacheMetadata, layer: Array, chunk: Chunk, window: Array | None, valid: Array
) -> tuple[CacheMetadata, Admitted]:
    """Admits the chunk to a layer of each `valid` row that has room, and flags the other rows."""
    wanted = jnp.where(metadata.frozen, 0, chunk.counts)
    valid &= spec.has_layer(layer)
    layer = layer.clip(0, spec.layers - 1)
    after, counts, copies = extend_layer(spec, metadata.of_layer(layer), wanted, chunk, window, valid)
    left_out = wanted - counts if spec.layers > 1 else None
    # The barrier keeps later steps from reading the old metadata, so that XLA can update it without a copy.
    after, counts, copies, left_out = lax.optimization_barrier((after, counts, copies, left_out))
    admitted = Admitted(after.lengths - counts, after.lengths, counts, copies=copies)

    metadata = metadata.with_layer(layer, after)
    if left_out is not None:
        flags = must_flag(metadata.lengths, admitted.ends[:, None], left_out[:, None])
        metadata = metadata._replace(overflowed=metadata.overflowed | flags)
    step_shape = StepShape.of(spec, chunk)
    if step_shape is not None:
        record = LastStep.of_write(step_shape, admitted.lengths, admitted.ends, count_trailing_real(chunk))
        records = jnp.where(metadata.frozen[:, None], metadata.last_step, record.to_array())
        metadata = metadata._replace(last_step=records)
    return metadata, admitted


def extend_layer(
    spec: Spec, before: LayerMetadata, wanted: Array, chunk: Chunk, window: Array | None, valid: Array
) -> tuple[LayerMetadata, Array, pages.PageCopies | None]:
    """A layer's metadata with the `wanted` tokens that fit, how many each row took, and the pages to copy."""
    lengths = before.lengths
    room = Room.of(spec, lengths, before.oldest)
    fits = valid & room.fits(wanted, window)
    pool = before.pool
    copies = None
    if pool is not None:
        packed = chunk.packing is not None
        fitting = jnp.where(fits, wanted, 0)
        pool, served, copies = pages.extend(pool, lengths, fitting, chunk.tokens, spec.slots, packed)
        fits &= served
    # Each of these values depends on the previous, so XLA fuses them into one GPU launch even for one row.
    counts = jnp.where(fits, wanted, 0)
    ends = lengths + counts
    overflowed = before.overflowed | (ends != lengths + wanted)
    return LayerMetadata(ends, overflowed, room.evict(ends), pool), counts, copies


def admit_queries(
    spec: Spec,
    metadata: CacheMetadata,
    layer: Array,
    chunk: Chunk,
    window: Array | None,
    valid: Array,
    may_refuse_mid_pass: bool,
) -> tuple[CacheMetadata, Admitted]:
    """`admit_tokens` for a call that only reads: its queries are the last tokens of their rows.

    With `may_refuse_mid_pass`, a row may be refused when only some of the layers have stored the chunk.
    """
    # Joined layer by layer, since a reduction over the last axis would be a GPU launch of its own.
    frozen = functools.reduce(jnp.logical_or, jnp.unstack(metadata.overflowed, axis=1))
    if metadata.pool is not None:
        frozen |= metadata.pool.unreadable
    wanted = jnp.where(frozen, 0, chunk.counts)
    held = metadata.of_layer(layer)
    lengths = held.lengths - wanted
    fits = valid & spec.has_layer(layer) & Room.of(spec, lengths, held.oldest).fits(wanted, window)
    counts = jnp.where(fits, wanted, 0)
    refused = (wanted > 0) & ~fits
    if spec.layers > 1:  # As in `admit_tokens`, the barrier lets XLA update the flags without a copy.
        counts, refused = lax.optimization_barrier((counts, refused))
    flags = refused[:, None]  # With every layer flagged, `resume` takes nothing back.
    if may_refuse_mid_pass and spec.layers > 1:
        some_lack_it = (metadata.lengths == lengths[:, None]).any(1) & chunk.valid
        flags &= must_flag(metadata.lengths, lengths[:, None], wanted[:, None]) | ~some_lack_it[:, None]
    metadata = metadata._replace(overflowed=metadata.overflowed | flags)
    return metadata, Admitted(lengths, held.lengths, counts)
