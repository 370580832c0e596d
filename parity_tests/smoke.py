"""One launch of each form of the GPU kernels against XLA, by the public API. A CPU interprets them."""

import argparse
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv

_TOLERANCE = 0.02  # Of the output's norm. Both sides read the same stored numbers, also when those are int8.
_HEADS, _KV_HEADS, _DIM = 8, 2, 128
Launch = Callable[[str], list[jax.Array]]  # From an `implementation` to the arrays that are compared.


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def _tokens(count: int) -> list[np.ndarray]:
    return [_normal(count + i, 2, count, heads, _DIM) for i, heads in enumerate((_HEADS, *[_KV_HEADS] * 2))]


def _attend(tokens: int, fork: bool = False, form: dict | None = None, **kind: object) -> Launch:
    """`tokens` new tokens, after rows of 150 and 37 tokens, or with `fork` two forks of the first row.

    `form` has options for `attend`, and `kind` for `KVCache.create`.
    """
    form = form or {}

    @jax.jit
    def filled() -> jax_kv.KVCache:
        shape = {"batch_size": 2, "capacity": 384, "num_kv_heads": _KV_HEADS, "head_dim": _DIM}
        empty, mask = jax_kv.KVCache.create(**shape, **kind), np.arange(150) < np.c_[[150, 37]]
        cache = jax_kv.attend(*_tokens(150), empty, mask=mask, implementation="xla")[1]
        return cache.take([0, 0]) if fork else cache

    def launch(implementation: str) -> list[jax.Array]:
        attend = functools.partial(jax_kv.attend, implementation=implementation, **form)
        inputs = [x[:1] if "cu_seqlens" in form else x for x in _tokens(tokens)]
        out, cache = jax.jit(attend, donate_argnums=3)(*inputs, filled())
        return [out, *cache.read()]

    return launch


def _flash(implementation: str) -> list[jax.Array]:
    query, key, value = _tokens(1)
    pools = [_normal(seed, 6, 64, _KV_HEADS, _DIM) for seed in (4, 5)]
    angles = np.arange(192)[:, None] * 1e4 ** -np.linspace(0, 1, _DIM // 2)
    rotary = [turn(angles).astype(jnp.bfloat16) for turn in (np.cos, np.sin)]
    rows = {"cache_seqlens": np.int32([150, 37]), "block_table": np.int32([[4, 0, 3], [5, 1, 2]])}
    function = functools.partial(jax_kv.flash_attn_with_kvcache, causal=True, implementation=implementation)
    return list(jax.jit(function)(query, *pools, key, value, *rotary, **rows))


LAUNCHES: dict[str, Launch] = {
    "decode, plain": _attend(1),
    "decode, paged, after a fork": _attend(1, fork=True, page_size=64),
    "decode, int8": _attend(1, quantize="int8"),
    "decode, flash_attn_with_kvcache with rotary and block_table": _flash,
    "prefill, plain": _attend(200),
    "prefill, paged": _attend(200, page_size=64),
    "prefill, int8": _attend(200, quantize="int8"),
    "forms, a chunk mask": _attend(8, form={"chunk_mask": _normal(6, 2, 8, 8) > 0}),
    "forms, packed on pages": _attend(200, form={"cu_seqlens": [0, 1, 200]}, page_size=64),
}


def judge(launch: Launch, kernel: str) -> tuple[bool, str]:
    """Whether the kernel's output and cache are XLA's, and by how much they differ or what went wrong."""
    try:
        got, expected = ([np.asarray(x, np.float32) for x in launch(name)] for name in (kernel, "xla"))
    except Exception as error:
        traceback.print_exc()
        return False, f"{type(error).__name__}: {error}".splitlines()[0][:200]
    error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, expected, strict=True)])
    return bool(error <= _TOLERANCE), f"off by {error:.2g} (limit {_TOLERANCE})"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m parity_tests.smoke", description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only launches with this in their name")
    parser.add_argument("--require-gpu", action="store_true", help="fail rather than interpret")
    parser.add_argument("--results", type=Path, help="a file that gets a line of JSON for each launch")
    options = parser.parse_args(argv)
    if not (names := [name for name in LAUNCHES if options.match in name]):
        parser.error(f"no launch has {options.match!r} in its name: {list(LAUNCHES)}")
    on_gpu = jax.default_backend() == "gpu"
    if options.require_gpu and not on_gpu:
        print("--require-gpu: the run would take place on the CPU. See docs/parity.md.")
        return 1

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    failures = 0
    for name in names:
        print(f"{name}: ", end="", flush=True)  # Printed first, so that the log names a launch that hangs.
        start = time.monotonic()
        right, detail = judge(LAUNCHES[name], "pallas" if on_gpu else "pallas_interpret")
        result = {"launch": name, "right": right, "detail": detail, "seconds": time.monotonic() - start}
        print(f"{'right' if right else 'WRONG'}, {detail}, {result['seconds']:.1f} s", flush=True)
        if options.results:
            with options.results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(result) + "\n")
        failures += not right
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
