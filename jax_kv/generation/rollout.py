"""`rollout`: its checks, and its program run alone or as a part of the caller's."""

import dataclasses
import functools
from collections.abc import Iterable, Sized
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_kv import checks, derivatives
from jax_kv.generation import device_loop
from jax_kv.generation.logits_fn import KEPT_PROGRAMS, Binder, split, trace
from jax_kv.generation.model import Cache, Model, Structure, check_model, find_context, flatten
from jax_kv.generation.request import (
    check_budget,
    check_context,
    check_history,
    check_rows,
    refuse_text,
    stop_table,
)
from jax_kv.generation.runner import Programs, Runner
from jax_kv.generation.sampling import LogitsFn
from jax_kv.generation.settings import Keys, Setting, checked_sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rollout(Generic[Cache]):
    """What `rollout` gives, as a pytree.

    Attributes:
      tokens: int32 `[B, max_new_tokens]`: the new tokens, the stop token included, then zeros.
      logprobs: float32 `[B, max_new_tokens]`: the model's log-probability of each, then zeros. The last of a
        row that failed is NaN.
      lengths: int32 `[B]`: how many entries each row has, a failed one included.
      cache: Holds the prompts and every token whose logprob is not NaN. A row that had no room is
        `overflowed`.
    """

    tokens: Array
    logprobs: Array
    lengths: Array
    cache: Cache = dataclasses.field(repr=False)


def rollout(
    model: Model[Cache],
    tokens: checks.Values,
    *,
    mask: checks.Values | None = None,
    max_new_tokens: int,
    temperature: Setting = 0.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
    key: Keys | None = None,
    repetition_penalty: Setting | None = None,
    logits_fn: LogitsFn | None = None,
    stop_tokens: Iterable[int] | Array | None = None,
    cache: Cache | None = None,
    history: checks.Values | None = None,
) -> Rollout[Cache]:
    """`generate` on arrays, as one program that can run inside `jit` or `scan`.

    The other arguments are `generate`'s, and so are the tokens for the same key. All but `max_new_tokens` may
    be traced. A row ends with NaN as its last logprob if it overflows, meets NaN logits, or has a traced
    argument that would have been refused. The logprobs have no derivative: train with `model(tokens, None)`.

    Args:
      tokens: The prompts' ids, `[B, T]`.
      mask: `[B, T]`, true at real tokens. Padding may stand anywhere and hold any id.
      cache: A cache to go on from. Outside `jit`, `vmap` and `grad` it is consumed, unless the call is
        refused. The default one holds `T + max_new_tokens` tokens in each row.
      history: The ids that `cache` already holds, `[B, S]`, padded with -1. `repetition_penalty` needs them.
    """
    check_model(model)
    budget = checks.size("max_new_tokens", max_new_tokens, least=0)
    tokens, mask = _checked_prompts(tokens, mask)
    batch, count = tokens.shape
    history = None if history is None else _checked_history(history, batch)
    sampler = checked_sampler(batch, temperature, top_k, top_p, repetition_penalty, key)
    unbound, arrays = split(logits_fn)
    max_length = find_context(model, cache)
    # With a traced mask, all that is known is that each row has at least one token.
    sizes = np.ones(batch, int) if checks.is_traced(mask) else mask.sum(axis=1)
    check_budget(budget)
    if cache is None:
        check_context(np.zeros_like(sizes), sizes, budget, max_length)
        cache = model.init_cache(batch, min(count + budget, max_length or count + budget))
    structure, weights, buffers = flatten(model, cache)
    for kv_cache in structure.caches(buffers):
        check_rows(kv_cache.batch_size, batch)

    runner = None  # Stays None under a transformation, where the loop joins the caller's program.
    if checks.under_transformation(weights, buffers, tokens, mask, sampler, arrays, stop_tokens, history):
        check_context(np.zeros_like(sizes), sizes, budget, max_length)
        vocab_size = _vocab_size(structure, weights, buffers, batch)
    else:
        runner = Runner(structure, weights, buffers)
        states = runner.states()
        for state in states:
            check_context(state.lengths, sizes, budget, max_length)
        counts = None if history is None else np.sum(history != -1, axis=1)
        check_history(states, counts, sampler.repetition_penalty, budget)
        vocab_size = runner.vocab_size(batch)
    if not checks.is_traced(tokens, mask):
        checks.in_vocabulary("tokens", tokens, vocab_size, real=mask)
    if isinstance(history, np.ndarray):
        checks.in_vocabulary("history", np.where(history == -1, 0, history), vocab_size)
    ids = checks.integers("tokens", tokens, tokens.shape)
    inputs = device_loop.Inputs(ids, mask, sampler, _stops(stop_tokens, model, vocab_size), history)

    if runner is not None:
        traced_fn, read_arrays = trace(logits_fn, batch, vocab_size, budget)
        # The function may close over a value of the caller's `grad` or `vmap`.
        if checks.is_traced(read_arrays):
            runner = None
    if runner is None:
        program = functools.partial(device_loop.run, structure, unbound, budget, max_length)
        results, buffers = _without_derivative(program, weights, buffers, inputs, arrays)
    else:
        program = _compile(traced_fn, runner.programs, budget, max_length)
        results, buffers = program(
            runner.weights, runner.buffers, runner.place(inputs), runner.bring(read_arrays)
        )
    new_tokens, logprobs, lengths = results
    return Rollout(new_tokens, logprobs, lengths, structure.cache_tree.unflatten(buffers))


