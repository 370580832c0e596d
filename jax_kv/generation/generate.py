"""`generate` and `stream`: one loop on the host that serves both."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Self

import jax
import numpy as np

from jax_kv import checks
from jax_kv.generation.chooser import Chooser
from jax_kv.generation.interrupts import defer_ctrl_c
from jax_kv.generation.logits_fn import trace
from jax_kv.generation.model import Cache, Model, check_model, find_context, flatten
from jax_kv.generation.request import Request, check_budget, stop_table
from jax_kv.generation.runner import CacheState, Runner
from jax_kv.generation.sampling import LogitsFn
from jax_kv.generation.settings import Keys, Setting, checked_sampler

_RUNNING = "interrupted"  # A running row's finish reason, which it keeps if the stream is left early.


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
        the prompt, or `"interrupted"` if the row was still running. Later releases may add reasons.
      cache: Holds the prompts and every returned token, so the next turn passes only what is new.
    """

    tokens: list[list[int]]
    logprobs: list[list[float]]
    finish_reasons: list[str]
    cache: Cache = dataclasses.field(repr=False)


class Stream(Generic[Cache]):
    """An iterator of `Step`s, as `stream` gives it."""

    # Whatever advances the cache does so under `defer_ctrl_c`, together with the record of what it did. So
    # after an interrupt every method can be called again.

    def __init__(self, runner: Runner, request: Request, chooser: Chooser, stops: np.ndarray) -> None:
        self._runner = runner
        self._request = request
        self._chooser = chooser
        self._stops = stops
        self._before = runner.states()
        self._state_before = runner.copy_state()
        self._chunks_read = 0
        self._prompts_read = False
        # Whether the cache may have a frozen row, or a token that is not in the result.
        self._needs_restore = False
        self._drawn: list[tuple[np.ndarray, np.ndarray]] = []  # Each step's tokens and logprobs.
        self._counts = np.zeros_like(request.sizes)  # Each row's new tokens.
        self._reasons = np.full(len(request.prompts), _RUNNING if request.budget else "length", object)
        self._ready: Step | None = None  # A step that is made, and not yet handed out.
        self._deferred_interrupt = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._deferred_interrupt:
            self._deferred_interrupt = False
            raise KeyboardInterrupt
        self._read_prompts()
        if self._ready is None and self._logits is not None and (self._reasons == _RUNNING).any():
            self._runner.compile_forward((len(self._counts), 1))
            with defer_ctrl_c():
                self._make_step(self._logits)
        step = self._ready
        self._ready = None
        if step is None:
            raise StopIteration
        return step

    def result(self) -> Result[Cache]:
        """The result so far. Taking another step afterwards consumes its cache."""
        self._read_prompts()
        counts = self._counts
        if self._needs_restore:
            with defer_ctrl_c():
                self._runner.restore([end + counts for end in self._prompt_ends])
                self._needs_restore = False

        def rows(steps: list[np.ndarray]) -> list[list]:
            table = np.reshape(steps, (len(steps), len(counts))).T
            return [row[:count].tolist() for row, count in zip(table, counts, strict=True)]

        return Result(
            tokens=rows([tokens for tokens, _ in self._drawn]),
            logprobs=rows([logprobs for _, logprobs in self._drawn]),
            finish_reasons=self._reasons.tolist(),
            cache=self._runner.cache,
        )

    def _read_prompts(self) -> None:
        """Reads what is left of the prompts into the cache."""
        if self._prompts_read:
            return
        runner = self._runner
        request = self._request
        before = self._before
        for tokens, mask in itertools.islice(request.chunks(), self._chunks_read, None):
            runner.compile_forward(tokens.shape)
            with defer_ctrl_c():
                self._last_outputs = runner.forward(*runner.place((tokens, mask)))
                self._chunks_read += 1
        logits, overflowed = self._last_outputs
        refused = jax.device_get(overflowed)
        after = runner.states()
        _check_no_padding_stored(after, [state.lengths + request.sizes for state in before])
        self._reasons[refused] = "evicted" if any(state.limit is None for state in before) else "cache_full"
        # For each `KVCache`, the rows' lengths after the prompts.
        self._prompt_ends = [state.lengths + np.where(refused, 0, request.sizes) for state in before]
        self._guaranteed_steps = min(state.guaranteed_steps for state in after)
        self._logits: jax.Array | None = logits  # None after a step that raised.
        self._needs_restore = bool(refused.any())
        with defer_ctrl_c():
            if self._state_before and refused.any():  # A refused row may have taken its first chunks.
                runner.revert_state(self._state_before, refused)
            self._state_before = []
            self._prompts_read = True

    def _make_step(self, logits: jax.Array) -> None:
        index = len(self._drawn)
        live = self._reasons == _RUNNING
        self._logits = None
        needs_restore = self._needs_restore  # Stays set if this step raises.
        self._needs_restore = True
        tokens, mask, logprobs = self._chooser.choose(logits, live)
        # The model starts on the tokens before the host reads them, so the device works while the caller
        # handles this step and the next is queued. Only a page pool that is running low can refuse a
        # token here, and only then does the host wait for the model before handing the token out.
        next_logits, overflowed = self._runner.forward(tokens, mask)
        tokens, logprobs = jax.device_get((tokens, logprobs))
        if (broken := np.flatnonzero(live & np.isnan(logprobs))).size:
            raise _no_distribution(jax.device_get(logits), broken, index)
        if index >= self._guaranteed_steps and (refused := live & jax.device_get(overflowed)).any():
            self._reasons[refused] = "cache_full"
            live = live & ~refused
            needs_restore = True
        if index == self._request.budget - 1:
            self._reasons[live] = "length"
        self._reasons[live & self._stops[tokens[:, 0]]] = "stop"
        self._drawn.append((np.array(tokens[:, 0]), np.array(logprobs)))
        self._counts += live
        self._needs_restore = needs_restore
        self._logits = next_logits
        if live.any():
            self._ready = Step(_of_live_rows(tokens[:, 0], live), _of_live_rows(logprobs, live))

    def _stop_rows(self, rows: Sequence[bool]) -> None:
        """Ends the marked rows between two steps, as if they had written a stop token."""
        self._reasons[np.array(rows, bool)] = "stop"


