"""`jax_kv.rope`, as pickles of `RoPE` name it."""

from jax_kv.layers.rope import LinearScaling, Llama3Scaling, RoPE, YaRNScaling

__all__ = ["LinearScaling", "Llama3Scaling", "RoPE", "YaRNScaling"]
