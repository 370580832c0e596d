"""What every back end is given: where the keys lie, which of them each query sees, and how to score them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.addressing import page_in_range
from jax_kv.cache.formats import Encoded, Joined
from jax_kv.cache.spec import Spec

HIGHEST_CAP = 2.0**60  # A soft cap that changes no score. With a much higher cap, score / cap underflows.
FLOOR = -1e38  # The running maximum of a softmax starts here: finite, so that no inf - inf arises.
UNBOUNDED = 2**30  # A window at least this wide hides nothing.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """Keys and values where they lie, in `P` pages of `S` slots.

    There are two layouts. A `KVCache` has one array `[P, 2 * layers, K, S, D]`, given as both `keys` and
    `values`, in which planes `2 * layer` and `2 * layer + 1` hold a layer's keys and values; if they are
    `joined`, plane `layer` holds both. flash-attn has two arrays `[P, S, K, D]`, with no `layer`.

    Position `p` lies in slot `p % S`. Without a `table`, row `b` has page `b` alone, which may be a ring.
    """

    keys: Array
    values: Array
    scales: Array | None = None  # when quantised: `Encoded.scales`, with the leading axes of `keys`
    layer: Array | None = None  # int32 []
    table: Array | None = None  # int32 [B, pages a row]; entries past a row's end may hold anything
    joined: Joined | None = dataclasses.field(default=None, metadata={"static": True})
    key_offsets: Array | None = None  # float32 [B, K, D], padded: added to each key whose scale is negative

    @classmethod
    def of(
        cls,
        spec: Spec,
        encoded: Encoded,
        layer: Any,
        table: Array | None = None,
        key_offsets: Array | None = None,
    ) -> "Store":
        """One layer of a `KVCache`'s storage."""
        return cls(encoded.data, encoded.data, encoded.scales, layer, table, spec.joined, key_offsets)

    @property
    def values_have_offsets(self) -> bool:
        """MLA's values are the start of its keys, so they share the keys' scales and offsets."""
        return self.key_offsets is not None and self.joined is not None and self.joined.value_start == 0

    def value_dim(self, head_dim: int) -> int:
        return head_dim if self.joined is None else self.joined.value_dim

    @property
    def planes(self) -> int:
        """As `Spec.planes`."""
        return 1 if self.joined else 2

    @property
    def slot_major(self) -> bool:
        """Whether the layout is flash-attn's."""
        return self.layer is None

    @property
    def num_kv_heads(self) -> int:
        return self.keys.shape[2]

    @property
    def slots(self) -> int:
        return self.keys.shape[1 if self.slot_major else 3]

    @property
    def pages_a_row(self) -> int:
        return 1 if self.table is None else self.table.shape[-1]

    @property
    def slots_a_row(self) -> int:
        return self.slots * self.pages_a_row

    def page(self, row: Any, index: Any) -> Array:
        """The row's `index`-th page, always in range."""
        if self.table is None:
            return row
        return page_in_range(self.table, row, index, len(self.keys))


class Window(NamedTuple):
    """How many keys a query sees before its own position, and how many after it."""

    left: Array | int
    right: Array | int

    def covers(self, distance: Array) -> Array:
        """`distance` is the query's position less the key's."""
        return (distance <= self.left) & (distance >= -self.right)


class ChunkMask(NamedTuple):
    """Which of its own chunk's keys each query sees, in place of the causal rule. Real tokens come first.

    The chunk's keys are stored in order from the row's `origin` on. But key `j`, like query `j`, *stands* at
    `origin + depths[j]`, and ALiBi and the window measure from there.
    """

    depths: Array  # int32 [B, T]
    stops: Array  # int32 [B, T]: a query sees none of the chunk's keys from this index on
    words: Array  # int32 [B, T, ceil(T / 32)]: a query sees key `j` if bit `j % 32` of word `j // 32` is set

    @classmethod
    def of(cls, sees: Array, depths: Array) -> "ChunkMask":
        """From bool `[B, T, T]`, to which the window has been applied."""
        batch, tokens, _ = sees.shape
        stops = jnp.where(sees, lax.broadcasted_iota(jnp.int32, sees.shape, 2) + 1, 0).max(2)
        bits = jnp.pad(sees, ((0, 0), (0, 0), (0, -tokens % 32))).reshape(batch, tokens, -1, 32)
        words = (bits.astype(jnp.int32) << lax.broadcasted_iota(jnp.int32, bits.shape, 3)).sum(
            3, dtype=jnp.int32
        )
        return cls(depths, stops, words)


