"""The CPU's contestants that run in PyTorch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import Measure, seconds_of
from benchmarks.workload import Workload

Step = Callable[[], Tensor]
LARGE_ARRAY_SIZE = 2**27  # float32 numbers.


def to_tensor(array: np.ndarray, device: str = "cpu") -> Tensor:
    """A copy of the array. It goes through bytes, since torch does not take NumPy's bfloat16."""
    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return raw.to(device, copy=True).view(getattr(torch, array.dtype.name))


def filled_slots(work: Workload, sequence: Tensor) -> Tensor:
    """Keys and values `[2, B, capacity, K, D]`. Each row starts with `sequence`, the new tokens included."""
    slots = sequence.new_zeros(len(sequence), work.batch, work.capacity, work.kv_heads, work.dim)
    slots[:, :, : sequence.shape[1]] = sequence[:, None]
    return slots


def _contestant(name: str, work: Workload, step: Step) -> Measure:
    work.check(name, step().float().numpy())
    return lambda: seconds_of(step)


def sdpa(work: Workload) -> Measure:
    """The fastest use of SDPA for one token.

    Keys are head-major and sliced to the length. The query heads that share a key/value head are passed as
    that head's tokens, so they form one matmul.
    """
    [length] = set(work.lengths)
    query = to_tensor(work.query).reshape(work.batch, work.kv_heads, -1, work.dim)
    keys, values = filled_slots(work, to_tensor(work.sequence)).transpose(2, 3).contiguous()[:, :, :, :length]
    return _contestant(
        "torch SDPA", work, lambda: torch.nn.functional.scaled_dot_product_attention(query, keys, values)
    )


def causal_sdpa(work: Workload, repeated: bool) -> Measure:
    """SDPA for a whole prompt, head-major: with `enable_gqa`, or with the keys `repeated` beforehand."""
    query, keys, values = (to_tensor(x).transpose(1, 2).contiguous() for x in (work.query, *work.new))
    if repeated:
        keys, values = (x.repeat_interleave(work.heads // work.kv_heads, dim=1) for x in (keys, values))

    def step() -> Tensor:
        options = {"is_causal": True, "enable_gqa": not repeated}
        out = torch.nn.functional.scaled_dot_product_attention(query, keys, values, **options)
        return out.transpose(1, 2)

    return _contestant("torch SDPA", work, step)


def read_bandwidth() -> tuple[int, Measure]:
    """The bytes and the timing of a sum over an array that no CPU cache can hold. JAX's sum is slower."""
    array = torch.ones(LARGE_ARRAY_SIZE)
    return array.nbytes, lambda: seconds_of(array.sum)
