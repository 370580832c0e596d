"""What is refused before a cache is touched, and the buckets that a request's sizes are rounded up to."""

import dataclasses
import numbers
import reprlib
from collections.abc import Iterable, Sequence, Sized

import jax.numpy as jnp
import numpy as np

from jax_kv import checks
from jax_kv.cache.admission import LONGEST_ROW
from jax_kv.cache.pages import pages_to_append, tokens_assured
from jax_kv.errors import CacheOverflowError
from jax_kv.generation.model import AnyArray

PREFILL_CHUNK = 512  # The most columns of the prompts that the model reads at once.
_MAX_BUDGET = 2**29  # Applies where `max_new_tokens` sizes an array. A cache's capacity has the same limit.


@dataclasses.dataclass(frozen=True)
class Occupancy:
    """What the host needs to know of one `KVCache`."""

    lengths: np.ndarray
    overflowed: np.ndarray
    limit: int | None  # The most tokens a row can take. A ring has no limit.
    page_size: int | None
    free_pages: int

    @property
    def guaranteed_steps(self) -> int:
        """How many more tokens every row can take before a pool, or a ring's count, might run out."""
        countable = LONGEST_ROW - int(self.lengths.max())
        if self.page_size is None:
            return countable
        return min(countable, tokens_assured(self.free_pages, len(self.lengths), self.page_size))


