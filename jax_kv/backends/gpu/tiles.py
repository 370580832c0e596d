"""Which calls the kernels can serve on a card, and with which tiles.

The sizes come from the shapes and the card's shared memory, not from timings.
"""

import dataclasses
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.attention.step import Call
from jax_kv.backends.base import Workload
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.warp.kernel import (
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
# These two are estimates, not measurements.
_PREFILL_SPEEDUP = 6  # About how much faster than decode a multiprocessor computes in the prefill kernel.
_SHORT_ROW = 1024  # Splitting so few keys gains too little to pay for a merge.
_ALIGNMENT = 1024  # Of each buffer in shared memory.
_STATIC = 1024  # Mosaic declares a byte of its own, which counts towards the limit.
_RESERVED = 1024  # Shared memory that the driver keeps for each resident block.


# An A100 with few multiprocessors: the interpreter takes the warps one after another.
INTERPRETED = Gpu("an interpreted A100", (8, 0), 2, 166_912)


@dataclasses.dataclass(frozen=True)
class DecodeTiles:
    queries: int  # Of a warp: 8, 16 or 32. If a group has more, several warps read its keys, and rely on L2.
    keys: int  # In a tile: a multiple of 16.
    stages: int  # The tiles that each warp has in flight.
    resident: int  # Blocks of four warps on each multiprocessor.
    smallest_share: int = 2  # Fewer tiles than this are not worth a warp's partial result.

    def declare_buffers(self, query: _Query, store: Store) -> Stages[MatrixBuffer, ScaleBuffer]:
        return _declare_stages(store, 4 * self.stages, self.keys)


@dataclasses.dataclass(frozen=True)
class PrefillTiles:
    queries: int  # Of a block: 8, 16 or 32 for each warp, and 16 if it is specialised.
    keys: int  # In a tile: a multiple of 16.
    stages: int  # At least 2.
    warps: int  # The warps that compute: a multiple of 4.
    specialised: bool = False  # Four more warps do the copying, and the products are `wgmma`.

    resident = 1

    def declare_buffers(
        self, query: _Query, store: Store
    ) -> PrefillMemory[MatrixBuffer, ScaleBuffer, BarrierBuffer]:
        staging = MatrixBuffer(
            self.warps, self.queries // self.warps, _widths_of(store)[0], np.dtype(query.dtype)
        )
        stages = _declare_stages(store, self.stages, self.keys)
        if not self.specialised:
            return PrefillMemory(staging, stages)
        filled = BarrierBuffer(self.stages, arrivals=32 * 4)
        drained = BarrierBuffer(self.stages, arrivals=32 * self.warps)
        return PrefillMemory(staging, stages, filled, drained)


_Tiles = TypeVar("_Tiles", DecodeTiles, PrefillTiles)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A caller's choices. Tiles that are None are chosen from the shapes."""

    decode: DecodeTiles | None = None
    prefill: PrefillTiles | None = None
    fixed_splits: bool = False  # See `schedule.FixedSplitSchedule`.

    def choose(
        self, gpu: Gpu, query: _Query, store: Store, alibi: bool = False
    ) -> DecodeTiles | PrefillTiles:
        """The prefill kernel does not split a row's keys, so it needs enough queries to occupy the card."""
        batch, tokens, heads, _ = query.shape
        prefill = self.choose_prefill(gpu, query, store, alibi)
        busy = _PREFILL_SPEEDUP * batch * tokens * heads >= prefill.queries * gpu.multiprocessors
        if tokens > NEW_TOKENS and (busy or store.slots_a_row <= _SHORT_ROW):
            return prefill
        return self.choose_decode(gpu, query, store)

    def choose_decode(self, gpu: Gpu, query: _Query, store: Store) -> DecodeTiles:
        dim = _dim_of(store)
        queries_a_group = query.shape[1] * query.shape[2] // store.num_kv_heads
        queries = next(
            size for size in (8, 16, 32) if size >= min(queries_a_group, _count_decode_queries(store))
        )
        keys = 32 if dim * store.keys.dtype.itemsize <= 128 and queries < 32 else 16
        depths = (3, 2), (2, 2), (3, 1), (2, 1), (1, 1)
        choices = [DecodeTiles(queries, keys, stages, resident) for stages, resident in depths]
        return self.decode or _find_first_fit(gpu, query, store, choices)

    def choose_prefill(self, gpu: Gpu, query: _Query, store: Store, alibi: bool = False) -> PrefillTiles:
        wide = _dim_of(store) > 128
        # `wgmma` reads keys straight from shared memory, so it has no chance to widen quantised ones.
        if gpu.hopper_prefill and store.scales is None:
            keys = (64 if wide else 128) // (2 if alibi else 1)  # ALiBi's distances take registers too.
            choices = [PrefillTiles(128, keys, stages, 8, specialised=True) for stages in (3, 2)]
        # Wide heads take nearly every register. These are the largest tiles with which ptxas spills none.
        elif wide and gpu.capability >= (12, 0) and store.scales is not None:
            choices = [PrefillTiles(64, 32, stages=3, warps=8)]
        elif wide and gpu.capability >= (10, 0) and store.scales is not None:
            choices = [PrefillTiles(64, 16, stages=3, warps=4)]
        elif wide and gpu.capability >= (9, 0):
            choices = [PrefillTiles(64, 16, stages=4, warps=4)]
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
        if width > 256:
            return f"the GPU kernel takes a {name} of up to 256, not {width}"
    if store.pages_a_row > 1 and store.slots % PIECE:
        return f"the GPU kernel takes pages in multiples of {PIECE} slots, not {store.slots}"
    used = [tuning.choose(gpu, query, store)]
    if rows is not None:
        used = [choose(gpu, query, store) for choose in (tuning.choose_decode, tuning.choose_prefill)]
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


def _declare_stages(store: Store, stages: int, keys: int) -> Stages[MatrixBuffer, ScaleBuffer]:
    key_width, value_width = _widths_of(store)
    dtype = np.dtype(store.keys.dtype)
    return Stages(
        MatrixBuffer(stages, keys, key_width, dtype),
        MatrixBuffer(stages, keys, value_width, dtype),
        None if store.scales is None else ScaleBuffer(stages, keys),
    )


def _widths_of(store: Store) -> tuple[int, int]:
    """The widths of a key and of a value in shared memory."""
    width = round_up(store.keys.shape[-1], 16)
    return (width, width) if store.joined is None else store.joined.widths


def _dim_of(store: Store) -> int:
    return max(_widths_of(store))
