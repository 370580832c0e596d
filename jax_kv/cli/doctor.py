"""`jax-kv doctor`: what is installed, what will run, and whether the kernels work here."""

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
from typing import TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kv.attention.attend import attend, choose_backend
from jax_kv.backends import Implementation, switches
from jax_kv.backends.cpu.library import LIBRARY
from jax_kv.backends.gpu import support
from jax_kv.cache import KVCache
from jax_kv.cli import launches, terminal
from jax_kv.errors import UnsupportedError

_Carry = TypeVar("_Carry")

_PACKAGES = "jax-kv", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "flax", "tokenizers"
_HEAD_DIM = 128
_GROUP = 4
# Between them these launch every GPU kernel.
LAUNCHES = (
    "decode, paged, after a fork",
    "decode, flash_attn_with_kvcache with rotary and block_table",
    "prefill, plain",
    "prefill, int8",
    "teams, a draft of 16 tokens with RoPE",
    "teams, MLA on pages",
    "teams, a chunk of MLA",
    "forms, packed on pages",
    "forms, keep and append, after a fork",
)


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
_ON_CPU = _Workload(batch_size=4, length=4096, num_kv_heads=8, steps=10, repeats=3)
# Its keys and values are far larger than any L2 cache.
_ON_ACCELERATOR = _Workload(batch_size=16, length=8192, num_kv_heads=8, steps=50, repeats=5)


def run(options: argparse.Namespace) -> int:
    for name, finding in _examine(options.implementation):
        terminal.write(f"{name:<19}{finding}\n")
    return 0


def _examine(implementation: Implementation | None) -> Iterator[tuple[str, str]]:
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
    for variable, value in zip(switches.VARIABLES, switches.read(), strict=True):
        yield "Switch", f"{variable}={value:d}"
    yield "GPU kernel", support.find_obstacle(by_default=True) or "this JAX supports it"
    yield "CPU kernel", LIBRARY.obstacle or f"built, and uses {LIBRARY.instruction_sets[0]} instructions"
    for name in get_args(Implementation):
        yield "Implementation", _try_implementation(name)
    for dtype in ("bfloat16", "float16", "float32"):
        chosen = choose_backend(_create_cache(_SMALL, dtype), None)
        yield f"Back end, {dtype}", f"{chosen.backend.name}: {chosen.reason}"
    kernel = choose_backend(_create_cache(_SMALL), implementation).backend.name
    if kernel == "xla":
        reason = "XLA was asked for" if implementation else "no kernel applies here"
        yield "Kernel check", f"not run, because {reason}"
    else:
        yield from _check_kernel(kernel)


def _try_implementation(name: Implementation) -> str:
    try:
        choose_backend(_create_cache(_SMALL), name)
    except UnsupportedError as error:
        return str(error).removeprefix("implementation=")
    return f"{name!r} can run"


def _describe(device: jax.Device) -> str:
    parts = [device.device_kind]
    if capability := getattr(device, "compute_capability", None):
        parts.append(f"compute capability {capability}")
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        parts.append(f"{limit / 2**30:.1f} GiB for JAX")
    return ", ".join(parts)


def _check_kernel(kernel: Implementation) -> Iterator[tuple[str, str]]:
    is_interpreted = kernel.endswith("_interpret")
    work = _ON_CPU if jax.default_backend() == "cpu" else _ON_ACCELERATOR
    work = _SMALL if is_interpreted else work
    yield "Launching", "decode, plain"  # A line comes before each launch, to name one that hangs.
    cache = _fill_cache(work)
    query, key, value = _draw_tokens(jax.random.key(0), work, 1)
    ragged = cache.rewind(np.linspace(1, work.length - 3, work.batch_size).astype(np.int32))
    outputs = [attend(query, key, value, ragged, implementation=name)[:1] for name in (kernel, "xla")]
    errors = [_compare(kernel, *outputs)]
    for name in LAUNCHES:
        yield "Launching", name
        launch = launches.LAUNCHES[name]
        errors.append(_compare(kernel, launch.prepare(kernel)(), launch.prepare("xla")()))
    yield "Kernel check", f"{kernel} agrees with xla: {launches.describe_error(max(errors))}"

    def decode(carry: tuple[jax.Array, KVCache]) -> tuple[jax.Array, KVCache]:
        out, cache = carry  # Each query is the last output, so that no step can be left out.
        return attend(out, key, value, cache.rewind(1), implementation=kernel)

    read = work.nbytes / _time_step(decode, (query, cache), work)
    block = jnp.zeros(work.nbytes // 4, jnp.float32)
    copied = 2 * work.nbytes / _time_step(lambda x: lax.optimization_barrier(x + 1), block, work)
    caveat = "; interpreted, which says nothing of a GPU" if is_interpreted else ""
    yield (
        "Bandwidth",
        f"{read / 1e9:.4g} GB/s decoding {work.batch_size} rows of {work.length} tokens, "
        f"{read / copied:.0%} of a copy's {copied / 1e9:.4g} GB/s{caveat}",
    )


def _compare(kernel: Implementation, results: launches.Operands, expected: launches.Operands) -> float:
    error = launches.measure_error(results, expected)
    if not error <= launches.TOLERANCE:
        raise RuntimeError(
            f"{kernel} differs from xla in the last launch: {launches.describe_error(error)}. "
            "Set JAX_KV_DEFAULT_TO_XLA=1 on this machine, and report the lines above."
        )
    return error


def _create_cache(work: _Workload, dtype: str = "bfloat16") -> KVCache:
    return KVCache.create(
        batch_size=work.batch_size,
        capacity=work.length,
        num_kv_heads=work.num_kv_heads,
        head_dim=_HEAD_DIM,
        dtype=jnp.dtype(dtype),
    )


def _draw_tokens(key: jax.Array, work: _Workload, tokens: int) -> list[jax.Array]:
    heads = work.num_kv_heads * _GROUP, work.num_kv_heads, work.num_kv_heads
    return [
        jax.random.normal(part, (work.batch_size, tokens, count, _HEAD_DIM), jnp.bfloat16)
        for part, count in zip(jax.random.split(key, 3), heads, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _fill_cache(work: _Workload) -> KVCache:
    def append(cache: KVCache, key: jax.Array) -> tuple[KVCache, None]:
        _, keys, values = _draw_tokens(key, work, 64)
        return launches.append("xla", cache, keys, values), None

    return lax.scan(append, _create_cache(work), jax.random.split(jax.random.key(1), work.length // 64))[0]


def _time_step(step: Callable[[_Carry], _Carry], state: _Carry, work: _Workload) -> float:
    def repeat(state: _Carry) -> _Carry:
        return lax.fori_loop(0, work.steps, lambda _, state: step(state), state)

    program = jax.jit(repeat, donate_argnums=0).lower(state).compile()
    times = []
    for _ in range(work.repeats):
        start = time.perf_counter()
        state = jax.block_until_ready(program(state))
        times.append(time.perf_counter() - start)
    return statistics.median(times) / work.steps
