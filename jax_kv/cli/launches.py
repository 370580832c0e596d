"""Small calls that between them launch every GPU kernel, and their comparison with XLA.

`jax-kv doctor` makes them, and so does the first stage of `make gpu-check`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_kv
from jax_kv.backends.base import Implementation

# Relative to a vector's largest number. Each back end rounds its softmax weights and output to bfloat16.
TOLERANCE = 3 * 2.0**-7
_HEADS = 8
_KV_HEADS = 2
_DIM = 128
_LENGTHS = np.array([150, 37], np.int32)


class Launch(NamedTuple):
    """`call(implementation, *make_inputs())` gives the output, and a `KVCache` or flash-attn's two caches."""

    call: Callable[..., Sequence[Any]]
    make_inputs: Callable[[], Sequence[Any]]

    def prepare(self, implementation: Implementation) -> Callable[[], Sequence[Any]]:
        """Compiles the call, to be run once. A slow compiler can thus be told from a kernel that hangs."""
        inputs = self.make_inputs()
        caches = [nth for nth, each in enumerate(inputs) if isinstance(each, jax_kv.KVCache)]
        function = jax.jit(functools.partial(self.call, implementation), donate_argnums=caches)
        program = function.lower(*inputs).compile()
        return lambda: jax.block_until_ready(program(*inputs))


def measure_error(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error in any vector, relative to that vector's largest number. NaN if either has one."""
    errors = []
    for got, wanted in zip(_read_arrays(results), _read_arrays(expected), strict=True):
        errors.append((np.abs(got - wanted).max(-1) / np.abs(wanted).max(-1).clip(1e-30)).max())
    return float(np.max(errors))


def _read_arrays(results: Sequence[Any]) -> Iterator[np.ndarray]:
    for result in results:
        for array in result.read() if isinstance(result, jax_kv.KVCache) else [result]:
            yield np.asarray(array, np.float64)


def describe_error(error: float) -> str:
    return f"off by {error:.2g} (limit {TOLERANCE:.2g})"


def _draw(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def _draw_tokens(count: int, rows: int = 2) -> list[np.ndarray]:
    heads = _HEADS, _KV_HEADS, _KV_HEADS
    return [_draw(count + nth, rows, count, each, _DIM) for nth, each in enumerate(heads)]


@functools.partial(jax.jit, static_argnames=("page_size", "quantize"))
def _fill_cache(keys: ArrayLike, values: ArrayLike, **kind: Any) -> jax_kv.KVCache:
    empty = jax_kv.KVCache.create(batch_size=2, capacity=384, num_kv_heads=_KV_HEADS, head_dim=_DIM, **kind)
    return empty.append(keys, values, mask=np.arange(_LENGTHS.max()) < _LENGTHS[:, None])


def _attend(tokens: int, fork: bool = False, form: dict[str, Any] | None = None, **kind: Any) -> Launch:
    """`tokens` new tokens after two rows of unequal length, or with `fork` after two forks of the first.

    `form` has options for `attend`, and `kind` for `KVCache.create`.
    """
    options = form or {}

    def call(implementation: Implementation, *inputs: Any) -> Sequence[Any]:
        return jax_kv.attend(*inputs, implementation=implementation, **options)

    def make_inputs() -> list[Any]:
        cache = _fill_cache(*_draw_tokens(int(_LENGTHS.max()))[1:], **kind)
        rows = 1 if "cu_seqlens" in options else 2
        return [*_draw_tokens(tokens, rows), cache.take([0, 0]) if fork else cache]

    return Launch(call, make_inputs)


def _call_flash(implementation: Implementation, *inputs: Any) -> Sequence[Any]:
    table = np.array([[4, 0, 3], [5, 1, 2]], np.int32)
    options: dict[str, Any] = {"cache_seqlens": _LENGTHS, "block_table": table, "causal": True}
    return jax_kv.flash_attn_with_kvcache(*inputs, implementation=implementation, **options)


def _make_flash_inputs() -> list[np.ndarray]:
    query, key, value = _draw_tokens(1)
    pools = [_draw(seed, 6, 64, _KV_HEADS, _DIM) for seed in (4, 5)]
    angles = np.arange(192)[:, None] * 1e4 ** -np.linspace(0, 1, _DIM // 2)
    rotary = [turn(angles).astype(jnp.bfloat16) for turn in (np.cos, np.sin)]
    return [query, *pools, key, value, *rotary]


LAUNCHES = {
    "decode, plain": _attend(1),
    "decode, paged, after a fork": _attend(1, fork=True, page_size=64),
    "decode, int8": _attend(1, quantize="int8"),
    "decode, flash_attn_with_kvcache with rotary and block_table": Launch(_call_flash, _make_flash_inputs),
    "prefill, plain": _attend(200),
    "prefill, paged": _attend(200, page_size=64),
    "prefill, int8": _attend(200, quantize="int8"),
    "forms, a chunk mask": _attend(8, form={"chunk_mask": _draw(6, 2, 8, 8) > 0}),
    "forms, packed on pages": _attend(200, form={"cu_seqlens": [0, 1, 200]}, page_size=64),
}
