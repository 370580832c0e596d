"""The GPU kernels as a back end, on a card or in the interpreter."""

import abc
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Set
from typing import ClassVar, Self, TypeVar

import jax
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.extend.backend import get_default_device

from jax_kv import derivatives, sharding
from jax_kv.attention.flash_cache import FlashCache
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.step import Cache, CacheLayer, Call, StepCache
from jax_kv.attention.visibility import Visibility
from jax_kv.backends import Implementation
from jax_kv.backends.base import Backend, Workload
from jax_kv.backends.gpu import support, tiles
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.tiles import DecodeTiles, PrefillTiles, Tuning
from jax_kv.backends.gpu.warp.kernel import Machine, plain_numerics
from jax_kv.backends.xla import XlaBackend
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store

Result = TypeVar("Result")
_log = logging.getLogger("jax_kv")


@dataclasses.dataclass(frozen=True)
class _Kernels(Backend):
    """What the two back ends share. The kernels are imported late, as older JAX lacks what they need."""

    features: ClassVar[Set[str]] = frozenset(
        {"softcap", "slopes", "num_layers", "ring", "page_size", "int8", "fp8", "values_in_keys", "sharding"}
    )

    fixed_splits: bool = dataclasses.field(default=False, kw_only=True)  # See `schedule.py`.

    def make_batch_invariant(self) -> Self:
        return dataclasses.replace(self, fixed_splits=True)

    def attend(self, query: Array, store: Store, visibility: Visibility, scoring: Scoring) -> Attended:
        from jax_kv.backends.gpu import launch

        return self._run(launch.attend, XlaBackend().attend, query, store, visibility, scoring)

    def fuses(self, cache: StepCache, call: Call) -> bool:
        if isinstance(cache, FlashCache):
            return tiles.is_decode_step(call) and not tiles.needs_padding(cache.arrays)
        if not isinstance(cache, CacheLayer):
            return False
        # A decode step reads before it writes, so it cannot evict what it needs.
        return tiles.is_decode_step(call) or not cache.evicts_own_window(call)

    def step(self, cache: Cache, call: Call) -> tuple[Attended, Cache]:
        from jax_kv.backends.gpu import flash, step

        if not self.fuses(cache, call):
            return super().step(cache, call)
        program: Callable[..., tuple] = flash.step if isinstance(cache, FlashCache) else step.step
        return self._run(program, XlaBackend().step, cache, call)

    def append(
        self, spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None
    ) -> State:
        from jax_kv.backends.gpu import append

        return self._run(append.append, super().append, spec, state, layer, chunk, key, value)

    def move(self, spec: Spec, state: State, targets: Array) -> tuple[State, Array]:
        from jax_kv.backends.gpu import move

        return self._run(move.move_tokens, super().move, spec, state, targets)

    def _run(
        self, program: Callable[..., Result], reference: Callable[..., Result], *operands: object
    ) -> Result:
        """Runs `program` on the operands. Inside `shard_map`, its results get the types of `reference`'s."""
        kernels = functools.partial(sharding.vary_like, reference, self._bind(program))
        return derivatives.forbid(kernels, "the GPU kernels have none")(*operands)

    @abc.abstractmethod
    def _bind(self, program: Callable[..., Result]) -> Callable[..., Result]:
        """`program(machine, tuning, *operands)`, as a function of the operands alone."""


@dataclasses.dataclass(frozen=True)
class PallasBackend(_Kernels):
    """Mosaic takes its architecture from the default device, never from the operands, so `gpu` does too."""

    name: ClassVar[Implementation] = "pallas"
    platform: ClassVar[str] = "cuda"

    # The card to compile for, or the reason that the default device is not one.
    gpu: Gpu | str = dataclasses.field(default_factory=lambda: Gpu.of(get_default_device()))
    decode: DecodeTiles | None = None  # None leaves them to `tiles.Tuning`.
    prefill: PrefillTiles | None = None

    def find_obstacle(self, workload: Workload) -> str | None:
        if isinstance(self.gpu, str):
            return self.gpu
        tuning = Tuning(self.decode, self.prefill)
        obstacle = _find_device_obstacle(self.gpu, workload) or tiles.find_obstacle(
            self.gpu, tuning, workload
        )
        if obstacle:
            return obstacle
        if workload.by_default and tiles.needs_padding(workload.store):
            return "the GPU kernel would need a padded copy of these caches"
        return _find_jax_obstacle(workload)

    def find_write_obstacle(self, workload: Workload) -> str | None:
        """`find_obstacle` for `append` and `move`, which multiply nothing and so take any dtype and width."""
        assert isinstance(self.gpu, Gpu)
        if math.prod(workload.store.keys.shape[:-1]) >= 2**31:
            return "the cache has more keys than one launch can index"
        return _find_device_obstacle(self.gpu, workload) or _find_jax_obstacle(workload)

    def _bind(self, program: Callable[..., Result]) -> Callable[..., Result]:
        from jax_kv.backends.gpu.warp.card import Card

        assert isinstance(self.gpu, Gpu)
        tuning = Tuning(self.decode, self.prefill, self.fixed_splits)
        return functools.partial(run_program, program, Card(self.gpu), tuning)


@dataclasses.dataclass(frozen=True)
class InterpretedBackend(_Kernels):
    """The same kernels on any machine, slowly."""

    name: ClassVar[Implementation] = "pallas_interpret"

    gpu: Gpu = tiles.INTERPRETED

    def find_obstacle(self, workload: Workload) -> str | None:
        if workload.store.keys.size >= 2**31:
            return "the interpreter takes caches of fewer than 2^31 numbers"
        return support.find_obstacle(by_default=False) or tiles.find_obstacle(self.gpu, Tuning(), workload)

    def _bind(self, program: Callable[..., Result]) -> Callable[..., Result]:
        from jax_kv.backends.gpu.warp.interpreter import Interpreter

        tuning = Tuning(fixed_splits=self.fixed_splits)
        # No host callback: a JAX program that one runs hangs once callbacks hold all of XLA's threads.
        return sequential_vmap(functools.partial(run_program, program, Interpreter(self.gpu), tuning))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_program(
    program: Callable[..., Result], machine: Machine, tuning: Tuning, *operands: object
) -> Result:
    with plain_numerics():
        return program(machine, tuning, *operands)


def _find_device_obstacle(gpu: Gpu, workload: Workload) -> str | None:
    others = workload.device_kinds() - {gpu.name}
    if others:
        return f"the arrays are on {others.pop()}, but the default device is {gpu.name}"
    return workload.splitting_obstacle()


def _find_jax_obstacle(workload: Workload) -> str | None:
    obstacle = support.find_obstacle(by_default=workload.by_default)
    if obstacle and workload.by_default:
        _warn_once(obstacle)
    return obstacle


@functools.cache
def _warn_once(obstacle: str) -> None:
    _log.warning("jax_kv uses XLA rather than its GPU kernels: %s.", obstacle)
