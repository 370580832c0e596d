"""Keeping some of each row's last tokens and closing the gaps, as when a draft tree's branch is accepted."""

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, pages, rows, storage
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


def keep(spec: Spec, state: State, mask: Array) -> State:
    """`mask` `[B, T]` ends at each row's last token, in each layer. A row short of pages is flagged."""
    stored, metadata, tokens = state.storage, state.metadata, mask.shape[1]
    oldest, pool = rows.oldest_of(metadata)[..., None], metadata.pool
    positions = addressing.counting_from(metadata.lengths - tokens, tokens)  # [L, B, T]
    dropped = (~mask & ~metadata.frozen[:, None])[None] & (positions >= 0)
    targets = positions - jnp.cumsum(dropped, axis=-1, dtype=jnp.int32)
    moved = mask[None] & (targets < positions) & (positions >= oldest)

    if pool is not None:  # A page that tokens move into must be the row's own.
        first = jnp.where(moved, targets, metadata.lengths[..., None]).min(-1)
        pool, stored, served = _unshared(spec, pool, stored, first, moved.sum(-1, dtype=jnp.int32), tokens)
        metadata = metadata._replace(pool=pool, overflowed=rows.flagged(metadata, ~served))
        dropped, moved = (marks & served[None, :, None] for marks in (dropped, moved))

    layers = jnp.arange(spec.layers, dtype=jnp.int32)[:, None, None]
    each_row = jnp.arange(len(mask), dtype=jnp.int32)[:, None]
    old, new = (addressing.locate(metadata.table, each_row, at, spec.slots) for at in (positions, targets))
    stored = storage.scatter(stored, layers, new, storage.gather(spec, stored, layers, old), moved)

    if metadata.oldest is not None:  # Dropping a token that a ring has evicted shifts all the live tokens.
        evicted = (dropped & (positions < oldest)).sum(-1, dtype=jnp.int32)
        metadata = metadata._replace(oldest=metadata.oldest - evicted)
    metadata = rows.shorten(spec, metadata, metadata.lengths - dropped.sum(-1, dtype=jnp.int32))
    return state._replace(storage=stored, metadata=metadata)


def _unshared(
    spec: Spec, pool: pages.Pool, stored: Encoded, first: Array, counts: Array, tokens: int
) -> tuple[pages.Pool, Encoded, Array]:
    """Copy-on-write for `counts` `[L, B]` positions from `first` on. Also says which rows found the pages."""

    def one_layer(carry: tuple[pages.Pool, Encoded, Array], run: tuple[Array, Array]) -> tuple[tuple, None]:
        (pool, stored, so_far), (first, counts) = carry, run
        pool, served, copies = pages.extend(pool, first, jnp.where(so_far, counts, 0), tokens, spec.slots)
        return (pool, storage.copy_pages(stored, copies), so_far & served), None

    return lax.scan(one_layer, (pool, stored, jnp.ones_like(counts[0], bool)), (first, counts))[0]
