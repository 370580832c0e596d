"""Checks of arguments. Each error names the argument, what came and what was expected.

Most are named for what they require and return, so that a call reads `checks.size("capacity", capacity)`.
A value that is traced cannot raise. The code that uses it refuses the row instead, with `fill_nan`.
"""

import operator
from collections.abc import Sequence, Sized
from typing import SupportsIndex, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

Values = ArrayLike | Sequence[float] | Sequence[Sequence[float]]  # An array, or a list that makes one.
Shape = tuple[int | str, ...]  # A string names an axis of any size.

INT32_MAX = 2**31 - 1
_KINDS: dict[str, DTypeLike] = {"bool": jnp.bool_, "int": jnp.integer, "float": jnp.floating}
_DTYPES = tuple(np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16))


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_transformation(*trees: object) -> bool:
    """Whether an argument is traced, or the caller runs under `jit`, which traces even a new constant."""
    return is_traced(trees, jax.device_put(0))


def concrete(value: object) -> np.ndarray | None:
    """The value on the host, or None while it is traced."""
    if is_traced(value):
        return None
    if isinstance(value, Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


def on_host(value: object) -> np.ndarray:
    """The value on the host, where it is known not to be traced."""
    return np.asarray(concrete(value))


def fill_nan(floats: Array, where: Array) -> Array:
    """`floats`, with NaN wherever `where` is True. This is how a traced check, which cannot raise, refuses.

    The NaN is made from its bits, and only there: `jax.debug_nans` would report a constant NaN in every call.
    """
    bits = np.array(np.nan, floats.dtype).view(f"uint{8 * floats.dtype.itemsize}")
    nans = jax.lax.bitcast_convert_type(jnp.where(where, bits, np.zeros_like(bits)), floats.dtype)
    return jnp.where(where, nans, floats)


def size(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """A Python integer, as shapes need."""
    if isinstance(value, bool) or is_traced(value) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be a Python int, got {value!r}.")
    if (value := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}.")
    return value


def flags(**values: object) -> None:
    """Requires Python bools. These options decide the program, so they cannot be traced."""
    for name, value in values.items():
        if not isinstance(value, bool):
            hint = " Under jit, make it a static argument." * is_traced(value)
            raise TypeError(f"{name} must be True or False, got {value!r}.{hint}")


def float_dtype(name: str, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None or np.dtype(dtype) not in _DTYPES:
        got = dtype if dtype is None else np.dtype(dtype)
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {got}.")
    return np.dtype(dtype)


def array(name: str, value: object, kinds: str, *shapes: Shape) -> Array:
    """An array of one of the shapes and kinds ("bool", "int", "float").

    A host value stays on the host, as a NumPy array. It counts as an `Array`, which it becomes under `jit`.
    """
    if value is None:
        raise TypeError(f"{name} must be {' or '.join(kinds.split())}, got None.")
    if not isinstance(value, Array):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(value.dtype, _KINDS[kind]) for kind in kinds.split()):
        raise TypeError(f"{name} must be {' or '.join(kinds.split())}, got {value.dtype}.")
    if not any(_fits(value.shape, shape) for shape in shapes):
        expected = " or ".join(_describe(shape) for shape in shapes)
        raise ValueError(f"{name} must be {expected}, got {list(value.shape) or 'a scalar'}.")
    return cast(Array, value)


def integers(
    name: str, value: object, *shapes: Shape, least: int | None = None, below: int | None = None
) -> Array:
    """An int32 array. Its range is checked unless it is traced; larger numbers saturate, never wrap."""
    value = array(name, value, "int", *shapes)
    if (known := concrete(value)) is not None and known.size:
        if least is not None and known.min() < least:
            raise ValueError(f"{name} must be at least {least}, got {known.min()}.")
        if below is not None and known.max() >= below:
            raise ValueError(f"{name} must be below {below}, got {known.max()}.")
    limits = np.iinfo(value.dtype)
    if limits.max > INT32_MAX:
        value = value.clip(max(limits.min, -INT32_MAX), INT32_MAX)
    return value.astype(np.int32)


def floats(name: str, value: object, *shapes: Shape) -> Array:
    """A float32 array."""
    return array(name, value, "float int", *shapes).astype(np.float32)


def number(name: str, value: object, *, positive: bool = False) -> Array:
    """A finite float32 scalar."""
    scalar = floats(name, value, ())
    known = concrete(scalar)
    if known is not None and not (np.isfinite(known) and (known > 0 or not positive)):
        raise ValueError(f"{name} must be a finite{' positive' * positive} number, got {value}.")
    return scalar


def mask(value: object, batch: int | str, tokens: int | str) -> Array:
    """A `[B, T]` mask in the dtype it came in."""
    value = array("mask", value, "bool int float", (batch, tokens))
    known = None if value.dtype == bool else concrete(value)
    if known is not None and (others := known[(known != 0) & (known != 1)]).size:
        raise ValueError(f"mask must hold 1 at real tokens and 0 at padding, got {others[0]}.")
    return value


def valid_mask_rows(mask: Array) -> Array:
    """bool `[B]`: the rows of a mask that hold only 0 and 1. Under `jit` a bad mask cannot raise an error."""
    if mask.dtype == bool:
        return jnp.ones(len(mask), bool)
    return ((mask == 0) | (mask == 1)).all(1)


def token_rows(value: object, kinds: str, *shapes: Shape) -> Array:
    """A `tokens` argument as `array` gives it, with rows of one length and at least one token."""
    if isinstance(value, list | tuple) and len({len(row) for row in value if isinstance(row, Sized)}) > 1:
        raise ValueError("tokens has rows of different lengths. Pad them, and pass mask.")
    value = array("tokens", value, kinds, *shapes)
    if not value.size:
        raise ValueError(f"tokens must hold at least one token, got shape {list(value.shape)}.")
    return value


def in_vocabulary(name: str, ids: np.ndarray, vocab_size: int, real: np.ndarray | None = None) -> None:
    """Refuses an id that the model lacks. With `real`, a bool mask, padding may hold any id."""
    outside = (ids < 0) | (ids >= vocab_size)
    if len(places := np.argwhere(outside if real is None else outside & real)):
        padding = "" if real is None else ", and mark padding with mask"
        raise ValueError(
            f"{name}{places[0].tolist()} is {ids[tuple(places[0])]}, but this model's ids are 0 to "
            f"{vocab_size - 1}. Use its own tokenizer{padding}."
        )


def heads(query: Array, key: Array | ShapeDtypeStruct, names: tuple[str, str] = ("query", "key")) -> None:
    """Requires an equal group of query heads for each key/value head."""
    if 0 in query.shape[2:] or not key.shape[2] or query.shape[2] % key.shape[2]:
        raise ValueError(
            f"{names[0]} has {query.shape[2]} heads and {names[1]} has {key.shape[2]}: the first must be a "
            "multiple of the second. The axes are [batch, tokens, heads, head_dim]."
        )


def same_dtype(expected: np.dtype, whose: str, **arrays: Array) -> None:
    for name, value in arrays.items():
        if value.dtype != expected:
            raise TypeError(
                f"{name} is {value.dtype}, but {whose} is {expected}. Cast it with .astype(jnp.{expected}), "
                f"or make {whose} {value.dtype}."
            )


def _fits(actual: tuple[int, ...], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(want, str) or want == got for got, want in zip(actual, shape, strict=True)
    )


def _describe(shape: Shape) -> str:
    return f"of shape [{', '.join(map(str, shape))}]" if shape else "a scalar"
