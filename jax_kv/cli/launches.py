"""Small calls that between them launch every GPU kernel, and their comparison with XLA.

`jax-kv doctor` makes them, and so does the first stage of `make gpu-check`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

import jax_kv
from jax_kv.attention.attend import attend_chunk
from jax_kv.attention.step import Projected
from jax_kv.backends import Implementation, dispatch
from jax_kv.cache import programs
from jax_kv.cache.cache import spec_of, state_of, with_state
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import round_up
from jax_kv.rope import Rotation

# Relative to a vector's largest number. Each back end rounds its softmax weights and output to bfloat16.
TOLERANCE = 3 * 2.0**-7

Operands = Sequence[Array | np.ndarray | jax_kv.KVCache]


class _Shape(NamedTuple):
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    lengths: tuple[int, int] = (150, 37)  # Of the two rows, before the call.
    latent_dim: int | None = None  # For MLA: the features of a key that are its value too.


_USUAL = _Shape()
_LONG = _Shape(kv_heads=1, lengths=(37, 1100))
_MLA = _Shape(heads=16, kv_heads=1, dim=576, latent_dim=512)


class Launch(NamedTuple):
    """`call(implementation, *make_inputs())` gives any output, and a `KVCache` or flash-attn's two caches."""

    call: Callable[..., Operands]
    make_inputs: Callable[[], Operands]

    def prepare(self, implementation: Implementation) -> Callable[[], Operands]:
        """Compiles the call, to be run once. A slow compiler can thus be told from a kernel that hangs."""
        inputs = self.make_inputs()
        caches = [nth for nth, each in enumerate(inputs) if isinstance(each, jax_kv.KVCache)]
        function = jax.jit(functools.partial(self.call, implementation), donate_argnums=caches)
        program = function.lower(*inputs).compile()
        return lambda: jax.block_until_ready(program(*inputs))


def measure_error(results: Operands, expected: Operands) -> float:
    """The largest error in any vector, relative to that vector's largest number. NaN if either has one."""
    errors = []
    for got, wanted in zip(_read_arrays(results), _read_arrays(expected), strict=True):
        errors.append((np.abs(got - wanted).max(-1) / np.abs(wanted).max(-1).clip(1e-30)).max())
    return float(np.max(errors))


def _read_arrays(results: Operands) -> Iterator[np.ndarray]:
    for result in results:
        for array in result.read() if isinstance(result, jax_kv.KVCache) else [result]:
            yield np.asarray(array, np.float64)


def describe_error(error: float) -> str:
    return f"off by {error:.2g} (limit {TOLERANCE:.2g})"


def append(
    implementation: Implementation,
    cache: jax_kv.KVCache,
    key: Array,
    value: Array | None,
    mask: np.ndarray | None = None,
) -> jax_kv.KVCache:
    """`KVCache.append` on this back end, which the method would choose for itself."""
    spec = spec_of(cache)
    chunk = Chunk.create(key.shape, cache.batch_size, mask=mask)
    writer = dispatch.create(implementation)
    state = programs.append(writer, spec, state_of(cache), spec.layer_index(None), chunk, key, value)
    return with_state(cache, state)


