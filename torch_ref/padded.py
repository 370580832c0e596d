"""Padded prefill into a compact cache, on flash-attn: the design of nanotron's Starcoder2 attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ref import bert_padding
from torch_ref.blocks import Attention, Decoder
from torch_ref.config import Config
from torch_ref.providers import Provider
from torch_ref.rotary import rotary_tables


@dataclass
class CompactCache:
    """One layer's keys and values `[B, S, K, D]`. A row's tokens lie in slots `0 .. length - 1`."""

    keys: Tensor
    values: Tensor
    lengths: Tensor

    def store(self, k: Tensor, v: Tensor, mask: Tensor, positions: Tensor) -> None:
        """Moves each real token to the slot of its position."""
        rows, slots = mask.nonzero()[:, 0], positions[mask]
        self.keys[rows, slots], self.values[rows, slots] = k[mask], v[mask]


class PaddedAttention(Attention):
    """Multi-query or grouped-query attention over a left-padded batch."""

    def __init__(self, config: Config, provider: Provider) -> None:
        super().__init__(config)
        self.provider = provider
        self.window_size = (-1, -1) if config.window is None else (config.window - 1, 0)

    def init_cache(self, batch_size: int, capacity: int) -> CompactCache:
        keys = self.key.weight.new_zeros(batch_size, capacity, self.config.num_kv_heads, self.config.head_dim)
        return CompactCache(keys, keys.clone(), keys.new_zeros(batch_size, dtype=torch.int32))

    def forward(self, x: Tensor, sequence_mask: Tensor, cache: CompactCache | None = None) -> Tensor:
        """`sequence_mask [B, T]` marks real tokens. Only a call without a cache takes gradients."""
        mask = sequence_mask.bool()
        if (mask[:, :-1] & ~mask[:, 1:]).any():
            raise ValueError("sequence_mask has padding after a real token. Pad on the left only.")
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if cache is None:
            q, k, v = self.project(x, *rotary_tables(self.config, positions, x.dtype))
            return self.out(self._prefill(q, k, v, mask).flatten(2))

        lengths = cache.lengths + mask.sum(1, dtype=torch.int32)
        if lengths.max() > cache.keys.shape[1]:
            raise ValueError(
                f"Rows of {lengths.tolist()} tokens overflow a capacity of {cache.keys.shape[1]}."
            )
        with torch.no_grad():
            positions = positions + cache.lengths[:, None]
            q, k, v = self.project(x, *rotary_tables(self.config, positions, x.dtype))
            if not cache.lengths.any():
                heads = self._prefill(q, k, v, mask)
                cache.store(k, v, mask, positions)
            elif mask.all():
                heads = self._decode(q, cache, k=k, v=v, cache_seqlens=cache.lengths)
            else:
                # flash-attn would append the padding too, so the real tokens are stored beforehand. Its
                # causal mask is aligned at the last query, which is where left padding puts them.
                cache.store(k, v, mask, positions)
                heads = self._decode(q, cache, cache_seqlens=lengths) * mask[:, :, None, None]
            cache.lengths = lengths
            return self.out(heads.flatten(2))

    def _prefill(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """Removes the padding, attends within each packed row, and pads again with zeros."""
        q_unpad, indices, cu_seqlens, longest, _ = bert_padding.unpad_input(q, mask)
        k_unpad, *_ = bert_padding.unpad_input(k, mask)
        v_unpad, *_ = bert_padding.unpad_input(v, mask)
        if not longest:
            return torch.zeros_like(q)
        # Empty rows are left out: when `longest` is 1, the kernel assumes that every row has a query.
        cu_seqlens = cu_seqlens.unique_consecutive()
        out_unpad = self.provider.flash_attn_varlen_func(
            q_unpad, k_unpad, v_unpad, cu_seqlens, cu_seqlens, longest, longest,
            causal=True, window_size=self.window_size,
        )  # fmt: skip
        return bert_padding.pad_input(out_unpad, indices, *mask.shape)

    def _decode(self, q: Tensor, cache: CompactCache, **arguments: Tensor) -> Tensor:
        return self.provider.flash_attn_with_kvcache(
            q, cache.keys, cache.values, causal=True, window_size=self.window_size, **arguments
        )


class Starcoder2(Decoder):
    families = ("starcoder2",)

    def __init__(self, config: Config, provider: Provider) -> None:
        super().__init__(config, lambda config: PaddedAttention(config, provider))
        self.head.weight = self.embed.weight

    def init_cache(self, batch_size: int, capacity: int) -> list[CompactCache]:
        return [m.init_cache(batch_size, capacity) for m in self.modules() if isinstance(m, PaddedAttention)]

    def forward(
        self, tokens: Tensor, sequence_mask: Tensor, cache: list[CompactCache] | None = None
    ) -> Tensor:
        """Logits `[B, T, vocab]`. The cache is updated in place."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and cache is None):
            x = self.embed(tokens)
            for layer, block in enumerate(self.blocks):
                x = block(x, sequence_mask, None if cache is None else cache[layer])
            return self.head(self.norm(x))
