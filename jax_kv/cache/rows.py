"""Operations on whole rows, over all layers. A traced argument that is wrong flags its row."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import append, pages, storage
from jax_kv.cache.formats import Encoded, decode
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import Ledger, State


def reset(spec: Spec, ledger: Ledger, rows: Array) -> Ledger:
    ledger = _shorten(spec, ledger, jnp.where(rows, 0, ledger.lengths))
    return ledger._replace(overflowed=ledger.overflowed & ~rows)


def resume(spec: Spec, ledger: Ledger, rows: Array) -> Ledger:
    """Layers that took the tokens of a step before a later one refused them give them back."""
    refused_at = jnp.where(ledger.overflowed, ledger.lengths, 0).max(0)
    lengths = jnp.where(rows & ledger.frozen, jnp.minimum(ledger.lengths, refused_at), ledger.lengths)
    return _shorten(spec, ledger, lengths)._replace(overflowed=ledger.overflowed & ~rows)


def rewind(spec: Spec, ledger: Ledger, n: Array) -> Ledger:
    lengths = jnp.maximum(ledger.lengths - jnp.where(ledger.frozen | (n < 0), 0, n), 0)
    return _shorten(spec, ledger, lengths)._replace(overflowed=_flagged(ledger, n < 0))


def rewind_to_append(spec: Spec, ledger: Ledger, step: tuple[Array, Array, Array]) -> Ledger:
    """Rewinds the rows that can then take their real tokens with that window, and flags the others."""
    n, mask, window = step
    counts = mask.sum(1, dtype=jnp.int32)

    def refuse(n: Array) -> Array:
        rewound = rewind(spec, ledger, n)
        last, wanted = jax.tree.map(lambda array: array[-1], rewound), jnp.where(rewound.frozen, 0, counts)
        plan = append.plan(spec, last, wanted, mask.shape[1], window, jnp.array(True))
        return jnp.where(plan.counts < wanted, -1, n)

    checked = refuse(n)
    if spec.page_size:  # A refused row keeps its pages, so there may be too few for another.
        _, checked = lax.while_loop(
            lambda ns: (ns[0] != ns[1]).any(), lambda ns: (ns[1], refuse(ns[1])), (n, checked)
        )
    return rewind(spec, ledger, checked)


def _flagged(ledger: Ledger, rows: Array) -> Array:
    """A row that is frozen already keeps its flags, which tell `resume` the layer that refused it."""
    return ledger.overflowed | (rows & ~ledger.frozen)


def steps_back(lengths: Array, positions: Array, mask: Array) -> Array:
    """How far to rewind each row so that its real tokens get these positions; negative if they cannot."""
    starts = positions - (jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1)
    start = jnp.where(mask, starts, -1).max(1)
    consecutive = jnp.all(~mask | (starts == start[:, None]), axis=1)
    return jnp.where(mask.any(1), jnp.where(consecutive & (start >= 0), lengths - start, -1), 0)


def _shorten(spec: Spec, ledger: Ledger, lengths: Array) -> Ledger:
    oldest, pool = ledger.oldest, ledger.pool
    if oldest is not None:
        oldest = jnp.minimum(oldest, lengths)
    if pool is not None:
        pool = jax.vmap(lambda pool, lengths: pages.trim(pool, lengths, spec.slots))(pool, lengths)
    return Ledger(lengths, ledger.overflowed, oldest, pool)


def take(spec: Spec, ledger: Ledger, indices: Array) -> Ledger:
    """All that a paged cache needs. Unpaged rows need `take_storage` too."""
    lengths, overflowed, oldest, pool = ledger
    valid = (indices >= 0) & (indices < lengths.shape[1])

    def select(array: Array) -> Array:
        return jnp.take(array, indices, axis=1, mode="clip")

    if pool is not None:
        pool = pool._replace(table=select(pool.table))  # Shortening counts the references afresh.
    ledger = Ledger(select(lengths), select(overflowed) | ~valid, jax.tree.map(select, oldest), pool)
    return _shorten(spec, ledger, jnp.where(valid, ledger.lengths, 0))


def take_storage(stored: Encoded, indices: Array) -> Encoded:
    return jax.tree.map(lambda array: jnp.take(array, indices, axis=0, mode="clip"), stored)


def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    """Returns the state, and which of the other's rows were refused."""
    ledger, theirs = state.ledger, other.ledger
    batch = ledger.lengths.shape[1]
    targets = indices == jnp.arange(batch, dtype=jnp.int32)[:, None]  # [B, rows of the other]
    source, named = jnp.argmax(targets, axis=1), targets.sum(1)

    first = _oldest(theirs)
    if spec.ring:
        first = jnp.maximum(first, theirs.lengths - spec.capacity)
    fits = ((first == 0) & (theirs.lengths <= spec.capacity)) | spec.ring
    lengths, served, pool = theirs.lengths[:, source], (named == 1) & fits[:, source], ledger.pool
    if pool is not None:
        pool, served = jax.vmap(functools.partial(pages.replace, page_size=spec.slots))(pool, served, lengths)
    ledger = Ledger(
        jnp.where(served, lengths, ledger.lengths),
        jnp.where(served, theirs.overflowed[:, source], _flagged(ledger, named > 0)),
        None if ledger.oldest is None else jnp.where(served, first[:, source], ledger.oldest),
        pool,
    )

    copied = (targets & served[..., None]).any(1)  # [L, rows of the other]
    layers = jnp.arange(spec.layers, dtype=jnp.int32)[:, None, None]
    positions = first[..., None] + jnp.arange(min(spec.capacity, other_spec.capacity), dtype=jnp.int32)
    tokens = _tokens(other_spec, other.storage, layers, theirs, positions)
    if (spec.dtype, spec.quantize) != (other_spec.dtype, other_spec.quantize):
        tokens = storage.pack(spec, _decoded(other_spec, tokens))
    else:
        tokens = tokens._replace(data=storage.padded(spec, tokens.data[..., : spec.head_dim]))
    places = storage.locate(spec, None if pool is None else pool.table, indices.clip(0, batch - 1), positions)
    where = copied[..., None] & (positions < theirs.lengths[..., None])
    return State(storage.scatter(state.storage, layers, *places, tokens, where), ledger), ~copied.all(0)


def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    ledger = jax.tree.map(lambda array: array[layer], state.ledger)
    positions = _oldest(ledger)[:, None] + jnp.arange(spec.capacity, dtype=jnp.int32)
    tokens = _decoded(spec, _tokens(spec, state.storage, layer, ledger, positions))
    tokens = jnp.where((positions < ledger.lengths[:, None])[..., None, None, None], tokens, 0)
    tokens = jnp.where((layer >= 0) & (layer < spec.layers), tokens, jnp.nan)
    return tokens[:, :, 0], tokens[:, :, 1]


def _oldest(ledger: Ledger) -> Array:
    return jnp.zeros_like(ledger.lengths) if ledger.oldest is None else ledger.oldest


def _tokens(spec: Spec, stored: Encoded, layers: Array, ledger: Ledger, positions: Array) -> Encoded:
    rows = jnp.arange(ledger.lengths.shape[-1], dtype=jnp.int32)
    table = None if ledger.pool is None else ledger.pool.table
    return storage.gather(stored, layers, *storage.locate(spec, table, rows, positions))


def _decoded(spec: Spec, tokens: Encoded) -> Array:
    return decode(tokens, spec.dtype)[..., : spec.head_dim]
