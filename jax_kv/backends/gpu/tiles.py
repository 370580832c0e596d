"""Which calls the kernels can serve on a card, and with which tiles.

The sizes come from the shapes and the card's shared memory, not from timings.
"""

import dataclasses
import itertools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.attention.step import Call
from jax_kv.backends.base import Workload
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.warp.kernel import (
    DEALT_BYTES,
    PIECE,
    BarrierBuffer,
    MatrixBuffer,
    PrefillMemory,
    ScaleBuffer,
    Stages,
)
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store

_Query = jax.Array | jax.ShapeDtypeStruct  # [B, T, H, D]. Only its shape and dtype count.

NEW_TOKENS = PIECE  # The most tokens a row that the decode kernels append themselves.
WIDEST_HEAD = 576
_WIDEST_ALONE = 256  # A wider head does not fit one warp's registers, so several split its features.
_HELD_REGISTERS = 112  # A thread's most for queries and sums. Past it, queries wait in shared memory.
_MOST_SCORES = 16 * 32  # Of a team's warp, for one tile.
_TILE_BYTES = 36 * 1024  # A team's tile is at most this large, so that several fit in shared memory.
_ALIGNMENT = 1024  # Of each buffer in shared memory.
_STATIC = 1024  # Mosaic declares a byte of its own, which counts towards the limit.
_RESERVED = 1024  # Shared memory that the driver keeps for each resident block.


# An A100 with few multiprocessors: the interpreter takes the warps one after another.
INTERPRETED = Gpu("an interpreted A100", (8, 0), 2, 166_912)


@dataclasses.dataclass(frozen=True)
class DecodeTiles:
    queries: int  # Of a warp: 8, 16 or 32. If a group has more than a team, several teams read its keys.
    keys: int  # In a tile: a multiple of 16.
    stages: int  # The tiles that each team has in flight.
    resident: int  # Blocks on each multiprocessor.
    smallest_share: int = 2  # Fewer tiles than this are not worth a partial result.
    # A `Team` has a warp for each pair of these parts: one warp, or a block of 4 or 8.
    query_parts: int = 1
    feature_parts: int = 1

    @property
    def team_size(self) -> int:
        return self.query_parts * self.feature_parts

    @property
    def warps(self) -> int:
        """Of a block."""
        return max(self.team_size, 4)

    @property
    def teams(self) -> int:
        """Of a block."""
        return self.warps // self.team_size

    def declare_buffers(self, query: _Query, store: Store) -> Stages[MatrixBuffer, ScaleBuffer]:
        return _declare_stages(query, store, self, self.teams * self.stages, self.queries)


@dataclasses.dataclass(frozen=True)
class PrefillTiles:
    queries: int  # Of a block: 8, 16 or 32 for each warp, and 16 if it is specialised.
    keys: int  # In a tile: a multiple of 16.
    stages: int  # At least 2.
    warps: int  # The warps that compute: a multiple of 4.
    specialised: bool = False  # Four more warps do the copying, and the products are `wgmma`.
    feature_parts: int = 1  # As in `Team`.

    resident = 1

    @classmethod
    def of_team(cls, team: DecodeTiles) -> "PrefillTiles":
        queries = team.queries * team.query_parts
        return cls(queries, team.keys, team.stages, team.warps, feature_parts=team.feature_parts)

    @property
    def queries_a_warp(self) -> int:
        return self.queries * self.feature_parts // self.warps

    def declare_buffers(
        self, query: _Query, store: Store
    ) -> PrefillMemory[MatrixBuffer, ScaleBuffer, BarrierBuffer]:
        stages = _declare_stages(query, store, self, self.stages, self.queries_a_warp)
        if not self.specialised:
            return PrefillMemory(stages)
        filled = BarrierBuffer(self.stages, arrivals=32 * 4)
        drained = BarrierBuffer(self.stages, arrivals=32 * self.warps)
        return PrefillMemory(stages, filled, drained)


