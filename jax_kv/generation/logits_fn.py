"""A caller's `logits_fn`, traced afresh for each call so that it is used as it stands then.

A program is keyed on a description of the trace, and takes the arrays that the function reads as arguments.
So a new lambda compiles nothing, nor does a new value in an array or in a `Partial`'s float. Other code,
shapes or Python numbers do compile, as do an array that an inner `jit` closes over and a callback's function.
"""

import dataclasses
import hashlib
import inspect
import types
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import AxisType
from jax.tree_util import PyTreeDef

from jax_kv.generation.model import AnyArray, is_array
from jax_kv.generation.sampling import LogitsFn

KEPT_PROGRAMS = 64  # Bounds the programs kept for functions whose trace changes at each call.

# JAX keys its traces on this, so under a new value it reuses none, not even that of an inner `jit` or `cond`.
_tracing_afresh = jax.make_user_context()

# Gives the `logits_fn` that reads these arrays.
Binder = Callable[[Sequence[AnyArray]], LogitsFn]


@dataclasses.dataclass(frozen=True)
class _Template:
    """A `logits_fn` without the arrays and floats among its leaves."""

    structure: PyTreeDef
    leaves: list[object]  # None in the place of each array or float.

    def __call__(self, arrays: Sequence[AnyArray]) -> LogitsFn:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        function, args, keywords = self.structure.unflatten(leaves)

        def call(logits: Array, *rest: Array) -> Array:
            with _tracing_afresh(object()):
                return _check_scores(function(*args, logits, *rest, **keywords), logits.shape)

        return call


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A `logits_fn`'s trace, without the arrays that it read. Equal traces share their compiled programs."""

    description: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, arrays: Sequence[AnyArray]) -> LogitsFn:
        return lambda *inputs: jax.core.eval_jaxpr(self.jaxpr, (), *arrays, *inputs)[0]


def split(logits_fn: LogitsFn | None) -> tuple[_Template | None, list[AnyArray]]:
    """Takes the arrays and floats out of a callable pytree. An int stays in, since it may be a shape."""
    if logits_fn is None:
        return None, []
    if not callable(logits_fn):
        raise TypeError(
            f"logits_fn is a {type(logits_fn).__name__}; expected a function of logits, tokens and step."
        )
    leaves, structure = jax.tree.flatten(_unwrap(logits_fn))
    template = _Template(structure, [None if _is_argument(leaf) else leaf for leaf in leaves])
    return template, [leaf for leaf in leaves if _is_argument(leaf)]


def trace(
    logits_fn: LogitsFn | None, batch: int, vocab_size: int, budget: int
) -> tuple[Binder | None, list[AnyArray]]:
    """Gives what the function computes now, to key a program on, and every array that it reads."""
    template, arrays = split(logits_fn)
    if template is None or not budget:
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
        closed = jax.make_jaxpr(lambda *args: template(args[:-3])(*args[-3:]))(*inputs)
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
    return _Trace(_describe_trace(jaxpr, template.leaves), jaxpr), copies


def _unwrap(function: object) -> tuple[object, tuple[object, ...], dict[str, object]]:
    """The function, and the arguments that are bound to it.

    A `Partial` hides its function from `flatten`, and a bound method hides its object.
    """
    args: tuple[object, ...] = ()
    keywords: dict[str, object] = {}
    if isinstance(function, jax.tree_util.Partial):
        args = function.args
        keywords = function.keywords
        function = function.func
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


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """Stands for one object, whatever that object's own equality and hash are."""

    target: object

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def _describe_trace(jaxpr: Jaxpr, origin: Sequence[object]) -> Hashable:
    """Two traces with equal descriptions compute the same.

    `origin` is the function and the objects that were traced. Only host callbacks are tied to them.
    """

    def describe(value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner = value.jaxpr if isinstance(value, ClosedJaxpr) else value
            return describe_jaxpr(inner), describe(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, jax.Array):
            return _Identity(value)
        if isinstance(value, np.ndarray | np.generic | float | complex):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        # JAX's wrapper of a function that runs on the host.
        if hasattr(value, "callback_func") and hasattr(value, "in_tree"):
            return _describe_callback(value.callback_func, origin), value.in_tree
        return value if isinstance(value, Hashable) else _Identity(value)

    def describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variables = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
        numbers = {variable: number for number, variable in enumerate(variables)}

        def describe_operands(atoms: Sequence[Var | Literal]) -> Hashable:
            return tuple(
                (atom.aval, describe(atom.val)) if isinstance(atom, Literal) else numbers[atom]
                for atom in atoms
            )

        equations = tuple(
            (equation.primitive, describe_operands(equation.invars), describe(_list_parameters(equation)))
            for equation in jaxpr.eqns
        )
        return tuple(variable.aval for variable in variables), equations, describe_operands(jaxpr.outvars)

    return describe_jaxpr(jaxpr)


def _list_parameters(equation: JaxprEqn) -> list[tuple[str, object]]:
    """Leaves out rules for derivatives, which are new objects in each trace and which sampling never runs."""
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return [("call_jaxpr", equation.params["call_jaxpr"])]
    return sorted(equation.params.items())


def _describe_callback(function: object, origin: Sequence[object]) -> Hashable:
    """A lambda is a new object in each trace, so it is known by its code and by the objects that it holds."""
    if not isinstance(function, types.FunctionType):
        return function
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, tuple(map(_Identity, (*origin, function.__globals__, *cells, *defaults)))
