"""Traces a caller's `logits_fn` afresh for each call, so that it is used as it stands then."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.sharding import AxisType

from jax_kv.generation.model import is_array
from jax_kv.generation.sampling import LogitsFn
from jax_kv.generation.trace_key import describe_trace

KEPT_PROGRAMS = 64  # Bounds the programs kept for functions whose trace changes at each call.

# JAX keys its traces on this, so under a new value it reuses none, not even that of an inner `jit` or `cond`.
_tracing_afresh = jax.make_user_context()

# Gives the `logits_fn` that reads these arrays.
Binder = Callable[[Sequence[Any]], LogitsFn]


@dataclasses.dataclass(frozen=True)
class _Unbound:
    """A `logits_fn` without the arrays and floats among its leaves."""

    structure: Any
    leaves: list[object]  # None in the place of each array or float.

    def __call__(self, arrays: Sequence[Any]) -> LogitsFn:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        function, args, keywords = self.structure.unflatten(leaves)

        def call(logits: Array, *rest: Array) -> Array:
            with _tracing_afresh(object()):
                return _check_scores(function(*args, logits, *rest, **keywords), logits.shape)

        return call


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A `logits_fn`'s trace, without the arrays that it read. Equal traces share their compiled programs."""

    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, arrays: Sequence[Any]) -> LogitsFn:
        return lambda *inputs: jax.core.eval_jaxpr(self.jaxpr, (), *arrays, *inputs)[0]


def split(logits_fn: LogitsFn | None) -> tuple[_Unbound | None, list[Any]]:
    """Takes the arrays and floats out of a callable pytree. An int stays in, since it may be a shape."""
    if logits_fn is None:
        return None, []
    if not callable(logits_fn):
        raise TypeError(
            f"logits_fn is a {type(logits_fn).__name__}; expected a function of logits, tokens and step."
        )
    leaves, structure = jax.tree.flatten(_as_call(logits_fn))
    unbound = _Unbound(structure, [None if _is_argument(leaf) else leaf for leaf in leaves])
    return unbound, [leaf for leaf in leaves if _is_argument(leaf)]


def trace(
    logits_fn: LogitsFn | None, batch: int, vocab_size: int, budget: int
) -> tuple[Binder | None, list[Any]]:
    """Gives what the function computes now, to key a program on, and every array that it reads."""
    unbound, arrays = split(logits_fn)
    if unbound is None or not budget:
        return None, []
    inputs = [
        *(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in map(jax.typeof, arrays)),
        jax.ShapeDtypeStruct((batch, vocab_size), np.float32),
        jax.ShapeDtypeStruct((batch, budget), np.int32),
        jax.ShapeDtypeStruct((), np.int32),
    ]
    # The function will run under `sharding.auto_partition`, where no axis is explicit.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(
        mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    ):
        # JAX has no earlier trace to reuse, since the lambda is new.
        closed = jax.make_jaxpr(lambda *args: unbound(args[:-3])(*args[-3:]))(*inputs)
    jaxpr = closed.jaxpr
    jaxpr = Jaxpr(
        [],
        [*jaxpr.constvars, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        jaxpr.debug_info.with_unknown_names(),
    )
    # A device may share a NumPy array's memory, and the caller may change that array while a stream runs.
    copies = [np.array(each) if isinstance(each, np.ndarray) else each for each in (*closed.consts, *arrays)]
    return _Traced(describe_trace(jaxpr, unbound.leaves), jaxpr), copies


def _as_call(function: Any) -> tuple[Any, tuple, dict]:
    """The function, and the arguments that are bound to it.

    A `Partial` hides its function from `flatten`, and a bound method hides its object.
    """
    args = ()
    keywords = {}
    if isinstance(function, jax.tree_util.Partial):
        function, args, keywords = function.func, function.args, function.keywords
    if inspect.ismethod(function):
        return function.__func__, (function.__self__, *args), keywords
    return function, args, keywords


def _is_argument(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, float)


def _check_scores(scores: object, shape: tuple[int, ...]) -> Array:
    expected = f"expected float logits of shape {list(shape)}, as it was given"
    if not isinstance(scores, Array | np.ndarray):
        raise TypeError(f"logits_fn returned a {type(scores).__name__}; {expected}.")
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        raise TypeError(
            f"logits_fn returned {scores.dtype}; {expected}. To apply a mask, return "
            "jnp.where(allowed, logits, -jnp.inf)."
        )
    if scores.shape != shape:
        raise ValueError(f"logits_fn returned shape {list(scores.shape)}; {expected}.")
    return jnp.asarray(scores, jnp.float32)
