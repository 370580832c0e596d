"""Choosing a back end. A back end that is named runs or says why not; only `None` falls back."""

import logging
from typing import NamedTuple, cast, get_args

import numpy as np
from jax import Array

from jax_kv.backends import Implementation, switches
from jax_kv.backends.base import Backend, Workload
from jax_kv.backends.cpu.backend import CpuBackend
from jax_kv.backends.fallback import WithFallback
from jax_kv.backends.gpu.backend import InterpretedBackend, PallasBackend
from jax_kv.backends.xla import XlaBackend
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store
from jax_kv.cache.writer import Writer
from jax_kv.errors import UnsupportedError

_KERNELS: tuple[type[Backend], ...] = PallasBackend, CpuBackend  # What `None` tries, in order, before XLA.
_ALL: tuple[type[Backend], ...] = *_KERNELS, XlaBackend, InterpretedBackend
_BY_NAME = {kind.name: kind for kind in _ALL}
_XLA_WRITER = Writer()
_log = logging.getLogger("jax_kv")


class Choice(NamedTuple):
    backend: Backend
    reason: str


def check_implementation(implementation: object) -> Implementation | None:
    """A valid `implementation` argument. A `Backend` instance passes too, for tests and benchmarks."""
    if not isinstance(implementation, Backend) and implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, got {implementation!r}."
        )
    return cast(Implementation | None, implementation)


def choose(implementation: Implementation | Backend | None, workload: Workload) -> Choice:
    default_to_xla = switches.read().default_to_xla  # Read first, so that every call refuses a bad value.
    if isinstance(implementation, Backend):
        backend, reason = _insist_on(implementation, workload)
    elif (name := check_implementation(implementation)) is not None:
        backend, reason = _insist_on(create(name), workload)
    elif default_to_xla:
        backend, reason = Choice(XlaBackend(), "JAX_KV_DEFAULT_TO_XLA is set")
    else:
        backend, reason = _choose_fastest(workload._replace(by_default=True))
        _log.debug("Attention uses the %r back end: %s.", backend.name, reason)
    return Choice(backend.make_batch_invariant() if workload.batch_invariant else backend, reason)


def choose_writer(spec: Spec, state: State, operand: Array) -> Writer:
    """Who serves `KVCache.append` and `KVCache.keep`. `operand` is the new keys, or the marks."""
    kernel = PallasBackend()
    if isinstance(kernel.gpu, str) or switches.read().default_to_xla or spec.features - kernel.features:
        return _XLA_WRITER
    store = Store.of(spec, state.storage, cast(Array, np.int32(0)))
    if kernel.find_write_obstacle(Workload(operand, store, spec.mesh, by_default=True)):
        return _XLA_WRITER
    return WithFallback(kernel, XlaBackend())


def create(name: Implementation) -> Backend:
    """The back end of this name, with its default settings."""
    return _BY_NAME[name]()


def _insist_on(backend: Backend, workload: Workload) -> Choice:
    if obstacle := _find_obstacle(backend, workload):
        raise UnsupportedError(f"implementation={backend.name!r} cannot run: {obstacle}. Use 'xla' or None.")
    return Choice(backend, "asked for by name")


def _choose_fastest(workload: Workload) -> Choice:
    obstacles: list[str] = []
    for kind in _KERNELS:
        kernel = kind()
        obstacle = _find_obstacle(kernel, workload)
        if obstacle is None:
            reason = "; ".join(obstacles) or "it is the fastest, and it applies"
            return Choice(WithFallback(kernel, XlaBackend()), reason)
        obstacles.append(obstacle)
    return Choice(XlaBackend(), "; ".join(obstacles))


def _find_obstacle(backend: Backend, workload: Workload) -> str | None:
    if backend.features is not None and (unknown := workload.features - backend.features):
        return f"the {backend.name!r} back end does not support {', '.join(sorted(unknown))}"
    return backend.find_obstacle(workload)
