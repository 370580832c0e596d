"""The CPU kernel as a back end."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jax_kv import derivatives, sharding
from jax_kv.backends.base import Backend, Implementation, Request
from jax_kv.backends.cpu.library import LIBRARY, TARGET
from jax_kv.backends.fallback import native_where
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.cache import ragged


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How the work is cut up. Sizes that depend on the registers are fixed in the C++."""

    few_queries: int = 16  # The most queries in a tile that takes the decode loop. Above 16 counts as 16.
    split_keys: int = 256  # The fewest keys that are split off a row for another thread.
    thread_work: int = 2**18  # The fewest multiplications that repay waking a thread.


@dataclasses.dataclass(frozen=True)
class CpuBackend:
    name: ClassVar[Implementation] = "cpu"

    instruction_set: str | None = None  # None is the fastest that the processor has.
    tiles: Tiles = Tiles()
    fallback: Backend | None = None  # Serves where an FFI call cannot: see `backends/fallback.py`.

    def declines(self, request: Request) -> str | None:
        if others := request.device_kinds() - {"cpu"}:
            return f"the arrays are on {others.pop()}, not on a CPU"
        if self.instruction_set not in (None, *LIBRARY.instruction_sets):
            return LIBRARY.obstacle or f"this processor lacks {self.instruction_set}"
        return LIBRARY.obstacle or request.unsplittable()

    def batch_invariant(self) -> "CpuBackend":
        return self

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        kernel = functools.partial(_call, self.instruction_set or LIBRARY.instruction_sets[0], self.tiles)
        if self.fallback is None:
            return derivatives.refusing(kernel, "the CPU kernel has none")(query, store, key_range, scoring)
        return native_where(_runs_in, kernel, self.fallback.attend, query, store, key_range, scoring)


def _runs_in(module: mlir.ModuleContext) -> bool:
    return tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export


def _call(
    instruction_set: str, tiles: Tiles, query: Array, store: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    """The operands are in the order of `native/handler.cc`, and an empty array stands for None."""
    stored = store.keys, store.values, store.scales, store.key_offsets, store.layer, store.table
    starts = key_range.packed_at
    mask = key_range.chunk_mask
    runs = None if starts is None else jnp.stack([starts, key_range.queries], axis=-1)
    marks = (None, None) if mask is None else (mask.depths, mask.words)
    given = (
        query.astype(jnp.float32),
        *stored,
        _each_query(key_range, *query.shape[:2]),
        runs,
        *marks,
        *scoring,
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
            written = ragged.owners(starts, key_range.queries, query.shape[1]).ranks[None, :, None] >= 0
            out = jnp.where(written[..., None], out, 0)
            lse = jnp.where(written, lse, 0)
    return Attended(out.astype(query.dtype), lse)


def _each_query(key_range: KeyRange, batch: int, tokens: int) -> Array:
    """int32 `[B, T, 3]`: each query's first key, the key after its last, and its own position."""
    rows: Any = np.s_[:, None]
    first = lax.broadcasted_iota(jnp.int32, (batch, tokens), 1)
    if key_range.packed_at is not None:
        rows, first = (array[None] for array in ragged.owners(key_range.packed_at, key_range.queries, tokens))
    seen = first, first + 1
    if (mask := key_range.chunk_mask) is not None:
        seen = mask.depths, jnp.where(first < key_range.queries[rows], mask.stops, 0)
    return jnp.stack([*key_range.visible(rows, *seen), key_range.position(rows) + seen[0]], axis=-1)
