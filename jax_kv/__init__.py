"""KV-cache attention for JAX. The names listed here are the public interface; everything else is private.

Each is imported on first use, so `attend` costs no Flax or hub client, and the command starts at once.
"""

import importlib as _importlib
import typing as _typing

_HOMES = {
    "KVCache": "cache",
    "save_cache": "cache.save",
    "load_cache": "cache.save",
    "attend": "attention.attend",
    "flash_attn_with_kvcache": "attention.flash_attn",
    "flash_attn_varlen_func": "attention.varlen",
    "bert_padding": "bert_padding",
    "nnx": "nnx",
    "linen": "linen",
    "RoPE": "rope",
    "LinearScaling": "rope",
    "Llama3Scaling": "rope",
    "YaRNScaling": "rope",
    "load_model": "models.loading",
    "load_tokenizer": "models.tokenizer",
    "generate": "generation.generate",
    "stream": "generation.generate",
    "rollout": "generation.rollout",
    "sample": "generation.sample",
    "Decoder": "models.decoder",
    "Tokenizer": "models.tokenizer",
    "Model": "generation.model",
    "Result": "generation.generate",
    "Stream": "generation.generate",
    "Step": "generation.generate",
    "Rollout": "generation.rollout",
    "CacheOverflowError": "errors",
    "UnsupportedError": "errors",
}

if _typing.TYPE_CHECKING:
    from jax_kv import bert_padding as bert_padding
    from jax_kv import linen as linen
    from jax_kv import nnx as nnx
    from jax_kv.attention.attend import attend as attend
    from jax_kv.attention.flash_attn import flash_attn_with_kvcache as flash_attn_with_kvcache
    from jax_kv.attention.varlen import flash_attn_varlen_func as flash_attn_varlen_func
    from jax_kv.cache import KVCache as KVCache
    from jax_kv.cache.save import load_cache as load_cache
    from jax_kv.cache.save import save_cache as save_cache
    from jax_kv.errors import CacheOverflowError as CacheOverflowError
    from jax_kv.errors import UnsupportedError as UnsupportedError
    from jax_kv.generation.generate import Result as Result
    from jax_kv.generation.generate import Step as Step
    from jax_kv.generation.generate import Stream as Stream
    from jax_kv.generation.generate import generate as generate
    from jax_kv.generation.generate import stream as stream
    from jax_kv.generation.model import Model as Model
    from jax_kv.generation.rollout import Rollout as Rollout
    from jax_kv.generation.rollout import rollout as rollout
    from jax_kv.generation.sample import sample as sample
    from jax_kv.models.decoder import Decoder as Decoder
    from jax_kv.models.loading import load_model as load_model
    from jax_kv.models.tokenizer import Tokenizer as Tokenizer
    from jax_kv.models.tokenizer import load_tokenizer as load_tokenizer
    from jax_kv.rope import LinearScaling as LinearScaling
    from jax_kv.rope import Llama3Scaling as Llama3Scaling
    from jax_kv.rope import RoPE as RoPE
    from jax_kv.rope import YaRNScaling as YaRNScaling
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'jax_kv' has no attribute {name!r}")
        module = _importlib.import_module(f"jax_kv.{_HOMES[name]}")
        globals()[name] = value = module if name == _HOMES[name] else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
