"""`generate` and `stream`: the host calls `advance`, and reads each token as it is drawn."""

import collections
import contextlib
import dataclasses
import functools
import operator
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv import checks
from jax_kv.generation.advance import (
    FAILED,
    LENGTH,
    REFUSED,
    RUNNING,
    STOP,
    Carry,
    DrawFn,
    Origin,
    Programs,
    Progress,
    Rules,
    advance,
    jit_draw,
    prepare,
)
from jax_kv.generation.logits_fn import trace
from jax_kv.generation.model import AnyArray, Cache, Model, check_model, find_context, flatten
from jax_kv.generation.request import Request, check_budget, check_held, mark_stops
from jax_kv.generation.sampling import History, LogitsFn
from jax_kv.generation.settings import Keys, Sampler, Setting, make_sampler

_FINISH_REASONS = {RUNNING: "interrupted", STOP: "stop", LENGTH: "length", REFUSED: "cache_full"}
_CANNOT_TRACE = (
    "generate and stream compile their own steps and read tokens back, so they cannot run under jit, "
    "vmap or grad. Call them outside, or use jax_kv.rollout, which can."
)


@dataclasses.dataclass(frozen=True)
class Step:
    """One new token for each row, and its logprob; `None` for a row that has finished."""

    tokens: list[int | None]
    logprobs: list[float | None]


@dataclasses.dataclass(frozen=True)
class Result(Generic[Cache]):
    """What `generate` gives. The lists have an entry for each row.

    Attributes:
      tokens: The new tokens, the stop token included.
      logprobs: The model's log-probability of each, whatever the sampling settings and `logits_fn`.
      finish_reasons: `"stop"`, `"length"`, `"cache_full"`, `"evicted"` if a ring was rewound too far to take
        the prompt, or `"interrupted"` if the row was still running. Later releases may add reasons. A row
        whose prompt was refused, as a fork's is with no page to copy to, holds what it held before.
      cache: Holds the prompts and every returned token, so the next turn passes only what is new.
    """

    tokens: list[list[int]]
    logprobs: list[list[float]]
    finish_reasons: list[str]
    cache: Cache = dataclasses.field(repr=False)


