"""The GPU kernel as a back end, on a card or in the interpreter."""

import dataclasses
import functools
from typing import ClassVar

import jax
from jax import Array, lax
from jax.extend.backend import get_default_device

from jax_kv.backends.mosaic import tiles
from jax_kv.backends.mosaic.tiles import Gpu, Tiles
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.backends.protocol import Backend, Implementation, Request

_OLDEST_JAX = (0, 11, 2)


def jax_too_old() -> str | None:
    """Why this version of JAX cannot run the kernel, if it cannot."""
    if jax.__version_info__ >= _OLDEST_JAX:
        return None
    needed = ".".join(map(str, _OLDEST_JAX))
    return f"the GPU kernel needs JAX {needed} or newer (on Python 3.12+), but this is JAX {jax.__version__}"


@dataclasses.dataclass(frozen=True)
class PallasBackend:
    """Mosaic takes its architecture from the default device, never from the operands, so `gpu` does too."""

    name: ClassVar[Implementation] = "pallas"

    # The card to compile for, or the reason that the default device is not one.
    gpu: Gpu | str = dataclasses.field(default_factory=lambda: Gpu.of(get_default_device()))
    tiles: Tiles | None = None  # None leaves them to `tiles.choose`.
    fallback: Backend | None = None  # Serves if the program turns out to be compiled for another platform.

    def declines(self, request: Request) -> str | None:
        if isinstance(self.gpu, str):
            return self.gpu
        if others := request.device_kinds() - {self.gpu.name}:
            return f"the arrays are on {others.pop()}, but the default device is {self.gpu.name}"
        obstacle = request.unsplittable() or jax_too_old()
        obstacle = obstacle or tiles.obstacle(self.gpu, request.query, request.store, self.tiles)
        if not obstacle and self.fallback and tiles.needs_padding(request.store):
            return "the GPU kernel would need a padded copy of these caches"
        return obstacle

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        from jax_kv.backends.mosaic import launch  # Older versions of JAX lack what this imports.

        assert isinstance(self.gpu, Gpu)
        kernel = functools.partial(launch.on_gpu, self.gpu, self.tiles)
        if self.fallback is None:
            return kernel(query, store, key_range, scoring)
        return lax.platform_dependent(
            query, store, key_range, scoring, cuda=kernel, default=self.fallback.attend
        )


@dataclasses.dataclass(frozen=True)
class InterpretedBackend:
    """The same kernel on any machine, slowly, with checks for races and stray copies."""

    name: ClassVar[Implementation] = "pallas_interpret"

    gpu: Gpu = tiles.INTERPRETED

    def declines(self, request: Request) -> str | None:
        return jax_too_old() or tiles.obstacle(self.gpu, request.query, request.store)

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        from jax_kv.backends.mosaic import launch

        return launch.interpreted(self.gpu, query, store, key_range, scoring)
