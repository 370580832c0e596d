"""flash-attn's two functions, written over one operation: attention of packed rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ref.providers.base import ProviderLacksError
from torch_ref.rotary import rotate


@dataclass(frozen=True)
class Rows:
    """Where each row lies among packed tokens. Tensors are int32; offsets have one more entry than rows.

    Row `b` has queries `q_offsets[b] .. q_offsets[b + 1] - 1`, and keys from `k_offsets[b]`: `k_counts[b]` of
    them if that is given, or else up to the next offset.
    """

    q_offsets: Tensor
    k_offsets: Tensor
    max_queries: int
    max_keys: int
    k_counts: Tensor | None = None


@dataclass(frozen=True)
class Scoring:
    """How scores are made and masked, in flash-attn's terms."""

    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None

    def scale(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale


class PackedProvider(ABC):
    """Rotates and appends with PyTorch's operations, and leaves attention itself to a subclass."""

    name: str
    version: str = str(torch.__version__)

    @abstractmethod
    def check(self, q: Tensor, scoring: Scoring, *, paged: bool) -> None:
        """Raises `ProviderLacksError` for a call that this provider cannot serve."""

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Output `[tokens, H, D]` and log-sum-exp `[H, tokens]`, for keys and values `[slots, K, D]`."""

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
        """`deterministic` concerns the backward pass only, and is ignored."""
        for option, value in {"dropout_p": dropout_p, "return_attn_probs": return_attn_probs}.items():
            if value:
                raise ProviderLacksError(self.name, f"{option} for packed rows", "flash-attn has it.")
        scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
        self.check(q, scoring, paged=block_table is not None)
        rows = Rows(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        if block_table is not None:
            slots = block_table.shape[1] * k.shape[1]
            k, v = (pages[block_table].flatten(0, 2) for pages in (k, v))
            offsets = torch.arange(len(cu_seqlens_k), dtype=torch.int32, device=q.device) * slots
            rows = Rows(cu_seqlens_q, offsets, max_seqlen_q, max_seqlen_k, cu_seqlens_k.diff())
        return self.attend(q, k, v, rows, scoring)[0]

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
        """`num_splits` cannot change the result, and is ignored. Nothing here waits for the device."""
        if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
            raise ValueError("Pass both or neither of k and v, and of rotary_cos and rotary_sin.")
        if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
            raise ValueError("k needs cache_seqlens, and rotary_cos needs k.")
        if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
            raise ValueError("block_table excludes cache_batch_idx and cache_leftpad.")
        scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
        self.check(q, scoring, paged=block_table is not None)

        def arange(n: int) -> Tensor:
            return torch.arange(n, dtype=torch.int32, device=q.device)

        batch, queries = q.shape[:2]
        page = k_cache.shape[1]
        slots = page if block_table is None else page * block_table.shape[1]
        cache_rows = arange(batch) if cache_batch_idx is None else cache_batch_idx
        ends = cache_seqlens
        if not isinstance(ends, Tensor):
            ends = torch.full_like(cache_rows, slots if ends is None else ends)

        if k is not None and v is not None:
            targets = ends[:, None] + arange(k.shape[1])
            if rotary_cos is not None and rotary_sin is not None:
                # As in flash-attn, without a causal mask or a window all queries share one position.
                ordered = causal or tuple(window_size) != (-1, -1)
                at = ends[:, None] + arange(queries if ordered else 1)
                q = rotate(q, rotary_cos[at], rotary_sin[at], interleaved=rotary_interleaved)
                k = rotate(k, rotary_cos[targets], rotary_sin[targets], interleaved=rotary_interleaved)
            # A cache that is not paged has one page for each row.
            table = cache_rows[:, None] if block_table is None else block_table
            pages = table.gather(1, targets.long() // page)
            k_cache[pages, targets % page], v_cache[pages, targets % page] = k, v
            ends = ends + k.shape[1]

        if block_table is not None:
            k_cache, v_cache = k_cache[block_table], v_cache[block_table]
        offsets = arange(batch + 1) * slots
        if cache_batch_idx is not None or cache_leftpad is not None:
            first = 0 if cache_leftpad is None else cache_leftpad
            offsets[:-1], ends = cache_rows * slots + first, ends - first
        rows = Rows(arange(batch + 1) * queries, offsets, queries, slots, ends)
        out, lse = self.attend(q.flatten(0, 1), k_cache.flatten(0, -3), v_cache.flatten(0, -3), rows, scoring)
        out = out.unflatten(0, (batch, queries))
        return (out, lse.unflatten(1, (batch, queries)).transpose(0, 1)) if return_softmax_lse else out
