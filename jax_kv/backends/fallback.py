"""Calling native code where it can run, and its equal in plain JAX everywhere else.

A kernel has no derivative and cannot be split over devices, and the CPU kernel cannot be exported either.
Whether that matters is not known while a function is traced, and `jit` reuses the trace. So a primitive holds
both functions until it is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_kv import derivatives

Result = TypeVar("Result")
Flat = Callable[..., list[Array]]
Runs = Callable[[mlir.ModuleContext], bool]

_either = Primitive("jax_kv_native")
_either.multiple_results = True


def native_where(
    runs: Runs, native: Callable[..., Result], portable: Callable[..., Result], *args: Any
) -> Result:
    """`native(*args)` if the program is for one device and `runs` accepts its module; else `portable(*args)`.

    Neither function may close over a traced array.
    """
    leaves, structure = jax.tree.flatten(args)
    precision = jax.config.jax_default_matmul_precision  # The caller's setting has lapsed by lowering time.

    def flat(function: Callable[..., Result]) -> Flat:
        def of_leaves(*leaves: Array) -> list[Array]:
            with jax.default_matmul_precision(precision):
                return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        return of_leaves

    either = jax.custom_jvp(
        functools.partial(_either.bind, runs=runs, native=flat(native), portable=flat(portable))
    )
    either.defjvp(functools.partial(derivatives.jvp_of_nonzero, flat(portable)), symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(native, *args)), either(*leaves))


@_either.def_impl
def _run(*args: Array, runs: Runs, native: Flat, portable: Flat) -> list[Array]:
    return native(*args)


@_either.def_abstract_eval
def _result_types(*types: Any, runs: Runs, native: Flat, portable: Flat) -> list[Any]:
    return jax.make_jaxpr(native)(*types).out_avals


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], runs: Runs, **functions: Flat
) -> tuple[list[Array], list[int]]:
    results = _either.bind(
        *args, runs=runs, **{name: jax.vmap(each, tuple(axes)) for name, each in functions.items()}
    )
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *args: Any, runs: Runs, native: Flat, portable: Flat) -> Any:
    module = context.module_context
    # In a program that the compiler splits, as under `jit(in_shardings=...)`, every device would gather the
    # whole cache for a kernel. Inside `shard_map` the axis context has no `num_devices`.
    split = getattr(module.axis_context, "num_devices", 1) > 1
    return mlir.lower_fun(native if runs(module) and not split else portable)(context, *args)


batching.primitive_batchers[_either] = _batch
mlir.register_lowering(_either, _lower)
