"""Kernels inside a caller's `shard_map`, where an array's type names the mesh axes that it varies over."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Tree = TypeVar("Tree")

_forget = Primitive("jax_kv_forget_varying")
_forget.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
batching.defvectorized(_forget)
mlir.register_lowering(_forget, lambda _, array: [array])


def alike(operands: Tree) -> Tree:
    """The arrays, each varying over every axis that any of them varies over, as an FFI call requires."""

    def axes(array: Any) -> frozenset:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves(operands)))
    return jax.tree.map(lambda array: lax.pcast(array, tuple(every - axes(array)), to="varying"), operands)


def typed_like(reference: Callable[..., Any], kernels: Callable[..., Any], *operands: Any) -> Any:
    """`kernels(*operands)`, with results that vary like the results of `reference`.

    Pallas refuses to update a varying array in place, and types its results as if they did not vary.
    """
    if not any(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(operands)):
        return kernels(*operands)
    results, structure = jax.tree.flatten(kernels(*jax.tree.map(_forget.bind, operands)))
    types = jax.make_jaxpr(reference)(*operands).out_avals
    axes = [tuple(each.manual_axis_type.varying) for each in types]
    return jax.tree.unflatten(
        structure, [lax.pcast(*pair, to="varying") for pair in zip(results, axes, strict=True)]
    )
