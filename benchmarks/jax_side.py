"""The CPU's contestants that run in JAX. Each is checked against the workload's answer before it is timed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_kv
from benchmarks.timing import Measure, seconds_of
from benchmarks.workload import TOLERANCES, Workload


def _contestant(
    name: str,
    work: Workload,
    step: Callable[[Any, Any], tuple[jax.Array, Any]],
    fresh: Callable[[], Any],
    undo: Callable[[Any], Any] = lambda state: state,
    tolerance: float = 0.03,
) -> Measure:
    """`step(inputs, state)` gives the output and the state, which is donated; `undo` takes the step back."""
    inputs = jax.device_put((work.query, *work.new))
    states = [fresh()]
    steps = jax.jit(lambda inputs, states: [step(inputs, state) for state in states], donate_argnums=1)
    program = steps.lower(inputs, states).compile()
    results: list = []

    def run() -> None:
        results[:] = jax.block_until_ready(program(inputs, states))

    def measure() -> float:
        seconds = seconds_of(run)
        states[:] = jax.block_until_ready([undo(state) for _, state in results])
        return seconds

    measure()
    work.check(name, results[0][0], tolerance)
    return measure


def ours(work: Workload, implementation: Any = None, **kind: Any) -> Measure:
    """A whole donated `attend`: the append, and the attention."""

    @jax.jit
    def fresh(sequence: jax.Array) -> jax_kv.KVCache:
        shape = {"batch_size": work.batch, "num_kv_heads": work.kv_heads, "head_dim": work.dim}
        cache = jax_kv.KVCache.create(**shape, capacity=work.capacity, dtype=work.dtype, **kind)
        chunks = jnp.pad(sequence, ((0, 0), (0, -sequence.shape[1] % 64), (0, 0), (0, 0)))

        def append(cache: jax_kv.KVCache, chunk: jax.Array) -> tuple[jax_kv.KVCache, None]:
            keys, values = jnp.broadcast_to(chunk[:, None], (2, work.batch, *chunk.shape[1:]))
            mask = cache.positions(64) < np.c_[list(work.lengths)] - work.tokens
            return jax_kv.attend(keys, keys, values, cache, mask=mask, implementation="xla")[1], None

        chunks = chunks.reshape(2, -1, 64, work.kv_heads, work.dim).swapaxes(0, 1)
        return jax.lax.scan(append, cache, chunks)[0]

    return _contestant(
        "jax_kv",
        work,
        lambda inputs, cache: jax_kv.attend(*inputs, cache, implementation=implementation),
        functools.partial(fresh, work.sequence),
        lambda cache: cache.rewind(work.tokens),
        TOLERANCES[kind.get("quantize")],
    )


def _slots(work: Workload) -> tuple[jax.Array, ...]:
    """Keys and values `[B, capacity, K, D]`, with the new tokens already in them."""
    padded = jnp.pad(work.sequence, ((0, 0), (0, work.capacity - max(work.lengths)), (0, 0), (0, 0)))
    return tuple(jnp.tile(part, (work.batch, 1, 1, 1)) for part in padded)


def jax_nn(work: Workload) -> Measure:
    """`jax.nn.dot_product_attention` with lengths. It does not append."""
    if work.tokens > 1:
        raise NotImplementedError(
            "its causal mask is aligned to the first key, so it cannot take several new tokens"
        )

    def step(inputs: tuple, state: tuple) -> tuple[jax.Array, tuple]:
        keys, values, lengths = state
        options = {"key_value_seq_lengths": lengths, "implementation": "xla"}
        return jax.nn.dot_product_attention(inputs[0], keys, values, **options), state

    return _contestant("jax.nn", work, step, lambda: (*_slots(work), jnp.array(work.lengths, jnp.int32)))


def flax_decode(work: Workload) -> Measure:
    """Flax's `decode=True`, with its projections replaced by the workload's query, key and value."""
    [length] = set(work.lengths)
    layer = nnx.MultiHeadAttention(
        work.heads, 1, work.heads * work.dim, num_kv_heads=work.kv_heads, decode=True, rngs=nnx.Rngs(0)
    )

    def step(inputs: tuple, state: tuple) -> tuple[jax.Array, tuple]:
        module = nnx.clone(layer)
        module.query, module.key, module.value = (nnx.static(lambda _, x=x, **__: x) for x in inputs)
        module.out = nnx.static(lambda heads, **_: heads)
        module.cached_key, module.cached_value, module.cache_index = (nnx.Cache(x) for x in state)
        out = module(jnp.zeros((work.batch, 1, 1)))
        return out, (module.cached_key[...], module.cached_value[...], module.cache_index[...])

    return _contestant(
        "Flax",
        work,
        step,
        lambda: (*_slots(work), jnp.int32(length - 1)),
        lambda state: (*state[:2], state[2] - 1),
    )
