"""Generation as one carry and one step, which `stream` calls from the host and `rollout` loops on the device.

    feed each chunk of the prompts
    while any row is RUNNING:
        advance: draw a token for each running row, then feed those tokens
    finish

Each row has its own status and count, and its tokens do not depend on the other rows.
Outside `jit`, `prepare` places the arrays, and `Programs` and `jit_draw` are these functions compiled.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.stages import Wrapped

from jax_kv import sharding
from jax_kv.cache.stepping import lengths_between_steps
from jax_kv.generation import sampling
from jax_kv.generation.logits_fn import KEPT_PROGRAMS, Binder
from jax_kv.generation.model import KEPT_MODELS, AnyArray, Structure, jit_forward, trace_vocab_size
from jax_kv.generation.request import Occupancy
from jax_kv.generation.sampling import History
from jax_kv.generation.settings import Sampler

Tree = TypeVar("Tree")
Layouts = tuple[tuple[tuple[int, ...], Sharding], ...]  # Each array's shape and sharding.

# A row's status.
RUNNING = 0
STOP = 1  # It wrote a stop token.
LENGTH = 2  # It has as many new tokens as its budget allows.
REFUSED = 3  # The cache or the model's context did not take its prompt or its last token.
FAILED = 4  # It had no distribution to draw from.


class Progress(NamedTuple):
    """How far each row has come. Both are int32 `[B]`."""

    status: AnyArray
    counts: AnyArray  # The new tokens in the cache. While it is negative, that much of the prompt is unread.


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
    context_left: Array | None  # int32 [B]: the new tokens that fit the model. None if the budgets fit.


class Origin(NamedTuple):
    """The cache as the call found it, to which a row whose prompt is refused goes back."""

    lengths: Sequence[AnyArray]  # int32 [B] for each `KVCache`
    extras: list[Array]  # As `Structure.select_extras` gives it.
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
        if rules.context_left is not None:
            status = jnp.where(counts >= rules.context_left, REFUSED, status)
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
    buffers = structure.revert_extras(buffers, origin.extras, lacks_prompt)
    return structure.rewind(buffers, [stored + lengths for lengths in origin.lengths], frozen)


class Programs:
    """The programs for one structure and one layout of its arrays. It holds no array, so it can be kept.

    `replicated` is the sharding of everything else: a whole copy on each device that holds those arrays.
    """

    def __init__(
        self, structure: Structure, weight_layouts: Layouts, buffer_layouts: Layouts, replicated: Sharding
    ) -> None:
        self.structure = structure
        self.replicated = replicated
        self.weight_shardings = [split for _, split in weight_layouts]
        self.buffer_shardings = [split for _, split in buffer_layouts]
        self._vocab_size: int | None = None
        self._compiled_shapes: set[tuple[int, ...]] = set()

        def run_feed(
            weights: list[Array], buffers: list[Array], progress: Progress, tokens: Array, mask: Array
        ) -> tuple[list[Array], Progress, Array | None]:
            carry = feed(structure, weights, Carry(buffers, progress), tokens, mask)
            return carry.buffers, carry.progress, carry.logits

        def run_finish(buffers: list[Array], origin: Origin, progress: Progress) -> list[Array]:
            return finish(structure, buffers, origin, progress, freeze=False)

        def measure(buffers: list[Array]) -> list[tuple[Array, Array, Array | None]]:
            caches = structure.caches(buffers)
            return [(lengths_between_steps(cache), cache.overflowed, cache.free_pages) for cache in caches]

        # With every sharding named, a step's outputs can be its next inputs without a new compilation,
        # whether or not the first inputs were committed to their devices.
        buffers = self.buffer_shardings
        self._feed = jax.jit(
            run_feed,
            donate_argnums=1,
            in_shardings=(self.weight_shardings, buffers, replicated, replicated, replicated),
            out_shardings=(buffers, replicated, replicated),
        )
        self._finish = jax.jit(run_finish, donate_argnums=0, out_shardings=buffers)
        self._measure = jax.jit(measure, in_shardings=(buffers,), out_shardings=replicated)

    def feed(self, weights: list[Array], carry: Carry, tokens: AnyArray, mask: AnyArray) -> Carry:
        """`feed` without waiting. It drops the old logits, so every prompt must end in the last chunk."""
        buffers, progress, logits = self._feed(weights, carry.buffers, carry.progress, tokens, mask)
        return Carry(buffers, progress, logits, carry.history)

    def finish(self, carry: Carry, origin: Origin, progress: Progress) -> Carry:
        """`finish`, for an origin and a progress that are on the host."""
        origin = Origin(self.place(origin.lengths), origin.extras, self.place(origin.prompt_sizes))
        return carry._replace(buffers=self._finish(carry.buffers, origin, self.place(progress)))

    def place(self, tree: Tree) -> Tree:
        """Puts values where the model runs, whole on each device."""
        return jax.device_put(tree, self.replicated)

    def bring(self, arrays: Sequence[AnyArray]) -> list[Array]:
        """Places the arrays that are not on the model's devices. The others stay split as they are."""
        devices = self.replicated.device_set
        return [
            array if array.sharding.device_set == devices else self.place(array)
            for array in _commit(arrays, self.replicated)
        ]

    def measure(self, buffers: list[Array]) -> list[Occupancy]:
        """Describes each `KVCache`, waiting for the device."""
        caches = self.structure.caches(buffers)
        measures = jax.device_get(self._measure(buffers))
        return [
            Occupancy(
                lengths=lengths,
                overflowed=overflowed,
                limit=None if cache.ring else cache.capacity,
                page_size=cache.page_size,
                free_pages=int(free_pages or 0),
            )
            for cache, (lengths, overflowed, free_pages) in zip(caches, measures, strict=True)
        ]

    def find_vocab_size(self, weights: list[Array], buffers: list[Array], batch: int) -> int:
        if self._vocab_size is None:
            self._vocab_size = trace_vocab_size(
                self.structure, weights, buffers, *self._make_chunk((batch, 1))
            )
        return self._vocab_size

    def compile_feed(self, weights: list[Array], carry: Carry, shape: tuple[int, ...]) -> None:
        """Does the slow part of a first `feed` of this shape. It consumes nothing, so Ctrl-C may end it."""
        if shape not in self._compiled_shapes:
            self._feed.lower(weights, carry.buffers, carry.progress, *self._make_chunk(shape)).compile()
            self._compiled_shapes.add(shape)

    def _make_chunk(self, shape: tuple[int, ...]) -> tuple[AnyArray, AnyArray]:
        return self.place((np.zeros(shape, np.int32), np.ones(shape, bool)))


