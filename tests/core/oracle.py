"""Attention and the cache in float64 and Python lists. It shares no code with `jax_kv`."""

import copy
import dataclasses
import math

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
    refused_at: float = math.inf  # In a stack: the length of the layer that refused the row.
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
        pages = list(row.pages)
        for column in range(length // self.page_size, -(-(length + count) // self.page_size)):
            if column == len(pages):
                pages.append(object())
            elif any(pages[column] in other.pages for other in self.rows if other is not row):
                pages[column] = object()
        return self._paginate(row, pages)

    def _paginate(self, row, pages):
        old, row.pages = row.pages, pages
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
        _put([self], indices, [other])

    def read(self, shape):
        """Keys and values, each of `shape` `[B, capacity, K, D]`."""
        keys, values = np.zeros(shape), np.zeros(shape)
        for b, row in enumerate(self.rows):
            if held := len(row.keys) - row.oldest:
                keys[b, :held], values[b, :held] = row.keys[row.oldest :], row.values[row.oldest :]
        return keys, values


def _put(layers, indices, others):
    """Each row is put in all layers or in none, on pages for its longest."""
    cache = layers[0]
    for nth in np.argsort(indices):
        rows, sources = [layer.rows[indices[nth]] for layer in layers], [other.rows[nth] for other in others]
        longest = max(len(source.keys) for source in sources)
        fits = cache.ring or (longest <= cache.capacity and not any(source.oldest for source in sources))
        if fits and cache.page_size:
            fits = cache._paginate(rows[0], [object() for _ in range(-(-longest // cache.page_size))])
        for row, source in zip(rows, sources, strict=True):
            if not fits:
                row.frozen = True
                continue
            row.keys, row.values, row.pages = list(source.keys), list(source.values), list(rows[0].pages)
            row.frozen, row.refused_at = source.frozen, source.refused_at
            row.oldest = max(source.oldest, len(source.keys) - cache.capacity)


class ListStack:
    """A `ListCache` for each layer. A row has the same pages in all of them, and is frozen in all or none."""

    def __init__(self, batch_size, num_layers=None, **kind):
        self.layers = [ListCache(batch_size, **kind) for _ in range(num_layers or 1)]

    def _rows(self):
        return zip(*(layer.rows for layer in self.layers), strict=True)

    def attend(self, *inputs, layer=None, **options):
        cache = self.layers[layer or 0]
        were_frozen = [row.frozen for row in cache.rows]
        out = cache.attend(*inputs, **options)
        for ran, was_frozen, rows in zip(cache.rows, were_frozen, self._rows(), strict=True):
            for row in rows:
                row.pages, row.frozen = list(ran.pages), ran.frozen
                if ran.frozen and not was_frozen:
                    row.refused_at = len(ran.keys)
        return out

    def rewind(self, counts):
        self._rewind([counts] * len(self.layers))

    def _rewind(self, counts_by_layer):
        for layer, counts in zip(self.layers, counts_by_layer, strict=True):
            layer.rewind(counts)
        for rows in self._rows():
            pages = max((row.pages for row in rows), key=len)
            for row in rows:
                row.pages = list(pages)

    def reset(self, marks):
        for layer in self.layers:
            layer.reset(marks)

    def resume(self, marks):
        for layer in self.layers:
            layer.resume(marks)
        self._rewind(
            [[max(len(row.keys) - row.refused_at, 0) for row in layer.rows] for layer in self.layers]
        )
        for rows in self._rows():
            for row in rows:
                row.refused_at = row.refused_at if row.frozen else math.inf

    def take(self, indices):
        for layer in self.layers:
            layer.take(indices)

    def put(self, indices, other):
        _put(self.layers, indices, other.layers)
