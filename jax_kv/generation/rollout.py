"""`rollout`: `advance` in a `while_loop`, run alone or as a part of the caller's program."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.stages import Wrapped
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_kv import checks, derivatives, sharding
from jax_kv.cache.stepping import lengths_between_steps
from jax_kv.generation import request, sampling
from jax_kv.generation.advance import (
    FAILED,
    REFUSED,
    RUNNING,
    Carry,
    FeedFn,
    Origin,
    Programs,
    Progress,
    Rules,
    advance,
    draw,
    feed,
    finish,
    prepare,
)
from jax_kv.generation.logits_fn import KEPT_PROGRAMS, Binder, split, trace
from jax_kv.generation.model import (
    AnyArray,
    Cache,
    Model,
    Structure,
    check_model,
    find_context,
    flatten,
    trace_vocab_size,
)
from jax_kv.generation.sampling import History, LogitsFn
from jax_kv.generation.settings import Keys, Sampler, Setting, make_sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rollout(Generic[Cache]):
    """What `rollout` gives, as a pytree.

    Attributes:
      tokens: The new tokens, the stop token included, then zeros.
      logprobs: The model's log-probability of each, then zeros. The last of a row that failed is NaN.
      lengths: How many entries each row has, a failed one included.
      cache: Holds the prompts and every token whose logprob is not NaN. A row that had no room is
        `overflowed`.
    """

    tokens: Int[Array, "B max_new_tokens"]
    logprobs: Float[Array, "B max_new_tokens"]
    lengths: Int[Array, " B"]
    cache: Cache = dataclasses.field(repr=False)


_Outputs = tuple[tuple[Array, Array, Array], list[Array]]  # `Rollout`'s arrays, then the cache's buffers.


class _Arguments(NamedTuple):
    """The arrays of a call, besides the model's and the cache's."""

    tokens: AnyArray  # int32 [B, T]
    mask: AnyArray  # bool [B, T]
    sampler: Sampler
    stops: AnyArray  # bool [vocab]
    cached_ids: AnyArray | None  # int32 [B, S], padded with -1: the argument `history`


def rollout(
    model: Model[Cache],
    tokens: Int[ArrayLike, "B T"] | Sequence[Sequence[int]],
    *,
    mask: Bool[ArrayLike, "B T"] | Sequence[Sequence[int]] | None = None,
    max_new_tokens: int,
    temperature: Setting = 0.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
    key: Keys | None = None,
    repetition_penalty: Setting | None = None,
    logits_fn: LogitsFn | None = None,
    stop_tokens: Iterable[int] | Int[Array, " stops"] | None = None,
    cache: Cache | None = None,
    history: Int[ArrayLike, "B S"] | Sequence[Sequence[int]] | None = None,
) -> Rollout[Cache]:
    """`generate` on arrays, as one program that can run inside `jit` or `scan`.

    The other arguments are `generate`'s, and so are the tokens for the same key. All but `max_new_tokens` may
    be traced. The logprobs have no derivative: train with `model(tokens, None)`. Under `vmap` JAX selects
    between the old and the new cache at each step, so more rows are cheaper.

    A row that fails ends with NaN as its last logprob. If it had no room, its last token is the one drawn,
    and otherwise 0. It is `overflowed` if it had no room or its prompt was not stored, but not after NaN
    logits, or a traced setting, mask or history that would have been refused.

    Args:
      tokens: The prompts' ids.
      mask: True at real tokens. Padding may stand anywhere and hold any id.
      stop_tokens: A traced id outside the vocabulary never matches, so -1 can pad.
      cache: A cache to go on from. Outside `jit`, `vmap` and `grad` it is consumed, unless the call is
        refused. The default one holds `T + max_new_tokens` tokens in each row. A smaller one is
        accepted, since rows may stop in time.
      history: The ids that `cache` already holds, padded with -1. `repetition_penalty` needs them.
    """
    check_model(model)
    budget = checks.size("max_new_tokens", max_new_tokens, least=0)
    ids, real = request.parse_padded_prompts(tokens, mask)
    batch, width = ids.shape
    cached_ids = None if history is None else request.parse_padded_history(history, batch)
    sampler = make_sampler(temperature, top_k, top_p, repetition_penalty, key, batch)
    template, leaves = split(logits_fn)
    max_length = find_context(model, cache)
    # With a traced mask, all that is known is that each row has at least one token.
    sizes = real.sum(axis=1) if isinstance(real, np.ndarray) else np.ones(batch, int)
    request.check_budget(budget)
    if cache is None:
        request.check_context(0, sizes, budget, max_length)
        cache = model.init_cache(batch, min(width + budget, max_length or width + budget))
    structure, weights, buffers = flatten(model, cache, batch)

    programs = None  # Stays None under a transformation, where the loop joins the caller's program.
    if checks.under_transformation(weights, buffers, ids, real, sampler, leaves, stop_tokens, cached_ids):
        request.check_context(0, sizes, budget, max_length)
        one_token = np.zeros((batch, 1), np.int32), np.ones((batch, 1), bool)
        vocab_size = trace_vocab_size(structure, weights, buffers, *one_token)
    else:
        programs, weights, buffers = prepare(structure, weights, buffers)
        caches = programs.measure(buffers)
        history_sizes = None if cached_ids is None else np.sum(cached_ids != -1, axis=1)
        request.check_held(caches, sizes, budget, max_length, history_sizes, sampler.repetition_penalty)
        vocab_size = programs.find_vocab_size(weights, buffers, batch)
    if isinstance(ids, np.ndarray) and isinstance(real, np.ndarray):
        checks.in_vocabulary("tokens", ids, vocab_size, real=real)
    if isinstance(cached_ids, np.ndarray):
        checks.in_vocabulary("history", np.where(cached_ids == -1, 0, cached_ids), vocab_size)
    stops = request.mark_stops(stop_tokens, model, vocab_size)
    arguments = _Arguments(checks.integers("tokens", ids, ids.shape), real, sampler, stops, cached_ids)

    bind, arrays = (None, []) if programs is None else trace(logits_fn, batch, vocab_size, budget)
    # Even with no traced argument, `logits_fn` may close over a value of the caller's `grad` or `vmap`.
    if programs is None or checks.is_traced(arrays):
        loop = functools.partial(_loop, structure, template, budget, max_length)
        results, buffers = _run_without_derivative(loop, weights, buffers, arguments, leaves)
    else:
        program = _jit_loop(programs, bind, budget, max_length)
        results, buffers = program(weights, buffers, programs.place(arguments), programs.bring(arrays))
    new_tokens, logprobs, lengths = results
    return Rollout(new_tokens, logprobs, lengths, structure.cache_tree.unflatten(buffers))


def _loop(
    structure: Structure,
    bind: Binder | None,
    budget: int,
    max_length: int | None,
    weights: list[Array],
    buffers: list[Array],
    arguments: _Arguments,
    arrays: list[AnyArray],
) -> _Outputs:
    """The whole program. It cannot raise, so what is wrong with a traced argument ends that row."""
    tokens, mask, sampler, stops, cached_ids = jax.tree.map(jnp.asarray, arguments)
    batch = len(tokens)
    vocab_size = len(stops)
    rows = sharding.row_split_of(tokens)

    def feed_rows(carry: Carry, chunk: Array, real: Array) -> Carry:
        # On an explicit mesh the model always gets its tokens split as the caller split the prompts.
        return feed(structure, weights, carry, sharding.reshard(chunk, rows), sharding.reshard(real, rows))

    sizes = mask.sum(axis=1, dtype=jnp.int32)
    lengths = [lengths_between_steps(cache) for cache in structure.caches(buffers)]
    origin = Origin(lengths, structure.select_extras(buffers), sizes)
    held = functools.reduce(jnp.maximum, lengths)
    context = checks.INT32_MAX if max_length is None else min(max_length, checks.INT32_MAX)
    context_left = context - held - sizes

    refused = (context_left < 0) | (mask & ((tokens < 0) | (tokens >= vocab_size))).any(axis=1)
    mask &= ~refused[:, None]
    tokens = jnp.where(mask, tokens, 0)
    carry = Carry(buffers, Progress(jnp.full(batch, RUNNING, jnp.int32), -sizes))
    carry = _prefill(feed_rows, carry, tokens, mask, vocab_size, weights)
    for cache, before in zip(structure.caches(carry.buffers), lengths, strict=True):
        refused |= lengths_between_steps(cache) > before + sizes  # The model stored its padding.

    assert carry.logits is not None
    by_row = functools.partial(sharding.auto_partition, out_specs=sharding.row_split_of(carry.logits))
    seen, faulty = by_row(_read_history)(sampler, held, tokens, mask, cached_ids, stops)
    faulty |= (sizes == 0) | ~sampler.valid
    status, counts = carry.progress
    status = jnp.where(faulty & (status == RUNNING), FAILED, status)
    # A negative count has `finish` take back whatever a refused row stored.
    progress = Progress(jnp.where(refused, REFUSED, status), jnp.where(refused, -1, counts))
    carry = carry._replace(progress=progress, history=History(seen, jnp.zeros((batch, budget), jnp.int32)))

    rules = Rules(sampler, stops, jnp.full(batch, budget, jnp.int32), context_left)
    draw_rows = functools.partial(draw, bind, arrays, rules)

    def step(loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, logprobs = loop
        carry, drawn = advance(carry, draw_rows, feed_rows)
        return carry, by_row(sampling.write_column)(logprobs, drawn.logprobs, drawn.progress.counts)

    def is_running(loop: tuple[Carry, Array]) -> Array:
        return jnp.any(loop[0].progress.status == RUNNING)

    logprobs = jnp.zeros((batch, budget), jnp.float32)
    entries = jnp.zeros(batch, jnp.int32)
    if budget:
        first = sharding.cast_first_carry(step, (carry, logprobs), (weights, arguments, arrays))
        carry, logprobs = lax.while_loop(is_running, step, first)
        logprobs, entries = by_row(_mark_failures)(logprobs, carry.progress)
    buffers = finish(structure, carry.buffers, origin, carry.progress, freeze=True)
    assert isinstance(carry.history.tokens, Array)
    return (carry.history.tokens, logprobs, entries), buffers


def _prefill(
    feed: FeedFn, carry: Carry, tokens: Array, mask: Array, vocab_size: int, weights: list[Array]
) -> Carry:
    """Feeds the prompts in chunks of one width."""
    batch, columns = tokens.shape
    chunks = -(-columns // request.PREFILL_CHUNK)
    width = -(-columns // chunks)
    if chunks == 1:
        return feed(carry, tokens, mask)

    def split_columns(array: Array) -> Array:
        return jnp.pad(array, ((0, 0), (chunks * width - columns, 0))).reshape(batch, chunks, width)

    split_by_row = sharding.auto_partition(split_columns, sharding.row_split_of(tokens))
    tokens = split_by_row(tokens).swapaxes(0, 1)
    mask = split_by_row(mask).swapaxes(0, 1)
    carry = carry._replace(logits=jnp.zeros((batch, vocab_size), jnp.float32))
    carry = sharding.cast_first_carry(
        lambda each: feed(each, tokens[0], mask[0]), carry, (weights, tokens, mask)
    )
    carry, _ = lax.scan(lambda each, chunk: (feed(each, *chunk), None), carry, (tokens, mask))
    return carry


def _read_history(
    sampler: Sampler, held: Array, tokens: Array, mask: Array, cached_ids: Array | None, stops: Array
) -> tuple[Array, AnyArray]:
    """Gives `History.seen`, and marks the rows whose history would have been refused outside `jit`."""
    vocab_size = len(stops)
    seen = sampling.mark_seen(jnp.zeros((len(tokens), vocab_size), bool), tokens, mask)
    if cached_ids is None:
        return seen, request.find_history_faults(held, None, sampler.repetition_penalty)
    real = cached_ids >= 0
    faulty = request.find_history_faults(held, real.sum(axis=1, dtype=jnp.int32), sampler.repetition_penalty)
    outside = (cached_ids < -1) | (cached_ids >= vocab_size)
    return sampling.mark_seen(seen, cached_ids, real), outside.any(axis=1) | faulty


def _mark_failures(logprobs: Array, progress: Progress) -> tuple[Array, Array]:
    """Ends each refused or failed row with an entry whose logprob is NaN. Also gives `Rollout.lengths`."""
    failed = jnp.equal(progress.status, REFUSED) | jnp.equal(progress.status, FAILED)
    counts = jnp.maximum(progress.counts, 0)
    nans = checks.fill_nan(jnp.zeros(len(counts), jnp.float32), failed)
    logprobs = jax.vmap(lambda row, column, nan: row.at[column].add(nan, mode="drop"))(logprobs, counts, nans)
    return logprobs, counts + failed.astype(jnp.int32)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _jit_loop(programs: Programs, bind: Binder | None, budget: int, max_length: int | None) -> Wrapped:
    def rollout(
        weights: list[Array], buffers: list[Array], arguments: _Arguments, arrays: list[AnyArray]
    ) -> _Outputs:
        return _loop(programs.structure, bind, budget, max_length, weights, buffers, arguments, arrays)

    return jax.jit(
        rollout,
        donate_argnums=1,
        in_shardings=(programs.weight_shardings, programs.buffer_shardings, programs.replicated, None),
        out_shardings=(programs.replicated, programs.buffer_shardings),
    )


def _run_without_derivative(
    loop: Callable[..., _Outputs], weights: list[Array], buffers: list[Array], *others: object
) -> _Outputs:
    """Runs the loop. Using a derivative of its results with respect to weights or cache is an error."""

    def is_float(array: Array) -> bool:
        return jnp.issubdtype(jax.typeof(array).dtype, jnp.floating)

    def rollout(*args: object) -> _Outputs:
        return loop(*args)

    # A new function for each call, so that JAX traces `logits_fn` as it stands now.
    out = jax.jit(rollout)(*lax.stop_gradient((weights, buffers, *others)))
    leaves, tree = jax.tree.flatten(out)
    sources = [leaf for leaf in (*weights, *buffers) if checks.is_traced(leaf) and is_float(leaf)]
    floats = derivatives.tie(
        [leaf for leaf in leaves if is_float(leaf)],
        _gather_tangents(sources),
        "rollout gives none. Score its tokens with model(tokens, None)",
    )
    guarded = iter(floats)
    return jax.tree.unflatten(tree, [next(guarded) if is_float(leaf) else leaf for leaf in leaves])


@jax.custom_jvp
def _gather_tangents(sources: list[Array]) -> Array:
    """A zero that has a tangent if any source has, so that one scalar can stand for hundreds of weights."""
    return jnp.zeros((), jnp.float32)


def _gather_tangents_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array | SymbolicZero]]
) -> tuple[Array, Array]:
    sums = [each.astype(jnp.float32).sum() for each in tangents[0] if not isinstance(each, SymbolicZero)]
    return _gather_tangents(*primals), sum(sums, jnp.zeros((), jnp.float32))


_gather_tangents.defjvp(_gather_tangents_jvp, symbolic_zeros=True)
