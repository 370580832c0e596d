"""Three designs for cached attention, in PyTorch, for jax_kv to be checked against.

Nothing here imports JAX or jax_kv. Axes: B batch, T new tokens, S cache slots, H query heads,
K key/value heads, D head_dim.
"""

from torch_ref import bert_padding
from torch_ref.config import Config
from torch_ref.explicit import GPT
from torch_ref.padded import CompactCache, PaddedAttention, Starcoder2
from torch_ref.providers import PROVIDERS, Provider, ProviderLacksError, best_provider, get_provider
from torch_ref.static import Gemma, StaticCache

__all__ = [
    "GPT",
    "PROVIDERS",
    "CompactCache",
    "Config",
    "Gemma",
    "PaddedAttention",
    "Provider",
    "ProviderLacksError",
    "Starcoder2",
    "StaticCache",
    "bert_padding",
    "best_provider",
    "get_provider",
]
