"""`generate` and `stream`: one loop that serves both."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.generation.request import Request, default_capacity, stop_table
from jax_kv.generation.runner import Runner, check_model, check_not_traced
from jax_kv.generation.sampling import Sampler

_RUNNING = "interrupted"  # A running row's reason: what it will be if the stream is left now.

Cache = TypeVar("Cache")  # A `KVCache`, or any pytree of them.


class Model(Protocol[Cache]):
    """What `generate` needs of a model, which must also be a pytree."""

    def init_cache(self, batch_size: int, capacity: int, /) -> Cache: ...

    def __call__(
        self, tokens: jax.Array, cache: Cache, /, *, mask: jax.Array, last_only: bool
    ) -> tuple[jax.Array, Cache | None]: ...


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
      logprobs: The model's log-probability of each, before temperature, `top_k` and `top_p`.
      finish_reasons: `"stop"`, `"length"`, `"cache_full"`, `"evicted"` if a ring was rewound too far to take
        the prompt, or `"interrupted"` in a stream that was left early. More may come.
      cache: Holds the prompts and every returned token, so the next turn passes only what is new.
    """

    tokens: list[list[int]]
    logprobs: list[list[float]]
    finish_reasons: list[str]
    cache: Cache = dataclasses.field(repr=False)


class Stream(Generic[Cache]):
    """An iterator of `Step`s, as `stream` gives it."""

    def __init__(self, runner: Runner, request: Request, sampler: Sampler, stops: np.ndarray) -> None:
        self._runner = runner
        states = runner.states()
        self._held = [state.lengths for state in states]
        self._tokens: list[list[int]] = [[] for _ in request.prompts]
        self._logprobs: list[list[float]] = [[] for _ in request.prompts]
        self._reasons = np.full(len(request.prompts), _RUNNING if request.budget else "length", object)
        for chunk in request.chunks():
            logits, overflowed = runner.forward(*runner.place(chunk))
        refused = np.asarray(overflowed)
        rings = any(state.limit is None for state in states)
        self._reasons[refused] = "evicted" if rings else "cache_full"
        _check_no_padding_stored(runner, [held + request.sizes for held in self._held])
        self._prompt_sizes = np.where(refused, 0, request.sizes)
        # Whether the cache may have a frozen row, or a token that was not handed out.
        self._astray = bool(refused.any())
        self._steps = self._decode(logits, runner.place(sampler), stops, request.budget)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        return next(self._steps)

    def result(self) -> Result[Cache]:
        """The result so far. Taking another step afterwards consumes its cache."""
        if self._astray:
            added = self._prompt_sizes + [len(row) for row in self._tokens]
            self._runner.restore([held + added for held in self._held])
            self._astray = False
        return Result(
            tokens=[list(row) for row in self._tokens],
            logprobs=[list(row) for row in self._logprobs],
            finish_reasons=self._reasons.tolist(),
            cache=self._runner.cache,
        )

    def _decode(self, logits: jax.Array, sampler: Sampler, stops: np.ndarray, budget: int) -> Iterator[Step]:
        sure_steps = min(state.sure_steps for state in self._runner.states())
        for index in range(budget):
            live = self._reasons == _RUNNING
            if not live.any():
                return
            astray, self._astray = self._astray, True  # It stays so if this step raises.
            tokens, mask, logprobs = _choose(sampler, logits, np.int32(index), live)
            # The model starts on the tokens before the host reads them, so the device works while the caller
            # handles this step and the next one is queued. Only a pool that is running low can refuse a token
            # here, and whether it did must be known before the token is handed out.
            logits, overflowed = self._runner.forward(tokens, mask)
            tokens, logprobs = jax.device_get((tokens, logprobs))
            _check_finite(logprobs, live, index)
            if index >= sure_steps and (refused := live & np.asarray(overflowed)).any():
                self._reasons[refused], astray = "cache_full", True
            step = self._record(tokens[:, 0], logprobs, stops, last=index == budget - 1)
            self._astray = astray
            if any(token is not None for token in step.tokens):
                yield step

    def _record(self, tokens: np.ndarray, logprobs: np.ndarray, stops: np.ndarray, last: bool) -> Step:
        live = self._reasons == _RUNNING
        step = Step([None] * len(live), [None] * len(live))
        for row in np.flatnonzero(live):
            step.tokens[row] = token = int(tokens[row])
            step.logprobs[row] = logprob = float(logprobs[row])
            self._tokens[row].append(token)
            self._logprobs[row].append(logprob)
        if last:
            self._reasons[live] = "length"
        self._reasons[live & stops[tokens]] = "stop"
        return step


