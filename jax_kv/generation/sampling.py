"""Sampling: the settings as callers give them, and the choice of a token from the logits.

Every setting is an array with an entry for each row, so a new value compiles nothing.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_kv import checks, sharding
from jax_kv.generation.model import AnyArray

Setting = ArrayLike | Sequence[ArrayLike | None]  # One number, or one for each row.
Keys = AnyArray | Sequence[Array]  # One random key, or one for each row.

# (logits, the new tokens so far, step) -> logits
LogitsFn = Callable[
    [Float[Array, "B vocab"], Int[Array, "B max_new_tokens"], Int[Array, ""]], Float[Array, "B vocab"]
]

_MIN_FLOAT = float(np.finfo(np.float32).tiny)
_MAX_FLOAT = float(np.finfo(np.float32).max)


class Sampler(NamedTuple):
    """The settings of one call, with an entry for each row. Each is on the host unless it is traced."""

    temperature: AnyArray
    top_k: AnyArray
    top_p: AnyArray
    repetition_penalty: AnyArray
    seeds: AnyArray  # uint32 [B, 2], drawn from the keys. Unlike a key, it can go to other hosts' devices.
    streams: AnyArray  # int32 [B], folded into the seed: the row's index if the rows share a key, and else 0.

    @property
    def valid(self) -> AnyArray:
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

    best = lax.argmax(scores, 1, np.int32)
    samples = sampler.temperature > 0
    tokens = lax.cond(
        samples.any(), lambda: jnp.where(samples, _sample(sampler, scores, counts), best), lambda: best
    )
    logprobs = _take(jax.nn.log_softmax(logits), tokens)
    drawable = jnp.isfinite(_take(scores, best)) & ~jnp.isnan(logprobs)  # argmax finds any NaN.
    return tokens, logprobs, drawable


def _take(table: Array, columns: Array) -> Array:
    return jnp.take_along_axis(table, columns[:, None], axis=1, mode="clip")[:, 0]


def _sample(sampler: Sampler, logits: Array, counts: AnyArray) -> Array:
    """A row's random numbers depend on its seed, its stream and its count, not on the other rows."""
    gaps = logits.max(axis=1, keepdims=True) - logits
    scores = -gaps / jnp.where(sampler.temperature > 0, sampler.temperature, 1)[:, None]

    def keep_best(scores: Array, rows: AnyArray, weigh: Callable[[Array], Array], total: AnyArray) -> Array:
        """Top-k if each token weighs 1, or top-p if it weighs its probability, in the marked `rows`."""

        def cut() -> Array:
            kept = _mark_best(gaps, weigh(scores), total[:, None])
            return jnp.where(kept | ~rows[:, None], scores, -jnp.inf)

        return lax.cond(rows.any(), cut, lambda: scores)

    def weigh_equally(scores: Array) -> Array:
        return jnp.ones(scores.shape, jnp.int32)

    def sample_row(seed: AnyArray, stream: AnyArray, count: AnyArray, scores: Array) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, count), stream)
        return jax.random.categorical(key, scores)

    scores = keep_best(scores, sampler.top_k < logits.shape[1], weigh_equally, sampler.top_k)
    scores = keep_best(scores, sampler.top_p < 1, jax.nn.softmax, sampler.top_p)
    return jax.vmap(sample_row)(sampler.seeds, sampler.streams, counts, scores).astype(jnp.int32)


def _mark_best(gaps: Array, weights: Array, total: AnyArray) -> Array:
    """Marks each row's best tokens, just enough for their weights to reach `total`. Ties go to lower ids.

    `gaps` is how far each logit lies below the best. Floats that are not negative order as their bits do,
    so a binary search over 31 bits finds the cut exactly, without sorting the vocabulary.
    """
    ranks = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def sum_before(cut: Array) -> Array:
        return jnp.where(ranks < cut, weights, 0).sum(axis=1, keepdims=True, dtype=weights.dtype)

    def try_bit(cut: Array, bit: Array) -> tuple[Array, None]:
        return jnp.where(sum_before(cut | bit) < total, cut | bit, cut), None

    bits = 1 << jnp.arange(30, -1, -1, dtype=jnp.int32)
    cut, _ = lax.scan(try_bit, jnp.zeros_like(ranks[:, :1]), bits)
    tied = jnp.where(ranks == cut, weights, 0)
    before = sum_before(cut) + (jnp.cumsum(tied, axis=1, dtype=tied.dtype) - tied)
    return (ranks < cut) | ((ranks == cut) & (before < total))


def make_sampler(
    temperature: Setting,
    top_k: Setting | None,
    top_p: Setting | None,
    repetition_penalty: Setting | None,
    key: Keys | None,
    batch: int,
) -> Sampler:
    """Refuses a setting that is out of range. A traced setting fails `Sampler.valid` instead."""

    def parse_temperature(name: str, value: object) -> float:
        number = _parse_real(name, value)
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} is {value}; expected 0 (greedy) or a finite positive number.")
        if number > 0 and key is None:
            raise ValueError(
                f"{name}={value} samples, which needs a key: pass key=jax.random.key(seed), "
                "or temperature=0 for greedy decoding."
            )
        return min(number, _MAX_FLOAT)

    temperatures = _parse_rows("temperature", temperature, batch, parse_temperature, np.float32)
    if key is None and isinstance(temperatures, jax.core.Tracer):
        temperatures = checks.fill_nan(temperatures, temperatures > 0)
    return Sampler(
        temperatures,
        _parse_rows("top_k", top_k, batch, _parse_top_k, np.int32),
        _parse_rows("top_p", top_p, batch, _parse_top_p, np.float32),
        _parse_rows("repetition_penalty", repetition_penalty, batch, _parse_penalty, np.float32),
        *_parse_keys(key, batch),
    )


