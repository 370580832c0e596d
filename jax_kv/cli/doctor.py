"""`jax-kv doctor`: what is installed, what will run, and whether the kernel works here."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kv.attention.api import attend, backend_for
from jax_kv.backends.cpu.library import LIBRARY
from jax_kv.backends.mosaic.backend import jax_too_old
from jax_kv.backends.protocol import Implementation
from jax_kv.cache import KVCache
from jax_kv.cli import terminal

_PACKAGES = "jax-kv", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "flax", "tokenizers"
_HEAD_DIM, _GROUP = 128, 4
# Relative to a head's largest output. Each back end rounds its softmax weights and output to bfloat16.
_TOLERANCE = 3 * 2.0**-7


@dataclasses.dataclass(frozen=True)
class _Workload:
    batch_size: int
    length: int
    num_kv_heads: int
    steps: int  # Timed in one call, which leaves out Python's dispatch.
    repeats: int

    @property
    def nbytes(self) -> int:
        """Of bfloat16 keys and values."""
        return self.batch_size * self.length * self.num_kv_heads * _HEAD_DIM * 2 * 2


_SMALL = _Workload(batch_size=2, length=192, num_kv_heads=1, steps=2, repeats=1)
_WORKLOADS = {
    "cpu": _Workload(batch_size=4, length=4096, num_kv_heads=8, steps=10, repeats=3),
    "pallas": _Workload(batch_size=16, length=8192, num_kv_heads=8, steps=50, repeats=5),  # Far above any L2.
    "pallas_interpret": _SMALL,
}


def run(options: argparse.Namespace) -> int:
    for name, finding in _findings(options.implementation):
        terminal.write(f"{name:<19}{finding}\n")
    return 0


def _findings(implementation: Implementation | None) -> Iterator[tuple[str, str]]:
    """One line at a time, so that whatever fails or hangs leaves the lines before it."""
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield package, importlib.metadata.version(package)
    for device in jax.devices():
        yield f"Device {device.id}", _describe(device)
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        yield "Note", "an NVIDIA driver is here but JAX uses the CPU: see JAX_PLATFORMS and the cuda13 extra"
    yield "Compiled programs", getattr(jax.config, "jax_compilation_cache_dir", None) or "not kept"
    yield "GPU kernel", jax_too_old() or "this JAX supports it"
    yield "CPU kernel", LIBRARY.obstacle or f"built, and uses {LIBRARY.instruction_sets[0]} instructions"
    for dtype in ("bfloat16", "float16", "float32"):
        chosen = backend_for(_empty_cache(_SMALL, dtype), None)
        yield f"Back end, {dtype}", f"{chosen.backend.name}: {chosen.reason}"
    kernel = backend_for(_empty_cache(_SMALL), implementation).backend.name
    if kernel == "xla":
        yield "Kernel check", "not run, because no kernel applies here"
    else:
        yield from _check_kernel(kernel, _WORKLOADS[kernel])


def _describe(device: jax.Device) -> str:
    parts = [device.device_kind]
    if capability := getattr(device, "compute_capability", None):
        parts.append(f"compute capability {capability}")
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        parts.append(f"{limit / 2**30:.1f} GiB for JAX")
    return ", ".join(parts)


def _check_kernel(kernel: Implementation, work: _Workload) -> Iterator[tuple[str, str]]:
    cache = _full_cache(work)
    query, key, value = _random_inputs(jax.random.key(0), work, 1)
    ragged = cache.rewind(np.linspace(1, work.length - 3, work.batch_size).astype(np.int32))
    expected = np.asarray(attend(query, key, value, ragged, implementation="xla")[0], np.float32)
    got = np.asarray(attend(query, key, value, ragged, implementation=kernel)[0], np.float32)
    error = (np.abs(got - expected).max(axis=-1) / np.abs(expected).max(axis=-1)).max()
    if not error <= _TOLERANCE:
        raise RuntimeError(
            f"{kernel} differs from xla by {error:.2g} of the output; rounding explains {_TOLERANCE:.2g}. "
            'Use implementation="xla" on this machine, and report the lines above.'
        )
    yield "Kernel check", f"{kernel} agrees with xla to {error:.2g} of the output (limit {_TOLERANCE:.2g})"

    def decode(carry: tuple) -> tuple:
        out, cache = carry  # Each query is the last output, so that no step can be left out.
        return attend(out, key, value, cache.rewind(1), implementation=kernel)

    read = work.nbytes / _seconds_per_step(decode, (query, cache), work)
    block = jnp.zeros(work.nbytes // 4, jnp.float32)
    copied = 2 * work.nbytes / _seconds_per_step(lambda x: lax.optimization_barrier(x + 1), block, work)
    caveat = "; interpreted, which says nothing of a GPU" * (kernel == "pallas_interpret")
    yield (
        "Bandwidth",
        f"{read / 1e9:.4g} GB/s decoding {work.batch_size} rows of {work.length} tokens, "
        f"{read / copied:.0%} of a copy's {copied / 1e9:.4g} GB/s{caveat}",
    )


def _empty_cache(work: _Workload, dtype: str = "bfloat16") -> KVCache:
    return KVCache.create(
        batch_size=work.batch_size,
        capacity=work.length,
        num_kv_heads=work.num_kv_heads,
        head_dim=_HEAD_DIM,
        dtype=jnp.dtype(dtype),
    )


def _random_inputs(key: jax.Array, work: _Workload, tokens: int) -> list[jax.Array]:
    heads = work.num_kv_heads * _GROUP, work.num_kv_heads, work.num_kv_heads
    return [
        jax.random.normal(part, (work.batch_size, tokens, count, _HEAD_DIM), jnp.bfloat16)
        for part, count in zip(jax.random.split(key, 3), heads, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _full_cache(work: _Workload) -> KVCache:
    def append(cache: KVCache, key: jax.Array) -> tuple[KVCache, None]:
        queries, keys, values = _random_inputs(key, work, 64)
        return attend(queries, keys, values, cache, implementation="xla")[1], None

    return lax.scan(append, _empty_cache(work), jax.random.split(jax.random.key(1), work.length // 64))[0]


def _seconds_per_step(step: Callable[[Any], Any], state: Any, work: _Workload) -> float:
    def steps(state: Any) -> Any:
        return lax.fori_loop(0, work.steps, lambda _, state: step(state), state)

    program = jax.jit(steps, donate_argnums=0).lower(state).compile()
    times = []
    for _ in range(work.repeats):
        start = time.perf_counter()
        state = jax.block_until_ready(program(state))
        times.append(time.perf_counter() - start)
    return statistics.median(times) / work.steps