@jax.jit
def _choose(sampler: Sampler, logits: jax.Array, index: jax.Array, live: jax.Array) -> tuple:
    tokens, logprobs = sampler.choose(logits, index)
    return tokens[:, None], (live & ~jnp.isnan(logprobs))[:, None], logprobs


def _check_no_padding_stored(runner: Runner, lengths: list[np.ndarray]) -> None:
    for state, expected in zip(runner.states(), lengths, strict=True):
        if (state.lengths > expected).any():
            raise ValueError(
                f"After the prompts the cache holds {state.lengths.tolist()} tokens; expected "
                f"{expected.tolist()}. Prompts are padded: the model must pass mask to each attention layer."
            )


def _check_finite(logprobs: np.ndarray, live: np.ndarray, index: int) -> None:
    if (broken := np.flatnonzero(live & np.isnan(logprobs))).size:
        raise FloatingPointError(
            f"The model gave NaN or infinite logits for new token {index} of rows {broken.tolist()}. "
            "Check its weights; if it runs in float16, which overflows early, use bfloat16 or float32."
        )


def stream(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    stop_tokens: Iterable[int] | None = None,
    cache: Cache | None = None,
) -> Stream[Cache]:
    """Like `generate`, with the same arguments and tokens, but gives each step as it is made.

    The call itself checks the request and reads the prompts. Iterate over what it returns for steps with
    `tokens` and `logprobs`; its `result()` gives the result so far, after a `break` too.
    """
    check_model(model)
    check_not_traced(model, cache, key)
    request = Request(prompts, max_new_tokens)
    sampler = Sampler.create(temperature, top_k, top_p, key)
    max_length = getattr(model, "max_length", None)
    if cache is None:
        request.check_context(np.zeros_like(request.sizes), max_length)
        capacity = default_capacity(int(request.sizes.max()) + request.budget, max_length)
        cache = model.init_cache(len(request.prompts), capacity)
    runner = Runner(model, cache)
    for state in runner.states():
        request.check_room(state, max_length)
    vocab_size = runner.vocab_size(len(request.prompts))
    request.check_vocabulary(vocab_size)
    return Stream(runner, request, sampler, stop_table(stop_tokens, model, vocab_size))


def generate(
    model: Model[Cache],
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    stop_tokens: Iterable[int] | None = None,
    cache: Cache | None = None,
) -> Result[Cache]:
    """Continues each prompt until it stops or has `max_new_tokens` new tokens.

    Args:
      model: Any pytree with `init_cache(batch_size, capacity)` that is called as
        `model(tokens, cache, mask=mask, last_only=True)` and returns `(logits, cache)`. Its `stop_tokens`
        and `max_length` are read where they exist.
      prompts: Non-empty lists of token ids, of any lengths.
      max_new_tokens: The most tokens a row gets. 0 only reads the prompts into the cache.
      temperature: 0 is greedy. Above 0 samples, and needs `key`.
      top_k: Sample from this many best tokens.
      top_p: Then from the fewest best tokens whose probabilities reach this.
      key: A JAX random key. The same key gives the same tokens.
      stop_tokens: Ids that end a row. Default: the model's. `()` never stops early.
      cache: A cache to go on from, with a row for each prompt. It is consumed, unless the call is refused.
        The default one is sized for this call alone.

    Raises:
      CacheOverflowError: The request does not fit the cache.
      ValueError: A prompt is empty, has an id outside the vocabulary, or would pass the model's context.
      FloatingPointError: The model gave NaN logits.
    """
    steps = stream(
        model,
        prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        key=key,
        stop_tokens=stop_tokens,
        cache=cache,
    )
    for _ in steps:
        pass
    return steps.result()