class Stream(Generic[Cache]):
    """An iterator of `Step`s, as `stream` gives it."""

    # Whatever consumes the cache does so under `_defer_ctrl_c`, together with the record of what it did. So
    # after an interrupt every method can be called again.

    def __init__(
        self,
        programs: Programs,
        weights: list[jax.Array],
        draw: DrawFn,
        carry: Carry,
        origin: Origin,
        chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    ) -> None:
        self._programs = programs
        self._weights = weights
        self._draw = draw
        self._feed = functools.partial(programs.feed, weights)
        self._carry = carry
        self._origin = origin
        self._chunks = collections.deque(chunks)  # What is left of the prompts.
        self._has_prefilled = False  # The next four are known once this is set.
        # The host's own copy of the progress. Reading the carry's at each step would wait for the model.
        self._status: np.ndarray
        self._counts: np.ndarray
        self._has_ring: bool
        self._guaranteed_steps: int
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []  # Each step's tokens and logprobs.
        self._next_step: Step | None = None  # A step that is made, and not yet handed out.
        self._has_raised = False  # A step raised, so no other follows.
        self._needs_finish = False  # The cache may have a frozen row, or a token that is not in the result.
        self._owes_interrupt = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._owes_interrupt:
            self._owes_interrupt = False
            raise KeyboardInterrupt
        self._prefill()
        if self._next_step is None and not self._has_raised and (self._status == RUNNING).any():
            self._programs.compile_feed(self._weights, self._carry, (len(self._status), 1))
            with _defer_ctrl_c():
                try:
                    self._advance()
                except BaseException:
                    self._has_raised = True
                    self._needs_finish = True
                    raise
        step = self._next_step
        self._next_step = None
        if step is None:
            raise StopIteration
        return step

    def result(self) -> Result[Cache]:
        """The result so far. Taking another step afterwards consumes its cache."""
        self._prefill()
        if self._needs_finish:
            with _defer_ctrl_c():
                progress = Progress(self._status, self._counts)
                self._carry = self._programs.finish(self._carry, self._origin, progress)
                self._needs_finish = False

        def to_rows(steps: list[np.ndarray]) -> list[list]:
            table = np.reshape(steps, (len(steps), len(self._counts))).T
            return [row[: max(count, 0)].tolist() for row, count in zip(table, self._counts, strict=True)]

        # A negative count is a prompt that was refused. A ring does that only if it has evicted the window.
        reasons = [
            "evicted" if count < 0 and self._has_ring else _FINISH_REASONS[status]
            for status, count in zip(self._status.tolist(), self._counts.tolist(), strict=True)
        ]
        return Result(
            tokens=to_rows([tokens for tokens, _ in self._steps]),
            logprobs=to_rows([logprobs for _, logprobs in self._steps]),
            finish_reasons=reasons,
            cache=self._programs.structure.cache_tree.unflatten(self._carry.buffers),
        )

    @property
    def _has_consumed_cache(self) -> bool:
        return self._carry.logits is not None

    def _prefill(self) -> None:
        """Feeds what is left of the prompts, and waits to learn which were refused."""
        if self._has_prefilled:
            return
        programs = self._programs
        while self._chunks:
            tokens, mask = programs.place(self._chunks[0])
            programs.compile_feed(self._weights, self._carry, tokens.shape)
            with _defer_ctrl_c():
                self._carry = self._feed(self._carry, tokens, mask)
                self._chunks.popleft()

        caches = programs.measure(self._carry.buffers)
        for cache, lengths in zip(caches, self._origin.lengths, strict=True):
            _check_no_padding_stored(cache.lengths, lengths + self._origin.prompt_sizes)
        self._status, self._counts = jax.device_get(self._carry.progress)
        self._needs_finish = bool((self._status == REFUSED).any())
        self._has_ring = any(cache.limit is None for cache in caches)
        self._guaranteed_steps = min(cache.guaranteed_steps for cache in caches)
        self._has_prefilled = True

    def _advance(self) -> None:
        logits = self._carry.logits
        self._carry, drawn = advance(self._carry, self._draw, self._feed)

        # The model works on these tokens while the caller handles them. The host waits for the model only
        # where the cache might refuse one, as a page pool that is running low can.
        may_refuse = len(self._steps) >= self._guaranteed_steps
        progress = self._carry.progress if may_refuse else drawn.progress
        tokens, logprobs, status = jax.device_get((drawn.tokens, drawn.logprobs, progress.status))
        if (status == FAILED).any():
            raise _explain_failure(jax.device_get(logits), np.flatnonzero(status == FAILED), len(self._steps))

        running = self._status == RUNNING
        kept = running & (status != REFUSED)
        self._needs_finish |= bool((kept != running).any())
        self._status = status
        self._counts = self._counts + kept
        # A view would keep a device's buffer.
        self._steps.append((tokens[:, 0].copy(), logprobs.copy()))
        if kept.any():
            self._next_step = Step(_list_rows(tokens[:, 0], kept), _list_rows(logprobs, kept))

    def _stop_rows(self, rows: Sequence[bool]) -> None:
        """Ends the marked rows between two steps, as if they had written a stop token."""
        status = np.where(rows, STOP, self._status)
        if (status != self._status).any():
            with _defer_ctrl_c():
                self._status = status
                progress = self._carry.progress._replace(status=self._programs.place(status))
                self._carry = self._carry._replace(progress=progress)


# For the command's --stop. `Stream` is exported, so a method without an underscore would become public.
stop_rows = Stream._stop_rows  # noqa: SLF001