def _checked_prompts(tokens: Any, mask: Any) -> tuple[Any, Any]:
    """The tokens and a bool mask, each on the host unless it is traced."""
    refuse_text("tokens", tokens)
    tokens = checks.token_rows(tokens, "int", ("B", "T"))
    mask = np.ones(tokens.shape, bool) if mask is None else checks.mask(mask, *tokens.shape)
    tokens, mask = (array if checks.is_traced(array) else checks.on_host(array) for array in (tokens, mask))
    if not checks.is_traced(mask) and not (filled := mask.any(axis=1)).all():
        raise ValueError(
            f"Row {filled.argmin()} of mask marks no token; expected at least one. To go on with nothing "
            "new, pass cache.rewind(1) and the row's last token."
        )
    return tokens, mask.astype(bool)


def _checked_history(history: Any, batch: int) -> Any:
    """int32 `[B, S]`, on the host unless it is traced."""
    refuse_text("history", history)
    if isinstance(history, list | tuple):
        widths = {len(row) if isinstance(row, Sized) else None for row in history}
        if len(widths) > 1:
            raise ValueError("history has rows of different lengths. Pad them with -1.")
        if widths == {0}:  # NumPy would take empty lists for floats.
            history = np.zeros((len(history), 0), np.int32)
    history = checks.integers("history", history, (batch, "S"))
    return history if checks.is_traced(history) else checks.on_host(history)


def _stops(stop_tokens: Any, model: object, vocab_size: int) -> Any:
    if not checks.is_traced(stop_tokens):
        return stop_table(stop_tokens, model, vocab_size)
    ids = checks.integers("stop_tokens", stop_tokens, ("count",))
    return (jnp.arange(vocab_size, dtype=jnp.int32)[:, None] == ids[None]).any(axis=1)


def _vocab_size(structure: Structure, weights: list, buffers: list, batch: int) -> int:
    step = np.zeros((batch, 1), np.int32), np.ones((batch, 1), bool)
    logits, _, _ = jax.eval_shape(device_loop.jitted_forward(structure), weights, buffers, *step)
    return logits.shape[1]


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _compile(bind: Binder | None, programs: Programs, budget: int, max_length: int | None) -> Any:
    def rollout(*args: Any) -> Any:
        return device_loop.run(programs.structure, bind, budget, max_length, *args)

    return jax.jit(
        rollout,
        donate_argnums=1,
        in_shardings=(programs.weight_shardings, programs.buffer_shardings, programs.replicated, None),
        out_shardings=(programs.replicated, programs.buffer_shardings),
    )


def _without_derivative(program: Any, weights: list, buffers: list, *others: Any) -> Any:
    """Runs the program. Using a derivative of its results with respect to weights or cache is an error."""

    def is_float(array: Any) -> bool:
        return jnp.issubdtype(jax.typeof(array).dtype, jnp.floating)

    def rollout(*args: Any) -> Any:
        return program(*args)

    # A new function for each call, so that JAX traces `logits_fn` as it stands now.
    leaves, tree = jax.tree.flatten(jax.jit(rollout)(*lax.stop_gradient((weights, buffers, *others))))
    floats = derivatives.tied(
        [leaf for leaf in leaves if is_float(leaf)],
        _depending_on([leaf for leaf in (*weights, *buffers) if checks.is_traced(leaf) and is_float(leaf)]),
        "rollout gives none. Score its tokens with model(tokens, None)",
    )
    guarded = iter(floats)
    return jax.tree.unflatten(tree, [next(guarded) if is_float(leaf) else leaf for leaf in leaves])


@jax.custom_jvp
def _depending_on(sources: list[Array]) -> Array:
    """A zero that has a tangent if any source has, so that one scalar can stand for hundreds of weights."""
    return jnp.zeros((), jnp.float32)


def _depending_on_jvp(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> tuple[Array, Array]:
    sums = [each.astype(jnp.float32).sum() for each in tangents[0] if not isinstance(each, SymbolicZero)]
    return _depending_on(*primals), sum(sums, jnp.zeros((), jnp.float32))


_depending_on.defjvp(_depending_on_jvp, symbolic_zeros=True)
