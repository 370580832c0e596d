"""A cache's pickle holds a saved file, so that tokens which the cache has forgotten stay out of it."""

import operator
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.cache import KVCache
from jax_kv.cache.save import load_cache, save_cache


def pack(cache: KVCache) -> bytes | list[KVCache] | dict[str, Any]:
    """A file's bytes; or the members of a stack of caches; or the fields of a tree that holds no tokens."""
    leaves = jax.tree.leaves(cache)
    if not leaves or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
        return vars(cache)
    if min(leaf.ndim for leaf in leaves) > 1:  # A single cache has a vector with an entry for each row.
        return [jax.tree.map(operator.itemgetter(nth), cache) for nth in range(len(leaves[0]))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.safetensors")
        save_cache(path, cache)
        return path.read_bytes()


def unpack(packed: Any) -> dict[str, Any]:
    """The fields of the cache that `pack` was given."""
    if isinstance(packed, dict):
        return packed
    if isinstance(packed, list):
        return vars(jax.tree.map(lambda *members: jnp.stack(members), *packed))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.safetensors")
        path.write_bytes(packed)
        return vars(load_cache(path))
