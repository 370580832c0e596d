"""The cache: one pytree for plain, ring, paged, quantised and sharded storage."""

from jax_kv.cache import exporting
from jax_kv.cache.cache import CacheOptions, KVCache, spec_of, state_of

__all__ = ["CacheOptions", "KVCache", "spec_of", "state_of"]

exporting.register()
