"""Falling back from a kernel to XLA, after a function has been traced.

A kernel has no derivative, cannot be split over devices, and compiles for one platform. Whether any of that
matters is not known while a function is traced, and `jit` reuses the trace. So a primitive holds both ways
until the program is lowered. The way that is not taken is never traced.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

from jax_kv import derivatives
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.step import Cache, Call, StepCache
from jax_kv.attention.visibility import Visibility
from jax_kv.backends import Implementation
from jax_kv.backends.base import Backend, Workload
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store

Result = TypeVar("Result")
Flat = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class WithFallback(Backend):
    """A kernel wherever it can run, and the `fallback` everywhere else."""

    kernel: Backend
    fallback: Backend

    @property
    def name(self) -> Implementation:  # type: ignore[override]
        return self.kernel.name

    def find_obstacle(self, workload: Workload) -> str | None:
        return self.kernel.find_obstacle(workload)

    def make_batch_invariant(self) -> "WithFallback":
        return WithFallback(self.kernel.make_batch_invariant(), self.fallback.make_batch_invariant())

    def attend(self, query: Array, store: Store, visibility: Visibility, scoring: Scoring) -> Attended:
        operands = query, store, visibility, scoring
        return choose_when_lowered(self.kernel, self.kernel.attend, self.fallback.attend, *operands)

    def fuses(self, cache: StepCache, call: Call) -> bool:
        return self.kernel.fuses(cache, call)

    def step(self, cache: Cache, call: Call) -> tuple[Attended, Cache]:
        if self.fuses(cache, call):
            return choose_when_lowered(self.kernel, self.kernel.step, self.fallback.step, cache, call)
        return super().step(cache, call)

    def append(
        self, spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None
    ) -> State:
        operands = spec, state, layer, chunk, key, value
        return choose_when_lowered(self.kernel, self.kernel.append, self.fallback.append, *operands)

    def move(self, spec: Spec, state: State, targets: Array) -> tuple[State, Array]:
        return choose_when_lowered(self.kernel, self.kernel.move, self.fallback.move, spec, state, targets)


def choose_when_lowered(
    backend: Backend, preferred: Callable[..., Result], portable: Callable[..., Result], *args: object
) -> Result:
    """`preferred(*args)` in a program for one device that can hold `backend`, and else `portable(*args)`.

    Derivatives are those of `portable`. Neither function may close over a traced array.
    """
    leaves, structure = jax.tree.flatten(args)
    precision = jax.config.jax_default_matmul_precision  # The caller's setting has lapsed by lowering time.

    def flatten(function: Callable[..., Result]) -> Flat:
        def of_leaves(*leaves: Array) -> list[Array]:
            with jax.default_matmul_precision(precision):
                return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        return of_leaves

    ways = _Ways(backend, flatten(preferred), flatten(portable))
    either = jax.custom_jvp(functools.partial(_either.bind, ways=ways))
    either.defjvp(functools.partial(derivatives.jvp_of_nonzero, ways.portable), symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(preferred, *args)), either(*leaves))


@dataclasses.dataclass(frozen=True)
class _Ways:
    backend: Backend
    preferred: Flat
    portable: Flat


_either = Primitive("jax_kv_either")
_either.multiple_results = True
_either.def_impl(lambda *args, ways: ways.preferred(*args))


@_either.def_abstract_eval
def _infer_types(*types: ShapedArray, ways: _Ways) -> list[ShapedArray]:
    return jax.make_jaxpr(ways.preferred)(*types).out_avals


def _batch(args: Sequence[Array], axes: Sequence[int | None], ways: _Ways) -> tuple[list[Array], list[int]]:
    mapped = _Ways(ways.backend, jax.vmap(ways.preferred, tuple(axes)), jax.vmap(ways.portable, tuple(axes)))
    results = _either.bind(*args, ways=mapped)
    return results, [0] * len(results)


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *args: ir.Value, ways: _Ways
) -> Sequence[ir.Value]:
    module = context.module_context
    # In a program that the compiler splits, as under `jit(in_shardings=...)`, every device would gather the
    # whole cache for a kernel. Inside `shard_map` the axis context has no `num_devices`.
    split = getattr(module.axis_context, "num_devices", 1) > 1
    travels = module.lowering_parameters.for_export or len(module.platforms) > 1
    runs = ways.backend.platform in (None, platform) and (ways.backend.exportable or not travels)
    return mlir.lower_fun(ways.preferred if runs and not split else ways.portable)(context, *args)


batching.primitive_batchers[_either] = _batch
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_either, functools.partial(_lower, _platform), _platform)
