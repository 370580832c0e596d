"""The chains that run in JAX, each as one program. Programs compile in the background, side by side."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_kv
from benchmarks.gpu.chain import FLUSH_PASSES, Chain, Contestant, large_array_size, on_card, steps_for
from benchmarks.workload import TOLERANCES, Workload
from jax_kv import KVCache
from jax_kv.backends.base import Backend

_COMPILERS = concurrent.futures.ThreadPoolExecutor(max_workers=8)
_compiling: list[concurrent.futures.Future] = []
_sum = jax.jit(jnp.sum)


def kernel() -> str:
    """The back end is asked for by name, so that a fallback to XLA is never timed as the kernel."""
    return "pallas" if on_card() else "pallas_interpret"


def _compiled(function: Callable, *arguments: Any, donate: tuple[int, ...] = ()) -> Callable:
    """`function` for arguments of these shapes. Its first call waits for the compiler."""
    lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
    _compiling.append(program := _COMPILERS.submit(lowered.compile))
    return lambda *arguments: program.result()(*arguments)


def wait_for_compilers() -> None:
    concurrent.futures.wait(_compiling)
    _compiling.clear()


@functools.cache
def _large_array() -> Array:
    return jnp.ones(large_array_size(), jnp.float32)


def _flush() -> Callable[[], object]:
    return [_sum(_large_array()) for _ in range(FLUSH_PASSES)][-1].block_until_ready


class States:
    """`make(source)` builds the state of one step, usually a cache. `undo` takes a step's append back."""

    def __init__(self, source: np.ndarray, make: Callable[[Array], Any], undo: Callable | None = None):
        self.source, make = source, jax.jit(make)
        self.shape = make.eval_shape(source)
        self.make = _compiled(make, source)
        self.undo = undo and _compiled(undo, self.shape, donate=(0,))


def contestant(
    step: Callable[[Array, Any, Any], tuple[Array, Any]],
    first: np.ndarray,
    shared: Any,
    states: States,
    count: int,
    check: Callable[[np.ndarray], None],
) -> Contestant:
    """A chain of `count` steps, each with a state of its own.

    `step(last, shared, state)` gives an output and the new state. `last` is the previous step's output, or
    `first` in the first step. Every step gets the same `shared`.
    """

    def steps(last: Array, shared: Any, before: list) -> tuple[list, list]:
        inputs, after = [], []
        for state in before:
            # Without the barrier XLA could merge the appends of several steps, which need no query.
            last, shared, state = lax.optimization_barrier((last, shared, state))
            inputs.append(last)
            last, state = step(last, shared, state)
            after.append(state)
        # Returning each output from behind its barrier keeps the steps in turn, even if they ignore `last`.
        return [*inputs[1:], last], after

    program = _compiled(steps, first, shared, [states.shape] * count, donate=(2,))

    def start() -> Chain:
        inputs, source = jax.device_put(((first, shared), states.source))
        held = [states.make(source) for _ in range(count)]

        def run() -> Array:
            outputs, held[:] = program(*inputs, held)
            outputs[-1].block_until_ready()
            return outputs[0]

        def undo() -> None:
            if states.undo:
                held[:] = jax.block_until_ready([states.undo(state) for state in held])

        run()
        undo()
        check(np.asarray(run()))  # The second call is checked, since it is like the timed calls.
        undo()
        return Chain(count, run, _flush, undo)

    return Contestant(start, appends=states.undo is not None)


def _split(parts: Array) -> tuple[Array, Array | None]:
    """Keys and values. MLA has no values of their own."""
    return parts[0], parts[1] if len(parts) == 2 else None


def filled(cache: KVCache, work: Workload, sequence: Array, layer: Array | None = None) -> KVCache:
    """The cache with all of the workload's tokens but the new ones."""
    before = np.array(work.lengths) - work.counts
    if not (longest := int(before.max())):
        return cache
    shape = (len(sequence), work.batch, longest, *sequence.shape[2:])
    keys, values = _split(jnp.broadcast_to(sequence[:, None, :longest], shape))
    mask = jnp.arange(longest) < before[:, None]
    return cache.append(keys, values, mask=mask, layer=layer)


@functools.lru_cache(maxsize=1)  # A sweep's contestants share these programs.
def _caches(work: Workload, **kind: Any) -> States:
    def make(sequence: Array) -> KVCache:
        shape = {"batch_size": work.batch, "num_kv_heads": work.kv_heads, "head_dim": work.dim}
        shape |= {"value_dim": work.value_dim, "values_in_keys": bool(work.latent)}
        return filled(
            KVCache.create(**shape, capacity=work.capacity, dtype=work.dtype, **kind), work, sequence
        )

    return States(work.sequence, make, lambda cache: cache.rewind(work.counts))


def ours(work: Workload, implementation: str | Backend | None = None, **kind: Any) -> Contestant:
    """A whole donated `attend`: the append, and the attention."""

    def step(last: Array, shared: tuple, cache: KVCache) -> tuple[Array, KVCache]:
        first, new, offsets = shared
        query = first if work.latent else last  # MLA's output is too narrow to be the next query.
        options = {"cu_seqlens": offsets, "implementation": implementation or kernel()}
        return jax_kv.attend(query, *new, cache, **options)

    shared = work.query if work.latent else None, _split(work.new), work.offsets if work.chunk else None
    check = functools.partial(work.check, "jax_kv", tolerance=TOLERANCES[kind.get("quantize")])
    return contestant(step, work.query, shared, _caches(work, **kind), steps_for(work), check)


def cudnn(work: Workload) -> Contestant:
    """`jax.nn.dot_product_attention` with lengths, for one token. torch's SDPA takes no lengths."""

    def step(query: Array, lengths: Array, slots: tuple[Array, Array]) -> tuple[Array, tuple]:
        options = {"key_value_seq_lengths": lengths, "implementation": "cudnn" if on_card() else "xla"}
        return jax.nn.dot_product_attention(query, *slots, **options), slots

    states = States(work.sequence, lambda both: tuple(jnp.tile(x, (work.batch, 1, 1, 1)) for x in both))
    check = functools.partial(work.check, "jax.nn")
    return contestant(step, work.query, np.array(work.lengths, np.int32), states, steps_for(work), check)


def copy() -> Chain:
    """Steps that each read and write the large array's bytes."""
    arrays, touch = [jnp.zeros_like(_large_array())], jax.jit(lambda x: x + 1, donate_argnums=0)

    def run() -> None:
        for _ in range(2):
            arrays.append(touch(arrays.pop()))
        arrays[0].block_until_ready()

    return Chain(2, run, _flush)
