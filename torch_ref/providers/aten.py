"""The flash-attn 2 kernels inside PyTorch's CUDA build."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ref.providers.base import ProviderLacksError, check_kernel_limits
from torch_ref.providers.packed import PackedProvider, Rows, Scoring

# The public wrapper, `torch.nn.attention.varlen`, takes `seqused_k` only from 2.12 on, and may pick cuDNN.
flash_forward = torch.ops.aten._flash_attention_forward.default


class TorchKernels(PackedProvider):
    name = "torch"

    def check(self, q: Tensor, scoring: Scoring, *, paged: bool) -> None:
        check_kernel_limits(self.name, q)
        asked = {
            "ALiBi": scoring.alibi_slopes is not None,
            "softcap": scoring.softcap > 0,
            "block_table": paged,
        }
        for feature, wanted in asked.items():
            if wanted:
                raise ProviderLacksError(self.name, feature, "The flash-attn and maths providers have it.")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, scoring: Scoring) -> tuple[Tensor, Tensor]:
        head_dim = q.shape[-1]
        if extra := -head_dim % 8:
            q, k, v = (F.pad(x, (0, extra)) for x in (q, k, v))
        left, right = (None if side < 0 else side for side in scoring.window_size)
        out, lse, *_ = flash_forward(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            rows.q_offsets,
            rows.k_offsets,
            rows.max_queries,
            rows.max_keys,
            dropout_p=0.0,
            is_causal=scoring.causal,
            return_debug_mask=False,
            scale=scoring.scale(head_dim),
            window_size_left=left,
            # Causality already bounds this side. With no bound given, one query takes the decode path.
            window_size_right=None if scoring.causal else right,
            seqused_k=None if rows.k_counts is None else rows.k_counts.contiguous(),
        )
        return out[..., :head_dim], lse
