"""Choosing tokens from logits on the device, with every setting traced so that none recompiles."""

import math
import numbers
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_kv import checks

_ALL_TOKENS = checks.INT32_MAX


class Sampler(NamedTuple):
    """The settings of one call, as a pytree."""

    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike
    seed: ArrayLike  # uint32 [2], drawn from the key: unlike a key, it can be put on other hosts' devices.

    @classmethod
    def create(
        cls, temperature: float, top_k: int | None, top_p: float | None, key: jax.Array | None
    ) -> Self:
        """Checks the settings as `generate` takes them."""
        if not 0 <= _real("temperature", temperature) < math.inf:
            raise ValueError(
                f"temperature is {temperature}; expected 0 (greedy) or a finite positive number."
            )
        if top_p is not None and not 0 < _real("top_p", top_p) <= 1:
            raise ValueError(
                f"top_p is {top_p}; expected above 0 and at most 1, or None to keep every token."
            )
        if temperature > 0 and key is None:
            raise ValueError(
                f"temperature={temperature} samples, which needs a key: pass key=jax.random.key(seed), "
                "or temperature=0 for greedy decoding."
            )
        float32 = np.finfo(np.float32)
        return cls(
            temperature=np.float32(min(float(temperature), float(float32.max))),
            top_k=np.int32(_ALL_TOKENS if top_k is None else min(checks.size("top_k", top_k), _ALL_TOKENS)),
            top_p=np.float32(1 if top_p is None else max(float(top_p), float(float32.tiny))),
            seed=np.asarray(jax.random.bits(_typed_key(key), (2,), jnp.uint32)),
        )

    def choose(self, logits: jax.Array, step: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Gives int32 tokens `[B]` and the model's logprobs of them, from float32 logits `[B, vocab]`.

        A row's random numbers depend on the key, the step and its index, not on the other rows. The logprob
        is NaN where the logits are no distribution: any NaN, any +inf, or nothing but -inf.
        """
        tokens = lax.cond(
            jnp.asarray(self.temperature) > 0,
            lambda: self._draw(logits, step),
            lambda: lax.argmax(logits, 1, np.int32),
        )
        return tokens, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]

    def _draw(self, logits: jax.Array, step: ArrayLike) -> jax.Array:
        batch, vocab = logits.shape
        gaps = logits.max(axis=1, keepdims=True) - logits
        scores = -gaps / self.temperature

        def top_k(scores: jax.Array) -> jax.Array:
            return jnp.where(_best_until(gaps, jnp.ones(gaps.shape, jnp.int32), self.top_k), scores, -jnp.inf)

        def top_p(scores: jax.Array) -> jax.Array:
            return jnp.where(_best_until(gaps, jax.nn.softmax(scores), self.top_p), scores, -jnp.inf)

        scores = lax.cond(jnp.asarray(self.top_k) < vocab, top_k, lambda same: same, scores)
        scores = lax.cond(jnp.asarray(self.top_p) < 1, top_p, lambda same: same, scores)
        key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32"), step)
        keys = jax.vmap(lambda row: jax.random.fold_in(key, row))(jnp.arange(batch, dtype=jnp.int32))
        return jax.vmap(jax.random.categorical)(keys, scores).astype(jnp.int32)


def _best_until(gaps: jax.Array, weights: jax.Array, target: ArrayLike) -> jax.Array:
    """Marks each row's best tokens, just enough for their weights to reach `target`. Ties go to lower ids.

    `gaps` is how far each logit lies below the best. Floats that are not negative order as their bits do,
    so 31 masked sums find the cut exactly, without sorting the vocabulary.
    """
    ranks = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def weight_before(cut: jax.Array) -> jax.Array:
        return jnp.where(ranks < cut, weights, 0).sum(axis=1, keepdims=True, dtype=weights.dtype)

    def try_bit(cut: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(weight_before(cut | bit) < target, cut | bit, cut), None

    bits = 1 << jnp.arange(30, -1, -1, dtype=jnp.int32)
    cut, _ = lax.scan(try_bit, jnp.zeros_like(ranks[:, :1]), bits)
    tied = jnp.where(ranks == cut, weights, 0)
    before = weight_before(cut) + (jnp.cumsum(tied, axis=1, dtype=tied.dtype) - tied)
    return (ranks < cut) | ((ranks == cut) & (before < target))


def _real(name: str, value: object) -> float:
    is_scalar_array = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0
    if not (isinstance(value, numbers.Real) or is_scalar_array) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected one number for the whole batch.")
    return float(np.asarray(value))


def _typed_key(key: object) -> jax.Array:
    if key is None:
        return jax.random.key(0)  # Greedy decoding draws nothing.
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(jnp.asarray(key))
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
        return key
    came = (
        f"an array of {key.dtype}{list(key.shape)}" if isinstance(key, jax.Array | np.ndarray) else repr(key)
    )
    raise TypeError(f"key is {came}; expected one random key, such as jax.random.key(seed).")
