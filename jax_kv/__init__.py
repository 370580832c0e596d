"""KV-cache attention for JAX. The names listed here are the public interface; everything else is private."""

from jax_kv.attention import attend
from jax_kv.cache import KVCache
from jax_kv.errors import CacheOverflowError, UnsupportedError
from jax_kv.flash import flash_attn_with_kvcache

__all__ = [
    "CacheOverflowError",
    "KVCache",
    "UnsupportedError",
    "attend",
    "flash_attn_with_kvcache",
]
