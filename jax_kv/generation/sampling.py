"""The sampling step of `generate`, `stream` and `rollout`. Every setting is traced, so none recompiles."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv import checks

# (logits [B, vocab], tokens so far [B, max_new_tokens], step) -> logits
LogitsFn = Callable[[Array, Array, Array], Array]


class Sampler(NamedTuple):
    """The settings of one call, with an entry for each row."""

    temperature: Array
    top_k: Array
    top_p: Array
    repetition_penalty: Array
    seeds: Array  # uint32 [B, 2], drawn from the keys. Unlike a key, a seed can go to other hosts' devices.
    streams: Array  # int32 [B], folded into the seed: the row's index if the rows share a key, and else 0.

    @property
    def valid(self) -> Array:
        """bool `[B]`: whether the row's settings are in range, as concrete settings always are."""
        return (
            (self.temperature >= 0)
            & (self.top_k >= 1)
            & ((self.top_p > 0) & (self.top_p <= 1))
            & (self.repetition_penalty > 0)
            & (jnp.isfinite(self.temperature) & jnp.isfinite(self.repetition_penalty))
        )


class History(NamedTuple):
    """What sampling remembers of this call's tokens. A part that nothing reads may be None."""

    seen: Array | None  # bool [B, vocab]: the ids among the row's history, prompt and new tokens
    tokens: Array | None  # int32 [B, max_new_tokens]: the new tokens, then zeros

    def having_seen(self, tokens: Array, mask: Array) -> Self:
        """Adds to `seen` the `[B, T]` tokens that `mask` marks as real."""
        if self.seen is None:
            return self
        ids = jnp.where(mask, tokens, self.seen.shape[1])
        return self._replace(seen=jax.vmap(lambda row, at: row.at[at].set(True, mode="drop"))(self.seen, ids))


class Choice(NamedTuple):
    """One step's outcome for each row."""

    tokens: Array  # int32 [B], 0 unless `taken`
    logprobs: Array  # float32 [B]: the model's, or NaN if the row had no distribution to draw from
    taken: Array  # bool [B]: the row is running, and has a token
    history: History


def choose(
    sampler: Sampler, logits_fn: LogitsFn | None, logits: Array, history: History, step: Array, live: Array
) -> Choice:
    """Picks a token for each `live` row from the model's float32 logits `[B, vocab]`.

    The order is transformers': repetition penalty, `logits_fn`, temperature, top-k, top-p. Logits give no
    distribution if they have any NaN, any +inf, or nothing but -inf.
    """
    scores = logits
    if history.seen is not None:
        scores = penalised(scores, history.seen, sampler.repetition_penalty[:, None])
    if logits_fn is not None:
        assert history.tokens is not None
        scores = lax.stop_gradient(logits_fn(scores, history.tokens, step))

    best = lax.argmax(scores, 1, np.int32)
    samples = sampler.temperature > 0
    tokens = lax.cond(
        samples.any(), lambda: jnp.where(samples, _draw(sampler, scores, step), best), lambda: best
    )
    logprobs = _at(jax.nn.log_softmax(logits), tokens)
    drawable = sampler.valid & jnp.isfinite(_at(scores, best)) & ~jnp.isnan(logprobs)  # argmax finds any NaN.
    taken = live & drawable
    tokens = jnp.where(taken, tokens, 0)

    history = history.having_seen(tokens[:, None], taken[:, None])
    if history.tokens is not None:
        history = history._replace(tokens=with_column(history.tokens, step, tokens))
    return Choice(tokens, checks.fill_nan(logprobs, ~drawable), taken, history)


def penalised(logits: Array, seen: Array, penalty: Array) -> Array:
    """transformers' repetition penalty, on the logits that are marked in `seen`."""
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def with_column(table: Array, column: Array, values: Array) -> Array:
    """`table.at[:, column].set(values)`, in the form that XLA does in place."""
    return lax.dynamic_update_index_in_dim(table, values, column, axis=1)


def _at(table: Array, columns: Array) -> Array:
    return jnp.take_along_axis(table, columns[:, None], axis=1, mode="clip")[:, 0]


def _draw(sampler: Sampler, logits: Array, step: Array) -> Array:
    """A row's random numbers depend on its seed, its stream and the step, not on the other rows."""
    gaps = logits.max(axis=1, keepdims=True) - logits
    scores = -gaps / jnp.where(sampler.temperature > 0, sampler.temperature, 1)[:, None]

    def keep_best(scores: Array, rows: Array, weigh: Callable[[Array], Array], total: Array) -> Array:
        """Top-k if each token weighs 1, or top-p if it weighs its probability, in the marked `rows`."""

        def cut() -> Array:
            kept = _best_until(gaps, weigh(scores), total[:, None])
            return jnp.where(kept | ~rows[:, None], scores, -jnp.inf)

        return lax.cond(rows.any(), cut, lambda: scores)

    def one_each(scores: Array) -> Array:
        return jnp.ones(scores.shape, jnp.int32)

    def draw_row(seed: Array, stream: Array, scores: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), step)
        return jax.random.categorical(jax.random.fold_in(key, stream), scores)

    scores = keep_best(scores, sampler.top_k < logits.shape[1], one_each, sampler.top_k)
    scores = keep_best(scores, sampler.top_p < 1, jax.nn.softmax, sampler.top_p)
    return jax.vmap(draw_row)(sampler.seeds, sampler.streams, scores).astype(jnp.int32)


def _best_until(gaps: Array, weights: Array, total: Array) -> Array:
    """Marks each row's best tokens, just enough for their weights to reach `total`. Ties go to lower ids.

    `gaps` is how far each logit lies below the best. Floats that are not negative order as their bits do,
    so a binary search over 31 bits finds the cut exactly, without sorting the vocabulary.
    """
    ranks = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def weight_before(cut: Array) -> Array:
        return jnp.where(ranks < cut, weights, 0).sum(axis=1, keepdims=True, dtype=weights.dtype)

    def try_bit(cut: Array, bit: Array) -> tuple[Array, None]:
        return jnp.where(weight_before(cut | bit) < total, cut | bit, cut), None

    bits = 1 << jnp.arange(30, -1, -1, dtype=jnp.int32)
    cut, _ = lax.scan(try_bit, jnp.zeros_like(ranks[:, :1]), bits)
    tied = jnp.where(ranks == cut, weights, 0)
    before = weight_before(cut) + (jnp.cumsum(tied, axis=1, dtype=tied.dtype) - tied)
    return (ranks < cut) | ((ranks == cut) & (before < total))
