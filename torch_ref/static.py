"""A static cache, read whole or sliced to its live length: the design of transformers' `StaticCache`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ref.blocks import Attention, Decoder
from torch_ref.config import Config
from torch_ref.rotary import rotary_tables


@dataclass
class StaticCache:
    """Keys and values `[layers, B, S, K, D]`. Padding takes slots too; `real [B, S]` marks real tokens."""

    keys: Tensor
    values: Tensor
    real: Tensor


class StaticAttention(Attention):
    def forward(
        self,
        x: Tensor,
        rope: tuple[Tensor, Tensor],
        visible: Tensor,
        cache_position: Tensor,
        keys: Tensor,
        values: Tensor,
        length: int | None,
    ) -> Tensor:
        q, k, v = self.project(x, *rope)
        keys[:, cache_position], values[:, cache_position] = k, v
        return self.attend_masked(q, keys[:, :length], values[:, :length], visible[..., :length])


class Gemma(Decoder):
    families = ("gemma",)

    def __init__(self, config: Config) -> None:
        super().__init__(config, StaticAttention)
        self.head.weight = self.embed.weight

    def init_cache(self, batch_size: int, capacity: int) -> StaticCache:
        config = self.config
        shape = (config.num_layers, batch_size, capacity, config.num_kv_heads, config.head_dim)
        keys = self.embed.weight.new_zeros(shape)
        return StaticCache(keys, keys.clone(), keys.new_zeros(batch_size, capacity, dtype=torch.bool))

    @torch.no_grad()
    def forward(
        self, tokens: Tensor, mask: Tensor, cache: StaticCache, cache_position: Tensor, *, sliced: bool = True
    ) -> Tensor:
        """Logits for `tokens [B, T]`, which every row stores in slots `cache_position [T]`.

        `mask [B, T]` marks real tokens. Unless `sliced`, attention pays for every slot of the cache.
        """
        capacity = cache.real.shape[1]
        # This is the price of slicing: the host waits for the device, and the batch has one length.
        length = int(cache_position[-1]) + 1
        if length > capacity:
            raise ValueError(f"Slot {length - 1} overflows a capacity of {capacity}.")
        cache.real[:, cache_position] = mask.bool()
        slots, own = torch.arange(capacity, device=tokens.device), cache_position[:, None]
        # Padding sees itself, so that no softmax is empty.
        visible = (cache.real[:, None] & (slots <= own)) | (slots == own)
        positions = (cache.real.cumsum(1)[:, cache_position] - 1).clamp(min=0)

        x = self.embed(tokens) * self.config.hidden_size**0.5
        rope = rotary_tables(self.config, positions, x.dtype)
        for block, keys, values in zip(self.blocks, cache.keys, cache.values, strict=True):
            x = block(x, rope, visible, cache_position, keys, values, length if sliced else None)
        return self.head(self.norm(x))
