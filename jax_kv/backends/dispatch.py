"""Choosing a back end. A back end that is named runs or says why not; only `None` falls back."""

import logging
from typing import NamedTuple, cast, get_args

from jax_kv.backends import switches
from jax_kv.backends.base import Backend, Implementation, Request
from jax_kv.backends.cpu.backend import CpuBackend
from jax_kv.backends.gpu.backend import InterpretedBackend, PallasBackend
from jax_kv.backends.xla import XlaBackend
from jax_kv.errors import UnsupportedError

_log = logging.getLogger("jax_kv")
_BY_NAME: dict[str, type[Backend]] = {
    kind.name: kind for kind in (XlaBackend, CpuBackend, PallasBackend, InterpretedBackend)
}


class Choice(NamedTuple):
    backend: Backend
    reason: str


def _by_preference() -> list[Backend]:
    """What `None` tries, in order. The last declines nothing."""
    xla = XlaBackend()
    return [PallasBackend(fallback=xla), CpuBackend(fallback=xla), xla]


def check_implementation(implementation: object) -> Implementation | None:
    """A valid `implementation` argument. A `Backend` instance passes too, for tests and benchmarks."""
    if not isinstance(implementation, Backend) and implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, got {implementation!r}."
        )
    return cast(Implementation | None, implementation)


def choose(implementation: Implementation | Backend | None, request: Request) -> Choice:
    backend, reason = _choose(implementation, request)
    return Choice(backend.batch_invariant() if request.batch_invariant else backend, reason)


def _choose(implementation: Implementation | Backend | None, request: Request) -> Choice:
    default_to_xla = switches.read().default_to_xla  # Read first, so that every call refuses a bad value.
    if isinstance(implementation, Backend):
        return _insist(implementation, request)
    if (name := check_implementation(implementation)) is not None:
        return _insist(_BY_NAME[name](), request)
    if default_to_xla:
        return Choice(XlaBackend(), "JAX_KV_DEFAULT_TO_XLA is set")
    obstacles = []
    for backend in _by_preference():
        if (obstacle := backend.declines(request)) is None:
            break
        obstacles.append(obstacle)
    reason = "; ".join(obstacles) or "it is the fastest, and it applies"
    _log.debug("Attention uses the %r back end: %s.", backend.name, reason)
    return Choice(backend, reason)


def _insist(backend: Backend, request: Request) -> Choice:
    if obstacle := backend.declines(request):
        raise UnsupportedError(f"implementation={backend.name!r} cannot run: {obstacle}. Use 'xla' or None.")
    return Choice(backend, "asked for by name")