def _draw(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def _draw_tokens(shape: _Shape, count: int, rows: int = 2) -> list[Float[np.ndarray, "B T _ D"]]:
    """Queries, keys and values."""
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    return [_draw(count + nth, rows, count, each, shape.dim) for nth, each in enumerate(heads)]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _fill_cache(
    keys: Float[Array, "B T K D"],
    values: Float[Array, "B T K D"],
    shape: _Shape,
    page_size: int | None,
    quantize: Literal["int8"] | None,
) -> jax_kv.KVCache:
    longest = max(shape.lengths)
    empty = jax_kv.KVCache.create(
        batch_size=2,
        capacity=round_up(longest + 200, 64),
        num_kv_heads=shape.kv_heads,
        head_dim=shape.dim,
        value_dim=shape.latent_dim,
        values_in_keys=shape.latent_dim is not None,
        page_size=page_size,
        quantize=quantize,
    )
    mask = np.arange(longest) < np.array(shape.lengths)[:, None]
    return append("xla", empty, keys, None if shape.latent_dim else values, mask)


def _launch_attend(
    tokens: int,
    shape: _Shape = _USUAL,
    *,
    fork: bool = False,
    page_size: int | None = None,
    quantize: Literal["int8"] | None = None,
    chunk_mask: Bool[np.ndarray, "B T T"] | None = None,
    cu_seqlens: list[int] | None = None,
) -> Launch:
    """`tokens` new tokens after two rows of unequal length, or with `fork` after two forks of the first."""

    def call(
        implementation: Implementation, query: Array, key: Array, value: Array, cache: jax_kv.KVCache
    ) -> Operands:
        return jax_kv.attend(
            query,
            key,
            None if shape.latent_dim else value,
            cache,
            chunk_mask=chunk_mask,
            cu_seqlens=cu_seqlens,
            implementation=implementation,
        )

    def make_inputs() -> Operands:
        _, keys, values = _draw_tokens(shape, max(shape.lengths))
        cache = _fill_cache(keys, values, shape, page_size, quantize)
        rows = 2 if cu_seqlens is None else 1
        return [*_draw_tokens(shape, tokens, rows), cache.take([0, 0]) if fork else cache]

    return Launch(call, make_inputs)


def _tabulate_angles(positions: int) -> list[Float[np.ndarray, "T pairs"]]:
    """RoPE's cosines and sines."""
    angles = np.arange(positions)[:, None] * 1e4 ** -np.linspace(0, 1, _USUAL.dim // 2)
    return [turn(angles).astype(np.float32) for turn in (np.cos, np.sin)]


def _call_with_rope(
    implementation: Implementation, query: Array, key: Array, value: Array, cache: jax_kv.KVCache
) -> Operands:
    """The call that a layer makes."""
    cos, sin = (jnp.asarray(table)[None] for table in _tabulate_angles(query.shape[1]))
    chunk = Chunk.create(query.shape, cache.batch_size)
    rotation = Rotation(cos, sin, interleaved=False)
    out, cache, _ = attend_chunk(
        query,
        key,
        value,
        cache,
        chunk,
        implementation=implementation,
        rotation=rotation,
        projected=Projected(),
    )
    return out, cache


def _keep_and_append(
    implementation: Implementation, key: Array, value: Array, cache: jax_kv.KVCache
) -> Operands:
    marks = jnp.asarray(_draw(7, 2, 30) > 0)
    step = Chunk.create(marks.shape, cache.batch_size)
    state, _ = programs.keep(dispatch.create(implementation), spec_of(cache), state_of(cache), marks, step)
    return [append(implementation, with_state(cache, state), key, value)]


def _call_flash(
    implementation: Implementation,
    query: Array,
    k_cache: Array,
    v_cache: Array,
    key: Array,
    value: Array,
    cos: Array,
    sin: Array,
) -> Operands:
    table = jnp.array([[4, 0, 3], [5, 1, 2]], jnp.int32)
    return jax_kv.flash_attn_with_kvcache(
        query,
        k_cache,
        v_cache,
        key,
        value,
        cos,
        sin,
        cache_seqlens=jnp.asarray(_USUAL.lengths),
        block_table=table,
        causal=True,
        implementation=implementation,
    )


def _make_flash_inputs() -> list[np.ndarray]:
    query, key, value = _draw_tokens(_USUAL, 1)
    pools = [_draw(seed, 6, 64, _USUAL.kv_heads, _USUAL.dim) for seed in (4, 5)]
    rotary = [table.astype(jnp.bfloat16) for table in _tabulate_angles(192)]
    return [query, *pools, key, value, *rotary]


LAUNCHES = {
    "decode, plain": _launch_attend(1),
    "decode, paged, after a fork": _launch_attend(1, fork=True, page_size=64),
    "decode, a layer's, with RoPE": Launch(_call_with_rope, _launch_attend(1).make_inputs),
    "decode, int8": _launch_attend(1, quantize="int8"),
    "decode, flash_attn_with_kvcache with rotary and block_table": Launch(_call_flash, _make_flash_inputs),
    "prefill, plain": _launch_attend(200),
    "prefill, paged": _launch_attend(200, page_size=64),
    "prefill, int8": _launch_attend(200, quantize="int8"),
    "prefill, split over the keys": _launch_attend(20, _LONG),
    "teams, a draft of 16 tokens with RoPE": Launch(_call_with_rope, _launch_attend(16).make_inputs),
    "teams, MLA on pages": _launch_attend(1, _MLA, page_size=64),
    "teams, a chunk of MLA": _launch_attend(20, _MLA),
    "forms, a chunk mask": _launch_attend(8, chunk_mask=_draw(6, 2, 8, 8) > 0),
    "forms, packed on pages": _launch_attend(40, _LONG, cu_seqlens=[0, 1, 40], page_size=64),
    "forms, keep and append, after a fork": Launch(
        _keep_and_append, lambda: _launch_attend(8, fork=True, page_size=64).make_inputs()[1:]
    ),
}
