"""`jax_kv.layer`, as pickles of layers and models name it."""

from jax_kv.layers.attention import Attention, dot_general

__all__ = ["Attention", "dot_general"]
