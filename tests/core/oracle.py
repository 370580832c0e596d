"""Attention and the cache in float64 and Python lists. It shares no code with `jax_kv`."""

import copy
import dataclasses

import numpy as np


def attend_one(query, keys, values, *, scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None):
    """One token's heads `[H, D]` over `[n, K, D]`, whose last entry is the token's own."""
    query, keys, values = (np.asarray(x, np.float64) for x in (query, keys, values))
    if window is not None:
        keys, values = keys[-window:], values[-window:]
    out = np.empty_like(query)
    for head in range(len(query)):
        shared = head // (len(query) // keys.shape[1])
        scores = keys[:, shared] @ query[head] * (query.shape[1] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[head] * np.arange(len(keys))[::-1]
        weights = np.exp(scores - scores.max())
        sink = 0 if sinks is None else np.exp(sinks[head] - scores.max())
        out[head] = weights @ values[:, shared] / (weights.sum() + sink)
    return out


@dataclasses.dataclass
class Row:
    keys: list = dataclasses.field(default_factory=list)  # Evicted ones too.
    values: list = dataclasses.field(default_factory=list)
    oldest: int = 0
    frozen: bool = False
    pages: list = dataclasses.field(default_factory=list)  # Objects that stand for pages.


class ListCache:
    def __init__(self, batch_size, capacity, *, ring=False, page_size=None, num_pages=None, **_):
        self.rows = [Row() for _ in range(batch_size)]
        self.capacity, self.ring, self.page_size = capacity, ring, page_size
        self.num_pages = page_size and (num_pages or batch_size * -(-capacity // page_size))

    @property
    def free_pages(self):
        return self.page_size and self.num_pages - len({page for row in self.rows for page in row.pages})

    def attend(self, query, key, value, mask=None, *, alibi_slopes=None, **options):
        if self.ring and options.get("window") is None:
            options["window"] = self.capacity
        query, key, value = (np.asarray(x, np.float64) for x in (query, key, value))
        out = np.zeros(query.shape)
        for b, row in enumerate(self.rows):
            real = np.arange(query.shape[1]) if mask is None else np.flatnonzero(mask[b])
            if len(real) and (row.frozen or not self._admit(row, len(real), options.get("window"))):
                row.frozen, out[b, real] = True, np.nan
                continue
            slopes = alibi_slopes[b] if np.ndim(alibi_slopes) == 2 else alibi_slopes
            for t in real:
                row.keys.append(key[b, t])
                row.values.append(value[b, t])
                out[b, t] = attend_one(query[b, t], row.keys, row.values, alibi_slopes=slopes, **options)
            row.oldest = max(row.oldest, len(row.keys) - self.capacity)
        return out

    def _admit(self, row, count, window):
        length = len(row.keys)
        if self.ring:
            return max(length + 1 - window, 0) >= row.oldest
        if length + count > self.capacity:
            return False
        if not self.page_size:
            return True
        kept = list(row.pages)
        if length % self.page_size and any(
            kept[-1] in other.pages for other in self.rows if other is not row
        ):
            kept.pop()
        return self._paginate(row, kept, length + count)

    def _paginate(self, row, kept, length):
        old, row.pages = row.pages, kept + [object() for _ in range(-(-length // self.page_size) - len(kept))]
        if self.free_pages >= 0:
            return True
        row.pages = old
        return False

    def rewind(self, counts):
        for row, count in zip(self.rows, counts, strict=True):
            if not row.frozen:
                length = max(len(row.keys) - count, 0)
                del row.keys[length:], row.values[length:], row.pages[-(-length // (self.page_size or 1)) :]
                row.oldest = min(row.oldest, length)

    def reset(self, marks):
        self.rows = [Row() if mark else row for row, mark in zip(self.rows, marks, strict=True)]

    def resume(self, marks):
        for row, mark in zip(self.rows, marks, strict=True):
            row.frozen &= not mark

    def take(self, indices):
        self.rows = [Row(**{k: copy.copy(v) for k, v in vars(self.rows[i]).items()}) for i in indices]

    def put(self, indices, other):
        for index, source in sorted(zip(indices, other.rows, strict=True), key=lambda pair: pair[0]):
            row, length = self.rows[index], len(source.keys)
            fits = self.ring or (length <= self.capacity and not source.oldest)
            if not fits or (self.page_size and not self._paginate(row, [], length)):
                row.frozen = True
                continue
            row.keys, row.values, row.frozen = list(source.keys), list(source.values), source.frozen
            row.oldest = max(source.oldest, length - self.capacity)

    def read(self, shape):
        """Keys and values, each of `shape` `[B, capacity, K, D]`."""
        keys, values = np.zeros(shape), np.zeros(shape)
        for b, row in enumerate(self.rows):
            if held := len(row.keys) - row.oldest:
                keys[b, :held], values[b, :held] = row.keys[row.oldest :], row.values[row.oldest :]
        return keys, values
