"""The CPU kernel as a back end.

A row's rounding depends on its data, the shapes, the instruction set and the number of threads, but never on
timing or on other rows. A program that was compiled for an instruction set fails cleanly without it.
"""

import dataclasses
import functools
from collections.abc import Set
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv import derivatives, sharding
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import Index, Visibility
from jax_kv.backends import Implementation
from jax_kv.backends.base import Backend, Workload
from jax_kv.backends.cpu.library import LIBRARY, TARGET
from jax_kv.cache import ragged
from jax_kv.cache.storage import Store


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How the work is cut up. Sizes that depend on the registers are fixed in the C++."""

    few_queries: int = 16  # The most queries in a tile that takes the decode loop. Above 16 counts as 16.
    split_keys: int = 256  # The fewest keys that are split off a row for another thread.
    thread_work: int = 2**18  # The fewest multiplications that repay waking a thread.


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    name: ClassVar[Implementation] = "cpu"
    platform: ClassVar[str] = "cpu"
    exportable: ClassVar[bool] = False
    features: ClassVar[Set[str]] = frozenset(
        {"softcap", "slopes", "num_layers", "ring", "page_size", "int8", "fp8", "values_in_keys", "sharding"}
    )

    instruction_set: str | None = None  # None is the fastest that the processor has.
    tiles: Tiles = Tiles()

    def find_obstacle(self, workload: Workload) -> str | None:
        if others := workload.device_kinds() - {"cpu"}:
            return f"the arrays are on {others.pop()}, not on a CPU"
        if self.instruction_set not in (None, *LIBRARY.instruction_sets):
            return LIBRARY.obstacle or f"this processor lacks {self.instruction_set}"
        return LIBRARY.obstacle or workload.splitting_obstacle()

    def attend(self, query: Array, store: Store, visibility: Visibility, scoring: Scoring) -> Attended:
        kernel = functools.partial(
            _call_kernel, self.instruction_set or LIBRARY.instruction_sets[0], self.tiles
        )
        return derivatives.forbid(kernel, "the CPU kernel has none")(query, store, visibility, scoring)


def _call_kernel(
    instruction_set: str, tiles: Tiles, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    """The operands are in the order of `native/handler.cc`, and an empty array stands for None."""
    stored = store.keys, store.values, store.scales, store.key_offsets, store.layer, store.table
    starts = visibility.packed_at
    mask = visibility.chunk_mask
    runs = None if starts is None else jnp.stack([starts, visibility.query_counts], axis=-1)
    marks = (None, None) if mask is None else (mask.depths, mask.words)
    given = (
        query.astype(jnp.float32),
        *stored,
        _describe_queries(visibility, *query.shape[:2]),
        runs,
        *marks,
        scoring.scale,
        scoring.softcap,
        scoring.slopes,
    )
    operands = sharding.vary_together(
        [jnp.zeros(0, jnp.float32) if array is None else array for array in given]
    )
    like = jnp.zeros_like(operands[0], shape=(*query.shape[:3], store.value_dim(query.shape[3])))
    settings = dataclasses.asdict(tiles) | {
        "value_start": -1 if store.joined is None else store.joined.value_start
    }
    call = jax.ffi.ffi_call(TARGET, (like, like[..., 0]), vmap_method="expand_dims")
    # The kernel writes nothing for a packed token that is in no row, and old memory may look like NaN.
    with jax.debug_nans(False):
        out, lse = call(*operands, instruction_set=instruction_set, **jax.tree.map(np.int64, settings))
        if starts is not None:
            written = ragged.owners(starts, visibility.query_counts, query.shape[1]).ranks[None, :, None] >= 0
            out = jnp.where(written[..., None], out, 0)
            lse = jnp.where(written, lse, 0)
    return Attended(out.astype(query.dtype), lse)


def _describe_queries(visibility: Visibility, batch: int, tokens: int) -> Array:
    """int32 `[B, T, 3]`: each query's first key, the key after its last, and its own position."""
    rows: Index = np.s_[:, None]
    ranks = lax.broadcasted_iota(jnp.int32, (batch, tokens), 1)
    if visibility.packed_at is not None:
        owners = ragged.owners(visibility.packed_at, visibility.query_counts, tokens)
        rows = owners.rows[None]
        ranks = owners.ranks[None]
    depths = ranks
    stops = ranks + 1
    if (mask := visibility.chunk_mask) is not None:
        depths = mask.depths
        stops = jnp.where(ranks < visibility.query_counts[rows], mask.stops, 0)
    low, high = visibility.key_range(rows, depths, stops)
    return jnp.stack([low, high, visibility.first_position(rows) + depths], axis=-1)
