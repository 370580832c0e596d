"""One call of `flash_attn_varlen_func` and its backward pass, in both frameworks."""

import functools
import itertools
import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import torch
from torch import Tensor

import jax_kv
from parity_tests.harness.devices import Random, all_to_jax, device, to_jax, to_torch
from parity_tests.harness.function import VARLEN, Function
from parity_tests.harness.grid import label
from parity_tests.harness.judge import Judge, Results, flash_rule
from tests.internals import CpuBackend
from torch_ref import Provider

HEADS = 6
GRADIENTS = ("dq", "dk", "dv")


@dataclass(frozen=True)
class VarlenCase:
    """`size` is the most queries and keys of a sequence. `window` is in tenths of those keys."""

    size: tuple[int, int] = (113, 203)
    head_dim: int = 64
    kv_heads: int = 2
    dtype: torch.dtype = torch.bfloat16
    batch: int = 4
    empty: bool = False  # Whether one sequence has no queries, and another no keys.
    page_size: int | None = None
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    alibi: Literal["heads", "rows"] | None = None
    softcap: float = 0.0
    scale: float | None = None
    deterministic: bool = False
    forward_only: bool = False

    def without(self, options: Collection[str]) -> "VarlenCase":
        """The nearest case that leaves these options at flash-attn's defaults."""
        changes = {
            "softmax_scale": {"scale": None},
            "causal": {"causal": False},
            "window_size": {"window": (-1, -1)},
            "softcap": {"softcap": 0.0},
            "alibi_slopes": {"alibi": None},
            "deterministic": {"deterministic": False},
            "block_table": {"page_size": None},
        }
        return replace(self, **{k: x for option in options for k, x in changes[option].items()})


def _lengths(py_rng: random.Random, longest: int, batch: int) -> list[int]:
    """One sequence is full and one is short. The rest lack up to 20 tokens, as in flash-attn's tests."""
    others = [py_rng.randint(max(1, longest - 20), longest) for _ in range(batch - 2)]
    return [longest, py_rng.randint(1, -(-longest // 3)), *others]


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())


def make_arguments(case: VarlenCase) -> tuple[dict[str, Any], Tensor | None]:
    """The call's arguments, and the output's gradient unless the case has none. Paged cases have none."""
    py_rng = random.Random(label(case))
    rng = Random(py_rng.getrandbits(32))
    normal = functools.partial(rng.normal, dtype=case.dtype)
    queries, keys = (_lengths(py_rng, longest, case.batch) for longest in case.size)
    if case.empty:
        queries[1] = keys[2] = 0
    arguments: dict[str, Any] = {
        "cu_seqlens_q": _offsets(queries),
        "cu_seqlens_k": _offsets(keys),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": tuple(side if side < 0 else side * max(keys) // 10 for side in case.window),
        "softcap": case.softcap,
        "deterministic": case.deterministic,
    }
    kv_shape: tuple[int, ...] = (sum(keys),)
    if case.page_size:
        pages = -(-max(keys) // case.page_size)
        kv_shape = (case.batch * pages + 2, case.page_size)
        arguments["block_table"] = rng.permutation(kv_shape[0])[:-2].view(case.batch, pages)
    arguments |= {name: normal(*kv_shape, case.kv_heads, case.head_dim) for name in "kv"}
    # Scores must reach the cap for it to matter.
    arguments["q"] = normal(sum(queries), HEADS, case.head_dim) * (case.softcap or 1)
    if case.alibi:
        slopes = 0.3 * rng.uniform(case.batch, HEADS)
        arguments["alibi_slopes"] = slopes if case.alibi == "rows" else slopes[0]
    return arguments, None if case.page_size or case.forward_only else normal(*arguments["q"].shape)


def _results(arguments: dict[str, Any], out: Tensor, *gradients: Tensor) -> Results:
    """Each sequence is also judged alone, since short sequences' large outputs hide long ones' errors."""
    parts = out.split(arguments["cu_seqlens_q"].diff().tolist())
    alone = {f"out[{row}]": part for row, part in enumerate(parts) if len(part)}
    return {"out": out, **alone, **dict(zip(GRADIENTS, gradients, strict=False))}


def run_torch(
    arguments: dict[str, Any], d_out: Tensor | None, provider: Provider, dtype: torch.dtype
) -> Results:
    qkv = {name: arguments[name].to(dtype, copy=True).requires_grad_(d_out is not None) for name in "qkv"}
    with torch.enable_grad():
        out = provider.flash_attn_varlen_func(**arguments | qkv)
    gradients = () if d_out is None else torch.autograd.grad(out, list(qkv.values()), d_out.to(dtype))
    return _results(arguments, out.detach(), *gradients)


def run_jax(arguments: dict[str, Any], d_out: Tensor | None, implementation: str | CpuBackend) -> Results:
    arrays = {name: to_jax(x) for name, x in arguments.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in arguments.items() if name not in arrays}

    @jax.jit
    def step(qkv: list[jax.Array], others: dict[str, jax.Array], d_out: jax.Array | None) -> tuple:
        call = functools.partial(
            jax_kv.flash_attn_varlen_func, **others, **options, implementation=implementation
        )
        if d_out is None:
            return (call(*qkv),)
        out, backward = jax.vjp(call, *qkv)
        return out, *backward(d_out)

    results = step([arrays.pop(name) for name in "qkv"], arrays, None if d_out is None else to_jax(d_out))
    return _results(arguments, *map(to_torch, results))


def run_function(arguments: dict[str, Any], d_out: Tensor | None, function: Function) -> Results:
    given = all_to_jax(arguments)

    def call(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        [out] = function.check_result(function(given | {"q": q, "k": k, "v": v}), {"out": q})
        return out

    qkv = [given[name] for name in "qkv"]
    with function.naming_errors():
        if d_out is None:
            return _results(arguments, to_torch(call(*qkv)))
        out, backward = jax.vjp(call, *qkv)
        return _results(arguments, *map(to_torch, (out, *backward(to_jax(d_out)))))


def check_varlen(judge: Judge, case: VarlenCase, implementation: str | CpuBackend | Function) -> None:
    """flash-attn's own tests allow the output twice the plain formula's error, and gradients three times."""
    inputs = make_arguments(case)
    run = run_function if isinstance(implementation, Function) else run_jax
    judge.compare(
        VARLEN + (", paged" if case.page_size else ", forward" * case.forward_only),
        implementation,
        case.dtype,
        functools.partial(run, *inputs, implementation),
        functools.partial(run_torch, *inputs),
        rules={"out": flash_rule(2), **dict.fromkeys(GRADIENTS, flash_rule(3))},
        factor=5 if case.alibi else 3,
    )
