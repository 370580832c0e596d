"""Generation as one carry and one step, which `stream` calls from the host and `rollout` loops on the device.

    feed each chunk of the prompts
    while any row is RUNNING:
        advance: draw a token for each running row, then feed those tokens
    finish

Each row has its own status and count, and its tokens do not depend on the other rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_kv import sharding
from jax_kv.generation import sampling
from jax_kv.generation.logits_fn import Binder
from jax_kv.generation.model import AnyArray, Structure, jit_forward
from jax_kv.generation.sampling import History, Sampler

PREFILL_CHUNK = 512  # The most columns of the prompts that the model reads at once.

# A row's status.
RUNNING = 0
STOP = 1  # It wrote a stop token.
LENGTH = 2  # It has as many new tokens as its budget allows.
REFUSED = 3  # The cache or the model's context did not take its prompt or its last token.
FAILED = 4  # It had no distribution to draw from.


class Progress(NamedTuple):
    """How far each row has come. Both are int32 `[B]`."""

    status: AnyArray
    counts: AnyArray  # The new tokens in the cache. It starts at minus the prompt's size.


class Carry(NamedTuple):
    """Everything that changes from one token to the next."""

    buffers: list[Array]  # The cache's arrays.
    progress: Progress
    logits: Array | None = None  # float32 [B, vocab]: `feed` gives them, and `draw` uses them up
    history: History = History()


class Rules(NamedTuple):
    """How rows draw their tokens, and when they end."""

    sampler: Sampler
    stops: AnyArray  # bool [vocab]
    budgets: AnyArray  # int32 [B]: the most new tokens
    room: Array | None  # int32 [B]: the new tokens that fit the model's context. None if the budgets fit.


class Origin(NamedTuple):
    """The cache as the call found it, to which a row whose prompt is refused goes back."""

    lengths: Sequence[AnyArray]  # int32 [B] for each `KVCache`
    state: list[Array]  # As `Structure.select_state` gives it.
    prompt_sizes: AnyArray  # int32 [B]


class Draw(NamedTuple):
    """A new token for each row, which the model has not yet read."""

    tokens: Array  # int32 [B, 1], 0 in a row that drew none
    mask: Array  # bool [B, 1]: the tokens that are to be fed
    logprobs: Array  # float32 [B]: the model's, 0 in a row that drew no token
    progress: Progress


# `draw` and `feed`, given the arguments that stay the same throughout a call.
DrawFn = Callable[[Array, Progress, History], tuple[Draw, History]]
FeedFn = Callable[[Carry, Array, Array], Carry]


def advance(carry: Carry, draw: DrawFn, feed: FeedFn) -> tuple[Carry, Draw]:
    """Takes each running row one token further.

    The halves are arguments so that the host can run each as a program of its own. The model is then not
    compiled again for another way of sampling, and a token can be read while the model works on it.
    """
    assert carry.logits is not None
    drawn, history = draw(carry.logits, carry.progress, carry.history)
    carry = Carry(carry.buffers, drawn.progress, None, history)
    return feed(carry, drawn.tokens, drawn.mask), drawn


def draw(
    bind: Binder | None,
    arrays: list[AnyArray],
    rules: Rules,
    logits: Array,
    progress: Progress,
    history: History,
) -> tuple[Draw, History]:
    """Picks each running row's next token, and ends the rows that it ends. `bind(arrays)` is `logits_fn`."""

    def draw_rows(
        arrays: list[AnyArray], rules: Rules, logits: Array, progress: Progress, history: History
    ) -> tuple[Draw, History]:
        logits_fn = None if bind is None else bind(arrays)
        counts = progress.counts
        tokens, logprobs, drawable = sampling.choose(rules.sampler, logits_fn, logits, history, counts)

        # Where a row ends for several reasons, the last of these wins.
        status = jnp.where(counts + 1 >= rules.budgets, LENGTH, jnp.full_like(counts, RUNNING))
        status = jnp.where(rules.stops[tokens], STOP, status)
        if rules.room is not None:
            status = jnp.where(counts >= rules.room, REFUSED, status)
        status = jnp.where(drawable, status, FAILED)
        running = jnp.equal(progress.status, RUNNING)
        status = jnp.where(running, status, progress.status)

        drew = running & drawable
        tokens = jnp.where(drew, tokens, 0)
        logprobs = jnp.where(drew, logprobs, 0)
        mask = drew & (status != REFUSED)
        drawn = Draw(tokens[:, None], mask[:, None], logprobs, Progress(status, counts))
        return drawn, history.add(tokens, drew, counts)

    partitioned = sharding.auto_partition(draw_rows, sharding.row_split_of(logits))
    return partitioned(arrays, rules, logits, progress, history)


def feed(structure: Structure, weights: list[Array], carry: Carry, tokens: Array, mask: Array) -> Carry:
    """Has the model read a chunk of the prompts, or the drawn tokens. A row with none keeps its logits."""
    logits, overflowed, buffers = jit_forward(structure)(weights, carry.buffers, tokens, mask)
    sizes = mask.sum(axis=1, dtype=jnp.int32)
    if carry.logits is not None:
        logits = jnp.where(sizes[:, None] > 0, logits, carry.logits)
    status, counts = carry.progress
    refused = overflowed & ((status == RUNNING) | (sizes > 0))
    progress = Progress(jnp.where(refused, REFUSED, status), counts + jnp.where(refused, 0, sizes))
    return Carry(buffers, progress, logits, carry.history)


def finish(
    structure: Structure, buffers: list[Array], origin: Origin, progress: Progress, *, freeze: bool
) -> list[Array]:
    """Leaves in the cache just the whole prompts and the counted tokens.

    One layer may have stored a token that another refused, and a refused prompt may have stored its first
    chunks. With `freeze` the refused rows are `overflowed`, and otherwise no row is.
    """
    lacks_prompt = jnp.less(progress.counts, 0)
    stored = jnp.where(lacks_prompt, 0, origin.prompt_sizes + progress.counts)
    frozen = jnp.equal(progress.status, REFUSED) if freeze else None
    buffers = structure.revert_state(buffers, origin.state, lacks_prompt)
    return structure.rewind(buffers, [stored + lengths for lengths in origin.lengths], frozen)
