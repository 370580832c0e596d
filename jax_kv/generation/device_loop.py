"""`rollout`'s program: a chunked prefill, then a `while_loop` of decode steps. Its arguments are checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import checks, sharding
from jax_kv.cache.stepping import lengths_between_steps
from jax_kv.generation import sampling
from jax_kv.generation.logits_fn import Binder
from jax_kv.generation.model import Structure
from jax_kv.generation.request import PREFILL_CHUNK
from jax_kv.generation.sampling import Choice, History, Sampler

Forward = Callable[[list, Array, Array], tuple[Array, Array, list]]  # `Structure.forward`, given its weights.


class Inputs(NamedTuple):
    """The arrays of a request."""

    tokens: Array  # int32 [B, T]
    mask: Array  # bool [B, T]
    sampler: Sampler
    stops: Array  # bool [vocab]
    history: Array | None  # int32 [B, S]: the ids that the cache holds, padded with -1


class _Carry(NamedTuple):
    step: Array
    live: Array  # bool [B]: the row has not finished
    refused: Array  # bool [B]: the cache or the model's context had no room for the row
    stored: Array  # int32 [B]: the tokens of this call that the cache holds
    lengths: Array  # int32 [B]: as in `Rollout`
    logprobs: Array
    history: History
    logits: Array
    buffers: list


def run(
    structure: Structure,
    bind: Binder | None,
    budget: int,
    max_length: int | None,
    weights: list,
    buffers: list,
    inputs: Inputs,
    arrays: list,
) -> tuple[tuple[Array, Array, Array], list]:
    """Gives the tokens, logprobs and lengths, and the cache's buffers.

    `budget` is `max_new_tokens`. `bind(arrays)` is `logits_fn`.
    """
    tokens, mask, sampler, stops, cached_ids = inputs
    batch = len(tokens)
    vocab_size = len(stops)
    rows = sharding.row_split_of(tokens)

    def forward(buffers: list, *step: Array) -> tuple[Array, Array, list]:
        # On an explicit mesh the model always gets its tokens split as the caller split the prompts.
        return jitted_forward(structure)(weights, buffers, *(sharding.reshard(each, rows) for each in step))

    old_lengths = list(map(lengths_between_steps, structure.caches(buffers)))
    context = checks.INT32_MAX if max_length is None else min(max_length, checks.INT32_MAX)
    held = functools.reduce(jnp.maximum, old_lengths)
    room = context - held

    sizes = mask.sum(axis=1, dtype=jnp.int32)
    refused = (sizes > room) | (mask & ((tokens < 0) | (tokens >= vocab_size))).any(axis=1)
    mask &= ~refused[:, None]
    tokens = jnp.where(mask, tokens, 0)
    state_before = structure.select_state(buffers)
    logits, buffers = _prefill(forward, buffers, tokens, mask, vocab_size, weights)
    for kv_cache, before in zip(structure.caches(buffers), old_lengths, strict=True):
        stored_padding = lengths_between_steps(kv_cache) > before + sizes
        refused |= kv_cache.overflowed | stored_padding
    buffers = structure.revert_state(buffers, state_before, refused)

    def start_history(tokens: Array, mask: Array, cached_ids: Array | None) -> History:
        history = History(jnp.zeros((batch, vocab_size), bool), jnp.zeros((batch, budget), jnp.int32))
        if cached_ids is not None:
            history = history.having_seen(cached_ids, cached_ids >= 0)
        return history.having_seen(tokens, mask)

    def check_history(penalty: Array, held: Array, cached_ids: Array | None) -> Array:
        """Gives the penalty, or NaN to fail a row whose history would have been refused outside `jit`."""
        if cached_ids is None:
            wrong = (held > 0) & (penalty != 1)
        else:
            wrong = ((cached_ids < -1) | (cached_ids >= vocab_size)).any(axis=1)
            wrong |= (cached_ids >= 0).sum(axis=1, dtype=jnp.int32) > held
        return checks.fill_nan(penalty, wrong)

    penalty = sharding.auto_partition(check_history, sharding.row_split_of(logits))(
        sampler.repetition_penalty, held, cached_ids
    )
    sampler = sampler._replace(repetition_penalty=penalty)

    def choose(sampler: Sampler, arrays: list, stops: Array, *state: Any) -> tuple[Choice, Array]:
        choice = sampling.choose(sampler, None if bind is None else bind(arrays), *state)
        return choice, stops[choice.tokens]

    def decode(carry: _Carry) -> _Carry:
        step = carry.step
        live = carry.live
        logits = carry.logits
        choice, stopped = sharding.auto_partition(choose, sharding.row_split_of(logits))(
            sampler, arrays, stops, logits, carry.history, step, live
        )
        fed = choice.taken & (carry.stored < room)
        logits, overflowed, buffers = forward(carry.buffers, choice.tokens[:, None], fed[:, None])
        kept = fed & ~overflowed
        logprobs = checks.fill_nan(jnp.where(kept, choice.logprobs, 0), live & ~kept)
        return _Carry(
            step=step + 1,
            live=kept & ~stopped,
            refused=carry.refused | (choice.taken & ~kept),
            stored=carry.stored + kept.astype(jnp.int32),
            lengths=carry.lengths + live.astype(jnp.int32),
            logprobs=sharding.auto_partition(sampling.with_column, sharding.row_split_of(logits))(
                carry.logprobs, step, logprobs
            ),
            history=choice.history,
            logits=logits,
            buffers=buffers,
        )

    carry = _Carry(
        step=jnp.int32(0),
        live=jnp.ones(batch, bool),
        refused=refused,
        stored=jnp.where(refused, 0, sizes),
        lengths=jnp.zeros(batch, jnp.int32),
        logprobs=jnp.zeros((batch, budget), jnp.float32),
        history=sharding.auto_partition(start_history, sharding.row_split_of(logits))(
            tokens, mask, cached_ids
        ),
        logits=checks.fill_nan(logits, refused[:, None]),
        buffers=buffers,
    )
    if budget:
        carry = sharding.cast_first_carry(decode, carry, (weights, inputs, arrays))
        carry = lax.while_loop(lambda carry: (carry.step < budget) & carry.live.any(), decode, carry)
    assert carry.history.tokens is not None
    # If one layer refused a token, the layers that stored it are rewound to match.
    buffers = structure.restore(
        carry.buffers, [before + carry.stored for before in old_lengths], carry.refused
    )
    return (carry.history.tokens, carry.logprobs, carry.lengths), buffers


@functools.lru_cache(maxsize=256)
def jitted_forward(structure: Structure) -> Any:
    """One jitted function for each structure, so that the model is traced once for each shape."""
    return jax.jit(structure.forward)


def _prefill(
    forward: Forward, buffers: list, tokens: Array, mask: Array, vocab_size: int, weights: list
) -> tuple[Array, list]:
    """Stores the prompts. Gives the logits after each row's last real token, or NaN if it has none."""
    batch, count = tokens.shape
    chunks = -(-count // PREFILL_CHUNK)
    width = -(-count // chunks)

    def read(carry: tuple[Array, list], tokens: Array, mask: Array) -> tuple[Array, list]:
        logits, _, buffers = forward(carry[1], tokens, mask)
        return jnp.where(mask.any(axis=1, keepdims=True), logits, carry[0]), buffers

    def in_chunks(tokens: Array, mask: Array) -> list[Array]:
        padding = (0, 0), (chunks * width - count, 0)
        return [jnp.pad(array, padding).reshape(batch, chunks, width) for array in (tokens, mask)]

    empty = ~mask.any(axis=1, keepdims=True)
    start = checks.fill_nan(jnp.zeros((batch, vocab_size), jnp.float32), empty), buffers
    if chunks == 1:
        return read(start, tokens, mask)
    tokens, mask = (
        array.swapaxes(0, 1)
        for array in sharding.auto_partition(in_chunks, sharding.row_split_of(tokens))(tokens, mask)
    )
    start = sharding.cast_first_carry(
        lambda carry: read(carry, tokens[0], mask[0]), start, (weights, tokens, mask)
    )
    return lax.scan(lambda carry, chunk: (read(carry, *chunk), None), start, (tokens, mask))[0]