_Tiles = TypeVar("_Tiles", DecodeTiles, PrefillTiles)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A caller's choices. Tiles that are None are chosen from the shapes."""

    decode: DecodeTiles | None = None
    prefill: PrefillTiles | None = None
    fixed_splits: bool = False  # See `schedule.FixedSplitSchedule`.

    def choose_decode(self, gpu: Gpu, query: _Query, store: Store, tokens: int) -> DecodeTiles:
        """For rows of up to so many `tokens`."""
        dim = _dim_of(store)
        queries_a_group = tokens * query.shape[2] // store.num_kv_heads
        if dim > _WIDEST_ALONE or queries_a_group > _count_decode_queries(store):
            choices = _list_team_tiles(gpu, store, queries_a_group)
            return self.decode or _find_first_fit(gpu, query, store, choices)
        queries = next(size for size in (8, 16, 32) if size >= queries_a_group)
        keys = 32 if dim * store.keys.dtype.itemsize <= 128 and queries < 32 else 16
        depths = (3, 2), (2, 2), (3, 1), (2, 1), (1, 1)
        choices = [DecodeTiles(queries, keys, stages, resident) for stages, resident in depths]
        return self.decode or _find_first_fit(gpu, query, store, choices)

    def choose_prefill(self, gpu: Gpu, query: _Query, store: Store, alibi: bool = False) -> PrefillTiles:
        dim = _dim_of(store)
        wide = dim > 128
        # `wgmma` reads keys straight from shared memory, so it has no chance to widen quantised ones.
        if gpu.hopper_prefill and store.scales is None and dim <= _WIDEST_ALONE:
            keys = (64 if wide else 128) // (2 if alibi else 1)  # ALiBi's distances take registers too.
            choices = [PrefillTiles(128, keys, stages, 8, specialised=True) for stages in (3, 2)]
        # For the newer cards, ptxas spills registers unless warps split a head that is wider than 128.
        elif dim > _WIDEST_ALONE or (wide and gpu.capability >= (9, 0)):
            queries_a_group = query.shape[1] * query.shape[2] // store.num_kv_heads
            choices = [PrefillTiles.of_team(each) for each in _list_team_tiles(gpu, store, queries_a_group)]
        else:
            choices = [PrefillTiles(64, 32 if wide else 64, stages=2, warps=4)]
        return self.prefill or _find_first_fit(gpu, query, store, choices)


