"""Stands in for the flash-attn 3 package, with its signatures, its checks and its habits in each release."""

import importlib.machinery
import sys
import types

import pytest
import torch

from torch_ref.providers.maths import Maths

RELEASES = "2.8.0", "2.8.3", "main"


class Interface:
    """What `flash_attn_interface` offers. The maths provider does the arithmetic."""

    def __init__(self, release: str) -> None:
        self.release = release
        self.calls: list[str] = []

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
        deterministic=False, sm_margin=0,
    ):  # fmt: skip
        self._check("flash_attn_varlen_func", q, [k, v], [cu_seqlens_q, cu_seqlens_k])
        assert all(x is None for x in (seqused_q, seqused_k, qv, q_descale, k_descale, v_descale))
        assert not (deterministic and q.requires_grad and q.shape[-1] > 192)
        out = Maths().flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, softmax_scale, causal,
            window_size, softcap,
        )  # fmt: skip
        return (out, q.new_empty(q.shape[1], len(q))) if self.release == "2.8.0" else out

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,
        cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None,
        cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None,
        v_descale=None, softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0,
        softcap=0.0, rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None,
        sm_margin=0, return_softmax_lse=False,
    ):  # fmt: skip
        batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        if isinstance(cache_seqlens, int):
            rows = batch if self.release == "main" else len(k_cache)
            cache_seqlens = torch.full((rows,), cache_seqlens, dtype=torch.int32, device=q.device)
        by_row = [cache_seqlens, cache_batch_idx, cache_leftpad, page_table]
        floats = [k_cache, v_cache, k, v, rotary_cos, rotary_sin]
        self._check("flash_attn_with_kvcache", q, floats, [*by_row, cu_seqlens_q])
        assert all(len(x) == batch for x in by_row if x is not None)
        assert all(x is None for x in (qv, cu_seqlens_k_new, rotary_seqlens, q_descale, k_descale, v_descale))
        slots = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
        left, right = window_size
        queries = q.shape[1] if cu_seqlens_q is None else max_seqlen_q
        window = -1 if left >= slots - 1 else left, -1 if right >= queries - 1 else right
        scoring = {
            "softmax_scale": softmax_scale,
            "causal": causal,
            "window_size": window,
            "softcap": softcap,
        }

        if cu_seqlens_q is not None:
            offsets = torch.nn.functional.pad(cache_seqlens.cumsum(0), (1, 0))
            return Maths().flash_attn_varlen_func(
                q, k_cache, v_cache, cu_seqlens_q, offsets, queries, slots, **scoring, block_table=page_table
            )
        out, lse = Maths().flash_attn_with_kvcache(
            q, *floats, *by_row, **scoring, rotary_interleaved=rotary_interleaved, return_softmax_lse=True
        )
        return (out, lse, torch.empty(0), torch.empty(0)) if return_softmax_lse else out

    def _check(self, name, q, floats, integers):
        assert q.dtype in (torch.float16, torch.bfloat16)
        assert q.shape[-1] % 8 == 0
        assert all(x.dtype == q.dtype and x.stride(-1) == 1 for x in floats if x is not None)
        assert all(x.dtype == torch.int32 for x in integers if x is not None)
        self.calls.append(name)


def install(monkeypatch: pytest.MonkeyPatch, release: str = "main") -> Interface:
    """Makes the stand-in importable under one name: the old one for a release, and the new one for main."""
    interface = Interface(release)
    names = ["flash_attn_3.flash_attn_interface", "flash_attn_interface"]
    present, absent = names if release == "main" else names[::-1]
    monkeypatch.delitem(sys.modules, absent, raising=False)
    for name in ("flash_attn_3", present):
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        module.__path__ = []
        monkeypatch.setitem(sys.modules, name, module)
    module.flash_attn_varlen_func = interface.flash_attn_varlen_func
    module.flash_attn_with_kvcache = interface.flash_attn_with_kvcache
    return interface