def stream(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: Setting = 0.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
    key: Keys | None = None,
    repetition_penalty: Setting | None = None,
    logits_fn: LogitsFn | None = None,
    stop_tokens: Iterable[int] | None = None,
    cache: Cache | None = None,
    history: Iterable[Sequence[int]] | None = None,
) -> Stream[Cache]:
    """Like `generate`, with the same arguments and tokens, but gives each step as it is made.

    The call itself checks the request and reads the prompts. Iterate over what it returns for steps with
    `tokens` and `logprobs`; its `result()` gives the result so far, after a `break` or Ctrl-C too. A
    Ctrl-C that comes once the call has consumed the cache is raised by the first step. Iterating again
    after a Ctrl-C misses no step.
    """
    sampler_for = functools.partial(make_sampler, temperature, top_k, top_p, repetition_penalty, key)
    steps = _open_stream(model, prompts, max_new_tokens, sampler_for, logits_fn, stop_tokens, cache, history)
    try:
        steps._prefill()  # noqa: SLF001
    except KeyboardInterrupt:
        if not steps._has_consumed_cache:  # noqa: SLF001
            raise
        # The cache has been consumed, and the caller can get its successor only from the stream.
        steps._owes_interrupt = True  # noqa: SLF001
    return steps


def generate(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: Setting = 0.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
    key: Keys | None = None,
    repetition_penalty: Setting | None = None,
    logits_fn: LogitsFn | None = None,
    stop_tokens: Iterable[int] | None = None,
    cache: Cache | None = None,
    history: Iterable[Sequence[int]] | None = None,
) -> Result[Cache]:
    """Continues each prompt until it stops or has `max_new_tokens` new tokens.

    `temperature`, `top_k`, `top_p`, `key` and `repetition_penalty` may each have one entry for each row.

    Args:
      model: Any pytree with `init_cache(batch_size, capacity)` that is called as
        `model(tokens, cache, mask=mask, last_only=True)` and returns `(logits, cache)`. Its `stop_tokens`,
        `max_length` and `max_length_in` are read where they exist.
      prompts: Non-empty lists of token ids, of any lengths.
      max_new_tokens: The most tokens a row gets. 0 only reads the prompts into the cache.
      temperature: 0 is greedy. Above 0 samples, and needs `key`.
      top_k: Sample from this many best tokens.
      top_p: Then from the fewest best tokens whose probabilities reach this.
      key: A JAX random key. The same key gives the same tokens.
      repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the ids in the
        row's history, prompt and new tokens.
      logits_fn: `(logits [B, vocab], tokens so far [B, max_new_tokens], step) -> logits`. It is traced at
        each call, and runs after the penalty and before the temperature.
      stop_tokens: Ids that end a row. Default: the model's. `()` never stops early.
      cache: A cache to go on from, with a row for each prompt. It is consumed, unless the call is refused.
        The default cache is sized for this call alone.
      history: For each row, the ids that `cache` already holds. `repetition_penalty` needs them.

    Raises:
      CacheOverflowError: The request does not fit the cache.
      ValueError: A prompt is empty, has an id outside the vocabulary, or would pass the model's context.
      FloatingPointError: The model gave NaN logits, or `logits_fn` left a row no token. Its `result` is
        the `Result` so far, and so is that of a `KeyboardInterrupt`, which first lets the step in progress
        or the prompts end. If no prompt was read, its cache is the one that was passed, or None.
    """
    steps: Stream[Cache] | None = None

    def make_result() -> Result:
        if steps is not None and steps._has_consumed_cache:  # noqa: SLF001
            return steps.result()
        rows = range(operator.length_hint(prompts))
        return Result([[] for _ in rows], [[] for _ in rows], [_FINISH_REASONS[RUNNING] for _ in rows], cache)

    try:
        prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        sampler_for = functools.partial(make_sampler, temperature, top_k, top_p, repetition_penalty, key)
        steps = _open_stream(
            model, prompts, max_new_tokens, sampler_for, logits_fn, stop_tokens, cache, history
        )
        for _ in steps:
            pass
        return steps.result()
    except (FloatingPointError, KeyboardInterrupt) as error:
        _attach_result(error, make_result)
        raise


