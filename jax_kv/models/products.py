"""Products with weight matrices, in the forms that XLA's CPU back end runs fastest.

A decode step multiplies a few rows by a large matrix. Left to itself, a CPU first repacks the matrix, or
converts it from bfloat16, and either costs more than the product. Other devices get a plain product.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.layers.attention import dot_general

_FEW_ROWS = 64  # With more, repacking pays for itself.
_BAND = 64  # The rows of a kernel that a CPU multiplies at a time.


def project(x: Array, kernel: Array, dimension_numbers: Any, **options: Any) -> Array:
    """The `dot_general` of a Flax linear layer, whose kernel's leading axes are the last axes of `x`."""
    (_, summed), _ = dimension_numbers
    leading, outputs = x.shape[: -len(summed)], kernel.shape[len(summed) :]
    # An explicit mesh can follow a reshape only one group of axes at a time.
    rows = x.reshape(*leading, -1).reshape(math.prod(leading), -1)
    matrix = kernel.reshape(-1, *outputs).reshape(rows.shape[1], -1)
    if len(rows) <= _FEW_ROWS and len(matrix) % _BAND == 0 and jax.typeof(matrix).sharding.mesh.empty:
        y = lax.platform_dependent(rows, matrix, cpu=_in_bands, default=_plain)
    else:
        y = _plain(rows, matrix)
    dtype = options.get("preferred_element_type", x.dtype)
    return y.astype(dtype).reshape(*leading, -1).reshape(*leading, *outputs)


def against_embedding(x: Array, embedding: Array) -> Array:
    """float32 `[..., vocab]` from `[..., features]`, for a model whose head is its embedding."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= _FEW_ROWS and embedding.dtype == jnp.float32:
        logits = lax.platform_dependent(rows, embedding, cpu=_table_first, default=_transposed)
    else:
        logits = _transposed(rows, embedding)
    return logits.reshape(*x.shape[:-1], -1)


def _plain(rows: Array, matrix: Array) -> Array:
    """Unless it is of two matrices and gives float32, a CPU converts bfloat16 first."""
    return dot_general(rows, matrix, (((1,), (0,)), ((), ())), preferred_element_type=jnp.float32)


def _in_bands(rows: Array, matrix: Array) -> Array:
    """Split-K: each band of the matrix is contiguous and fits the cache, so memory is read in order."""
    operands = rows.reshape(len(rows), -1, _BAND), matrix.reshape(-1, _BAND, matrix.shape[1])
    parts = lax.dot_general(*operands, (((2,), (1,)), ((1,), (0,))), preferred_element_type=jnp.float32)
    # A single row is faster when the sum is kept out of the product.
    return (lax.optimization_barrier(parts) if len(rows) == 1 else parts).sum(0)


def _transposed(left: Array, right: Array) -> Array:
    return dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _table_first(rows: Array, table: Array) -> Array:
    """A CPU repacks the right operand, but reads the left where it lies."""
    return lax.optimization_barrier(_transposed(table, rows)).T