# For the command's --stop. `Stream` is exported, so a method without an underscore would become public.
stop_rows = Stream._stop_rows  # noqa: SLF001


def _of_live_rows(values: np.ndarray, live: np.ndarray) -> list:
    return [value if running else None for value, running in zip(values.tolist(), live, strict=True)]


def _check_not_traced(*arguments: object) -> None:
    if checks.under_transformation(*arguments):
        raise TypeError(
            "generate and stream compile their own steps and read tokens back, so they cannot run under jit, "
            "vmap or grad. Call them outside, or use jax_kv.rollout, which can."
        )


def _check_no_padding_stored(states: list[CacheState], lengths: list[np.ndarray]) -> None:
    for state, expected in zip(states, lengths, strict=True):
        if (state.lengths > expected).any():
            raise ValueError(
                f"After the prompts the cache holds {state.lengths.tolist()} tokens; expected "
                f"{expected.tolist()}. Prompts are padded: the model must pass mask to each attention layer."
            )


def _no_distribution(logits: np.ndarray, rows: np.ndarray, index: int) -> FloatingPointError:
    """The error for rows that had no token to draw, given the model's own logits."""
    if (faulty := rows[~np.isfinite(logits[rows].max(axis=1))]).size:
        return FloatingPointError(
            f"The model gave NaN or infinite logits for new token {index} of rows {faulty.tolist()}. "
            "Check its weights; if it runs in float16, which overflows early, use bfloat16 or float32."
        )
    return FloatingPointError(
        f"logits_fn or repetition_penalty left NaN, +inf or nothing but -inf for new token {index} of rows "
        f"{rows.tolist()}. Every running row needs a finite logit: allow a stop token when nothing else fits."
    )


def _open_stream(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    settings: tuple[Setting, Setting | None, Setting | None, Setting | None, Keys | None],
    logits_fn: LogitsFn | None,
    stop_tokens: Iterable[int] | None,
    cache: Cache | None,
    history: Iterable[Sequence[int]] | None,
) -> Stream[Cache]:
    """Checks a request, and gives a stream that has not touched the cache. `settings` are the sampler's."""
    check_model(model)
    _check_not_traced(cache, settings, logits_fn)
    request = Request(prompts, max_new_tokens, history)
    batch = len(request.prompts)
    sampler = checked_sampler(batch, *settings)
    max_length = find_context(model, cache)
    if cache is None:
        cache = model.init_cache(batch, request.capacity(max_length))
    structure, weights, buffers = flatten(model, cache)
    _check_not_traced(weights)
    runner = Runner(structure, weights, buffers)
    states = runner.states()
    for state in states:
        request.check_room(state, max_length)
    request.check_history(states, sampler.repetition_penalty)
    vocab_size = runner.vocab_size(batch)
    request.check_vocabulary(vocab_size)
    stops = stop_table(stop_tokens, model, vocab_size)
    if logits_fn is not None:
        check_budget(request.budget)
    traced_fn, arrays = trace(logits_fn, batch, vocab_size, request.budget)
    _check_not_traced(arrays)
    return Stream(runner, request, Chooser(runner, request, sampler, traced_fn, arrays), stops)


def _attach_result(error: BaseException, make_result: Callable[[], Result]) -> None:
    """Sets `error.result`. If Ctrl-C comes meanwhile, that interrupt gets it and is raised instead."""
    try:
        vars(error)["result"] = make_result()
    except KeyboardInterrupt as interrupt:
        _attach_result(interrupt, make_result)
        raise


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
    Ctrl-C that comes once the call has consumed the cache is raised by the first step.
    """
    settings = temperature, top_k, top_p, repetition_penalty, key
    steps = _open_stream(model, prompts, max_new_tokens, settings, logits_fn, stop_tokens, cache, history)
    try:
        steps._read_prompts()  # noqa: SLF001
    except KeyboardInterrupt:
        if not steps._chunks_read:  # noqa: SLF001
            raise
        # The cache has been consumed, and the caller can get its successor only from the stream.
        steps._deferred_interrupt = True  # noqa: SLF001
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
        the `Result` so far, and so is that of a `KeyboardInterrupt`.
    """
    steps: Stream[Cache] | None = None

    def make_result() -> Result[Any]:
        if steps is not None and steps._chunks_read:  # noqa: SLF001
            return steps.result()
        rows = range(operator.length_hint(prompts))
        return Result([[] for _ in rows], [[] for _ in rows], [_RUNNING for _ in rows], cache)

    try:
        prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        settings = temperature, top_k, top_p, repetition_penalty, key
        steps = _open_stream(model, prompts, max_new_tokens, settings, logits_fn, stop_tokens, cache, history)
        for _ in steps:
            pass
        return steps.result()
    except (FloatingPointError, KeyboardInterrupt) as error:
        _attach_result(error, make_result)
        raise
