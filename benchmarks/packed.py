"""One packed step of continuous batching, against its prefill chunk and its decoding rows run apart."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from benchmarks.jax_side import donated_step
from benchmarks.race import Bound, Race, Wanted
from benchmarks.timing import medians
from jax_kv import KVCache

PACKED, APART = "one packed step", "the two apart"


@dataclasses.dataclass(frozen=True)
class Batch:
    chunk: int = 512  # New tokens in the row that prefills.
    decoding: int = 63  # Rows with one new token.
    live: int = 1024  # Tokens in every row before the step.
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    def random(self, seed: int, tokens: int, heads: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal((1, tokens, heads, self.dim)).astype(jnp.bfloat16)

    def cache(self, rows: int, **kind: Any) -> KVCache:
        shape = {"capacity": self.live + self.chunk, "num_kv_heads": self.kv_heads, "head_dim": self.dim}
        past = (self.random(seed, self.live, self.kv_heads).repeat(rows, 0) for seed in (0, 1))
        return KVCache.create(batch_size=rows, **shape, **kind).append(*past)


def _race(title: str, batch: Batch, repeats: int, implementation: str | None = None, **kind: Any) -> Race:
    total, heads = batch.chunk + batch.decoding, (batch.heads, batch.kv_heads, batch.kv_heads)
    tokens = [batch.random(seed, total, count) for seed, count in enumerate(heads, 2)]
    offsets = np.array([0, *range(batch.chunk, total + 1)], np.int32)

    def packed(inputs: list[jax.Array], caches: list[KVCache]) -> tuple[jax.Array, list[KVCache]]:
        out, cache = jax_kv.attend(*inputs[:3], *caches, cu_seqlens=inputs[3], implementation=implementation)
        return out, [cache]

    def apart(inputs: list[jax.Array], caches: list[KVCache]) -> tuple[jax.Array, list[KVCache]]:
        chunk, first = jax_kv.attend(*inputs[:3], caches[0], implementation=implementation)
        decoded, others = jax_kv.attend(*inputs[3:], caches[1], implementation=implementation)
        return jnp.concatenate([chunk, decoded.swapaxes(0, 1)], axis=1), [first, others]

    @jax.jit(donate_argnums=0)
    def undo(caches: list[KVCache]) -> list[KVCache]:
        return [cache.rewind(cache.lengths - batch.live) for cache in caches]

    parts = [x[:, : batch.chunk] for x in tokens] + [x[:, batch.chunk :].swapaxes(0, 1) for x in tokens]
    whole, *split = (batch.cache(rows, **kind) for rows in (1 + batch.decoding, 1, batch.decoding))
    together, got = donated_step(packed, jax.device_put([*tokens, offsets]), [whole], undo)
    separately, expected = donated_step(apart, jax.device_put(parts), split, undo)
    if not np.allclose(np.float32(got), np.float32(expected), rtol=0.02, atol=0.01):
        return Race(title, {}, absent={PACKED: "its answer differs from that of the two apart"}, failed=True)
    return Race(
        title, medians({PACKED: together, APART: separately}, repeats), [Bound(PACKED, APART, at_most=1.25)]
    )


def races(repeats: int, wanted: Wanted, batch: Batch | None = None) -> Iterator[Race]:
    batch = batch or Batch()
    variants: dict[str, dict[str, Any]] = {
        "": {},
        ", pages of 64": {"page_size": 64},
        ", on XLA": {"implementation": "xla"},
    }
    for name, options in variants.items():
        title = f"Packed step of a {batch.chunk}-token chunk and {batch.decoding} decoding rows{name}"
        if wanted(title):
            yield _race(title, batch, repeats, **options)
