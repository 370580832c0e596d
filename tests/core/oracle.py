"""Attention and the cache in float64 and Python lists. It shares no code with `jax_kv`."""

import copy
import dataclasses

import numpy as np


def attend_one(query, keys, values, **options):
    """One token's heads `[H, D]` over `[n, K, D]`, whose last entry is the token's own."""
    query, keys, values = (np.asarray(x, np.float64) for x in (query, keys, values))
    return _softmax(query, keys, values, np.arange(len(keys))[::-1], **options)[0]


def _softmax(
    query, keys, values, distances, *, scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None
):
    """The output and log-sum-exp of one token, over keys whose positions are `distances` below its own."""
    if window is not None:
        keys, values, distances = (x[distances < window] for x in (keys, values, distances))
    out, lse = np.zeros((len(query), values.shape[2])), np.full(len(query), -np.inf)
    for head in range(len(query) if len(keys) or sinks is not None else 0):
        shared = head // (len(query) // keys.shape[1])
        scores = keys[:, shared] @ query[head] * (query.shape[1] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[head] * np.abs(distances)
        if sinks is not None:
            scores = np.append(scores, sinks[head])
        weights = np.exp(scores - scores.max())
        out[head] = weights[: len(keys)] @ values[:, shared] / weights.sum()
        lse[head] = scores.max() + np.log(weights.sum())
    return out, lse


def visibility(b, real, *, causal=True, chunk_mask=None, segment_ids=None):
    """Among row `b`'s `real` new tokens: which ones each sees, and how far from the first it stands."""
    if chunk_mask is not None:
        sees = np.asarray(chunk_mask)[b][np.ix_(real, real)] | np.eye(len(real), dtype=bool)
    else:
        sees = np.tri(len(real), dtype=bool) | (not causal)
    ids = np.zeros(len(real)) if segment_ids is None else segment_ids[b, real]
    sees &= ids[:, None] == ids
    paths = [np.flatnonzero(sees[i, :i]).tolist() for i in range(len(real))]
    depths = np.array([len(path) for path in paths], int)
    for segment in map(np.flatnonzero, np.unique(ids)[:, None] == ids):
        if any(paths[i] and paths[paths[i][-1]] != paths[i][:-1] for i in segment):  # It is no tree.
            depths[segment] = range(len(segment))
    return sees, depths


def _tokens_by_row(shape, rows, mask, cu_seqlens):
    """For each cache row: the input row with its tokens, their places, and whether its offsets are valid."""
    if cu_seqlens is None:
        return [
            (b, np.arange(shape[1]) if mask is None else np.flatnonzero(mask[b]), True) for b in range(rows)
        ]
    own_tokens, start, sound = [], 0, cu_seqlens[0] == 0
    for stop in cu_seqlens[1:]:
        sound = sound and start <= stop <= shape[1]
        stop = stop if sound else shape[1]
        own_tokens.append((0, np.arange(start, stop), sound))
        start = stop
    return own_tokens


@dataclasses.dataclass
class Row:
    keys: list = dataclasses.field(default_factory=list)  # Evicted ones too.
    values: list = dataclasses.field(default_factory=list)
    oldest: int = 0
    frozen: bool = False
    takes_back: int = 0  # In a stack: the tokens that this layer took in a step which another refused.
    last_count: int = 0  # The tokens of the latest call.
    last_read: int = 0  # The same, if that call only read.
    pages: list = dataclasses.field(default_factory=list)  # Objects that stand for pages.


class ListCache:
    """One layer. A fresh one is also the oracle of `cache=None`, so `attend` takes `segment_ids`."""

    def __init__(
        self, batch_size, capacity, *, ring=False, page_size=None, num_pages=None, value_dim=None, **_
    ):
        self.rows = [Row() for _ in range(batch_size)]
        self.capacity, self.ring, self.page_size, self.value_dim = capacity, ring, page_size, value_dim
        self.num_pages = page_size and (num_pages or batch_size * -(-capacity // page_size))

    @property
    def free_pages(self):
        return self.page_size and self.num_pages - len({page for row in self.rows for page in row.pages})

    def attend(self, query, key, value, mask=None, *, cu_seqlens=None, return_lse=False, **options):
        """With no `key` it only reads. With a key and no `value`, the values are a part of the keys."""
        if self.ring and options.get("window") is None:
            options["window"] = self.capacity
        rule = {
            name: options.pop(name) for name in ("causal", "chunk_mask", "segment_ids") if name in options
        }
        query, slopes = np.asarray(query, np.float64), options.pop("alibi_slopes", None)
        width = (self.value_dim or query.shape[3]) if value is None else value.shape[3]
        out, lse = np.zeros((*query.shape[:3], width)), np.full(query.shape[:3], -np.inf)
        for b, (at, real, sound) in enumerate(_tokens_by_row(query.shape, len(self.rows), mask, cu_seqlens)):
            row = self.rows[b]
            if not self._serve(row, key, value, at, real, sound, options.get("window")):
                out[at, real], lse[at, real] = np.nan, np.nan
                continue
            sees, depths = visibility(at, real, **rule)
            # The queries' own keys are the row's last. Those of the first may be missing, if it only reads.
            before, missing = len(row.keys) - len(real), max(len(real) - len(row.keys), 0)
            keys = np.array(row.keys) if row.keys else np.zeros((0, 1, query.shape[3]))
            values = np.array(row.values) if row.keys else np.zeros((0, 1, width))
            positions = np.concatenate([np.arange(before), before + depths[missing:]])
            options["alibi_slopes"] = slopes[b] if np.ndim(slopes) == 2 else slopes
            for nth, t in enumerate(real):
                seen = np.concatenate([np.ones(max(before, 0), bool), sees[nth, missing:]])
                distances = before + depths[nth] - positions[seen]
                out[at, t], lse[at, t] = _softmax(
                    query[at, t], keys[seen], values[seen], distances, **options
                )
        return (out, lse) if return_lse else out

    def append(self, key, value, mask=None, *, cu_seqlens=None):
        for row, own_tokens in zip(
            self.rows, _tokens_by_row(key.shape, len(self.rows), mask, cu_seqlens), strict=True
        ):
            self._serve(row, key, value, *own_tokens, window=None)

    def positions(self, shape, mask=None, *, chunk_mask=None, cu_seqlens=None):
        positions = np.zeros(shape, int)
        for row, (at, real, _) in zip(
            self.rows, _tokens_by_row(shape, len(self.rows), mask, cu_seqlens), strict=True
        ):
            positions[at, real] = len(row.keys) + visibility(at, real, chunk_mask=chunk_mask)[1]
        return positions

    def _serve(self, row, key, value, at, real, sound, window):
        """Stores the row's tokens, if there are any, or else freezes it and returns False."""
        if sound and not len(real):
            return True
        row.last_count = len(real) if sound else 1
        row.last_read = len(real) if key is None and sound else 0
        before = len(row.keys) - row.last_read
        evicted = window is not None and max(before + 1 - window, 0) < row.oldest
        if row.frozen or not sound or evicted or not (key is None or self._admit(row, len(real))):
            row.frozen = True
            return False
        if key is not None:
            row.keys.extend(np.asarray(key, np.float64)[at, real])
            value = key[..., : self.value_dim] if value is None else value
            row.values.extend(np.asarray(value, np.float64)[at, real])
            row.oldest = max(row.oldest, len(row.keys) - self.capacity)
        return True

    def _admit(self, row, count):
        length = len(row.keys)
        return self.ring or (
            length + count <= self.capacity and self._own(row, range(length, length + count))
        )

    def _own(self, row, positions):
        """Gives the row pages that it shares with no other at these positions, if the pool has enough."""
        if not self.page_size:
            return True
        pages = list(row.pages)
        for column in sorted({position // self.page_size for position in positions}):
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

    def keep(self, mask):
        _keep([self], mask)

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
        """Keys and values, for keys of `shape` `[B, capacity, K, D]`."""
        keys, values = np.zeros(shape), np.zeros((*shape[:3], self.value_dim or shape[3]))
        for b, row in enumerate(self.rows):
            if held := len(row.keys) - row.oldest:
                keys[b, :held], values[b, :held] = row.keys[row.oldest :], row.values[row.oldest :]
        return keys, values


def _keep(layers, mask):
    """A row keeps its tokens in all layers or in none. The layers take pages in turn, as in a step."""

    def kept(row, marks):
        first = len(row.keys) - len(marks)
        return [old for old in range(len(row.keys)) if old < first or marks[old - first]]

    for layer in layers:
        for b, row in enumerate(layer.rows):
            moved_to = [new for new, old in enumerate(kept(row, mask[b])) if new != old]
            frozen = row.frozen or not layer._own(row, moved_to)
            for each in layers:
                each.rows[b].frozen, each.rows[b].pages = frozen, list(row.pages)
    for b, rows in enumerate(zip(*(layer.rows for layer in layers), strict=True)):
        if rows[0].frozen:
            continue
        for row in rows:
            places = kept(row, mask[b])
            row.keys, row.values = [row.keys[old] for old in places], [row.values[old] for old in places]
            row.oldest = sum(old < row.oldest for old in places)
        for row in rows:
            del row.pages[-(-max(len(each.keys) for each in rows) // (layers[0].page_size or 1)) :]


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
            row.frozen, row.takes_back = source.frozen, source.takes_back
            row.oldest = max(source.oldest, len(source.keys) - cache.capacity)


class ListStack:
    """A `ListCache` for each layer. A row has the same pages in all of them, and is frozen in all or none."""

    def __init__(self, batch_size, num_layers=None, **kind):
        self.layers = [ListCache(batch_size, **kind) for _ in range(num_layers or 1)]

    def _rows(self):
        return zip(*(layer.rows for layer in self.layers), strict=True)

    def attend(self, *inputs, layer=None, **options):
        return self._step(ListCache.attend, layer, inputs, options)

    def append(self, *inputs, layer=None, **options):
        self._step(ListCache.append, layer, inputs, options)

    def keep(self, mask):
        _keep(self.layers, mask)

    def _step(self, method, layer, inputs, options):
        cache = self.layers[layer or 0]
        were_frozen = [row.frozen for row in cache.rows]
        out = method(cache, *inputs, **options)
        for ran, was_frozen, rows in zip(cache.rows, were_frozen, self._rows(), strict=True):
            # A causal call that only reads follows its layer's write. Other layers may not have had theirs.
            began = len(ran.keys) - ran.last_read
            unfinished = began in [len(row.keys) for row in rows]
            if inputs[-2] is None:
                unfinished &= bool(ran.last_read) and options.get("causal", True)
            for row in rows:
                row.pages, row.frozen = list(ran.pages), ran.frozen
                if ran.frozen and not was_frozen and unfinished and len(row.keys) == began + ran.last_count:
                    row.takes_back = ran.last_count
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
        self._rewind([[row.takes_back for row in layer.rows] for layer in self.layers])
        for rows in self._rows():
            for row in rows:
                row.takes_back *= row.frozen

    def take(self, indices):
        for layer in self.layers:
            layer.take(indices)

    def put(self, indices, other):
        _put(self.layers, indices, other.layers)
