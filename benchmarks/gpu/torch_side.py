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
        work.check(name, unpack(out).reshape(work.query.shape)[:, -1].float().cpu().numpy())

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


def flash_varlen(work: Workload, as_rows: bool = False) -> Contestant:
    """flash-attn 2's `mha_varlen_fwd`. It splits KV only if it packs one token's query group itself."""
    query, unpack = _flash_query(work, as_rows)
    queries, lengths = query.shape[1], _integers(work.lengths)
    offsets = _integers(np.arange(work.batch + 1) * queries), _integers(np.cumsum([0, *work.lengths]))
    options = *offsets, queries, max(work.lengths), 0.0, work.tokens > 1, False

    def make_step() -> Step:
        keys, values = torch.cat([_operands(work)[1][:, :length] for length in work.lengths], dim=1)
        return lambda query: aten.flash_forward(query, keys, values, *options, seqused_k=lengths)[0]

    return _contestant("flash, varlen", work, query.flatten(0, 1), make_step, unpack)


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


def flashinfer(work: Workload) -> Contestant:
    """FlashInfer's tensor-core kernel over pages, planned beforehand on the host."""
    import flashinfer

    page_size, lengths, query = 64, np.array(work.lengths), _operands(work)[0].flatten(0, 1)
    counts, pages_a_row = -(-lengths // page_size), work.capacity // page_size
    pages = np.concatenate([row * pages_a_row + np.arange(count) for row, count in enumerate(counts)])
    table = _integers(np.r_[0, counts.cumsum()]), _integers(pages), _integers((lengths - 1) % page_size + 1)
    shape = work.heads, work.kv_heads, work.dim, page_size
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=device())
    if work.tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*table, *shape, q_data_type=query.dtype, kv_data_type=query.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        starts = _integers(np.arange(work.batch + 1) * work.tokens)
        wrapper.plan(starts, *table, *shape, causal=True, q_data_type=query.dtype, kv_data_type=query.dtype)

    def make_step() -> Step:
        pool = tuple(_slots(work).reshape(2, -1, page_size, work.kv_heads, work.dim))
        return lambda query: wrapper.run(query, pool)

    return _contestant("FlashInfer", work, query, make_step)


def copy() -> Chain:
    """Steps that each read and write the large array's bytes."""
    source, target = _large_array(), torch.empty_like(_large_array())
    return Chain(2, lambda: (target.copy_(source), target.copy_(source), _wait()), _flush)
