"""The sizes and family of a model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Config:
    """`block_size` is the longest context. A token sees `window` keys, itself included."""

    family: Literal["starcoder2", "gpt_neox", "llama", "gemma"]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    rope_theta: float = 10_000.0
    rotary_fraction: float = 1.0
    window: int | None = None
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads={self.num_kv_heads} must divide num_heads={self.num_heads}.")
        if self.window is not None and (self.family != "starcoder2" or self.window < 1):
            raise ValueError(
                f"window must be positive, and only starcoder2 has one; got {self.window} for {self.family}."
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_fraction)

    @property
    def llama_like(self) -> bool:
        """RMS norms, a gated MLP and no biases, rather than layer norms, a plain MLP and biases."""
        return self.family in ("llama", "gemma")
