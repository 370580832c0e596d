"""KV-cache attention for JAX. The names listed here are the public interface; everything else is private."""

from jax_kv import linen, nnx
from jax_kv.attention import attend
from jax_kv.cache import KVCache
from jax_kv.errors import CacheOverflowError, UnsupportedError
from jax_kv.flash import flash_attn_with_kvcache
from jax_kv.generation.loop import generate, stream
from jax_kv.models.loading import load_model
from jax_kv.models.tokenizer import load_tokenizer
from jax_kv.rope import LinearScaling, Llama3Scaling, RoPE, YaRNScaling

__all__ = [
    "CacheOverflowError",
    "KVCache",
    "LinearScaling",
    "Llama3Scaling",
    "RoPE",
    "UnsupportedError",
    "YaRNScaling",
    "attend",
    "flash_attn_with_kvcache",
    "generate",
    "linen",
    "load_model",
    "load_tokenizer",
    "nnx",
    "stream",
]