class KeyRange(NamedTuple):
    """Which keys each query sees. The real queries of a row come first, at consecutive positions.

    The methods index the fields and do nothing else with them, so they serve inside a kernel too.
    """

    end: Array  # int32 [B]: the row's keys are positions start .. end - 1
    queries: Array  # int32 [B]: its number of real queries
    start: Array | None = None  # int32 [B]; None is 0
    origin: Array | None = None  # int32 [B]: the position of its first query; None is end - queries
    window_size: Array | None = None  # int32 [1]: a query sees so many keys, its own the last; None is all
    ahead: Array | None = None  # int32 [1]: a query also sees so many keys after its own; None is 0
    chunk_mask: ChunkMask | None = None  # Its `depths` replace the consecutive positions.
    # int32 [B]: the queries are packed as [1, N, H, D], and each row starts here. The rows do not overlap.
    packed_at: Array | None = None

    def position(self, row: Any) -> Array:
        """The position of the row's first query."""
        return self.end[row] - self.queries[row] if self.origin is None else self.origin[row]

    def window(self) -> Window:
        left = UNBOUNDED if self.window_size is None else jnp.clip(self.window_size[0], 1, UNBOUNDED + 1) - 1
        return Window(left, 0 if self.ahead is None else self.ahead[0])

    def visible(self, row: Any, first: Any, stop: Any) -> tuple[Array, Array]:
        """The positions seen by the row's real queries among `first .. stop - 1`; (0, 0) if none.

        Under a `chunk_mask`, pass the least of the queries' depths and the greatest of their stops.
        """
        position = self.position(row)
        stop = jnp.minimum(stop, self.queries[row])
        left, right = self.window()
        low = jnp.maximum(0 if self.start is None else self.start[row], position + first - left)
        high = jnp.minimum(self.end[row], position + stop + right)
        some = (first < stop) & (low < high)
        return jnp.where(some, low, 0), jnp.where(some, high, 0)


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a logit."""

    scale: Array  # float32 [1]
    softcap: Array | None = None  # float32 [1]
    slopes: Array | None = None  # float32 [B, H]

    def normalised(self, batch: int, heads: int) -> "Scoring":
        """In the form that back ends take: the cap at most `HIGHEST_CAP`, and slopes float32 `[B, H]`."""
        softcap = None if self.softcap is None else jnp.minimum(self.softcap, HIGHEST_CAP)
        slopes = (
            None if self.slopes is None else jnp.broadcast_to(self.slopes, (batch, heads)).astype(jnp.float32)
        )
        return Scoring(self.scale, softcap, slopes)

    def logits(self, products: Array, distance: Array, slopes: Array | None) -> Array:
        """`distance` is the query's position less the key's; `slopes` are laid out like `products`."""
        logits = products * self.scale[0]
        if self.softcap is not None:
            logits = self.softcap[0] * jnp.tanh(logits * (1 / self.softcap[0]))
        if slopes is not None:
            logits -= slopes * jnp.abs(distance.astype(jnp.float32))
        return logits


class Attended(NamedTuple):
    """A back end's result. A query that sees no key has 0 and -inf. Padding may hold anything."""

    out: Array  # [B, T, H, value_dim], in the query's dtype
    lse: Array  # float32 [B, T, H]: the log of the softmax's denominator

    def merge(self, other: "Attended") -> "Attended":
        """The result over the keys of both parts, weighted by their log-sum-exp.

        The weights come from the parts' difference. Taken from the merged log-sum-exp, which is rounded, they
        would not add up to 1 where the logits are large.
        """
        ours, theirs = (jnp.maximum(part.lse, FLOOR) for part in (self, other))
        share = jax.nn.sigmoid(ours - theirs)[..., None]
        out = self.out.astype(jnp.float32) * share + other.out.astype(jnp.float32) * (1 - share)
        lse = jnp.logaddexp(ours, theirs)
        return Attended(out.astype(self.out.dtype), jnp.where(lse == FLOOR, -jnp.inf, lse))

    def with_sinks(self, sinks: Array | None) -> "Attended":
        """The result with one more logit for each head, whose value is 0."""
        if sinks is None:
            return self
        return self.merge(
            Attended(jnp.zeros_like(self.out), jnp.broadcast_to(sinks.astype(jnp.float32), self.lse.shape))
        )
