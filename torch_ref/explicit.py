"""Explicit positions into rotary, mask and key/value caches: the design of lit-gpt's `GPT`."""

import torch
from torch import Tensor

from torch_ref.blocks import Attention, Decoder
from torch_ref.config import Config
from torch_ref.rotary import rotary_tables


class IndexedAttention(Attention):
    def forward(
        self,
        x: Tensor,
        rope: tuple[Tensor, Tensor],
        visible: Tensor,
        input_pos: Tensor | None = None,
        kv_cache: Tensor | None = None,
    ) -> Tensor:
        """`kv_cache [2, B, S, K, D]` is written in place, at `input_pos`."""
        q, k, v = self.project(x, *rope)
        if kv_cache is not None and input_pos is not None:
            last_slot = kv_cache.shape[2] - 1
            if input_pos[-1] > last_slot:
                # The oldest token makes room. The others keep the rotation that they were stored with.
                kv_cache.copy_(kv_cache.roll(-1, dims=2))
            kv_cache[:, :, input_pos.clamp(max=last_slot)] = torch.stack([k, v])
            k, v = kv_cache
        return self.attend_masked(q, k, v, visible)


class GPT(Decoder):
    """GPT-NeoX or Llama. The model owns its caches, and builds them on first use."""

    families = ("gpt_neox", "llama")

    def __init__(self, config: Config) -> None:
        super().__init__(config, IndexedAttention)
        self.reset_cache()

    def reset_cache(self) -> None:
        """Call this between sequences, and after a change of device or dtype."""
        self.rope_cache: tuple[Tensor, Tensor] | None = None
        self.mask_cache: Tensor | None = None
        self.kv_caches: list[Tensor] = []
        self.length = 0

    def forward(
        self, idx: Tensor, input_pos: Tensor | None = None, max_seq_length: int | None = None
    ) -> Tensor:
        """Logits for `idx [B, T]`: at positions `input_pos [T]` through the caches, or else from 0."""
        config, (batch_size, count) = self.config, idx.shape
        slots = config.block_size if max_seq_length is None else max_seq_length
        if count > config.block_size:
            raise ValueError(f"{count} tokens exceed block_size={config.block_size}.")
        if slots > config.block_size:
            raise ValueError(f"max_seq_length={slots} exceeds block_size={config.block_size}.")
        if input_pos is not None and count > slots:
            raise ValueError(f"{count} tokens exceed max_seq_length={slots}.")

        if self.rope_cache is None or self.mask_cache is None:
            every = torch.arange(config.block_size, device=idx.device)
            self.rope_cache = rotary_tables(config, every, self.embed.weight.dtype)
            self.mask_cache = every[:, None] >= every
        cos, sin = self.rope_cache

        if input_pos is None:
            x = self.embed(idx)
            for block in self.blocks:
                x = block(x, (cos[:count], sin[:count]), self.mask_cache[:count, :count])
            return self.head(self.norm(x))

        self._check_positions(input_pos.tolist(), count, slots)
        shape = (2, batch_size, slots, config.num_kv_heads, config.head_dim)
        self.kv_caches = self.kv_caches or [self.embed.weight.new_zeros(shape) for _ in self.blocks]
        if self.kv_caches[0].shape != shape:
            raise ValueError("The batch size or max_seq_length has changed. Call reset_cache() first.")
        self.length = int(input_pos[-1]) + 1
        with torch.no_grad():
            x = self.embed(idx)
            rope, visible = (cos[input_pos], sin[input_pos]), self.mask_cache[input_pos, :slots]
            for block, kv_cache in zip(self.blocks, self.kv_caches, strict=True):
                x = block(x, rope, visible, input_pos, kv_cache)
            return self.head(self.norm(x))

    def _check_positions(self, positions: list[int], count: int, slots: int) -> None:
        """Refuses the calls that would read slots which do not hold what their position says."""
        start, end = positions[0], positions[0] + count
        if positions != list(range(start, end)) or not 0 <= start <= self.length:
            raise ValueError(
                f"input_pos must be {count} consecutive positions that start at {self.length} or before; "
                f"got {positions}."
            )
        if end > self.config.block_size:
            raise ValueError(f"Position {end - 1} is outside block_size={self.config.block_size}.")
        if max(end, self.length) > slots and (start, count) != (self.length, 1):
            raise ValueError(f"Past max_seq_length={slots} the cache takes one new token a step.")