def _open_stream(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    sampler_for: Callable[[int], Sampler],
    logits_fn: LogitsFn | None,
    stop_tokens: Iterable[int] | None,
    cache: Cache | None,
    history: Iterable[Sequence[int]] | None,
) -> Stream[Cache]:
    """Checks a request, and gives a stream that has not touched the cache."""
    check_model(model)
    if checks.under_transformation(cache):
        raise TypeError(_CANNOT_TRACE)
    request = Request(prompts, max_new_tokens, history)
    batch = len(request.prompts)
    budget = request.budget
    sampler = sampler_for(batch)
    max_length = find_context(model, cache)
    if cache is None:
        cache = model.init_cache(batch, request.capacity(max_length))
    structure, weights, buffers = flatten(model, cache, batch)
    if checks.is_traced(weights, sampler, stop_tokens):
        raise TypeError(_CANNOT_TRACE)

    programs, weights, buffers = prepare(structure, weights, buffers)
    caches = programs.measure(buffers)
    # The context comes first, since a larger cache would not cure it.
    check_held(caches, request.sizes, budget, max_length, request.history_sizes, sampler.repetition_penalty)
    for each in caches:
        request.check_room(each)
    vocab_size = programs.find_vocab_size(weights, buffers, batch)
    request.check_vocabulary(vocab_size)
    stops = mark_stops(stop_tokens, model, vocab_size)
    if logits_fn is not None:
        check_budget(budget)
    bind, arrays = trace(logits_fn, batch, vocab_size, budget)
    if checks.is_traced(arrays):
        raise TypeError(_CANNOT_TRACE)

    sizes = request.sizes.astype(np.int32)
    budgets = np.full(batch, min(budget, checks.INT32_MAX), np.int32)
    seen = request.mark_seen(vocab_size) if (sampler.repetition_penalty != 1).any() else None
    # Only `logits_fn` reads this table. With it, each budget compiles `draw` anew.
    tokens = None if bind is None else np.zeros((batch, budget), np.int32)
    status = np.full(batch, RUNNING if budget else LENGTH, np.int32)
    rules = programs.place(Rules(sampler, stops, budgets, context_left=None))
    draw = functools.partial(jit_draw(bind, programs.replicated), programs.bring(arrays), rules)
    progress, remembered = programs.place((Progress(status, -sizes), History(seen, tokens)))
    carry = Carry(buffers, progress, history=remembered)
    extras = [jnp.copy(buffer) for buffer in structure.select_extras(buffers)]
    origin = Origin([each.lengths.copy() for each in caches], extras, sizes)
    return Stream(programs, weights, draw, carry, origin, request.split_prompts())


@contextlib.contextmanager
def _defer_ctrl_c() -> Iterator[None]:
    """Runs the handler of a Ctrl-C only when the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    # Only a handler in Python can raise, and only in the main thread.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, None)


def _attach_result(error: BaseException, make_result: Callable[[], Result]) -> None:
    """Sets `error.result`. If Ctrl-C comes meanwhile, that interrupt gets it and is raised instead."""
    try:
        vars(error)["result"] = make_result()
    except KeyboardInterrupt as interrupt:
        _attach_result(interrupt, make_result)
        raise


def _list_rows(values: np.ndarray, kept: np.ndarray) -> list:
    return [value if keep else None for value, keep in zip(values.tolist(), kept.tolist(), strict=True)]


def _check_no_padding_stored(lengths: np.ndarray, expected: AnyArray) -> None:
    if (lengths > expected).any():
        raise ValueError(
            f"After the prompts the cache holds {lengths.tolist()} tokens; expected "
            f"{expected.tolist()}. Prompts are padded: the model must pass mask to each attention layer."
        )


def _explain_failure(logits: np.ndarray, rows: np.ndarray, index: int) -> FloatingPointError:
    """The error for rows that had no token to draw, given the model's own logits."""
    faulty = rows[~np.isfinite(logits[rows].max(axis=1))]
    if faulty.size:
        return FloatingPointError(
            f"The model gave NaN or infinite logits for new token {index} of rows {faulty.tolist()}. "
            "Check its weights; if it runs in float16, which overflows early, use bfloat16 or float32."
        )
    return FloatingPointError(
        f"logits_fn or repetition_penalty left NaN, +inf or nothing but -inf for new token {index} of rows "
        f"{rows.tolist()}. Every running row needs a finite logit: allow a stop token when nothing else fits."
    )
