"""Checks the sampling settings as callers give them: once for the batch or once for each row."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_kv import checks, sharding
from jax_kv.generation.sampling import Sampler

Setting = ArrayLike | Sequence[ArrayLike | None]  # One number, or one for each row.
Keys = Array | np.ndarray | Sequence[Array]  # One random key, or one for each row.

_MIN_FLOAT = float(np.finfo(np.float32).tiny)
_MAX_FLOAT = float(np.finfo(np.float32).max)


def checked_sampler(
    batch: int,
    temperature: Setting,
    top_k: Setting | None,
    top_p: Setting | None,
    repetition_penalty: Setting | None,
    key: Keys | None,
) -> Sampler:
    """Refuses a setting that is out of range. A traced setting fails `Sampler.valid` instead."""

    def checked_temperature(name: str, value: object) -> float:
        if not 0 <= (number := _real(name, value)) < math.inf:
            raise ValueError(f"{name} is {value}; expected 0 (greedy) or a finite positive number.")
        if number > 0 and key is None:
            raise ValueError(
                f"{name}={value} samples, which needs a key: pass key=jax.random.key(seed), "
                "or temperature=0 for greedy decoding."
            )
        return min(number, _MAX_FLOAT)

    temperatures = _for_each_row("temperature", temperature, batch, checked_temperature, np.float32)
    if key is None and checks.is_traced(temperatures):
        temperatures = checks.fill_nan(temperatures, temperatures > 0)
    return Sampler(
        temperatures,
        _for_each_row("top_k", top_k, batch, _top_k, np.int32),
        _for_each_row("top_p", top_p, batch, _top_p, np.float32),
        _for_each_row("repetition_penalty", repetition_penalty, batch, _penalty, np.float32),
        *_seeds_and_streams(key, batch),
    )


def _for_each_row(name: str, value: Any, batch: int, check: Callable[[str, Any], float], dtype: type) -> Any:
    """An array `[B]`, on the host unless the value is traced."""

    def convert(name: str, value: Any, *shapes: checks.Shape) -> Any:
        if not checks.is_traced(value):
            return dtype(check(name, _to_python(value)))
        return (checks.integers if dtype is np.int32 else checks.floats)(name, value, *shapes)

    if isinstance(value, jax.core.Tracer):
        return jnp.broadcast_to(convert(name, value, (), (batch,)), (batch,))
    value = _to_python(value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return np.full(batch, convert(name, value))
    _check_count(name, len(value), batch)
    entries = [convert(f"{name}[{row}]", entry, ()) for row, entry in enumerate(value)]
    return jnp.stack(entries) if checks.is_traced(entries) else np.array(entries)


def _to_python(value: Any) -> Any:
    return checks.on_host(value).tolist() if isinstance(value, Array | np.ndarray | np.generic) else value


def _check_count(name: str, count: int, batch: int) -> None:
    if count != batch:
        raise ValueError(
            f"{name} has {count} entries but there are {batch} prompts; expected one for the whole batch, "
            "or one for each row."
        )


def _real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected one number for the whole batch, or one for each row.")
    try:
        return float(value)
    except OverflowError:  # An integer of more than 308 digits.
        return math.inf


def _top_k(name: str, value: object) -> int:
    return checks.INT32_MAX if value is None else min(checks.size(name, value), checks.INT32_MAX)


def _top_p(name: str, value: object) -> float:
    if not 0 < (number := 1 if value is None else _real(name, value)) <= 1:
        raise ValueError(f"{name} is {value}; expected above 0 and at most 1, or None to keep every token.")
    return max(number, _MIN_FLOAT)


def _penalty(name: str, value: object) -> float:
    if not 0 < (number := 1 if value is None else _real(name, value)) < math.inf:
        raise ValueError(
            f"{name} is {value}; expected a finite positive number, or None or 1 for no penalty."
        )
    return min(max(number, _MIN_FLOAT), _MAX_FLOAT)


def _seeds_and_streams(key: Any, batch: int) -> tuple[Any, Any]:
    if key is None:  # Greedy decoding draws nothing.
        return np.zeros((batch, 2), np.uint32), np.zeros(batch, np.int32)
    if isinstance(key, list | tuple) and key and all(_key_rank(each) == 0 for each in key):
        seeds = [_seeds(each) for each in key]
        seeds = (jnp if checks.is_traced(seeds) else np).stack(seeds)
    elif isinstance(key, list | tuple) and any(_key_rank(each) == 0 for each in key):
        row = next(row for row, each in enumerate(key) if _key_rank(each) != 0)
        raise TypeError(f"key[{row}] is {key[row]!r}; expected one random key, in a greedy row too.")
    elif _key_rank(key) in (0, 1):
        seeds = _seeds(key)
    else:
        got = f"an array of {key.dtype}{list(key.shape)}" if hasattr(key, "shape") else repr(key)
        raise TypeError(
            f"key is {got}; expected one random key, such as jax.random.key(seed), or one for each row."
        )
    if np.ndim(seeds) == 1:
        rows = (jnp if checks.is_traced(seeds) else np).broadcast_to(seeds, (batch, 2))
        return rows, np.arange(batch, dtype=np.int32)
    _check_count("key", len(seeds), batch)
    return seeds, np.zeros(batch, np.int32)


def _key_rank(key: object) -> int | None:
    """The number of axes of an array of keys, typed or as `PRNGKey` gives them. None for anything else."""
    if not isinstance(key, Array | np.ndarray):
        return None
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim
    is_legacy = key.dtype == np.uint32 and key.shape[-1:] == _legacy_key.eval_shape().shape
    return key.ndim - 1 if is_legacy else None


@jax.jit
def _legacy_key() -> Array:
    return jax.random.PRNGKey(0)


def _seeds(keys: Any) -> Any:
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