def _parse_rows(
    name: str, value: object, batch: int, parse: Callable[[str, object], float], dtype: type
) -> AnyArray:
    """An array `[B]`, on the host unless the value is traced."""

    def convert(name: str, value: object, *shapes: checks.Shape) -> AnyArray:
        if not isinstance(value, jax.core.Tracer):
            return dtype(parse(name, _to_python(value)))
        return (checks.integers if dtype is np.int32 else checks.floats)(name, value, *shapes)

    if isinstance(value, jax.core.Tracer):
        return jnp.broadcast_to(convert(name, value, (), (batch,)), (batch,))
    value = _to_python(value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return np.full(batch, convert(name, value))
    _check_count(name, len(value), batch)
    return _stack([convert(f"{name}[{row}]", entry, ()) for row, entry in enumerate(value)])


def _stack(rows: list[AnyArray]) -> AnyArray:
    return jnp.stack(rows) if checks.is_traced(rows) else np.array(rows)


def _to_python(value: object) -> object:
    return checks.on_host(value).tolist() if isinstance(value, Array | np.ndarray | np.generic) else value


def _check_count(name: str, count: int, batch: int) -> None:
    if count != batch:
        raise ValueError(
            f"{name} has {count} entries but there are {batch} prompts; expected one for the whole batch, "
            "or one for each row."
        )


def _parse_real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected one number for the whole batch, or one for each row.")
    try:
        return float(value)
    except OverflowError:  # An integer of more than 308 digits.
        return math.inf


def _parse_top_k(name: str, value: object) -> int:
    return checks.INT32_MAX if value is None else min(checks.size(name, value), checks.INT32_MAX)


def _parse_top_p(name: str, value: object) -> float:
    number = 1 if value is None else _parse_real(name, value)
    if not 0 < number <= 1:
        raise ValueError(f"{name} is {value}; expected above 0 and at most 1, or None to keep every token.")
    return max(number, _MIN_FLOAT)


def _parse_penalty(name: str, value: object) -> float:
    number = 1 if value is None else _parse_real(name, value)
    if not 0 < number < math.inf:
        raise ValueError(
            f"{name} is {value}; expected a finite positive number, or None or 1 for no penalty."
        )
    return min(max(number, _MIN_FLOAT), _MAX_FLOAT)


def _parse_keys(key: Keys | None, batch: int) -> tuple[AnyArray, AnyArray]:
    """Gives `Sampler.seeds` and `Sampler.streams`."""
    if key is None:  # Greedy decoding draws nothing.
        return np.zeros((batch, 2), np.uint32), np.zeros(batch, np.int32)
    if isinstance(key, list | tuple) and key and all(_count_key_axes(each) == 0 for each in key):
        seeds = _stack([_seeds_of(each) for each in key])
    elif isinstance(key, list | tuple) and any(_count_key_axes(each) == 0 for each in key):
        row = next(row for row, each in enumerate(key) if _count_key_axes(each) != 0)
        raise TypeError(f"key[{row}] is {key[row]!r}; expected one random key, in a greedy row too.")
    elif isinstance(key, Array | np.ndarray) and _count_key_axes(key) in (0, 1):
        seeds = _seeds_of(key)
    else:
        got = (
            f"an array of {key.dtype}{list(key.shape)}" if isinstance(key, Array | np.ndarray) else repr(key)
        )
        raise TypeError(
            f"key is {got}; expected one random key, such as jax.random.key(seed), or one for each row."
        )
    if np.ndim(seeds) == 1:
        rows = (jnp if checks.is_traced(seeds) else np).broadcast_to(seeds, (batch, 2))
        return rows, np.arange(batch, dtype=np.int32)
    _check_count("key", len(seeds), batch)
    return seeds, np.zeros(batch, np.int32)


def _count_key_axes(key: object) -> int | None:
    """The number of axes of an array of keys, typed or as `PRNGKey` gives them. None for anything else."""
    if not isinstance(key, Array | np.ndarray):
        return None
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim
    is_legacy = key.dtype == np.uint32 and key.shape[-1:] == _make_legacy_key.eval_shape().shape
    return key.ndim - 1 if is_legacy else None


@jax.jit
def _make_legacy_key() -> Array:
    return jax.random.PRNGKey(0)


def _seeds_of(keys: AnyArray) -> AnyArray:
    seeds = _draw_seeds(jax.device_put(keys) if isinstance(keys, np.ndarray) else keys)
    return seeds if checks.is_traced(seeds) else checks.on_host(seeds)


@jax.jit
def _draw_seeds(keys: Array) -> Array:
    def draw(key: Array) -> Array:
        return jax.random.bits(key, (2,), jnp.uint32)

    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        keys = jax.random.wrap_key_data(keys)
    if not keys.ndim:
        return draw(keys)
    if jax.random.key_impl(keys) == "threefry2x32":
        return jax.vmap(draw)(keys)
    # Under vmap an "rbg" key draws every row's numbers from the first key.
    return lax.map(draw, sharding.reshard(keys, jax.P()))
