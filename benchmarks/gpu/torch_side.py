"""The chains that run in PyTorch, each as a CUDA graph. Indices and layouts are made beforehand."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.chain import FLUSH_PASSES, Chain, Contestant, large_array_size, on_card, steps_for
from benchmarks.torch_side import filled_slots, to_tensor
from benchmarks.workload import Workload
from torch_ref.providers import aten, get_provider

_PAGE_SIZE = 64  # The only size that FlashMLA takes.
Step = Callable[[Tensor], Tensor]  # From a query to an output in the same layout, over a cache of its own.


def device() -> str:
    return "cuda" if on_card() else "cpu"


def tensor(array: np.ndarray) -> Tensor:
    return to_tensor(array, device())


def _integers(values: object) -> Tensor:
    return tensor(np.asarray(values, np.int32))


@functools.lru_cache(maxsize=1)
def _operands(work: Workload) -> tuple[Tensor, Tensor]:
    return tensor(work.query), tensor(work.sequence)


def _wait() -> None:
    if on_card():
        torch.cuda.synchronize()


@functools.cache
def _large_array() -> Tensor:
    return torch.ones(large_array_size(), device=device())


def _flush() -> Callable[[], None]:
    for _ in range(FLUSH_PASSES):
        _large_array().sum()
    return _wait


def chain(steps: list[Step], first: Tensor, check: Callable[[Tensor], None]) -> Chain:
    """Each step takes the previous step's output. `check` is given the first output of a replay."""
    outputs: list[Tensor] = []

    def in_turn() -> None:
        outputs[:] = [first]
        for step in steps:
            outputs.append(step(outputs[-1]))

    def replay() -> None:
        graph.replay()
        _wait()

    if on_card():
        graph = torch.cuda.CUDAGraph()
        # JAX's threads may call CUDA meanwhile. A capture that fails does not restore the stream by itself.
        capture = torch.cuda.graph(graph, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            in_turn()
        replay.keeps_alive = in_turn  # The graph holds only addresses, so the steps' tensors must outlive it.
    run = replay if on_card() else in_turn
    run()
    check(outputs[1])
    return Chain(len(steps), run, _flush)


def _contestant(
    name: str,
    work: Workload,
    query: Tensor,
    make_step: Callable[[], Step],
    unpack: Callable[[Tensor], Tensor] = lambda out: out,
    appends: bool = False,
) -> Contestant:
    """`make_step` gives a step over a new cache. `unpack`, untimed, orders an output as `[B, T, H, D]`."""

    def check(out: Tensor) -> None:
        work.check(name, unpack(out).float().cpu().numpy())

    check(make_step()(query))  # This also loads kernels and builds cuDNN's plan, which a capture cannot do.
    return Contestant(lambda: chain([make_step() for _ in range(steps_for(work))], query, check), appends)


def _head_major(work: Workload) -> Tensor:
    """Keys and values `[2, B, K, length, D]` for rows of one length, with the new tokens in them."""
    return _operands(work)[1].transpose(1, 2)[:, None].repeat(1, work.batch, 1, 1, 1)


def _slots(work: Workload) -> Tensor:
    return filled_slots(work, _operands(work)[1])


def _flash_query(work: Workload, as_rows: bool) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The query and its `unpack`.

    With `as_rows`, the `G` query heads that share a key/value head are passed as tokens: `[B, G, K, D]`.
    """
    query = _operands(work)[0]
    if not as_rows:
        return query, lambda out: out
    rows = query.view(work.batch, work.kv_heads, -1, work.dim).transpose(1, 2).contiguous()
    return rows, lambda out: out.reshape(rows.shape).transpose(1, 2)


def flash_dense(work: Workload) -> Contestant:
    """flash-attn 2's `mha_fwd` in PyTorch, for rows of one length. It has split-KV and a lower-right mask."""
    query, unpack = _flash_query(work, as_rows=work.tokens == 1)
    options = None, None, query.shape[1], work.lengths[0], 0.0, work.tokens > 1, False

    def make_step() -> Step:
        keys, values = _head_major(work).transpose(2, 3)
        return lambda query: aten.flash_forward(query, keys, values, *options)[0]

    return _contestant("flash, dense", work, query, make_step, unpack)


def flash_varlen(work: Workload, as_rows: bool = False, provider: str | None = None) -> Contestant:
    """flash-attn 2's `mha_varlen_fwd` in PyTorch, or a package's `flash_attn_varlen_func`.

    The first splits KV only if it packs one token's query group itself.
    """
    query, unpack = _flash_query(work, as_rows)
    starts = work.offsets * (work.heads // work.kv_heads if as_rows else 1)
    lengths = _integers(work.lengths)
    offsets = _integers(starts), _integers(np.cumsum([0, *work.lengths]))
    layout = *offsets, int(np.diff(starts).max()), max(work.lengths)
    causal = bool(work.counts.max() > 1)

    def make_step() -> Step:
        keys, values = torch.cat([_operands(work)[1][:, :length] for length in work.lengths], dim=1)
        if provider:
            function = get_provider(provider, device()).flash_attn_varlen_func
            return lambda query: function(query, keys, values, *layout, causal=causal)
        options = *layout, 0.0, causal, False
        return lambda query: aten.flash_forward(query, keys, values, *options, seqused_k=lengths)[0]

    return _contestant(provider or "flash, varlen", work, query.flatten(0, 1), make_step, unpack)


def cudnn(work: Workload, as_rows: bool = False) -> Contestant:
    """SDPA's cuDNN back end, for rows of one length. Its causal mask is upper-left, so suits prefill only."""
    length, query = work.lengths[0], _operands(work)[0].transpose(1, 2).contiguous()
    shape, options = query.shape, {"is_causal": work.tokens > 1, "enable_gqa": True}
    if as_rows:
        query, options = query.view(work.batch, work.kv_heads, -1, work.dim), {}
        if work.tokens > 1:
            bias = query.new_full((work.tokens, length), -torch.inf).triu(length - work.tokens + 1)
            options = {"attn_mask": bias.repeat(1, 1, work.heads // work.kv_heads, 1)}

    def make_step() -> Step:
        keys, values = _head_major(work)

        def step(query: Tensor) -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if on_card() else SDPBackend.MATH):
                return torch.nn.functional.scaled_dot_product_attention(query, keys, values, **options)

        return step

    return _contestant("cuDNN", work, query, make_step, lambda out: out.reshape(shape).transpose(1, 2))


def flash_attn(work: Workload, provider: str = "flash-attn", appends: bool = True) -> Contestant:
    """A flash-attn package's `flash_attn_with_kvcache`, which can append in its kernel."""
    function = get_provider(provider, device()).flash_attn_with_kvcache
    new = tuple(tensor(work.new)) if appends else ()
    # One token needs no mask, and takes a faster path without one.
    options = {"cache_seqlens": _integers(work.lengths) - work.tokens * appends, "causal": work.tokens > 1}

    def make_step() -> Step:
        keys, values = _slots(work)
        return lambda query: function(query, keys, values, *new, **options)

    return _contestant(provider, work, _operands(work)[0], make_step, appends=appends)


def _pool(work: Workload) -> Tensor:
    """Keys and values `[2, pages, page_size, K, D]`, in which each row's pages follow one another."""
    return _slots(work).flatten(1, 2).unflatten(1, (-1, _PAGE_SIZE))


def _page_table(work: Workload) -> np.ndarray:
    return np.arange(work.batch * work.capacity // _PAGE_SIZE).reshape(work.batch, -1)


def _list_pages(work: Workload) -> tuple[Tensor, Tensor]:
    """The live pages as FlashInfer takes them: where each row's start, and their numbers end to end."""
    counts = -(-np.array(work.lengths) // _PAGE_SIZE)
    pages = np.concatenate([row[:count] for row, count in zip(_page_table(work), counts, strict=True)])
    return _integers(np.r_[0, counts.cumsum()]), _integers(pages)


def _make_workspace() -> Tensor:
    return torch.zeros(2**28 if on_card() else 1, dtype=torch.uint8, device=device())


def flashinfer(work: Workload) -> Contestant:
    """FlashInfer's tensor-core kernel over pages, planned beforehand on the host."""
    import flashinfer

    query = _operands(work)[0].flatten(0, 1)
    table = *_list_pages(work), _integers((np.array(work.lengths) - 1) % _PAGE_SIZE + 1)
    shape = work.heads, work.kv_heads, work.dim, _PAGE_SIZE
    workspace = _make_workspace()
    if work.counts.max() == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*table, *shape, q_data_type=query.dtype, kv_data_type=query.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        starts = _integers(work.offsets)
        wrapper.plan(starts, *table, *shape, causal=True, q_data_type=query.dtype, kv_data_type=query.dtype)

    def make_step() -> Step:
        pool = tuple(_pool(work))
        return lambda query: wrapper.run(query, pool)

    return _contestant("FlashInfer", work, query, make_step)


# MLA's output is too narrow to be the next query, so the steps below all take the first.


def flashinfer_mla(work: Workload) -> Contestant:
    """FlashInfer's MLA kernel for one token, which takes the latent and the rotary features apart."""
    import flashinfer

    query = _operands(work)[0][:, 0]
    widths = [work.latent, work.dim - work.latent]
    queries = [part.contiguous() for part in query.split(widths, dim=-1)]
    rows = _integers(work.offsets), *_list_pages(work), _integers(work.lengths)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_make_workspace())
    wrapper.plan(*rows, work.heads, *widths, _PAGE_SIZE, False, work.dim**-0.5, query.dtype, query.dtype)

    def make_step() -> Step:
        pools = _pool(work)[0, :, :, 0].split(widths, dim=-1)
        return lambda _: wrapper.run(*queries, *pools)

    return _contestant("FlashInfer", work, query, make_step)


def flash_mla(work: Workload) -> Contestant:
    """FlashMLA for one token. Its schedule is made before the capture, at the latest by the first call."""
    import flash_mla

    query = _operands(work)[0]
    lengths = _integers(work.lengths)
    schedule = flash_mla.get_mla_metadata(lengths, work.heads, 1)
    options = _integers(_page_table(work)), lengths, work.latent, *schedule

    def make_step() -> Step:
        [pool] = _pool(work)
        return lambda _: flash_mla.flash_mla_with_kvcache(query, pool, *options)[0]

    return _contestant("FlashMLA", work, query, make_step)


def plain_mla(work: Workload, fused: bool) -> Contestant:
    """MLA for one token in rows of one length, with the heads as rows: by SDPA, or by two matmuls."""
    query = _operands(work)[0]
    scaled = query * work.dim**-0.5

    def make_step() -> Step:
        [keys] = _head_major(work)
        values = keys[..., : work.latent]
        if fused:
            return lambda _: torch.nn.functional.scaled_dot_product_attention(query, keys, values)
        return lambda _: (scaled @ keys.mT).softmax(-1) @ values

    return _contestant("torch", work, query, make_step)


def copy() -> Chain:
    """Steps that each read and write the large array's bytes."""
    source, target = _large_array(), torch.empty_like(_large_array())
    return Chain(2, lambda: (target.copy_(source), target.copy_(source), _wait()), _flush)
