"""Refusing the derivatives that a cache cannot give, so that none is a silent zero.

JAX traces derivatives that nobody uses, as when a loss generates tokens under `stop_gradient`. So most
refusals are a mark on a tangent, which raises only if that tangent is needed.
"""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_kv import checks
from jax_kv.errors import UnsupportedError

Tree = TypeVar("Tree")
Result = TypeVar("Result")
Tangent = Array | SymbolicZero


def refuse(reason: str) -> NoReturn:
    raise UnsupportedError(
        f"This derivative through a cache is not supported: {reason}. To train, call with cache=None. "
        "If the derivative is not wanted, put the inputs through jax.lax.stop_gradient."
    )


def _evaluate(tangent: Tree, *, reason: str, forward: bool) -> Tree:
    return tangent if forward else refuse(reason)


def _transpose(cotangent: Array | ad.Zero, _: object, *, reason: str, forward: bool) -> list[ad.Zero]:
    return [cotangent] if isinstance(cotangent, ad.Zero) else refuse(reason)


# The identity on a tangent. It raises in reverse mode, and in forward mode too unless that is allowed.
_mark = Primitive("jax_kv_no_derivative")
_mark.def_impl(_evaluate)
_mark.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(_mark, _transpose)
batching.defvectorized(_mark)
mlir.register_lowering(_mark, lambda _, tangent, **params: [_evaluate(tangent, **params)])


def forbid_if_used(tree: Tree, reason: str, *, forward: bool = False) -> Tree:
    """The same float arrays, but a derivative through them raises. `forward=True` allows forward mode."""

    @jax.custom_jvp
    def identity(array: Array) -> Array:
        return array

    identity.defjvp(lambda x, dx: (identity(*x), _mark.bind(*dx, reason=reason, forward=forward)))
    return jax.tree.map(identity, tree)


def forbid(function: Callable[..., Result], reason: str) -> Callable[..., Result]:
    """`function`, which raises as soon as it is differentiated."""
    # Only the arguments pass through the rule: JAX cannot compile a `custom_jvp` that holds a kernel's refs.
    guard = jax.custom_jvp(lambda *args: args)
    guard.defjvp(lambda *_: refuse(reason))
    return lambda *args: function(*guard(*args))


def _transpose_tie(cotangent: Array | ad.Zero, *_: object, reason: str) -> list[None]:
    return [None, None] if isinstance(cotangent, ad.Zero) else refuse(reason)


# A tangent of the first operand's type that depends on the second operand too. It raises if it is needed.
_tie = Primitive("jax_kv_lost_derivative")
_tie.def_impl(lambda *_, reason: refuse(reason))
_tie.def_abstract_eval(lambda aval, _, reason: aval)
ad.deflinear2(_tie, _transpose_tie)
batching.primitive_batchers[_tie] = lambda args, axes, reason: (_tie.bind(*args, reason=reason), axes[0])
mlir.register_lowering(_tie, lambda *_, reason: refuse(reason))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tie_leaf(reason: str, result: Array, source: Array) -> Array:
    return result


@functools.partial(_tie_leaf.defjvp, symbolic_zeros=True)
def _tie_tangents(
    reason: str, primals: tuple[Array, Array], tangents: tuple[Tangent, Tangent]
) -> tuple[Array, Array]:
    result = _tie_leaf(reason, *primals)
    own, of_source = tangents
    if isinstance(of_source, SymbolicZero):
        return result, cast(Array, own)
    own = jnp.zeros_like(result) if isinstance(own, SymbolicZero) else own
    return result, _tie.bind(own, of_source, reason=reason)


def tie(results: Tree, sources: object, reason: str) -> Tree:
    """The same float arrays, but their derivative with respect to `sources` raises, where JAX would give 0.

    It is for results that were computed from the sources in a way that carries no tangent.
    """
    for source in filter(checks.is_traced, jax.tree.leaves(sources)):
        results = jax.tree.map(lambda result, source=source: _tie_leaf(reason, result, source), results)
    return results


def jvp_of_nonzero(
    function: Callable[..., Result], primals: tuple[Array, ...], tangents: tuple[Tangent, ...]
) -> tuple[Result, Result]:
    """`jax.jvp`, in which the arguments whose tangent is a symbolic zero are constants."""
    varied = [nth for nth, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

    def of_varied(*values: Array) -> Result:
        replaced = dict(zip(varied, values, strict=True))
        return function(*(replaced.get(nth, primal) for nth, primal in enumerate(primals)))

    return jax.jvp(of_varied, [primals[nth] for nth in varied], [tangents[nth] for nth in varied])
