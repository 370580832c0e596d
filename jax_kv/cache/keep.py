"""Keeping some of each row's last tokens and closing the gaps, as when a draft tree's branch is accepted."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import pages, rows, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, LastStep, State

Move = Callable[[Spec, State, Array], tuple[State, Array]]  # As `move_tokens`.

STAYS = -1  # The target of a token that does not move.


class Refusals(NamedTuple):
    """For each cause, the rows that `keep` flagged and left as they were, bool `[B]`."""

    padding: Array  # The marks cannot be lined up with the row's padded step.
    rope: Array  # Rotated keys would move to positions that they were not rotated for.
    pages: Array  # No page was free for a copy.


def keep(spec: Spec, state: State, marks: Array, step: Chunk, move: Move) -> tuple[State, Refusals]:
    """`marks` `[B, T]` are for the real tokens of `step`, which are each row's last, in each layer."""
    metadata = state.metadata
    tokens = marks.shape[1]
    marks = _align_marks(marks, step)
    oldest = metadata.first_live[..., None]
    positions = pages.count_from(metadata.lengths - tokens, tokens)  # [B, L, T]
    dropped = (~marks & ~metadata.frozen[:, None])[:, None] & (positions >= 0)
    targets = positions - jnp.cumsum(dropped, axis=-1, dtype=jnp.int32)
    shifted = marks[:, None] & (targets < positions)

    padding = _reaches_padding(metadata, dropped) & (step.mask is None)
    rope = _breaks_rotation(metadata, shifted, targets)
    served = step.valid & ~padding & ~rope
    moved = shifted & (positions >= oldest) & served[:, None, None]
    (stored, metadata), found_pages = move(spec, state, jnp.where(moved, targets, STAYS))
    served &= found_pages
    metadata = metadata.flag(~served)
    dropped &= served[:, None, None]

    if metadata.oldest is not None:  # Dropping a token that a ring has evicted shifts all the live tokens.
        evicted = (dropped & (positions < oldest)).sum(-1, dtype=jnp.int32)
        metadata = metadata._replace(oldest=metadata.oldest - evicted)
    metadata = rows.shorten(spec, metadata, metadata.lengths - dropped.sum(-1, dtype=jnp.int32))
    return State(stored, metadata), Refusals(padding, rope, ~found_pages)


def move_tokens(spec: Spec, state: State, targets: Array) -> tuple[State, Array]:
    """Moves each layer's last `T` tokens back to the positions `targets` `[B, L, T]`, which form one run.

    A page that tokens move into must be the row's own. The second result, bool `[B]`, marks the rows that
    found such pages. The other rows' tokens stay.
    """
    stored, metadata = state
    tokens = targets.shape[-1]
    found_pages = jnp.ones_like(targets[:, 0, 0], bool)
    if metadata.pool is not None:
        pool, stored, found_pages = _unshare(spec, metadata.pool, stored, *measure_runs(targets), tokens)
        metadata = metadata._replace(pool=pool)
    each_row, layers, _ = jnp.indices(targets.shape, jnp.int32, sparse=True)
    positions = pages.count_from(metadata.lengths - tokens, tokens)
    old = pages.locate(metadata.table, each_row, positions, spec.slots)
    new = pages.locate(metadata.table, each_row, targets, spec.slots)
    moving = (targets != STAYS) & found_pages[:, None, None]
    stored = storage.scatter(stored, layers, new, storage.gather(spec, stored, layers, old), moving)
    return State(stored, metadata), found_pages


def measure_runs(targets: Array) -> tuple[Array, Array]:
    """The first position that a token moves to, and the number of tokens that move, each int32 `[B, L]`."""
    counts = (targets != STAYS).sum(-1, dtype=jnp.int32)
    return targets.max(-1) + 1 - counts, counts


def _align_marks(marks: Array, step: Chunk) -> Array:
    """The marks of each row's real tokens, moved to the end, after True for the tokens of earlier steps."""
    if step.mask is None:
        return marks
    padding_first = jnp.argsort(step.real, axis=1, stable=True)
    return jnp.take_along_axis(marks | ~step.real, padding_first, axis=1, mode="clip")


def _reaches_padding(metadata: CacheMetadata, dropped: Array) -> Array:
    """The rows that would drop a token by a mark which is not in that token's column of the last step."""
    record = LastStep.of(metadata.last_step)
    tokens = dropped.shape[-1]
    following = jnp.arange(tokens - 1, -1, -1, dtype=jnp.int32)[None]
    misaligned = (following >= record.trailing_real[:, None]) & (following < record.columns[:, None])
    # Marks are meant for the columns of a tree, or of a step of their own width, give or take a draft's root.
    for_columns = (record.tree > 0) | (jnp.abs(record.columns - tokens) <= 1)
    return record.is_current(metadata.lengths) & for_columns & (dropped.any(1) & misaligned).any(1)


def _breaks_rotation(metadata: CacheMetadata, shifted: Array, targets: Array) -> Array:
    """The rows whose rotated keys would move. Only those of a tree were rotated for where they move to."""
    record = LastStep.of(metadata.last_step)
    after_tree = record.is_current(metadata.lengths) & (record.tree > 0)
    within_tree = after_tree[:, None, None] & (targets >= record.start[:, None, None])
    return metadata.rotated & (shifted & ~within_tree).any((1, 2))


def _unshare(
    spec: Spec, pool: pages.Pool, stored: Encoded, first: Array, counts: Array, tokens: int
) -> tuple[pages.Pool, Encoded, Array]:
    """Copy-on-write for `counts` `[B, L]` positions from `first` on. Also says which rows found the pages."""

    def unshare_layer(
        carry: tuple[pages.Pool, Encoded, Array], run: tuple[Array, Array]
    ) -> tuple[tuple, None]:
        pool, stored, so_far = carry
        first, counts = run
        pool, served, copies = pages.extend(pool, first, jnp.where(so_far, counts, 0), tokens, spec.slots)
        return (pool, storage.copy_pages(stored, copies), so_far & served), None

    every_row = jnp.ones_like(counts[:, 0], bool)
    return lax.scan(unshare_layer, (pool, stored, every_row), (first.T, counts.T))[0]
