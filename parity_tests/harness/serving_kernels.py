"""Stands in for FlashInfer and FlashMLA, with the arguments that the benchmarks pass, in their order."""

import importlib.machinery
import sys
import types

import pytest
import torch

from benchmarks.draw import Draw
from benchmarks.sampling import with_transformers


def _attend(queries, pools, tables, lengths, causal, scale=None):
    """Each row's `[T, H, D]` queries attend to its pages of the keys and values `[pages, size, K, D]`."""
    outs = []
    for query, pages, length in zip(queries, tables, lengths.tolist(), strict=True):
        assert pages.dtype == lengths.dtype == torch.int32
        key, value = (pool[pages].flatten(0, 1)[:length].transpose(0, 1) for pool in pools)
        mask = torch.ones(len(query), length, dtype=bool).tril(length - len(query)) if causal else None
        options = {"attn_mask": mask, "scale": scale, "enable_gqa": True}
        out = torch.nn.functional.scaled_dot_product_attention(query.transpose(0, 1), key, value, **options)
        outs.append(out.transpose(0, 1))
    return torch.cat(outs)


def _split_rows(packed, offsets):
    assert offsets.dtype == torch.int32
    return packed.split(offsets.diff().tolist())


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout, use_tensor_cores=False):
        assert kv_layout == "NHD"

    def plan(
        self, qo_indptr, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        *, causal=False, q_data_type, kv_data_type,
    ):  # fmt: skip
        self.starts = qo_indptr
        self.shapes = (num_qo_heads, head_dim), (page_size, num_kv_heads, head_dim)
        self.rows = _split_rows(indices, indptr), (indptr.diff() - 1) * page_size + last_page_len, causal

    def run(self, q, paged_kv_cache):
        assert (q.shape[1:], paged_kv_cache[0].shape[1:]) == self.shapes
        return _attend(_split_rows(q, self.starts), paged_kv_cache, *self.rows)


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def plan(self, indptr, *arguments, **options):
        super().plan(torch.arange(len(indptr), dtype=torch.int32), indptr, *arguments, **options)


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer):
        pass

    def plan(
        self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, num_heads, head_dim_ckv, head_dim_kpe, page_size,
        causal, sm_scale, q_data_type, kv_data_type,
    ):  # fmt: skip
        self.starts = qo_indptr
        self.shapes = [(n, width) for n in (num_heads, page_size) for width in (head_dim_ckv, head_dim_kpe)]
        self.rows = _split_rows(kv_indices, kv_indptr), kv_len_arr, causal, sm_scale

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        assert [x.shape[1:] for x in (q_nope, q_pe, ckv_cache, kpe_cache)] == self.shapes
        pools = torch.cat([ckv_cache, kpe_cache], -1)[:, :, None], ckv_cache[:, :, None]
        return _attend(_split_rows(torch.cat([q_nope, q_pe], -1), self.starts), pools, *self.rows)


def top_k_top_p_sampling_from_logits(logits, top_k, top_p, *, seed, offset):
    return with_transformers(Draw(len(logits), top_k, top_p, temperature=1.0), logits).to(torch.int32)


def top_p_sampling_from_probs(probs, top_p, *, seed, offset):
    return top_k_top_p_sampling_from_logits(probs.log(), None, top_p, seed=seed, offset=offset)


def get_mla_metadata(cache_seqlens, num_heads_per_head_k, num_heads_k):
    return (len(cache_seqlens), num_heads_per_head_k, num_heads_k), None


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits
):
    assert tile_scheduler_metadata == (len(q), q.shape[1] * q.shape[2], 1)
    assert (*k_cache.shape[1:], head_dim_v) == (64, 1, 576, 512)
    out = _attend(q, (k_cache, k_cache[..., :head_dim_v]), block_table, cache_seqlens, causal=False)
    return out.unflatten(0, q.shape[:2]), None


def install(monkeypatch: pytest.MonkeyPatch) -> None:
    def add(name: str, *members) -> types.ModuleType:
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        vars(module).update({member.__name__: member for member in members})
        monkeypatch.setitem(sys.modules, name, module)
        return module

    add("flash_mla", get_mla_metadata, flash_mla_with_kvcache)
    wrappers = BatchPrefillWithPagedKVCacheWrapper, BatchDecodeWithPagedKVCacheWrapper
    package = add("flashinfer", *wrappers, BatchMLAPagedAttentionWrapper)
    package.sampling = add("flashinfer.sampling", top_k_top_p_sampling_from_logits, top_p_sampling_from_probs)
