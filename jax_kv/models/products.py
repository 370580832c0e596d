"""Products with weight matrices, in the forms that XLA's CPU back end runs fastest.

A decode step multiplies a few rows by a large matrix. By default XLA on a CPU first repacks the matrix, or
converts it from bfloat16, and either costs more than the product. Other devices get a plain product.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.layer import dot_general

_FEW_ROWS = 64  # With more rows, repacking the matrix pays for itself.
_BAND = 32  # The rows of a kernel that a CPU multiplies at a time.


def adaptable(x: Array, kernel: Array, dimension_numbers: Any, **options: Any) -> Array:
    """A `dot_general` that qwix can intercept.

    qwix recognises a kernel only as the unmodified right operand. On an explicit mesh, its adapters need the
    contracted axes of `x` unsplit.
    """
    summed, _ = dimension_numbers[0]
    sharding = jax.typeof(x).sharding
    if any(sharding.spec[axis] is not None for axis in summed):
        whole = (None if axis in summed else split for axis, split in enumerate(sharding.spec))
        x = jax.reshard(x, sharding.update(spec=jax.P(*whole)))
    return dot_general(x, kernel, dimension_numbers, **options)


def adaptable_outputs_first(x: Array, kernel: Array) -> Array:
    """As `outputs_first`, through `adaptable`."""
    return adaptable(x, kernel, (((x.ndim - 1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def outputs_first(x: Array, kernel: Array) -> Array:
    """float32 `[..., outputs]`, from `[..., inputs]` and a kernel `[outputs, inputs]`."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= _FEW_ROWS and kernel.dtype == jnp.float32:
        y = lax.platform_dependent(rows, kernel, cpu=_kernel_on_the_left, default=_plain_outputs_first)
    else:
        y = _plain_outputs_first(rows, kernel)
    return y.reshape(*x.shape[:-1], -1)


def inputs_first(x: Array, kernel: Array, dimension_numbers: Any, **options: Any) -> Array:
    """The `dot_general` of an `nnx.LinearGeneral`, whose kernel's leading axes are the last axes of `x`."""
    (_, summed), _ = dimension_numbers
    leading = x.shape[: -len(summed)]
    outputs = kernel.shape[len(summed) :]
    # An explicit mesh can follow a reshape only one group of axes at a time.
    rows = x.reshape(*leading, -1).reshape(math.prod(leading), -1)
    matrix = kernel.reshape(-1, *outputs).reshape(rows.shape[1], -1)
    few = len(rows) <= (_FEW_ROWS if matrix.dtype == jnp.float32 else 1)
    unsplit = all(jax.typeof(each).sharding.mesh.empty for each in (rows, matrix))
    if few and unsplit and len(matrix) % _BAND == 0:
        y = lax.platform_dependent(rows, matrix, cpu=_in_bands, default=_plain_inputs_first)
    else:
        y = _plain_inputs_first(rows, matrix)
    return y.astype(x.dtype).reshape(*leading, -1).reshape(*leading, *outputs)


def _kernel_on_the_left(rows: Array, kernel: Array) -> Array:
    """A CPU repacks the right operand, but reads the left where it lies."""
    return lax.optimization_barrier(_in_float32(kernel, rows, 1, 1)).T


def _in_bands(rows: Array, matrix: Array) -> Array:
    """Split-K: each band of rows is contiguous and fits the CPU's cache, so memory is read in order."""
    operands = rows.reshape(len(rows), -1, _BAND).swapaxes(0, 1), matrix.reshape(-1, _BAND, matrix.shape[1])
    return lax.optimization_barrier(jnp.matmul(*operands, preferred_element_type=jnp.float32)).sum(0)


def _plain_outputs_first(rows: Array, kernel: Array) -> Array:
    return _in_float32(rows, kernel, 1, 1)


def _plain_inputs_first(rows: Array, matrix: Array) -> Array:
    return _in_float32(rows, matrix, 1, 0)


def _in_float32(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    """A product of two matrices with a float32 result. In any other form, a CPU converts bfloat16 first."""
    axes = ((left_axis,), (right_axis,)), ((), ())
    return dot_general(left, right, axes, preferred_element_type=jnp.float32)
