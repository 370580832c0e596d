"""The online softmax, which every kernel shares."""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import FLOOR, HIGHEST_CAP, Scoring
from jax_kv.backends.gpu.problem import Queries, Reader, Results, Row
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes, Ref

LOG2_E = math.log2(math.e)
_TINY = 1e-30
_STRIP = 128  # The features of the queries and of their keys' offset that are in registers at once.


class Softmax(NamedTuple):
    row_max: Array
    row_sum: Array


class Scorer:
    """Turns the products of a warp's queries and a tile of keys into weights.

    Without a soft cap or ALiBi, the scale is *deferred*: it is applied after the maximum is subtracted, which
    saves a multiplication. That needs a positive scale, so `signed` moves the scale's sign to the queries.
    """

    def __init__(self, reader: Reader, grid: Grid, row: Row, queries: Queries):
        self._grid = grid
        self._row = row
        self._queries = queries
        self._chunk_mask = reader.problem.visibility.chunk_mask
        scale = reader.scale[0]
        slopes = reader.problem.scoring.slopes
        self._negative = scale < 0
        size = jnp.maximum(jnp.abs(scale), _TINY)
        softcap = reader.softcap and [jnp.minimum(reader.softcap[0], HIGHEST_CAP)]
        self._scoring = Scoring._make([[size], softcap, slopes])
        self._plain = softcap is None and slopes is None
        self._deferred_scale = size if self._plain else 1.0
        self._slopes = None
        if slopes is not None:
            self._slopes = _per_head(grid, slopes, row, queries)

    def signed(self, queries: Array) -> Array:
        return lax.cond(
            self._negative, lambda: (-queries.astype(jnp.float32)).astype(queries.dtype), lambda: queries
        )

    def offset_scores(self, reader: Reader, features: Grid, kv_head: Array) -> Array | None:
        """Each query's product with the offset of its keys, with the sign of the scale as in `signed`."""
        if (offsets := reader.problem.store.key_offsets) is None:
            return None
        queries = self._queries
        rows = len(self._queries.low)

        def add_strip(strip: Array, total: Array) -> Array:
            first = strip * _STRIP
            query = features.load(reader.problem.query, queries.vector, queries.real, _STRIP, first)
            offset = reader.stored.key_offset(features, self._row.number, kv_head, (rows, _STRIP), first)
            return total + (query.astype(jnp.float32) * offset).sum(axis=1)

        total = lax.fori_loop(
            0, -(-offsets.shape[-1] // _STRIP), add_strip, features.full(rows, jnp.float32(0))
        )
        return total * jnp.where(self._negative, -1.0, 1.0)

    def empty(self) -> Softmax:
        rows = len(self._queries.low)
        return Softmax(self._grid.full(rows, jnp.float32(FLOOR)), self._grid.full(rows, jnp.float32(0)))

    def logits(self, products: Array, first: Array) -> Array:
        """The logits, divided by the deferred scale. The keys are those from position `first` on."""
        if self._plain:
            return products
        grid = self._grid
        rows, keys = products.shape
        slopes: Any = None
        distance: Any = None
        if self._slopes is not None:
            slopes = grid.per_row(self._slopes, keys)
            distance = grid.per_row(self._queries.position - first, keys)
            distance -= grid.per_column(self._key_positions(first, keys), rows)
        return self._scoring.logits(products, distance, slopes)

    def masked(self, logits: Array, first: Array, stop: Array | None = None) -> Array:
        """Hides the keys that a query does not see, and all from position `stop` on."""
        high = self._queries.high if stop is None else jnp.minimum(self._queries.high, stop)
        logits = self._grid.keep_columns(logits, self._queries.low - first, high - first)
        if self._chunk_mask is None:
            return logits
        return self._grid.keep_marked(logits, self._marks(first, logits.shape[1]))

    def seen_by_all(self) -> tuple[Array, Array]:
        """A range of positions that need no masking."""
        low = self._queries.low.max()
        high = self._queries.high.min()
        return low, high if self._chunk_mask is None else jnp.minimum(
            high, self._row.visibility.first_position(0)
        )

    def _key_positions(self, first: Array, keys: int) -> Array:
        """Where the keys stand, less `first`. Under a chunk mask, new keys stand at their depths."""
        columns = self._grid.column_range(keys)
        if self._chunk_mask is None:
            return columns
        depths = self._chunk_mask.depths
        origin = self._row.visibility.first_position(0) - first
        index = self._row.number * depths.shape[1] + jnp.clip(columns - origin, 0, depths.shape[1] - 1)
        return jnp.where(columns < origin, columns, origin + self._grid.gather_columns(depths, index))

    def _marks(self, first: Array, keys: int) -> list[Array]:
        """The chunk mask's bits for these keys, in words of 32. Keys from before the chunk are all marked."""
        assert self._chunk_mask is not None
        assert self._queries.mask_row is not None
        ref = self._chunk_mask.words
        rows = self._queries.mask_row
        first_bit = first - self._row.visibility.first_position(0)
        count = ref.shape[-1]
        shift = first_bit & 31
        words = [
            self._grid.gather(ref, rows * count + nth, (nth >= 0) & (nth < count)) | nth >> 31
            for nth in ((first_bit >> 5) + step for step in range(-(-keys // 32) + 1))
        ]
        return [
            lax.shift_right_logical(low, shift) | high << 1 << 31 - shift
            for low, high in itertools.pairwise(words)
        ]

    def weigh(self, softmax: Softmax, logits: Array) -> tuple[Softmax, Array, Array]:
        """The softmax with these logits in it, their weights, and the factor for all earlier weights."""
        row_max = jnp.maximum(softmax.row_max, logits.max(axis=1))
        factor = self._deferred_scale * LOG2_E
        decay = jnp.exp2((softmax.row_max - row_max) * factor)
        weights = jnp.exp2((logits - self._grid.per_row(row_max, logits.shape[1])) * factor)
        return Softmax(row_max, softmax.row_sum * decay + weights.sum(axis=1)), weights, decay

    def finished(self, softmax: Softmax) -> Softmax:
        """The softmax with the deferred scale applied to its maximum."""
        return softmax._replace(row_max=softmax.row_max * self._deferred_scale)


def _per_head(lanes: Lanes, ref: Ref, row: Row, queries: Queries) -> Array:
    """Each query's entry of an array that broadcasts to `[B, H]`."""
    row_stride = ref.shape[1] if ref.ndim == 2 else 0
    head_stride = 1 if ref.ndim else 0
    index = row.number * row_stride + queries.head * head_stride
    return lanes.gather(ref, index).astype(jnp.float32)


def log_sum_exp(softmax: Softmax) -> Array:
    return softmax.row_max + jnp.log(softmax.row_sum)


def normaliser(row_sum: Array) -> Array:
    """A query that saw no key has a sum of 0 and an output of 0. Any other sum is at least 1."""
    return 1 / jnp.maximum(row_sum, _TINY)


def conclude(
    reader: Reader,
    lanes: Lanes,
    row: Row,
    queries: Queries,
    softmax: Softmax,
    results: Results,
    first: Array | bool = True,
) -> Array:
    """Stores the log-sum-exp, and returns the factor that normalises the output: NaN for a refused row.

    Where several warps share a query, only the one for which `first` is true stores.
    """
    refused = jnp.where(row.queries == 0, jnp.nan, 0.0)
    row_sum = softmax.row_sum
    lanes.scatter(results.lse, queries.lse_index, log_sum_exp(softmax) + refused, queries.exist & first)
    if (sinks := reader.problem.sinks) is not None:
        row_sum += jnp.exp2((_per_head(lanes, sinks, row, queries) - softmax.row_max) * LOG2_E)
    return normaliser(row_sum) + refused
