"""The GPU kernels as a back end, on a card or in the interpreter."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.backend import get_default_device

from jax_kv import derivatives, sharding
from jax_kv.backends.base import Backend, Implementation, Request, Unfused
from jax_kv.backends.calls import Call, FlashCall, FlashResults
from jax_kv.backends.fallback import native_where
from jax_kv.backends.gpu import support, tiles
from jax_kv.backends.gpu.tiles import DecodeTiles, Gpu, PrefillTiles, Settings
from jax_kv.backends.gpu.warp.kernel import plain_numerics
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.backends.xla import XlaBackend
from jax_kv.cache import append
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State

_NO_DERIVATIVE = "the GPU kernels have none"
_log = logging.getLogger("jax_kv")


@dataclasses.dataclass(frozen=True)
class _Kernels(abc.ABC):
    """What the two back ends share. The kernels are imported late, as older JAX lacks what they need."""

    fixed_splits: bool = dataclasses.field(default=False, kw_only=True)  # See `schedule.py`.

    def batch_invariant(self) -> Self:
        return dataclasses.replace(self, fixed_splits=True)

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        from jax_kv.backends.gpu import launch

        return self._run(
            launch.attend, (), lambda other, *args: other.attend(*args), query, store, key_range, scoring
        )

    def step(
        self, spec: Spec, state: State, layer: Array, call: Call, unfused: Unfused
    ) -> tuple[Attended, State]:
        from jax_kv.backends.gpu import step

        if (
            call.key is not None
            and not step.fuses(call)
            and append.evicts_own_window(spec, call.chunk.tokens)
        ):
            return unfused(self, state, layer, call)
        return self._run(step.step, (spec,), unfused, state, layer, call)

    def flash_step(self, store: Store, call: FlashCall, unfused: Unfused) -> FlashResults:
        from jax_kv.backends.gpu import flash

        few = call.query.shape[1] <= tiles.NEW_TOKENS and (
            call.new is None or 0 < call.added <= tiles.NEW_TOKENS
        )
        if not few or tiles.needs_padding(store):
            return unfused(self, store, call)
        return self._run(flash.decode_step, (), unfused, store, call)

    @abc.abstractmethod
    def _run(self, program: Callable[..., Any], static: tuple, unfused: Unfused, *operands: Any) -> Any:
        """Calls `program(machine, settings, *static, *operands)`. `unfused` runs it on another back end."""


@dataclasses.dataclass(frozen=True)
class PallasBackend(_Kernels):
    """Mosaic takes its architecture from the default device, never from the operands, so `gpu` does too."""

    name: ClassVar[Implementation] = "pallas"

    # The card to compile for, or the reason that the default device is not one.
    gpu: Gpu | str = dataclasses.field(default_factory=lambda: Gpu.of(get_default_device()))
    decode: DecodeTiles | None = None  # None leaves them to `tiles.Settings`.
    prefill: PrefillTiles | None = None
    fallback: Backend | None = None  # Serves if the program turns out to be compiled for another platform.

    def declines(self, request: Request) -> str | None:
        if isinstance(self.gpu, str):
            return self.gpu
        if others := request.device_kinds() - {self.gpu.name}:
            return f"the arrays are on {others.pop()}, but the default device is {self.gpu.name}"
        settings = Settings(self.decode, self.prefill)
        if obstacle := request.unsplittable() or tiles.obstacle(self.gpu, settings, request):
            return obstacle
        by_default = self.fallback is not None
        if by_default and tiles.needs_padding(request.store):
            return "the GPU kernel would need a padded copy of these caches"
        obstacle = support.obstacle(by_default=by_default)
        if obstacle and by_default:
            _warn_once(obstacle)
        return obstacle

    def _run(self, program: Callable[..., Any], static: tuple, unfused: Unfused, *operands: Any) -> Any:
        from jax_kv.backends.gpu.warp.card import Card

        assert isinstance(self.gpu, Gpu)
        static = Card(self.gpu), Settings(self.decode, self.prefill, self.fixed_splits), *static
        portable = functools.partial(unfused, self.fallback or XlaBackend())
        kernels = functools.partial(
            sharding.vary_like, portable, functools.partial(_compiled, program, static)
        )
        if self.fallback is None:
            return derivatives.refusing(kernels, _NO_DERIVATIVE)(*operands)
        on_one_card = functools.partial(native_where, lambda _: True, kernels, portable)
        return lax.platform_dependent(*operands, cuda=on_one_card, default=portable)


@dataclasses.dataclass(frozen=True)
class InterpretedBackend(_Kernels):
    """The same kernels on any machine, slowly."""

    name: ClassVar[Implementation] = "pallas_interpret"

    gpu: Gpu = tiles.INTERPRETED

    def declines(self, request: Request) -> str | None:
        if request.store.keys.size >= 2**31:
            return "the interpreter takes caches of fewer than 2^31 numbers"
        return support.obstacle(by_default=False) or tiles.obstacle(self.gpu, Settings(), request)

    def _run(self, program: Callable[..., Any], static: tuple, unfused: Unfused, *operands: Any) -> Any:
        from jax_kv.backends.gpu.warp import interpreter

        static = interpreter.Interpreter(self.gpu), Settings(fixed_splits=self.fixed_splits), *static
        # No host callback: a JAX program that one runs hangs once callbacks hold all of XLA's threads.
        kernels = sequential_vmap(functools.partial(_compiled, program, static))
        typed = functools.partial(sharding.vary_like, functools.partial(unfused, XlaBackend()), kernels)
        return derivatives.refusing(typed, _NO_DERIVATIVE)(*operands)


@functools.cache
def _warn_once(obstacle: str) -> None:
    _log.warning("jax_kv attends with XLA rather than its GPU kernels: %s.", obstacle)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(program: Callable[..., Any], static: tuple, *operands: Any) -> Any:
    with plain_numerics():
        return program(*static, *operands)
