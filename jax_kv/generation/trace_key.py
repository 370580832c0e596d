"""A hashable description of a trace. Two traces with equal descriptions compute the same."""

import dataclasses
import hashlib
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """Stands for one object, whatever that object's own equality and hash are."""

    target: object

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def describe_trace(jaxpr: Jaxpr, origin: Sequence[object]) -> Hashable:
    """`origin` is the function and the objects that were traced. Only host callbacks are tied to them."""

    def describe(value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return describe_jaxpr(getattr(value, "jaxpr", value)), describe(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, jax.Array):
            return _Identity(value)
        if isinstance(value, np.ndarray | np.generic | float | complex):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if hasattr(value, "callback_func"):  # JAX's wrapper of a function that runs on the host.
            return _describe_callback(value.callback_func, origin), value.in_tree
        return value if isinstance(value, Hashable) else _Identity(value)

    def describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variables = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
        numbers = {variable: number for number, variable in enumerate(variables)}

        def describe_operands(atoms: Sequence[Any]) -> Hashable:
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


def _list_parameters(equation: JaxprEqn) -> list[tuple[str, Any]]:
    """Leaves out rules for derivatives, which are new objects in each trace and which sampling never runs."""
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return [("call_jaxpr", equation.params["call_jaxpr"])]
    return sorted(equation.params.items())


def _describe_callback(function: Any, origin: Sequence[object]) -> Hashable:
    """A lambda is a new object in each trace, so it is known by its code and by the objects that it holds."""
    if not isinstance(function, types.FunctionType):
        return function
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, tuple(map(_Identity, (*origin, function.__globals__, *cells, *defaults)))
