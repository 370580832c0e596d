"""`jax_kv.formats`, as pickles of caches name it."""

from jax_kv.cache.formats import Encoded

__all__ = ["Encoded"]
