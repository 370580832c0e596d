"""What a GPU offers, what the kernel can do on it, and the one heuristic that sizes its tiles."""

import dataclasses
import itertools
import math
from typing import Any

import jax.numpy as jnp

from jax_kv.backends.operands import Store

KEYS = 64  # Keys in a tile, unless that is too much for shared memory or the registers.
_ARCHITECTURES = {(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)}
_RESERVED = 1024  # Shared memory that the driver keeps for each resident block.
_SCRATCH = 4096  # Mosaic's space for reductions across warps, the scanned ends, barriers and alignment.


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # The most bytes that one block may ask for.
    interpreted: bool = False

    @classmethod
    def of(cls, device: Any) -> "Gpu | str":
        """The description of a JAX device, or why the kernel does not run on it."""
        if device.platform not in ("gpu", "cuda") or not str(device.compute_capability)[:1].isdigit():
            return f"the GPU kernel needs an NVIDIA GPU, but the default device is {device.device_kind}"
        major, minor = (int(part) for part in device.compute_capability.split("."))
        if (major, minor) not in _ARCHITECTURES:
            return f"the GPU kernel supports sm_80 to sm_121, but {device.device_kind} is sm_{major}{minor}"
        return cls(
            device.device_kind, (major, minor), device.core_count, device.shared_memory_per_block_optin
        )

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)


# An H100 with few multiprocessors: the interpreter takes the blocks one after another.
INTERPRETED = Gpu("an interpreted H100", (9, 0), 2, 232_448, interpreted=True)


@dataclasses.dataclass(frozen=True)
class Tiles:
    block_q: int  # Rows of a query tile: a key/value head's query group, times tokens.
    block_k: int  # Keys in a tile.
    stages: int  # Key and value tiles in shared memory at once.
    resident: int  # Blocks on each multiprocessor.
    segment_overhead: int = 1  # What starting a segment costs, in key tiles.
    smallest_share: int = 2  # Less work than this is not worth a block's partial result.


def piece(store: Store, keys: int = KEYS) -> int:
    """The keys of one copy: a tile, or a page of it."""
    return keys if store.pages_a_row == 1 else math.gcd(keys, store.slots)


def column_parts(gpu: Gpu, store: Store) -> int:
    """`cp.async` gives each of four warps 8 rows, so for a copy of 16 it halves the columns too."""
    return 2 if piece(store) == 16 and not gpu.has_tma else 1


def needs_padding(store: Store) -> bool:
    """Copies move whole units of 8 slots by 32 bytes, and a tile must fit a row. Our own caches comply."""
    short = store.pages_a_row == 1 and (store.slots < KEYS or store.slots % 8 != 0)
    return short or store.keys.shape[-1] % 16 != 0


def stage_bytes(tiles: Tiles, store: Store) -> int:
    return 2 * tiles.block_k * _dim(store) * store.keys.dtype.itemsize


def shared_bytes(tiles: Tiles, store: Store) -> int:
    """An upper bound on a block's shared memory."""
    dim = _dim(store)
    expanded = 0 if store.scales is None else 2 * tiles.block_k * dim * 2
    return (
        tiles.stages * stage_bytes(tiles, store)
        + expanded
        + tiles.block_q * (dim + tiles.block_k) * 2
        + _SCRATCH
    )


def fits(gpu: Gpu, tiles: Tiles, store: Store) -> bool:
    return tiles.resident * (shared_bytes(tiles, store) + _RESERVED) <= gpu.shared_memory + _RESERVED


def choose(gpu: Gpu, query: Any, store: Store) -> Tiles | None:
    """The smallest tile that holds a head's queries, two blocks if they fit, and the deepest pipeline."""
    dim, rows = _dim(store), query.shape[1] * query.shape[2] // store.num_kv_heads
    # Sixteen rows split the features over four warps, eight at a time. Wide heads leave no registers for 64.
    sizes = [size for size in (16, 32, 64) if (size > 16 or dim % 32 == 0) and (size < 64 or dim <= 128)]
    queries = next((size for size in sizes if size >= rows), sizes[-1])
    # Without TMA, 64 queries by 64 keys of a wide head take every register, and some compilers spill.
    crowded = not gpu.has_tma and queries == 64 and dim >= 96
    lengths = (KEYS // 2,) if crowded else (KEYS, KEYS // 2)
    for keys, resident, stages in itertools.product(lengths, (2, 1), (4, 3, 2)):
        tiles = Tiles(queries, keys, stages, resident)
        if fits(gpu, tiles, store):
            return tiles
    return None


def obstacle(gpu: Gpu, query: Any, store: Store, tiles: Tiles | None = None) -> str | None:
    """Why the kernel cannot take these operands on this GPU, if it cannot."""
    batch, tokens, heads, dim = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the GPU kernel takes bfloat16 and float16, not {query.dtype}"
    if dim > 256:
        return f"the GPU kernel takes a head_dim of up to 256, not {dim}"
    if store.keys.dtype == jnp.uint8 and gpu.capability < (8, 9):
        return f"{gpu.name} has no fp8 instructions, which came with sm_89 (quantize='int8' runs there)"
    if piece(store) < 16:
        return f"the GPU kernel takes pages in multiples of 16 slots, not {store.slots}"
    if _dim(store) * store.keys.dtype.itemsize % (32 * column_parts(gpu, store)):
        return (
            f"{gpu.name} copies pages of {store.slots} slots only if head_dim is a multiple of 32, not {dim}"
        )
    if (tiles := tiles or choose(gpu, query, store)) is None or not fits(gpu, tiles, store):
        return f"the tiles for head_dim {dim} do not fit the shared memory of {gpu.name}"
    segments = batch * (tokens * heads // tiles.block_q + store.num_kv_heads)
    key_tiles = (store.slots_a_row + tokens) // tiles.block_k + 2 + tiles.segment_overhead
    if segments * max(key_tiles, 2 * tiles.block_q * _dim(store)) >= 2**31:
        return f"{batch} rows of {tokens} tokens are more than one launch can index; pass them in chunks"
    return None


def _dim(store: Store) -> int:
    return -(-store.keys.shape[-1] // 16) * 16
