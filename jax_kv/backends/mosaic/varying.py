"""Kernels inside a caller's `shard_map`, where an array's type names the mesh axes that it varies over.

Pallas refuses to update such an array in place, and types its results as if they did not vary.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_forget = Primitive("jax_kv_forget_varying")
_forget.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
batching.defvectorized(_forget)
mlir.register_lowering(_forget, lambda _, array: [array])


def typed_like(reference: Callable[..., Any], kernels: Callable[..., Any], *operands: Any) -> Any:
    """`kernels(*operands)`, with results that vary as those of `reference` do."""
    if not any(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(operands)):
        return kernels(*operands)
    results, structure = jax.tree.flatten(kernels(*jax.tree.map(_forget.bind, operands)))
    types = jax.make_jaxpr(reference)(*operands).out_avals
    axes = [tuple(each.manual_axis_type.varying) for each in types]
    return jax.tree.unflatten(
        structure, [lax.pcast(*pair, to="varying") for pair in zip(results, axes, strict=True)]
    )
