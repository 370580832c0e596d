"""The online softmax, which every kernel shares."""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import FLOOR, HIGHEST_CAP, Scoring
from jax_kv.backends.gpu.problem import Partials, Results
from jax_kv.backends.gpu.reader import QueryPlaces, Reader, RowView, box
from jax_kv.backends.gpu.warp.kernel import Ref
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes

LOG2_E = math.log2(math.e)
_TINY = 1e-30
_WIDTH = 128  # The features of the queries and of their keys' offset that are in registers at once.


class RunningSoftmax(NamedTuple):
    """For each query: the largest logit so far, and the sum of the weights, relative to that logit's."""

    row_max: Array
    row_sum: Array


class Scorer:
    """Turns the products of a warp's queries and a tile of keys into weights.

    Without a soft cap or ALiBi, the scale is *deferred*: it is applied after the maximum is subtracted, which
    saves a multiplication. That needs a positive scale, so `apply_sign` gives its sign to the queries.
    """

    def __init__(self, reader: Reader, grid: Grid, row: RowView, queries: QueryPlaces):
        self._grid = grid
        self._row = row
        self._queries = queries
        self._chunk_mask = reader.problem.visibility.chunk_mask
        scale = reader.scale
        slopes = reader.problem.scoring.slopes
        self._negative = scale < 0
        size = jnp.maximum(jnp.abs(scale), _TINY)
        softcap = None if reader.softcap is None else box(jnp.minimum(reader.softcap, HIGHEST_CAP))
        self._scoring = Scoring(box(size), softcap, slopes)
        self._plain = softcap is None and slopes is None
        self._deferred_scale = size if self._plain else 1.0
        self._slopes = None
        if slopes is not None:
            self._slopes = _read_per_head(grid, slopes, row, queries)

    def apply_sign(self, queries: Array) -> Array:
        def negate() -> Array:
            return (-queries.astype(jnp.float32)).astype(queries.dtype)

        return lax.cond(self._negative, negate, lambda: queries)

    def score_offset(self, reader: Reader, features: Grid, kv_head: Array) -> Array | None:
        """Each query's product with the offset of its keys, with the sign of the scale as in `apply_sign`.

        It is taken in float32, once for a group: the offset never passes through the tensor cores.
        """
        offsets = reader.problem.store.key_offsets
        if offsets is None:
            return None
        queries = self._queries
        rows = len(self._queries.low)

        def add_features(nth: Array, total: Array) -> Array:
            first = nth * _WIDTH
            query = reader.load_queries(features, queries, _WIDTH, first)
            offset = reader.stored.load_key_offset(features, self._row.number, kv_head, (rows, _WIDTH), first)
            return total + (query.astype(jnp.float32) * offset).sum(axis=1)

        runs = -(-offsets.shape[-1] // _WIDTH)
        total = lax.fori_loop(0, runs, add_features, features.full(rows, jnp.float32(0)))
        return total * jnp.where(self._negative, -1.0, 1.0)

    def start_softmax(self) -> RunningSoftmax:
        rows = len(self._queries.low)
        return RunningSoftmax(
            self._grid.full(rows, jnp.float32(FLOOR)), self._grid.full(rows, jnp.float32(0))
        )

    def to_logits(self, products: Array, first: Array) -> Array:
        """The logits, divided by the deferred scale. The keys are those from position `first` on."""
        if self._plain:
            return products
        grid = self._grid
        rows, keys = products.shape
        if self._slopes is None:
            return self._scoring.logits(products, distance=products, slopes=None)  # It needs no distance.
        slopes = grid.per_row(self._slopes, keys)
        distance = grid.per_row(self._queries.position - first, keys)
        distance -= grid.per_column(self._locate_keys(first, keys), rows)
        return self._scoring.logits(products, distance, slopes)

    def mask(self, logits: Array, first: Array, stop: Array | None = None) -> Array:
        """Hides the keys that a query does not see, and all from position `stop` on."""
        high = self._queries.high if stop is None else jnp.minimum(self._queries.high, stop)
        logits = self._grid.keep_columns(logits, self._queries.low - first, high - first)
        if self._chunk_mask is None:
            return logits
        return self._grid.keep_marked(logits, self._read_mask_bits(first, logits.shape[1]))

    def find_common_range(self) -> tuple[Array, Array]:
        """A range of positions that need no masking."""
        low = self._queries.low.max()
        high = self._queries.high.min()
        if self._chunk_mask is not None:
            high = jnp.minimum(high, self._row.visibility.first_position(0))
        return low, high

    def _locate_keys(self, first: Array, keys: int) -> Array:
        """Where the keys stand, less `first`. Under a chunk mask, new keys stand at their depths."""
        columns = self._grid.column_range(keys)
        if self._chunk_mask is None:
            return columns
        depths = self._chunk_mask.depths
        origin = self._row.visibility.first_position(0) - first
        index = self._row.number * depths.shape[1] + jnp.clip(columns - origin, 0, depths.shape[1] - 1)
        return jnp.where(columns < origin, columns, origin + self._grid.gather_columns(depths, index))

    def _read_mask_bits(self, first: Array, keys: int) -> list[Array]:
        """The chunk mask's bits for these keys, in words of 32. Keys from before the chunk are all marked."""
        assert self._chunk_mask is not None
        assert self._queries.mask_row is not None
        ref = self._chunk_mask.words
        rows = self._queries.mask_row
        first_bit = first - self._row.visibility.first_position(0)
        count = ref.shape[-1]
        shift = first_bit & 31
        word_numbers = ((first_bit >> 5) + nth for nth in range(-(-keys // 32) + 1))
        # A word before the first is all ones, by `nth >> 31`. The keys' bits may straddle two words.
        words = [
            self._grid.gather(ref, rows * count + nth, (nth >= 0) & (nth < count)) | nth >> 31
            for nth in word_numbers
        ]
        return [
            lax.shift_right_logical(low, shift) | high << 1 << 31 - shift
            for low, high in itertools.pairwise(words)
        ]

    def weigh(self, softmax: RunningSoftmax, logits: Array) -> tuple[RunningSoftmax, Array, Array]:
        """The softmax with these logits in it, their weights, and the factor for all earlier weights."""
        row_max = jnp.maximum(softmax.row_max, logits.max(axis=1))
        factor = self._deferred_scale * LOG2_E
        decay = jnp.exp2((softmax.row_max - row_max) * factor)
        weights = jnp.exp2((logits - self._grid.per_row(row_max, logits.shape[1])) * factor)
        return RunningSoftmax(row_max, softmax.row_sum * decay + weights.sum(axis=1)), weights, decay

    def apply_scale(self, softmax: RunningSoftmax) -> RunningSoftmax:
        """The softmax with the deferred scale applied to its maximum."""
        return softmax._replace(row_max=softmax.row_max * self._deferred_scale)


def _read_per_head(lanes: Lanes, ref: Ref, row: RowView, queries: QueryPlaces) -> Array:
    """Each query's entry of an array that broadcasts to `[B, H]`."""
    row_stride = ref.shape[1] if ref.ndim == 2 else 0
    head_stride = 1 if ref.ndim else 0
    index = row.number * row_stride + queries.head * head_stride
    return lanes.gather(ref, index).astype(jnp.float32)


def log_sum_exp(softmax: RunningSoftmax) -> Array:
    return softmax.row_max + jnp.log(softmax.row_sum)


def to_normaliser(row_sum: Array) -> Array:
    """A query that saw no key has a sum of 0 and an output of 0. Any other sum is at least 1."""
    return 1 / jnp.maximum(row_sum, _TINY)


def store_partial(
    features: Grid, partials: Partials, index: Array, where: Array, softmax: RunningSoftmax, out: Array
) -> None:
    """Stores some queries' results over one split. `out` has been normalised."""
    features.store(partials.out, index, where, out)
    features.scatter(partials.lse, index, log_sum_exp(softmax), where & (features.part == 0))


def conclude(
    reader: Reader,
    lanes: Lanes,
    row: RowView,
    queries: QueryPlaces,
    softmax: RunningSoftmax,
    results: Results,
    first: Array | bool = True,
) -> Array:
    """Stores the log-sum-exp, and returns the factor that normalises the output: NaN for a refused row.

    Where several warps share a query, only the one for which `first` is true stores.
    """
    refused = jnp.where(row.query_count == 0, jnp.nan, 0.0)
    row_sum = softmax.row_sum
    lanes.scatter(results.lse, queries.lse_index, log_sum_exp(softmax) + refused, queries.exist & first)
    sinks = reader.problem.sinks
    if sinks is not None:
        row_sum += jnp.exp2((_read_per_head(lanes, sinks, row, queries) - softmax.row_max) * LOG2_E)
    return to_normaliser(row_sum) + refused
