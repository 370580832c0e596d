"""Choosing a back end. A named one runs or says why not; only `None` falls back."""

import dataclasses
import functools
import logging
from typing import Any, Literal, get_args

import jax
from jax import Array, lax
from jax.extend.backend import get_default_device

from jax_kv import checks
from jax_kv.backends import xla
from jax_kv.backends.mosaic import tiles
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.errors import UnsupportedError

Implementation = Literal["xla", "pallas", "pallas_interpret"]

_KERNEL_NEEDS = (0, 11, 2)
_log = logging.getLogger("jax_kv")


@dataclasses.dataclass(frozen=True)
class Backend:
    name: Implementation
    reason: str = dataclasses.field(compare=False)
    gpu: tiles.Gpu | None = None
    falls_back: bool = False  # To XLA, if the program turns out to be compiled for another platform.

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        if self.gpu is None:
            return xla.attend(query, store, key_range, scoring)
        from jax_kv.backends.mosaic import launch  # Older versions of JAX lack what this imports.

        kernel = functools.partial(launch.attend, self.gpu)
        if self.falls_back:
            return lax.platform_dependent(query, store, key_range, scoring, cuda=kernel, default=xla.attend)
        return kernel(query, store, key_range, scoring)


def checked_name(implementation: Any) -> Implementation | None:
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, got {implementation!r}."
        )
    return implementation


def kernel_missing() -> str | None:
    """Why this version of JAX cannot run the kernel, if it cannot."""
    if jax.__version_info__ >= _KERNEL_NEEDS:
        return None
    needed = ".".join(map(str, _KERNEL_NEEDS))
    return f"the kernel needs JAX {needed} or newer (on Python 3.12+), but this is JAX {jax.__version__}"


def choose(implementation: Any, query: Any, store: Store, mesh: Any = None) -> Backend:
    """The back end for these operands. `mesh` is given if the call will run under `shard_map` over it."""
    name = checked_name(implementation)
    if name == "xla":
        return Backend("xla", "asked for by name")
    gpu = tiles.INTERPRETED if name == "pallas_interpret" else _target(store.keys, mesh)
    if isinstance(gpu, str):
        obstacle: str | None = (name and kernel_missing()) or gpu
    else:
        obstacle = kernel_missing() or tiles.obstacle(gpu, query, store)
        if name is None and not obstacle and tiles.needs_padding(store):
            obstacle = "the kernel would need a padded copy of these caches"
        if not obstacle:
            reason = "asked for by name" if name else f"the kernel supports {gpu.name}"
            return Backend(name or "pallas", reason, gpu, falls_back=name is None)
    if name:
        raise UnsupportedError(f"implementation={name!r} cannot run: {obstacle}. Use 'xla' or None.")
    _log.debug("Attention uses the 'xla' back end: %s.", obstacle)
    return Backend("xla", str(obstacle))


def _target(stored: Array, mesh: Any) -> tiles.Gpu | str:
    """The GPU that Mosaic will compile for, or why there is none.

    Mosaic takes its architecture from the default device, never from the operands, so the two must agree.
    """
    device = get_default_device()
    gpu = tiles.Gpu.of(device)
    if isinstance(gpu, str):
        return gpu
    meshes, kinds = [jax.sharding.get_abstract_mesh(), mesh and mesh.abstract_mesh], set()
    if isinstance(stored, Array):
        meshes.append(jax.typeof(stored).sharding.mesh)
        if not checks.is_traced(stored):
            kinds = {other.device_kind for other in stored.devices()}
    for other in filter(None, meshes):
        if mesh is None and any(other.shape[axis] > 1 for axis in other.auto_axes + other.explicit_axes):
            return "the cache lies on several devices, but was not created with sharding="
        if other.abstract_device is not None:
            kinds.add(other.abstract_device.device_kind)
    if others := kinds - {device.device_kind}:
        return f"the arrays are on {others.pop()}, but the default device is {device.device_kind}"
    return gpu