_get_programs = functools.lru_cache(maxsize=KEPT_MODELS)(Programs)


def prepare(
    structure: Structure, weights: Sequence[AnyArray], buffers: Sequence[AnyArray]
) -> tuple[Programs, list[Array], list[Array]]:
    """Gives the programs for a model and its cache, and the weights and buffers as those take them."""
    replicated = find_replicated_sharding([*weights, *buffers])
    device_weights = _commit(weights, replicated)
    device_buffers = _commit(_copy_repeats(buffers), replicated)
    programs = _get_programs(structure, _layouts_of(device_weights), _layouts_of(device_buffers), replicated)
    return programs, device_weights, device_buffers


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def jit_draw(bind: Binder | None, replicated: Sharding) -> Wrapped:
    """`draw` as a program that all models share. If any row fails, no row's token is to be fed.

    So the step that raises leaves the cache as it was, though a ring could not take a token back.
    """

    def run_draw(
        arrays: list[AnyArray], rules: Rules, logits: Array, progress: Progress, history: History
    ) -> tuple[Draw, History]:
        drawn, history = draw(bind, arrays, rules, logits, progress, history)
        mask = drawn.mask & jnp.all(drawn.progress.status != FAILED)
        return drawn._replace(mask=mask), history

    return jax.jit(
        run_draw,
        donate_argnums=4,
        in_shardings=(None, replicated, replicated, replicated, replicated),
        out_shardings=replicated,
    )


def _layouts_of(arrays: list[Array]) -> Layouts:
    return tuple((array.shape, array.sharding) for array in arrays)


def _commit(arrays: Sequence[AnyArray], replicated: Sharding) -> list[Array]:
    """Places each array that is committed to no device, since JAX would move it again at every step."""
    return [
        array
        if isinstance(array, Array) and (array.committed or array.sharding == replicated)
        else jax.device_put(array, replicated)
        for array in arrays
    ]


def _copy_repeats(buffers: Sequence[AnyArray]) -> list[AnyArray]:
    """Copies arrays that stand twice, as in `[cache] * layers`, since each can be donated only once."""
    last = {id(buffer): index for index, buffer in enumerate(buffers)}
    return [buffer if last[id(buffer)] == index else jnp.copy(buffer) for index, buffer in enumerate(buffers)]


def find_replicated_sharding(arrays: list[AnyArray]) -> Sharding:
    """A sharding that gives a whole copy to every device, and so to every host, that these arrays are on."""
    on_devices = [array for array in arrays if isinstance(array, Array)] or [jax.device_put(0)]
    widest = max(on_devices, key=lambda array: (array.sharding.num_devices, array.committed)).sharding
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest
