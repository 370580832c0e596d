"""The CPU's contestants that run in JAX. Each is checked against the workload's answer before it is timed."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_kv
from benchmarks.timing import Measure, seconds_of
from benchmarks.workload import TOLERANCES, Workload
from jax_kv.backends.base import Backend

State = TypeVar("State")


def donated_step(
    step: Callable[[Any, State], tuple[Any, State]], inputs: Any, state: State, undo: Callable[[State], State]
) -> tuple[Measure, Any]:
    """How to time `step(inputs, state)` with its state donated, and the step's output.

    `undo` takes a step back, off the clock, so that every measurement starts from the same lengths.
    """
    program = jax.jit(step, donate_argnums=1).lower(inputs, state).compile()
    output = None

    def run() -> None:
        nonlocal output, state
        output, state = jax.block_until_ready(program(inputs, state))

    def measure() -> float:
        nonlocal state
        seconds = seconds_of(run)
        state = jax.block_until_ready(undo(state))
        return seconds

    measure()
    return measure, output


def _contestant(
    name: str,
    work: Workload,
    step: Callable[[Any, State], tuple[jax.Array, State]],
    state: State,
    undo: Callable[[State], State] = lambda state: state,
    tolerance: float = TOLERANCES[None],
) -> Measure:
    measure, output = donated_step(step, jax.device_put((work.query, *work.new)), state, undo)
    work.check(name, output, tolerance)
    return measure


@jax.jit(static_argnames=("work", "kind"))
def _filled(sequence: jax.Array, work: Workload, kind: tuple[tuple[str, Any], ...]) -> jax_kv.KVCache:
    """A cache with all but the new tokens. Rows grow together, so their pages interleave as on a server."""
    shape = {"batch_size": work.batch, "num_kv_heads": work.kv_heads, "head_dim": work.dim}
    cache = jax_kv.KVCache.create(**shape, capacity=work.capacity, dtype=work.dtype, **dict(kind))
    chunks = jnp.pad(sequence, ((0, 0), (0, -sequence.shape[1] % 64), (0, 0), (0, 0)))
    before = np.array(work.lengths)[:, None] - work.tokens

    def append(cache: jax_kv.KVCache, chunk: jax.Array) -> tuple[jax_kv.KVCache, None]:
        keys, values = jnp.broadcast_to(chunk[:, None], (2, work.batch, *chunk.shape[1:]))
        return cache.append(keys, values, mask=cache.positions(64) < before), None

    return jax.lax.scan(append, cache, chunks.reshape(2, -1, 64, work.kv_heads, work.dim).swapaxes(0, 1))[0]


def ours(work: Workload, implementation: str | Backend | None = None, **kind: Any) -> Measure:
    """A whole donated `attend`: the append, and the attention."""
    return _contestant(
        "jax_kv",
        work,
        lambda inputs, cache: jax_kv.attend(*inputs, cache, implementation=implementation),
        # jit's cache keeps the static workload alive, so it gets a copy that holds no arrays.
        _filled(work.sequence, dataclasses.replace(work), tuple(kind.items())),
        lambda cache: cache.rewind(work.tokens),
        TOLERANCES[kind.get("quantize")],
    )


def _slots(work: Workload) -> tuple[jax.Array, ...]:
    """Keys and values `[B, capacity, K, D]`, with the new tokens already in them."""
    padded = np.pad(work.sequence, ((0, 0), (0, work.capacity - max(work.lengths)), (0, 0), (0, 0)))
    return tuple(jax.device_put(np.tile(part, (work.batch, 1, 1, 1))) for part in padded)


def jax_nn(work: Workload) -> Measure:
    """`jax.nn.dot_product_attention` with lengths, for one token. It does not append."""

    def step(inputs: tuple, state: tuple) -> tuple[jax.Array, tuple]:
        keys, values, lengths = state
        options = {"key_value_seq_lengths": lengths, "implementation": "xla"}
        return jax.nn.dot_product_attention(inputs[0], keys, values, **options), state

    return _contestant("jax.nn", work, step, (*_slots(work), jnp.array(work.lengths, jnp.int32)))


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
        (*_slots(work), jnp.int32(length - 1)),
        lambda state: (*state[:2], state[2] - 1),
    )
