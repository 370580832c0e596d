"""The contestants that run in PyTorch. On a GPU their steps are replayed from a CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks import jax_side
from benchmarks.timing import Measure, seconds_of
from benchmarks.workload import Workload
from torch_ref.providers import get_provider

Step = Callable[[], Tensor]


def _device() -> str:
    return "cuda" if jax_side.on_gpu() else "cpu"


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32)).to(_device(), getattr(torch, array.dtype.name))


def _integers(values: object) -> Tensor:
    return torch.as_tensor(np.asarray(values), dtype=torch.int32, device=_device())


def _slots(work: Workload) -> Tensor:
    """Keys and values `[2, B, capacity, K, D]`, with the new tokens already in them."""
    sequence = _tensor(work.sequence)
    slots = sequence.new_zeros(2, work.batch, work.capacity, work.kv_heads, work.dim)
    slots[:, :, : sequence.shape[1]] = sequence[:, None]
    return slots


def _replayed(steps: list[Step]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in steps:
            step()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    replay.keeps_alive = steps  # The graph holds addresses only.
    return replay


def _contestant(name: str, work: Workload, fresh: Callable[[], Step]) -> Measure:
    steps = [fresh() for _ in range(jax_side.rotation(work))]
    work.check(name, steps[0]().float().cpu().numpy())
    if not jax_side.on_gpu():
        return lambda: seconds_of(lambda: [step() for step in steps]) / len(steps)
    run, nothing = _replayed(steps), _replayed([torch.zeros(1, device="cuda").zero_])

    def measure() -> float:
        jax_side.flush_l2()
        return (seconds_of(run) - seconds_of(nothing)) / len(steps)

    return measure


def sdpa(work: Workload) -> Measure:
    """The fastest use of SDPA for one token: head-major, sliced to the length, the query group as rows."""
    [length] = set(work.lengths)
    query = _tensor(work.query).reshape(work.batch, work.kv_heads, -1, work.dim)

    def fresh() -> Step:
        keys, values = _slots(work).transpose(2, 3).contiguous()[:, :, :, :length]
        return lambda: torch.nn.functional.scaled_dot_product_attention(query, keys, values)

    return _contestant("torch SDPA", work, fresh)


def causal_sdpa(work: Workload, repeated: bool) -> Measure:
    """SDPA for a whole prompt, head-major: with `enable_gqa`, or with the keys `repeated` beforehand."""
    query, keys, values = (_tensor(x).transpose(1, 2).contiguous() for x in (work.query, *work.new))
    if repeated:
        keys, values = (x.repeat_interleave(work.heads // work.kv_heads, dim=1) for x in (keys, values))

    def step() -> Tensor:
        options = {"is_causal": True, "enable_gqa": not repeated}
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values, **options).transpose(
            1, 2
        )

    return _contestant("torch SDPA", work, lambda: step)


def read_bandwidth() -> tuple[int, Measure]:
    """The bytes of a sum over an array far larger than any cache, and its timing. JAX's sum is slower."""
    array = torch.ones(2**27)
    return array.nbytes, lambda: seconds_of(array.sum)


def flash(work: Workload, provider: str) -> Measure:
    """`flash_attn_with_kvcache`. Only flash-attn appends in its kernel, so the others are spared that."""
    function = get_provider(provider, _device()).flash_attn_with_kvcache
    query, appends = _tensor(work.query), provider == "flash-attn"
    new = tuple(_tensor(work.new)) if appends else ()
    # One token needs no mask, and takes a faster path without one.
    options = {"cache_seqlens": _integers(work.lengths) - appends * work.tokens, "causal": work.tokens > 1}

    def fresh() -> Step:
        keys, values = _slots(work)
        return lambda: function(query, keys, values, *new, **options)

    return _contestant(provider, work, fresh)


def flashinfer(work: Workload, page_size: int = 64) -> Measure:
    """Its tensor-core kernel over pages, planned beforehand on the host. It does not append."""
    import flashinfer

    lengths, query = np.array(work.lengths), _tensor(work.query).flatten(0, 1)
    counts, pages_a_row = -(-lengths // page_size), work.capacity // page_size
    pages = np.concatenate([row * pages_a_row + np.arange(count) for row, count in enumerate(counts)])
    table = _integers(np.r_[0, counts.cumsum()]), _integers(pages), _integers((lengths - 1) % page_size + 1)
    shape = work.heads, work.kv_heads, work.dim, page_size
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=_device())
    if work.tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*table, *shape, q_data_type=query.dtype, kv_data_type=query.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        starts = _integers(np.arange(work.batch + 1) * work.tokens)
        wrapper.plan(starts, *table, *shape, causal=True, q_data_type=query.dtype, kv_data_type=query.dtype)

    def fresh() -> Step:
        pool = tuple(_slots(work).reshape(2, -1, page_size, work.kv_heads, work.dim))
        return lambda: wrapper.run(query, pool)

    return _contestant("FlashInfer", work, fresh)