class Request:
    """Prompts as lists of ids, and a *budget*: the most new tokens of a row."""

    def __init__(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int,
        history: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.prompts = _parse_id_rows("prompts", prompts)
        self.history = None if history is None else _parse_id_rows("history", history)
        self.sizes = np.array([len(prompt) for prompt in self.prompts])
        self.history_sizes = None if self.history is None else np.array([len(ids) for ids in self.history])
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

    def capacity(self, max_length: int | None) -> int:
        """The default cache's capacity. Similar requests share it, since each capacity compiles anew."""
        check_context(0, self.sizes, self.budget, max_length)
        check_budget(self.budget)
        capacity = _round_to_bucket(int(self.sizes.max()) + self.budget, 64, 4096)
        return capacity if max_length is None else min(capacity, max_length)

    def check_room(self, cache: Occupancy) -> None:
        """Refuses a cache with a frozen row or too little room. In `rollout` such a row ends alone."""
        if cache.overflowed.any():
            raise CacheOverflowError(
                f"Rows {np.flatnonzero(cache.overflowed).tolist()} of the cache overflowed earlier and are "
                "frozen. Pass cache.resume() to keep their tokens, or cache.reset(rows) to empty them."
            )
        excess = _describe_excess(cache.lengths, self.sizes, self.budget, cache.limit)
        if excess:
            raise CacheOverflowError(
                f"{excess}, but the cache's capacity is {cache.limit}. A cache never grows: "
                "create it with a larger capacity, or lower max_new_tokens."
            )
        if cache.page_size is not None:
            needed = pages_to_append(cache.lengths, self.sizes, cache.page_size).sum()
            if needed > cache.free_pages:
                raise CacheOverflowError(
                    f"The prompts need {needed} more pages of {cache.page_size} tokens, but the pool has "
                    f"{cache.free_pages} free. Reset finished rows, or create the cache with more num_pages."
                )

    def split_prompts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The prompts as `(tokens, mask)` chunks of one width, padded on the left to end together."""
        longest = int(self.sizes.max())
        padded = 1 if longest == 1 else _round_to_bucket(longest, 16, PREFILL_CHUNK)
        mask = np.arange(padded) >= padded - self.sizes[:, None]
        tokens = np.zeros(mask.shape, np.int32)
        tokens[mask] = np.concatenate(self.prompts)
        columns = [slice(start, start + PREFILL_CHUNK) for start in range(0, padded, PREFILL_CHUNK)]
        return [(tokens[:, chunk], mask[:, chunk]) for chunk in columns]

    def mark_seen(self, vocab_size: int) -> np.ndarray:
        """bool `[B, vocab]`: the ids in each row's history and prompt."""
        seen = np.zeros((len(self.prompts), vocab_size), bool)
        for row, prompt in zip(seen, self.prompts, strict=True):
            row[prompt] = True
        for index, ids in enumerate(self.history or ()):
            seen[index, ids] = True
        return seen


def check_context(held: np.ndarray | int, sizes: np.ndarray, budget: int, max_length: int | None) -> None:
    """Refuses a row whose cached tokens (`held`), prompt (`sizes`) and `budget` exceed the context."""
    excess = _describe_excess(np.broadcast_to(held, sizes.shape), sizes, budget, max_length)
    if excess:
        raise ValueError(
            f"{excess}, but the model's context is {max_length}. Shorten the prompt or lower max_new_tokens."
        )


def check_held(
    caches: list[Occupancy],
    sizes: np.ndarray,
    budget: int,
    max_length: int | None,
    history_sizes: np.ndarray | None,
    penalty: AnyArray,
) -> None:
    """Refuses cached tokens that leave too little of the context, or that the history does not match."""
    held = np.max([cache.lengths for cache in caches], axis=0)
    check_context(held, sizes, budget, max_length)
    faulty = find_history_faults(held, history_sizes, penalty)
    if not faulty.any():
        return
    row = faulty.argmax()
    if history_sizes is not None:
        raise ValueError(
            f"history[{row}] has {history_sizes[row]} ids, but that row of the cache holds {held[row]} "
            "tokens; expected only ids that are cached. The model reads the prompt, not the history."
        )
    if budget:
        raise ValueError(
            f"repetition_penalty needs the ids of the {held[row]} tokens that row {row} of the "
            "cache already holds. Pass each row's cached ids as history=."
        )


def find_history_faults(held: AnyArray, history_sizes: AnyArray | None, penalty: AnyArray) -> AnyArray:
    """Marks the rows whose penalty would miss cached ids, or that have too many ids. It may be traced."""
    return (held > 0) & (penalty != 1) if history_sizes is None else history_sizes > held


def check_budget(budget: int) -> None:
    """For a budget that is to size an array: the default cache, or the table of new tokens."""
    checks.size("max_new_tokens", budget, least=0, most=_MAX_BUDGET)


def _round_to_bucket(size: int, smallest: int, largest: int) -> int:
    """Rounds up to a power of two from `smallest` to `largest`, and past that to a multiple of `largest`."""
    step = min(max(smallest, 1 << (size - 1).bit_length()), largest)
    return -(-size // step) * step


def _describe_excess(held: np.ndarray, sizes: np.ndarray, budget: int, limit: int | None) -> str | None:
    """Describes the longest row, if it would end past `limit`."""
    row = (held + sizes).argmax()
    total = int(held[row] + sizes[row]) + budget
    if limit is None or total <= limit:
        return None
    cached = f"{held[row]} cached + " if held[row] else ""
    return f"Row {row} needs {total} tokens ({cached}{sizes[row]} in the prompt + {budget} new)"


def mark_stops(stop_tokens: object, model: object, vocab_size: int) -> AnyArray:
    """Marks the stop tokens in bool `[vocab]`, whose shape is the same for any number of them."""
    if checks.is_traced(stop_tokens):
        traced_ids = checks.integers("stop_tokens", stop_tokens, ("count",))
        return (jnp.arange(vocab_size, dtype=jnp.int32)[:, None] == traced_ids[None]).any(axis=1)
    if stop_tokens is None:
        own = getattr(model, "stop_tokens", None)
        ids = _parse_ids("model.stop_tokens", () if own is None else own)
    else:
        ids = _parse_ids("stop_tokens", stop_tokens)
        checks.in_vocabulary("stop_tokens", ids, vocab_size)
    stops = np.zeros(vocab_size, bool)
    stops[ids[(ids >= 0) & (ids < vocab_size)]] = True  # A model's own may lie outside its vocabulary.
    return stops


def parse_padded_prompts(tokens: checks.Values, mask: checks.Values | None) -> tuple[AnyArray, AnyArray]:
    """`rollout`'s tokens and a bool mask, each on the host unless it is traced."""
    _refuse_text("tokens", tokens)
    ids = _to_host(checks.token_rows(tokens, "int", ("B", "T")))
    real = np.ones(ids.shape, bool) if mask is None else _to_host(checks.mask(mask, *ids.shape))
    if isinstance(real, np.ndarray) and not real.any(axis=1).all():
        raise ValueError(
            f"Row {real.any(axis=1).argmin()} of mask marks no token; expected at least one. To go on with "
            "nothing new, pass cache.rewind(1) and the row's last token."
        )
    return ids, real.astype(bool)


def parse_padded_history(history: checks.Values, batch: int) -> AnyArray:
    """`rollout`'s history as int32 `[B, S]`, on the host unless it is traced."""
    _refuse_text("history", history)
    if isinstance(history, list | tuple):
        widths = {len(row) if isinstance(row, Sized) else None for row in history}
        if len(widths) > 1:
            raise ValueError("history has rows of different lengths. Pad them with -1.")
        if widths == {0}:  # NumPy would take empty lists for floats.
            history = np.zeros((len(history), 0), np.int32)
    return _to_host(checks.integers("history", history, (batch, "S")))


def _to_host(array: AnyArray) -> AnyArray:
    return array if checks.is_traced(array) else checks.on_host(array)


def _refuse_text(name: str, values: object) -> None:
    """Refuses text where ids belong, however deep in lists it stands."""
    if isinstance(values, str | bytes):
        raise TypeError(
            f"{name} is text, {reprlib.repr(values)}; expected token ids. tokenizer.encode(text) gives them."
        )
    if isinstance(values, list | tuple):
        for index, value in enumerate(values):
            if not isinstance(value, int):
                _refuse_text(f"{name}[{index}]", value)


def _parse_id_rows(name: str, rows: object) -> list[np.ndarray]:
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(
            f"{name} is a {type(rows).__name__}; expected a list of token-id lists, "
            "such as [tokenizer.encode(text)]."
        )
    return [_parse_ids(f"{name}[{index}]", row) for index, row in enumerate(rows)]


def _parse_ids(name: str, values: object) -> np.ndarray:
    _refuse_text(name, values)
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} is {values}; expected a list of token ids. Is a pair of brackets missing?")
    if not hasattr(values, "ndim"):
        values = list(values)
        _refuse_text(name, values)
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
