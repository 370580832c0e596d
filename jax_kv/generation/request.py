"""What a call to `generate` asks for: its checks, and the buckets that its sizes are rounded up to."""

import numbers
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from jax_kv import checks
from jax_kv.cache.addressing import pages_to_append
from jax_kv.errors import CacheOverflowError
from jax_kv.generation.runner import CacheState

PREFILL_CHUNK = 512
_MAX_BUDGET = 2**29  # Applies where `max_new_tokens` sizes an array. A cache's capacity has the same limit.


def _bucket(size: int, smallest: int, largest: int) -> int:
    """Rounds up to a power of two from `smallest` to `largest`, and past that to a multiple of `largest`."""
    step = min(max(smallest, 1 << (size - 1).bit_length()), largest)
    return -(-size // step) * step


class Request:
    """Prompts and a *budget*, the most new tokens of a row. Every refusal comes before a cache is touched."""

    def __init__(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int,
        history: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.prompts = _id_rows("prompts", prompts)
        self.history = None if history is None else _id_rows("history", history)
        self.sizes = np.array([len(prompt) for prompt in self.prompts])
        self.budget = checks.size("max_new_tokens", max_new_tokens, least=0)
        if not self.prompts:
            raise ValueError("prompts is empty; expected at least one list of token ids.")
        if not self.sizes.all():
            raise ValueError(
                f"prompts[{self.sizes.argmin()}] is empty; expected at least one token. To go on with "
                "nothing new, pass cache.rewind(1) and the row's last token."
            )
        if self.history is not None and len(self.history) != len(self.prompts):
            raise ValueError(
                f"history has {len(self.history)} rows but there are {len(self.prompts)} prompts; expected a "
                "list of ids for each row, which is [] if the cache holds none."
            )

    def check_vocabulary(self, vocab_size: int) -> None:
        for row, prompt in enumerate(self.prompts):
            checks.in_vocabulary(f"prompts[{row}]", prompt, vocab_size)
        for row, ids in enumerate(self.history or ()):
            checks.in_vocabulary(f"history[{row}]", ids, vocab_size)

    def check_history(self, states: list[CacheState], penalty: Array) -> None:
        counts = None if self.history is None else np.array([len(ids) for ids in self.history])
        check_history(states, counts, penalty, self.budget)

    def capacity(self, max_length: int | None) -> int:
        """The default cache's capacity. Similar requests share it, since each capacity compiles anew."""
        check_context(np.zeros_like(self.sizes), self.sizes, self.budget, max_length)
        check_budget(self.budget)
        capacity = _bucket(int(self.sizes.max()) + self.budget, 64, 4096)
        return capacity if max_length is None else min(capacity, max_length)

    def check_room(self, state: CacheState, max_length: int | None) -> None:
        """Refuses a cache with another number of rows, a frozen row, or too little room."""
        check_rows(len(state.lengths), len(self.prompts))
        if state.overflowed.any():
            raise CacheOverflowError(
                f"Rows {np.flatnonzero(state.overflowed).tolist()} of the cache overflowed earlier and are "
                "frozen. Pass cache.resume() to keep their tokens, or cache.reset(rows) to empty them."
            )
        # The context comes first, since a larger cache would not cure it.
        check_context(state.lengths, self.sizes, self.budget, max_length)
        if state.limit is not None and (
            excess := _excess(state.lengths, self.sizes, self.budget, state.limit)
        ):
            raise CacheOverflowError(
                f"{excess}, but the cache's capacity is {state.limit}. A cache never grows: "
                "create it with a larger capacity, or lower max_new_tokens."
            )
        if state.page_size is not None:
            needed = pages_to_append(state.lengths, self.sizes, state.page_size).sum()
            if needed > state.free_pages:
                raise CacheOverflowError(
                    f"The prompts need {needed} more pages of {state.page_size} tokens, but the pool has "
                    f"{state.free_pages} free. Reset finished rows, or create the cache with more num_pages."
                )

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The prompts as `(tokens, mask)` pieces of one width, padded on the left to end together."""
        longest = int(self.sizes.max())
        padded = 1 if longest == 1 else _bucket(longest, 16, PREFILL_CHUNK)
        mask = np.arange(padded) >= padded - self.sizes[:, None]
        tokens = np.zeros(mask.shape, np.int32)
        tokens[mask] = np.concatenate(self.prompts)
        for start in range(0, padded, PREFILL_CHUNK):
            yield tokens[:, start : start + PREFILL_CHUNK], mask[:, start : start + PREFILL_CHUNK]

    def seen(self, vocab_size: int) -> np.ndarray:
        """bool `[B, vocab]`: the ids in each row's history and prompt."""
        seen = np.zeros((len(self.prompts), vocab_size), bool)
        for row, prompt in zip(seen, self.prompts, strict=True):
            row[prompt] = True
        for index, ids in enumerate(self.history or ()):
            seen[index, ids] = True
        return seen


def check_context(held: np.ndarray, sizes: np.ndarray, budget: int, max_length: int | None) -> None:
    """Refuses a row whose cached tokens (`held`), prompt (`sizes`) and `budget` exceed the context."""
    if max_length is not None and (excess := _excess(held, sizes, budget, max_length)):
        raise ValueError(
            f"{excess}, but the model's context is {max_length}. Shorten the prompt or lower max_new_tokens."
        )


def check_history(states: list[CacheState], counts: np.ndarray | None, penalty: Array, budget: int) -> None:
    """Refuses a penalty that would miss cached ids, or too many ids. `counts` is each history's size."""
    held = np.max([state.lengths for state in states], axis=0)
    if counts is None:
        if budget and (rows := np.flatnonzero((held > 0) & (penalty != 1))).size:
            raise ValueError(
                f"repetition_penalty needs the ids of the {held[rows[0]]} tokens that row {rows[0]} of the "
                "cache already holds. Pass each row's cached ids as history=."
            )
    elif (rows := np.flatnonzero(counts > held)).size:
        raise ValueError(
            f"history[{rows[0]}] has {counts[rows[0]]} ids, but that row of the cache holds {held[rows[0]]} "
            "tokens; expected only ids that are cached. The model reads the prompt, not the history."
        )


def check_budget(budget: int) -> None:
    """For a budget that is to size an array: the default cache, or the table of new tokens."""
    checks.size("max_new_tokens", budget, least=0, most=_MAX_BUDGET)


def check_rows(rows: int, prompts: int) -> None:
    if rows != prompts:
        raise ValueError(
            f"The cache has {rows} rows but there are {prompts} prompts; "
            "expected one prompt for each row. cache.take(indices) drops or forks rows."
        )


def _excess(held: np.ndarray, sizes: np.ndarray, budget: int, limit: int) -> str | None:
    """Describes the longest row, if it would end past `limit`."""
    row = (held + sizes).argmax()
    total = int(held[row] + sizes[row]) + budget
    if total <= limit:
        return None
    cached = f"{held[row]} cached + " if held[row] else ""
    return f"Row {row} needs {total} tokens ({cached}{sizes[row]} in the prompt + {budget} new)"


def stop_table(stop_tokens: Iterable[int] | Array | None, model: object, vocab_size: int) -> np.ndarray:
    """Marks the stop tokens in bool `[vocab]`, whose shape is the same for any number of them."""
    if stop_tokens is None:
        own = getattr(model, "stop_tokens", None)
        ids = _token_ids("model.stop_tokens", () if own is None else own)
    else:
        ids = _token_ids("stop_tokens", stop_tokens)
        checks.in_vocabulary("stop_tokens", ids, vocab_size)
    return np.isin(np.arange(vocab_size), ids)


def refuse_text(name: str, values: object) -> None:
    """Refuses text where ids belong, however deep in lists it stands."""
    if isinstance(values, str | bytes):
        raise TypeError(
            f"{name} is text, {reprlib.repr(values)}; expected token ids. tokenizer.encode(text) gives them."
        )
    if isinstance(values, list | tuple):
        for index, value in enumerate(values):
            if not isinstance(value, int):
                refuse_text(f"{name}[{index}]", value)


def _id_rows(name: str, rows: Any) -> list[np.ndarray]:
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(
            f"{name} is a {type(rows).__name__}; expected a list of token-id lists, "
            "such as [tokenizer.encode(text)]."
        )
    return [_token_ids(f"{name}[{index}]", row) for index, row in enumerate(rows)]


def _token_ids(name: str, values: Any) -> np.ndarray:
    refuse_text(name, values)
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} is {values}; expected a list of token ids. Is a pair of brackets missing?")
    if not hasattr(values, "ndim"):
        values = list(values)
        refuse_text(name, values)
        for index, value in enumerate(values):
            if not isinstance(value, numbers.Number) and getattr(value, "ndim", None) != 0:
                raise TypeError(
                    f"{name}[{index}] is {reprlib.repr(value)}; expected a flat list of integer token ids."
                )
            if isinstance(value, int) and abs(value) >= 2**63:
                raise ValueError(f"{name}[{index}] is {value}, which is outside any vocabulary.")
    ids = np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} holds {ids.dtype}{list(ids.shape)}; expected a flat list of integer token ids."
        )
    return ids if ids.size else np.zeros(0, np.int32)
