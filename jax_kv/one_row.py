"""Running one row as two, in a program that is compiled for an NVIDIA GPU.

XLA treats a single row as a vector. It turns a product with fewer than ten million weights into a multiply
and a sum, between which it may store an array as large as the weights, and it takes two launches for a norm.
Given two rows, it multiplies by the query, key and value weights in one launch, and takes one for a norm.

A primitive holds the function until the program is lowered. Other platforms, derivatives and `vmap` get the
function as it stands.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_kv.derivatives import jvp_of_nonzero

Doubling = Callable[[Array], Array]  # Puts a new axis of two before the others, with the row at index 0.


def repeat_row(row: Array) -> Array:
    """For a product, which reads the row twice with no launch to copy it."""
    return lax.broadcast(row, (2,))


def add_zero_row(row: Array) -> Array:
    """For a norm, where XLA would see that two equal rows need only be computed once."""
    rows = repeat_row(row)
    return jnp.where(lax.broadcasted_iota(jnp.int32, (2, *[1] * row.ndim), 0) == 0, rows, 0)


def run_as_two_rows(function: Callable[..., Array], double: Doubling, row: Array, *weights: Array) -> Array:
    """`function(row, *weights)`. It must have no side effect, and close over no traced array."""
    return _one_row.bind(row, *weights, jaxpr=jax.make_jaxpr(function)(row, *weights), double=double)


def _evaluate(*arrays: Array, jaxpr: ClosedJaxpr, double: Doubling | None = None) -> Array:
    (result,) = jaxpr_as_fun(jaxpr)(*arrays)
    return result


def _evaluate_doubled(row: Array, *weights: Array, jaxpr: ClosedJaxpr, double: Doubling) -> Array:
    return jax.vmap(lambda each: _evaluate(each, *weights, jaxpr=jaxpr))(double(row))[0]


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], jaxpr: ClosedJaxpr, double: Doubling
) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr), tuple(axes))(*arrays), 0


def _differentiate(
    arrays: Sequence[Array], tangents: Sequence[Array | ad.Zero], jaxpr: ClosedJaxpr, double: Doubling
) -> tuple[Array, Array]:
    symbolic = (SymbolicZero(each.aval) if isinstance(each, ad.Zero) else each for each in tangents)
    return jvp_of_nonzero(functools.partial(_evaluate, jaxpr=jaxpr), tuple(arrays), tuple(symbolic))


_one_row = Primitive("jax_kv_one_row")
_one_row.def_impl(_evaluate)
_one_row.def_abstract_eval(lambda *_, jaxpr, double: jaxpr.out_avals[0])
batching.primitive_batchers[_one_row] = _batch
ad.primitive_jvps[_one_row] = _differentiate
mlir.register_lowering(_one_row, mlir.lower_fun(_evaluate, multiple_results=False))
mlir.register_lowering(_one_row, mlir.lower_fun(_evaluate_doubled, multiple_results=False), "cuda")
