"""The cache: one pytree for plain, ring, paged, quantised and sharded storage."""

from jax_kv.cache.kv_cache import KVCache, raise_if_refused, token_mask, token_positions

__all__ = ["KVCache", "raise_if_refused", "token_mask", "token_positions"]
