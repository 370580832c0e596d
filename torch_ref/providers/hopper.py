"""The real flash-attn 3 package, behind version 2's signatures.

Version 3 has other arguments in another order, so every option is passed to it by name.
"""

import importlib
import importlib.metadata
import re
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from torch_ref.providers.base import ProviderLacksError, check_kernel_limits

PACKAGE = "flash_attn_3"
# A build can leave features out. It then says so before it launches anything.
_LEFT_OUT = re.compile(r"build does not support (?P<feature>[^.\n]+)|head dimension at most (?P<dim>\d+)")


class FlashAttn3:
    name = "flash-attn-3"

    def __init__(self) -> None:
        try:
            # The interface was a top-level module before it moved into the package.
            inside = f"{PACKAGE}.flash_attn_interface"
            self._interface = importlib.import_module(inside if find_spec(inside) else "flash_attn_interface")
        except ImportError as error:
            cure = f"Install torch, then the hopper folder of flash-attn 2.8 or newer ({error})."
            raise ProviderLacksError(self.name, "its package", cure) from error
        versions = (found.version for found in importlib.metadata.distributions(name=PACKAGE))
        self.version: str = next(versions, "of unknown version")

    def flash_attn_varlen_func(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        block_table: Tensor | None = None,
    ) -> Tensor:
        self._check(q, alibi_slopes)
        for option, value in {"dropout_p": dropout_p, "return_attn_probs": return_attn_probs}.items():
            if value:
                raise ProviderLacksError(self.name, option, "flash-attn has it.")
        has_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        if has_gradients and block_table is not None:
            raise ProviderLacksError(self.name, "gradients with block_table")
        if has_gradients and deterministic and q.shape[-1] > 192:
            raise ProviderLacksError(self.name, "deterministic gradients with head_dim above 192")
        options = {
            "cu_seqlens_q": cu_seqlens_q,
            "max_seqlen_q": max_seqlen_q,
            "softmax_scale": softmax_scale,
            "causal": causal,
            "window_size": window_size,
            "softcap": softcap,
        }
        if block_table is not None:
            # In version 3 it is the other function that takes packed queries over pages.
            options |= {"page_table": block_table, "cache_seqlens": cu_seqlens_k.diff()}
            return self._call("flash_attn_with_kvcache", q, k, v, **options)
        options |= {"cu_seqlens_k": cu_seqlens_k, "max_seqlen_k": max_seqlen_k}
        result = self._call("flash_attn_varlen_func", q, k, v, **options, deterministic=deterministic)
        return result[0] if isinstance(result, tuple) else result  # Up to 2.8.1 the log-sum-exp came too.

    def flash_attn_with_kvcache(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        cache_seqlens: int | Tensor | None = None,
        cache_batch_idx: Tensor | None = None,
        cache_leftpad: Tensor | None = None,
        block_table: Tensor | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        rotary_interleaved: bool = True,
        alibi_slopes: Tensor | None = None,
        num_splits: int = 0,
        return_softmax_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        self._check(q, alibi_slopes)
        batch, queries = q.shape[:2]
        slots = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        if rotary_cos is not None and not causal and queries > 1 and _is_dropped(window_size, queries, slots):
            # Without the window it rotates all queries at one position. Version 2 gives each its own.
            raise ProviderLacksError(self.name, "rotary under a window that hides nothing")
        if isinstance(cache_seqlens, int):
            # Up to 2.8.3 it repeats an int for the cache's rows or pages, and not for the batch.
            cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
        result = self._call(
            "flash_attn_with_kvcache",
            q,
            k_cache,
            v_cache,
            k=k,
            v=v,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            cache_seqlens=cache_seqlens,
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            page_table=block_table,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            rotary_interleaved=rotary_interleaved,
            num_splits=num_splits,
            return_softmax_lse=return_softmax_lse,
        )
        return result[:2] if return_softmax_lse else result  # The splits' partial results follow those two.

    def _check(self, q: Tensor, alibi_slopes: Tensor | None) -> None:
        check_kernel_limits(self.name, q)
        if alibi_slopes is not None:
            raise ProviderLacksError(self.name, "ALiBi", "The flash-attn and maths providers have it.")
        if q.shape[-1] % 8:
            raise ProviderLacksError(self.name, "head_dim that is no multiple of 8")

    def _call(self, function: str, *args: Tensor, **options: Any) -> Any:
        try:
            return getattr(self._interface, function)(*args, **options)
        except RuntimeError as error:
            if not (found := _LEFT_OUT.search(str(error))):
                raise
            feature = found["feature"] or f"head_dim above {found['dim']}"
            raise ProviderLacksError(self.name, f"{feature} in this build") from error


def _is_dropped(window_size: tuple[int, int], queries: int, slots: int) -> bool:
    """Whether there is a window, and version 3 discards it because the shapes show that it hides no key."""
    left, right = window_size
    return (left, right) != (-1, -1) and not 0 <= left < slots - 1 and not 0 <= right < queries - 1
