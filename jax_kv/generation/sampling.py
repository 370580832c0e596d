"""The choice of a token from the logits, with no branch or loop on an accelerator.

A draw is a race: each entrant gets an exponential waiting time, divided by its weight, and the earliest wins.
Blocks of the vocabulary race first, and then the tokens of the winning block, so a row needs only about
`2 * sqrt(vocab)` random numbers. Unlike a search of cumulative sums, a race never adds a rare token's weight
to a large one and looks for the difference, so rounding neither hides that token nor favours it.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_kv.generation import filters
from jax_kv.generation.model import AnyArray
from jax_kv.generation.settings import Sampler

# (logits, the new tokens so far, step) -> logits
LogitsFn = Callable[
    [Float[Array, "B vocab"], Int[Array, "B max_new_tokens"], Int[Array, ""]], Float[Array, "B vocab"]
]

NO_TOKEN = -1


class History(NamedTuple):
    """What sampling remembers of this call's tokens. A part that nothing reads may be None."""

    seen: AnyArray | None = None  # bool [B, vocab]: the ids among the row's history, prompt and new tokens
    tokens: AnyArray | None = None  # int32 [B, max_new_tokens]: the new tokens, then zeros

    def add(self, tokens: Array, mask: Array, counts: AnyArray) -> Self:
        """Notes a new token in each row that `mask` marks. `counts` is how many came before it."""
        seen = None if self.seen is None else mark_seen(self.seen, tokens[:, None], mask[:, None])
        table = None if self.tokens is None else write_column(self.tokens, tokens, counts)
        return self._replace(seen=seen, tokens=table)


def mark_seen(seen: AnyArray, tokens: AnyArray, mask: AnyArray) -> Array:
    """Adds to `History.seen` the `[B, T]` tokens that `mask` marks as real."""
    ids = jnp.where(mask, tokens, seen.shape[1])
    return jax.vmap(lambda row, at: row.at[at].set(True, mode="drop"))(seen, ids)


def write_column(table: AnyArray, values: Array, counts: AnyArray) -> Array:
    """Writes this step's column of a table of new tokens, in the form that XLA does in place."""
    return lax.dynamic_update_index_in_dim(table, values, _step_of(counts), axis=1)


def _step_of(counts: AnyArray) -> Array:
    """The column of a table of new tokens, whose rows began together. A row that has ended lags behind."""
    return jnp.max(counts, initial=0)


def choose(
    sampler: Sampler, logits_fn: LogitsFn | None, logits: Array, history: History, counts: AnyArray
) -> tuple[Array, Array, Array]:
    """Picks a token for each row, which has `counts` new ones, from the model's float32 logits `[B, vocab]`.

    The order is transformers': repetition penalty, `logits_fn`, temperature, top-k, top-p.

    Returns:
      The tokens, the model's logprobs of them, and which rows had a distribution to draw from. Logits give
      none if they have any NaN, any +inf, or nothing but -inf.
    """
    scores = logits
    if history.seen is not None:
        penalty = sampler.repetition_penalty[:, None]
        scores = jnp.where(history.seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if logits_fn is not None:
        assert isinstance(history.tokens, Array)
        scores = lax.stop_gradient(logits_fn(scores, history.tokens, _step_of(counts)))

    tokens = pick_tokens(sampler, scores, counts)
    logprobs = _take(jax.nn.log_softmax(logits), tokens)
    return tokens, logprobs, (tokens != NO_TOKEN) & ~jnp.isnan(logprobs)


def pick_tokens(sampler: Sampler, logits: Float[Array, "B vocab"], counts: AnyArray) -> Int[Array, " B"]:
    """Applies the temperature and the filters, and draws. A row with no distribution gets `NO_TOKEN`."""
    # XLA could compute the logits again for each use and round them differently, so that none is the best.
    logits = lax.optimization_barrier(logits).astype(jnp.float32)
    if sampler.seeds is None:
        best = lax.argmax(logits, 1, np.int32)  # This finds any NaN.
        return jnp.where(jnp.isfinite(_take(logits, best)), best, NO_TOKEN)

    batch, vocab_size = logits.shape
    width = 1 << (vocab_size.bit_length() // 2)
    blocks = -(-vocab_size // width)
    gaps, cut = filters.find_cut(sampler, logits)
    gaps = jnp.pad(gaps, ((0, 0), (0, blocks * width - vocab_size)), constant_values=np.inf)
    gaps = gaps.reshape(batch, blocks, width)
    block_weights, block_ties = filters.weigh_groups(sampler, gaps, cut)
    times = jax.vmap(lambda seed, count: _draw_times(seed, count, blocks + width))(sampler.seeds, counts)

    def race(weights: Array, times: Array) -> Array:
        # In a greedy row only the best tokens have any weight, and the first of them wins.
        speeds = jnp.where(sampler.temperature[:, None] > 0, weights / times, jnp.sign(weights))
        return lax.argmax(speeds, 1, np.int32)

    block = race(block_weights, times[:, :blocks])
    if cut is not None:
        cut = cut._replace(ties=_take(block_ties, block)[:, None])
    weights, _ = filters.weigh_groups(sampler, _take(gaps, block)[:, :, None], cut)
    tokens = block * width + race(weights, times[:, blocks:])
    # Logits with no distribution leave NaN among the weights, and a block with NaN wins its race.
    return jnp.where(_take(block_weights, block) > 0, tokens, NO_TOKEN)


def _take(table: Array, columns: Array) -> Array:
    """`table[b, columns[b]]` for each row."""
    return jax.vmap(lambda row, column: jnp.take(row, column, axis=0, mode="clip"))(table, columns)


def _draw_times(seed: AnyArray, count: AnyArray, size: int) -> Array:
    """One row's exponential waiting times, which depend on its seed and its count, not on the other rows.

    A rare token wins by a very short time. `jax.random.exponential` has none between 0 and 2**-23, so these
    are made from 64 bits, and go down to 2**-65. None is 0 or infinite.
    """
    # Threefry's streams are independent even for consecutive keys, so the count needs no hash of its own.
    words = jnp.asarray(count, jnp.uint32) * np.array([1, 0], np.uint32) + seed
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    high, low = jax.random.bits(key, (2, size), jnp.uint32).astype(jnp.float32)
    uniform = high * 2.0**-32 + (low + 0.5) * 2.0**-64
    return -jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24))
