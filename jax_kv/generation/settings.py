"""The sampling settings as callers give them, their checks, and the method that they call for.

Every setting is an array with an entry for each row, so a new value compiles nothing unless it changes the
`Method`.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jax_kv import checks, sharding
from jax_kv.generation.model import AnyArray

Setting = ArrayLike | Sequence[ArrayLike | None]  # One number, or one for each row.
Keys = AnyArray | Sequence[Array]  # One random key, or one for each row.

MIN_FLOAT = float(np.finfo(np.float32).tiny)
_MAX_FLOAT = float(np.finfo(np.float32).max)
_SHORTLISTS = (128, 1024)  # What a `top_k` is rounded up to. On a GPU, XLA needs no sort for the first.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Method:
    """The work that the settings may need. It is static, so that the device never has to branch.

    It decides only the cost: every method that can serve a row gives it the same token, up to rounding.
    """

    samples: bool = False  # Otherwise every row is greedy.
    shortlist: int = 0  # If not 0, both filters work on this many best tokens of each row.
    searches_top_k: bool = False
    searches_top_p: bool = False


class Sampler(NamedTuple):
    """The settings of one call, with an entry for each row. Each is on the host unless it is traced."""

    temperature: AnyArray
    top_k: AnyArray
    top_p: AnyArray
    repetition_penalty: AnyArray
    method: Method
    # uint32 [B, 2], drawn from the keys. Unlike a key, it can go to other hosts' devices. Greedy has none.
    seeds: AnyArray | None = None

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


def make_sampler(
    temperature: Setting,
    top_k: Setting | None,
    top_p: Setting | None,
    repetition_penalty: Setting | None,
    key: Keys | None,
    batch: int,
    *,
    seeded: bool = True,
) -> Sampler:
    """Refuses a setting that is out of range. A traced setting fails `Sampler.valid` instead.

    With `seeded=False` the caller uses `add_seeds` later, inside its own program.
    """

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
    top_ks = _parse_rows("top_k", top_k, batch, _parse_top_k, np.int32)
    top_ps = _parse_rows("top_p", top_p, batch, _parse_top_p, np.float32)
    penalties = _parse_rows("repetition_penalty", repetition_penalty, batch, _parse_penalty, np.float32)
    if key is None:
        return Sampler(temperatures, top_ks, top_ps, penalties, Method())
    _check_keys(key, batch)
    sampler = Sampler(temperatures, top_ks, top_ps, penalties, _choose_method(temperatures, top_ks, top_ps))
    return add_seeds(sampler, key) if seeded else sampler


def _choose_method(temperature: AnyArray, top_k: AnyArray, top_p: AnyArray) -> Method:
    """The cheapest method that serves every row. A traced setting may turn out to have any value."""
    sampling = np.ones(len(temperature), bool) if checks.is_traced(temperature) else temperature > 0
    if not sampling.any():
        return Method()
    if not checks.is_traced(top_k):
        for length in _SHORTLISTS:
            if top_k[sampling].max() <= length:
                return Method(samples=True, shortlist=length)
    return Method(
        samples=True,
        searches_top_k=checks.is_traced(top_k) or bool(top_k[sampling].min() < checks.INT32_MAX),
        searches_top_p=checks.is_traced(top_p) or bool(top_p[sampling].min() < 1),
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
            f"{name} has {count} entries but there are {batch} rows; expected one for the whole batch, "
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
    return max(number, MIN_FLOAT)


def _parse_penalty(name: str, value: object) -> float:
    number = 1 if value is None else _parse_real(name, value)
    if not 0 < number < math.inf:
        raise ValueError(
            f"{name} is {value}; expected a finite positive number, or None or 1 for no penalty."
        )
    return min(max(number, MIN_FLOAT), _MAX_FLOAT)


def _check_keys(key: Keys, batch: int) -> None:
    if isinstance(key, list | tuple) and any(_count_key_axes(each) == 0 for each in key):
        for row, each in enumerate(key):
            if _count_key_axes(each) != 0:
                raise TypeError(f"key[{row}] is {each!r}; expected one random key, in a greedy row too.")
    elif _count_key_axes(key) not in (0, 1):
        got = (
            f"an array of {key.dtype}{list(key.shape)}" if isinstance(key, Array | np.ndarray) else repr(key)
        )
        raise TypeError(
            f"key is {got}; expected one random key, such as jax.random.key(seed), or one for each row."
        )
    if _count_key_axes(key) != 0:
        _check_count("key", len(key), batch)


def add_seeds(sampler: Sampler, key: Keys | None) -> Sampler:
    """Draws the seeds from the key that `make_sampler` checked. They come to the host unless traced."""
    if key is None or not sampler.method.samples:
        return sampler
    seeds = _stack([_seeds_of(each) for each in key]) if isinstance(key, Sequence) else _seeds_of(key)
    if seeds.ndim == 1:  # The rows share a key, so each adds its index to the seed's second word.
        seeds = seeds[None] + np.outer(np.arange(len(sampler.temperature)), [0, 1]).astype(np.uint32)
    return sampler._replace(seeds=seeds)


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