def count_short_tokens(query: _Query, store: Store) -> int:
    """A packed row with up to this many tokens takes the decode kernel, at the cost of one token."""
    _, total, heads, _ = query.shape
    return max(1, min(_count_decode_queries(store) * store.num_kv_heads // heads, NEW_TOKENS, total))


def is_decode_step(call: Call) -> bool:
    """Whether the call has so few tokens a row that the decode kernels can admit and append them too."""
    if call.chunk.packing is not None or call.local_rows is not None:
        return False
    return call.chunk.tokens <= NEW_TOKENS and (call.key is None or 0 < call.new_tokens <= NEW_TOKENS)


def can_rotate(call: Call, store: Store) -> bool:
    """Whether the kernels apply the call's `rotation`, which they do where they have the registers for it."""
    _, tokens, heads, _ = call.query.shape
    if tokens * heads // store.num_kv_heads <= 8:
        return is_decode_step(call) and _dim_of(store) <= _WIDEST_ALONE
    return is_decode_step(call) and _dim_of(store) <= 128 and store.scales is None


def needs_padding(store: Store) -> bool:
    """Whether keys are unaligned for a thread's copy of 16 bytes. A `KVCache`'s never are."""
    return store.keys.shape[-1] % 8 != 0


def find_obstacle(gpu: Gpu, tuning: Tuning, workload: Workload) -> str | None:
    """Why the kernels cannot serve this workload on this GPU, if they cannot."""
    query = workload.query
    store = workload.store
    rows = workload.packed_rows
    batch, tokens, heads, dim = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the GPU kernel takes bfloat16 and float16, not {query.dtype}"
    for name, width in (("head_dim", dim), ("value_dim", store.value_dim(dim))):
        if width > WIDEST_HEAD:
            return f"the GPU kernel takes a {name} of up to {WIDEST_HEAD}, not {width}"
    if store.pages_a_row > 1 and store.slots % PIECE:
        return f"the GPU kernel takes pages in multiples of {PIECE} slots, not {store.slots}"
    used: list[DecodeTiles | PrefillTiles] = []
    if rows is not None or tokens <= NEW_TOKENS:
        short = tokens if rows is None else count_short_tokens(query, store)
        used.append(tuning.choose_decode(gpu, query, store, short))
    if rows is not None or tokens > NEW_TOKENS:
        used.append(tuning.choose_prefill(gpu, query, store))
    for tiles in used:
        if isinstance(tiles, PrefillTiles) and tiles.specialised and not gpu.hopper_prefill:
            return f"specialised tiles need sm_90 without JAX_KV_DISABLE_HOPPER_PREFILL; this is {gpu.name}"
        if not _fits(gpu, query, store, tiles):
            return f"the tiles for head_dim {dim} do not fit the shared memory of {gpu.name}"
    stored_vectors = math.prod(store.keys.shape[:-1])
    visible_keys = (rows or batch) * store.num_kv_heads * store.slots_a_row
    if stored_vectors >= 2**31 or visible_keys >= 2**34:
        return "the cache has more keys than one launch can index; split it"
    if batch * tokens * heads * _dim_of(store) >= 2**31:
        return f"{batch} rows of {tokens} tokens are more than one launch can index; pass them in chunks"
    return None


def _find_first_fit(gpu: Gpu, query: _Query, store: Store, choices: list[_Tiles]) -> _Tiles:
    return next((tiles for tiles in choices if _fits(gpu, query, store, tiles)), choices[-1])


def _fits(gpu: Gpu, query: _Query, store: Store, tiles: DecodeTiles | PrefillTiles) -> bool:
    buffers = jax.tree.leaves(tiles.declare_buffers(query, store))
    block_bytes = _STATIC + sum(round_up(buffer.nbytes, _ALIGNMENT) for buffer in buffers)
    return tiles.resident * (block_bytes + _RESERVED) <= gpu.shared_memory + _RESERVED


def _count_decode_queries(store: Store) -> int:
    """The most queries that one warp takes. More would spill registers."""
    return 8 if _dim_of(store) > 128 else 16 if _dim_of(store) > 64 else 32


def _list_team_tiles(gpu: Gpu, store: Store, queries_a_group: int) -> list[DecodeTiles]:
    """Tiles for a block whose warps are one team, the best first."""
    key_bytes = sum(widths_of(store)[: 1 if store.values_in_keys else 2]) * store.keys.dtype.itemsize
    return [
        DecodeTiles(queries, keys, stages, resident, query_parts=warps // parts, feature_parts=parts)
        for queries, warps, parts in _list_teams(gpu, store, queries_a_group)
        for resident in range(8 // warps, 0, -1)
        for keys in (64, 32, 16)
        if keys == PIECE or (keys * key_bytes <= _TILE_BYTES and keys * queries <= _MOST_SCORES)
        for stages in (4, 3, 2)
    ]


def _list_teams(gpu: Gpu, store: Store, queries_a_group: int) -> list[tuple[int, int, int]]:
    """The ways to divide a group, the best first: a warp's queries, the warps, and the feature parts."""
    # A thread's registers for its sums. For newer cards ptxas needs more of the rest, and would spill.
    most_sums = 128 if gpu.capability < ((10, 0) if store.scales is None else (9, 0)) else 96

    def is_possible(team: tuple[int, int, int]) -> bool:
        queries, _, parts = team
        if parts == 1:
            return queries <= _count_decode_queries(store) and _dim_of(store) <= _WIDEST_ALONE
        sums = queries * widths_of(store, parts)[1] // parts // 32
        return _dim_of(store) > 128 and queries <= 16 and sums <= most_sums

    def rank(team: tuple[int, int, int]) -> tuple[int, ...]:
        """Passes over the keys count most. Within a pass, each query part reads every stage again."""
        queries, warps, parts = team
        passes = -(-queries_a_group // (queries * warps // parts))
        return passes, not _holds_queries(store, queries, parts), warps // parts, queries, warps

    return sorted(filter(is_possible, itertools.product((8, 16, 32), (4, 8), (1, 2, 4))), key=rank)


def _holds_queries(store: Store, queries: int, feature_parts: int) -> bool:
    """Whether a warp has registers for its 16-bit queries, beside their float32 sums."""
    key_width, value_width = widths_of(store, feature_parts)
    return queries * (key_width // 2 + value_width) // feature_parts // 32 <= _HELD_REGISTERS


def _declare_stages(
    query: _Query, store: Store, tiles: DecodeTiles | PrefillTiles, stages: int, queries_a_warp: int
) -> Stages[MatrixBuffer, ScaleBuffer]:
    parts = tiles.feature_parts
    key_width, value_width = widths_of(store, parts)
    dtype = np.dtype(store.keys.dtype)
    is_prefill = isinstance(tiles, PrefillTiles)
    # A specialised stage holds the keys of one tile and the values of another.
    shares_keys = store.values_in_keys and not (isinstance(tiles, PrefillTiles) and tiles.specialised)
    stages_queries = is_prefill if parts == 1 else not _holds_queries(store, queries_a_warp, parts)
    products = MatrixBuffer(tiles.warps, queries_a_warp, tiles.keys, np.dtype(np.float32))
    queries = MatrixBuffer(tiles.warps, queries_a_warp, key_width // parts, np.dtype(query.dtype))
    return Stages(
        MatrixBuffer(stages, tiles.keys, key_width, dtype),
        None if shares_keys else MatrixBuffer(stages, tiles.keys, value_width, dtype),
        None if store.scales is None else ScaleBuffer(stages, tiles.keys),
        products if parts > 1 else None,
        queries if stages_queries else None,
    )


def widths_of(store: Store, feature_parts: int = 1) -> tuple[int, int]:
    """The widths of a key and of a value in shared memory, where they divide evenly among the parts."""
    key_width, value_width = [store.keys.shape[-1]] * 2 if store.joined is None else store.joined.widths
    unit = feature_parts * DEALT_BYTES // store.keys.dtype.itemsize
    return round_up(key_width, unit), round_up(value_width, unit)


def _dim_of(store: Store) -> int:
    return max(widths_of(store))
